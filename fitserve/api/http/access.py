"""Access control: API keys, the admin key, and the Host and Origin checks that keep web pages from driving a server."""

import hashlib
import hmac
import ipaddress
from contextlib import suppress
from enum import Enum
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, Literal
from urllib.parse import urlsplit

from litestar.config.cors import CORSConfig
from litestar.connection import ASGIConnection
from litestar.handlers import BaseRouteHandler

from fitserve.api.errors import ApiError
from fitserve.api.state import ApiOptions

Headers = dict[bytes, bytes]
AdminAccess = Literal["open", "admin_key", "off"]

KEY_DIGEST, KEY_NAME = "key_digest", "key_name"  # in a request's state
PROXY_HEADERS = (b"forwarded", b"via", b"x-forwarded-for", b"x-forwarded-host", b"x-forwarded-proto", b"x-real-ip")
EXPOSED_HEADERS = ["x-request-id", "x-fitserve-context", "x-fitserve-degraded", "retry-after"]


class Access(Enum):
    """Which key a route takes, in the manual's words. A route declares it as `access` in its `opt`."""

    PUBLIC = "none"
    API_KEY = "API"
    EITHER_KEY = "API or admin"
    ADMIN = "admin"


def access_of(handler: BaseRouteHandler) -> Access:
    access: Access = handler.opt.get("access", Access.API_KEY)
    return access


def cors_config(options: ApiOptions) -> CORSConfig | None:
    if not options.cors_origins:
        return None
    origins = [origin.rstrip("/") for origin in options.cors_origins]
    return CORSConfig(allow_origins=origins, allow_methods=["GET", "POST"], expose_headers=EXPOSED_HEADERS)


def admin_access(options: ApiOptions, headers: Headers) -> AdminAccess:
    """Who may use the admin routes from where this request comes: anyone, the holder of the admin key, or nobody."""
    if options.admin_key:
        return "admin_key"
    # A proxy on this machine makes anyone look local.
    may_be_proxied = bool(options.allowed_hosts) or any(name in headers for name in PROXY_HEADERS)
    if options.loopback and not may_be_proxied and not options.api_keys:
        return "open"
    return "off"


def has_admin_key(options: ApiOptions, headers: Headers) -> bool:
    if not options.admin_key:
        return False
    return hmac.compare_digest(_digest(_offered_key(headers)), _digest(options.admin_key.encode()))


class AccessControl:
    def __init__(self, options: ApiOptions) -> None:
        self._use(options)

    def _use(self, options: ApiOptions) -> None:
        self._options = options
        self._allowed_names = {"localhost", "*.localhost", *map(_host_name, options.allowed_hosts)}
        self._cors = cors_config(options)
        self._key_names = {_digest(key.secret.encode()): key.name for key in options.api_keys}
        self._api_digests = list(self._key_names)
        self._admin_digests = [_digest(options.admin_key.encode())] if options.admin_key else []

    async def guard(self, connection: ASGIConnection[Any, Any, Any, Any], handler: BaseRouteHandler) -> None:
        """The Litestar guard of every route."""
        if (options := connection.app.state.server.options) is not self._options:  # after a reload
            self._use(options)
        headers = dict(connection.scope["headers"])
        access = access_of(handler)
        if self._options.loopback:
            self._check_loopback_host(_host_of(headers))
        if access is Access.ADMIN:
            self._check_admin(headers)
            return
        if self._options.loopback or not self._api_digests:
            self._check_origin(headers)
        if self._api_digests and access is not Access.PUBLIC:
            accepted = self._api_digests + self._admin_digests if access is Access.EITHER_KEY else self._api_digests
            digest = _check_key(headers, accepted, "API key", code="invalid_api_key")
            connection.scope["state"][KEY_DIGEST] = digest.hex()
            connection.scope["state"][KEY_NAME] = self._key_names.get(digest, "")

    def _check_loopback_host(self, host: str) -> None:
        """Stop DNS rebinding: a page can point its own domain at 127.0.0.1, but cannot change the Host header."""
        address = _ip_address(host)
        if (address and address.is_loopback) or self._is_allowed_name(host):
            return
        message = f"This server is on loopback and does not answer to {host[:100]!r}. Add it to --allowed-hosts."
        raise ApiError(message, status=403, code="host_not_allowed")

    def _is_allowed_name(self, host: str) -> bool:
        name = _host_name(host)
        return any(fnmatchcase(name, pattern) for pattern in self._allowed_names)

    def _check_origin(self, headers: Headers) -> None:
        """Refuse foreign web pages. Only a browser sends an Origin, so a program may call the server by any name."""
        if b"origin" not in headers:
            return
        origin = headers[b"origin"].decode("latin-1")
        if self._cors and self._cors.is_origin_allowed(origin):
            return
        if _has_foreign_origin(headers):
            message = f"Pages from {origin[:100]!r} may not use this server. Add the origin to --cors-origins."
            raise ApiError(message, status=403, code="origin_not_allowed")
        # Anyone can point a name here, and their page then passes for the server's own. An IP address is safe.
        host = _host_of(headers)
        if not _ip_address(host) and not self._is_allowed_name(host):
            message = f"Without an API key, pages at {host[:100]!r} may not use this server. Add it to --allowed-hosts."
            raise ApiError(message, status=403, code="host_not_allowed")

    def _check_admin(self, headers: Headers) -> None:
        if _has_foreign_origin(headers) or headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site"):
            message = "Only this server's own page may steer it. A proxy in between must pass on the Host header."
            raise ApiError(message, status=403, code="origin_not_allowed")
        match admin_access(self._options, headers):
            case "admin_key":
                _check_key(headers, self._admin_digests, "admin key", code="invalid_admin_key")
            case "off":
                message = (
                    "Nobody may steer a server that has an API key or is reached from beyond this machine, "
                    "unless it has an admin key. Start it with --admin-key."
                )
                raise ApiError(message, status=403, code="steering_off")


def _check_key(headers: Headers, accepted: list[bytes], key_name: str, *, code: str) -> bytes:
    """Return the digest of the request's key, if it is one of those accepted."""
    key = _offered_key(headers)
    offered = _digest(key)
    # Digests hide a key's length, and trying all of them hides which one matched.
    matches = sum(hmac.compare_digest(offered, digest) for digest in accepted)
    if not key or not matches:
        problem = f"The {key_name} is wrong." if key else f"This server needs an {key_name}."
        raise ApiError(f"{problem} Send it as `Authorization: Bearer KEY`.", status=401, code=code)
    return offered


def _offered_key(headers: Headers) -> bytes:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _host_of(headers: Headers) -> str:
    return headers.get(b"host", b"localhost").decode("latin-1")


def _has_foreign_origin(headers: Headers) -> bool:
    if b"origin" not in headers:
        return False
    origin = headers[b"origin"].decode("latin-1").lower()
    host = _host_of(headers).lower()
    return origin not in (f"http://{host}", f"https://{host}")


def _host_name(host: str) -> str:
    """A Host header without its port."""
    with suppress(ValueError):
        return urlsplit(f"//{host}").hostname or host
    return host


@lru_cache(maxsize=4)  # nearly every request has the same Host
def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(_host_name(host))
    return None
