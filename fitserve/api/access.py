"""Who may ask: API keys, and the checks that keep web pages from driving a server on loopback."""

import hashlib
import hmac
import ipaddress
from contextlib import suppress
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from litestar.config.cors import CORSConfig
from litestar.types import ASGIApp, Receive, Scope, Send

from fitserve.api.errors import ApiError
from fitserve.api.options import ApiOptions

NO_KEY_NEEDED = "no_key_needed"  # set in a route's `opt`
READABLE_HEADERS = ["x-request-id", "x-fitserve-context", "x-fitserve-degraded", "retry-after"]


def cors_config(options: ApiOptions) -> CORSConfig | None:
    if not options.cors_origins:
        return None
    origins = [origin.rstrip("/") for origin in options.cors_origins]
    return CORSConfig(allow_origins=origins, allow_methods=["GET", "POST"], expose_headers=READABLE_HEADERS)


class AccessControl:
    def __init__(self, app: ASGIApp, options: ApiOptions) -> None:
        self._app = app
        self._loopback = options.loopback
        self._hosts = {"localhost", "*.localhost", *map(_host_name, options.allowed_hosts)}
        self._cors = cors_config(options)
        self._key_digests = [_digest(key.encode()) for key in options.api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        if self._loopback:
            host = headers.get(b"host", b"localhost").decode("latin-1")
            self._check_host(host)
            if b"origin" in headers:
                self._check_origin(headers[b"origin"].decode("latin-1"), host)
        if self._key_digests and not scope["route_handler"].opt.get(NO_KEY_NEEDED):
            self._check_key(headers)
        await self._app(scope, receive, send)

    def _check_host(self, host: str) -> None:
        """A page can point its own domain at 127.0.0.1, but it cannot change the Host that the browser sends."""
        name = _host_name(host)
        if not _is_loopback_address(name) and not any(fnmatchcase(name, pattern) for pattern in self._hosts):
            message = f"This server is on loopback and does not answer to {host[:100]!r}. Add it to --allowed-hosts."
            raise ApiError(message, status=403, code="host_not_allowed")

    def _check_origin(self, origin: str, host: str) -> None:
        same_origin = origin.lower() in (f"http://{host.lower()}", f"https://{host.lower()}")
        if not same_origin and not (self._cors and self._cors.is_origin_allowed(origin)):
            message = f"Pages from {origin[:100]!r} may not use this server. Add the origin to --cors-origins."
            raise ApiError(message, status=403, code="origin_not_allowed")

    def _check_key(self, headers: dict[bytes, bytes]) -> None:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        key = token.strip() if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
        offered = _digest(key)
        # Digests hide a key's length, and trying all of them hides which one matched.
        matches = sum(hmac.compare_digest(offered, known) for known in self._key_digests)
        if not key or not matches:
            problem = "The API key is wrong." if key else "This server needs an API key."
            raise ApiError(f"{problem} Send it as `Authorization: Bearer KEY`.", status=401, code="invalid_api_key")


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _host_name(host: str) -> str:
    with suppress(ValueError):
        return urlsplit(f"//{host}").hostname or host
    return host


def _is_loopback_address(name: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return False
