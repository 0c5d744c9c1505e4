"""The status page's files. They hold nothing about this server, so they need no key; /status does."""

from importlib.resources import files
from pathlib import PurePath

from litestar import Response, get
from litestar.handlers import HTTPRouteHandler

from fitserve.api.access import NO_KEY_NEEDED

MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no policy allowed, the browser refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
HEADERS = {
    "content-security-policy": "; ".join(POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",  # so that an upgrade never mixes old scripts with new
}


def page_routes() -> list[HTTPRouteHandler]:
    """One route for each file, so that no path from a request reaches the file system."""
    return [
        _route("/" if file.name == "index.html" else f"/status-page/{file.name}", file.read_bytes(), media_type)
        for file in (files("fitserve.api") / "status_page").iterdir()
        if (media_type := MEDIA_TYPES.get(PurePath(file.name).suffix))
    ]


def _route(path: str, content: bytes, media_type: str) -> HTTPRouteHandler:
    @get(path, opt={NO_KEY_NEEDED: True})
    async def page_file() -> Response[bytes]:
        return Response(content, media_type=media_type, headers=HEADERS)

    return page_file
