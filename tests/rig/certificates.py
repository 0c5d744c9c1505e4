"""Certificates from a private authority that lasts for one run."""

import trustme

AUTHORITY = trustme.CA()


def write_pair(folder, name="llm.example.com", **dates):
    folder.mkdir(exist_ok=True)
    issued = AUTHORITY.issue_cert(name, **dates)
    (folder / "tls.crt").write_bytes(issued.cert_chain_pems[0].bytes() + AUTHORITY.cert_pem.bytes())
    issued.private_key_pem.write_to_path(folder / "tls.key")
    return folder / "tls.crt", folder / "tls.key"
