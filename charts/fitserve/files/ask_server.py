"""`helm test`: the server at the given URL is ready, and its first model computes."""

import json
import os
import ssl
import sys
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen


class ForCertifiedName(ssl.SSLContext):
    """Checks the certificate for the name that Prometheus checks, which need not be the one in the URL."""

    def wrap_socket(self, sock, server_hostname):
        return super().wrap_socket(sock, server_hostname=os.environ["CERTIFIED_NAME"])


def tls() -> ssl.SSLContext | None:
    if "TRUSTED_CERTIFICATES" not in os.environ:
        return None
    context = ForCertifiedName(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=os.environ["TRUSTED_CERTIFICATES"])
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # what is trusted may be the server's own certificate
    return context


def ask(path: str, **body: object) -> dict:
    first = os.environ.get("FITSERVE_API_KEY", "").split(",")[0]
    key = first.strip().rpartition(" ")[2]  # it may be `NAME: KEY`
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    request = Request(sys.argv[1] + path, json.dumps(body).encode() if body else None, headers)
    with urlopen(request, context=tls()) as response:
        return json.load(response)


def compute(model: str) -> dict:
    try:
        return ask("/v1/completions", model=model, prompt="Hello", max_tokens=4)
    except HTTPError as error:
        if error.code != 400:
            raise
        return ask("/v1/embeddings", model=model, input="Hello")  # it is no model that writes


try:
    ask("/readyz")
    model = ask("/v1/models")["data"][0]["id"]
    print(f"{model} answered: {compute(model)['usage']}")
except HTTPError as error:
    sys.exit(f"{error.url}: {error.code} {error.read().decode()}")
except URLError as error:
    sys.exit(f"{sys.argv[1]}: {error.reason}")
