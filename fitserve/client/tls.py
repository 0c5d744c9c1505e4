"""How a command verifies a server's certificate. There is no way to turn that off."""

import re
import ssl
from pathlib import Path

from fitserve.client.errors import ClientError

PEM_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\w+/=\s]+-----END CERTIFICATE-----")
MAX_FILE_BYTES = 2**20


def context_for(url: str, cert_file: Path | None) -> ssl.SSLContext:
    """Trust the certificate in `cert_file` alone, or without one the system's authorities."""
    if not url.startswith("https:"):
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading certificates is slow, and plain HTTP needs none
    if not cert_file:
        return ssl.create_default_context()
    try:
        with cert_file.open("rb") as file:
            first = PEM_CERTIFICATE.search(file.read(MAX_FILE_BYTES))
        return _pinned_to(ssl.PEM_cert_to_DER_cert(first[0].decode() if first else ""))
    except (ValueError, ssl.SSLError):
        raise ClientError(f"{cert_file} holds no PEM certificate; name the server's with --ssl-cert-file") from None
    except OSError as error:
        raise ClientError(f"cannot read the server's certificate {cert_file}: {error.strerror}") from None


def _pinned_to(certificate: bytes) -> ssl.SSLContext:
    """The server must show this very certificate, in date, and prove that it has the key.

    That takes the place of matching its name, since a certificate seldom names the loopback address.
    """

    class PinnedSocket(ssl.SSLSocket):
        def do_handshake(self, block: bool = False) -> None:
            super().do_handshake(block)
            if self.getpeercert(binary_form=True) != certificate:  # one that it signed would get this far
                raise ssl.SSLCertVerificationError(ssl.SSL_ERROR_SSL, "it is another certificate")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=certificate)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.check_hostname = False
    context.sslsocket_class = PinnedSocket
    return context
