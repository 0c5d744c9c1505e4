"""Who may ask and who may steer: keys, and the checks that keep web pages from driving a server."""

import hashlib
import hmac
import ipaddress
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Literal
from urllib.parse import urlsplit

from litestar.config.cors import CORSConfig
from litestar.types import ASGIApp, Receive, Scope, Send

from fitserve.api.errors import ApiError
from fitserve.api.options import ApiOptions

Headers = dict[bytes, bytes]
Steering = Literal["open", "admin_key", "off"]

# Set in a route's `opt`.
NO_KEY_NEEDED, ADMIN_MAY_READ, STEERS = "no_key_needed", "admin_may_read", "steers"
KEY_DIGEST = "key_digest"  # in a request's state
PROXY_HEADERS = (b"forwarded", b"via", b"x-forwarded-for", b"x-forwarded-host", b"x-forwarded-proto", b"x-real-ip")
READABLE_HEADERS = ["x-request-id", "x-fitserve-context", "x-fitserve-degraded", "retry-after"]


def cors_config(options: ApiOptions) -> CORSConfig | None:
    if not options.cors_origins:
        return None
    origins = [origin.rstrip("/") for origin in options.cors_origins]
    return CORSConfig(allow_origins=origins, allow_methods=["GET", "POST"], expose_headers=READABLE_HEADERS)


def who_may_steer(options: ApiOptions, headers: Headers) -> Steering:
    if options.admin_key:
        return "admin_key"
    # A proxy on this machine makes anyone look local.
    is_local = options.loopback and not options.allowed_hosts and headers.keys().isdisjoint(PROXY_HEADERS)
    return "open" if is_local and not options.api_keys else "off"


class AccessControl:
    def __init__(self, app: ASGIApp, options: ApiOptions) -> None:
        self._app = app
        self._options = options
        self._hosts = {"localhost", "*.localhost", *map(_host_name, options.allowed_hosts)}
        self._cors = cors_config(options)
        self._key_digests = [_digest(key.encode()) for key in options.api_keys]
        self._admin_digests = [_digest(options.admin_key.encode())] if options.admin_key else []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, route = dict(scope["headers"]), scope["route_handler"].opt
        if self._options.loopback:
            self._check_host(_host_of(headers))
        if route.get(STEERS):
            self._check_steering(headers)
        else:
            if self._options.loopback or not self._key_digests:
                self._check_origin(headers)
            if self._key_digests and not route.get(NO_KEY_NEEDED):
                also = self._admin_digests if route.get(ADMIN_MAY_READ) else []
                digest = _check_key(headers, [*self._key_digests, *also], "API key", "invalid_api_key")
                scope["state"][KEY_DIGEST] = digest.hex()
        await self._app(scope, receive, send)

    def _check_host(self, host: str) -> None:
        """A page can point its own domain at 127.0.0.1, but it cannot change the Host that the browser sends."""
        address = _address_in(host)
        if not (address and address.is_loopback) and not self._is_allowed_name(host):
            message = f"This server is on loopback and does not answer to {host[:100]!r}. Add it to --allowed-hosts."
            raise ApiError(message, status=403, code="host_not_allowed")

    def _is_allowed_name(self, host: str) -> bool:
        return any(fnmatchcase(_host_name(host), pattern) for pattern in self._hosts)

    def _check_origin(self, headers: Headers) -> None:
        """Only a browser sends an Origin, so a program may call the server by any name."""
        if b"origin" not in headers:
            return
        origin, host = headers[b"origin"].decode("latin-1"), _host_of(headers)
        if self._cors and self._cors.is_origin_allowed(origin):
            return
        if _foreign_origin(headers) is not None:
            message = f"Pages from {origin[:100]!r} may not use this server. Add the origin to --cors-origins."
            raise ApiError(message, status=403, code="origin_not_allowed")
        # Anyone can point a name here, and their page then passes for the server's own. An address cannot be pointed.
        if not _address_in(host) and not self._is_allowed_name(host):
            message = f"Without an API key, pages at {host[:100]!r} may not use this server. Add it to --allowed-hosts."
            raise ApiError(message, status=403, code="host_not_allowed")

    def _check_steering(self, headers: Headers) -> None:
        if _foreign_origin(headers) is not None or headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site"):
            message = "Only this server's own page may steer it. A proxy in between must pass on the Host header."
            raise ApiError(message, status=403, code="origin_not_allowed")
        match who_may_steer(self._options, headers):
            case "admin_key":
                _check_key(headers, self._admin_digests, "admin key", "invalid_admin_key")
            case "off":
                message = (
                    "Nobody may steer a server that has an API key or is reached from beyond this machine, "
                    "unless it has an admin key. Start it with --admin-key."
                )
                raise ApiError(message, status=403, code="steering_off")


def _check_key(headers: Headers, digests: list[bytes], kind: str, code: str) -> bytes:
    """Returns the key's digest."""
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    key = token.strip() if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
    offered = _digest(key)
    # Digests hide a key's length, and trying all of them hides which one matched.
    matches = sum(hmac.compare_digest(offered, known) for known in digests)
    if not key or not matches:
        problem = f"The {kind} is wrong." if key else f"This server needs an {kind}."
        raise ApiError(f"{problem} Send it as `Authorization: Bearer KEY`.", status=401, code=code)
    return offered


def _host_of(headers: Headers) -> str:
    return headers.get(b"host", b"localhost").decode("latin-1")


def _foreign_origin(headers: Headers) -> str | None:
    if b"origin" not in headers:
        return None
    origin, host = headers[b"origin"].decode("latin-1"), _host_of(headers).lower()
    return None if origin.lower() in (f"http://{host}", f"https://{host}") else origin


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _host_name(host: str) -> str:
    with suppress(ValueError):
        return urlsplit(f"//{host}").hostname or host
    return host


def _address_in(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(_host_name(host))
    return None
