"""The certificate that the server shows. Its files are read again when they change, as they do at a renewal."""

import logging
import ssl
from pathlib import Path
from typing import NoReturn

from fitserve.config.options import Config
from fitserve.config.parsers import ConfigError
from fitserve.protocol.file_stamps import changed, stamps_of

logger = logging.getLogger("fitserve")


class Certificate:
    def __init__(self, cert_file: Path, key_file: Path) -> None:
        """Raises `ConfigError` if the files are no certificate and its key."""
        self.cert_file = cert_file.absolute()
        self._key_file = key_file.absolute()
        self._context = self._read()

    @classmethod
    def of(cls, config: Config) -> "Certificate | None":
        if config.ssl_cert_file and config.ssl_key_file:
            return cls(config.ssl_cert_file, config.ssl_key_file)
        if config.ssl_cert_file or config.ssl_key_file:
            raise ConfigError(
                "TLS needs both --ssl-cert-file and --ssl-key-file; if one file holds both, name it twice"
            )
        return None

    def context(self) -> ssl.SSLContext:
        """For a new connection. While the files are unusable, as halfway through a renewal, the last good ones hold."""
        if changed(self._stamps):
            fields = {"fields": {"event": "certificate"}}
            try:
                self._context = self._read()
                logger.info("now showing the new certificate in %s", self.cert_file, extra=fields)
            except ConfigError as error:
                logger.warning("keeping the earlier certificate: %s", error, extra=fields)
        return self._context

    def _read(self) -> ssl.SSLContext:
        self._stamps = stamps_of([str(self.cert_file), str(self._key_file)])
        for flag, path in (("--ssl-cert-file", self.cert_file), ("--ssl-key-file", self._key_file)):
            try:
                path.open("rb").close()  # OpenSSL does not say which file it could not open
            except OSError as error:
                raise ConfigError(f"{flag}: cannot read {path}: {error.strerror}") from None

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.cert_file, self._key_file, password=self._refuse_password)
        except OSError as error:
            raise ConfigError(self._problem(getattr(error, "reason", None) or "")) from None
        return context

    def _refuse_password(self) -> NoReturn:
        """Without this, OpenSSL would wait for one on the terminal."""
        raise ConfigError(f"--ssl-key-file: {self._key_file} has a password; write it without one by `openssl pkey`")

    def _problem(self, reason: str) -> str:
        if reason.endswith("MISMATCH") or reason == "NO_CERTIFICATE_ASSIGNED":
            return f"{self._key_file} is not the key of the first certificate in {self.cert_file}; name its own key"
        if reason.endswith(("TOO_SMALL", "TOO_WEAK")):
            return f"{self.cert_file} is too weak for OpenSSL ({reason}); make a new certificate"
        return (
            f"--ssl-cert-file must name a certificate and --ssl-key-file its key, both as PEM text (-----BEGIN ...); "
            f"check {self.cert_file} and {self._key_file}"
        )
