"""Serves the status page and the API reference. Neither holds anything about this server, so they need no key."""

import json
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from pathlib import PurePath

import jinja2
from litestar import MediaType, Response, get, route
from litestar.exceptions import NotFoundException
from litestar.handlers import HTTPRouteHandler

from fitserve.api.http.access import Access
from fitserve.api.http.routes import RouteSpec
from fitserve.api.params import JsonObject
from fitserve.api.state import HttpRequest
from fitserve.api.ui.openapi import openapi_document
from fitserve.protocol.sampling import INT32_MAX

PUBLIC = {"access": Access.PUBLIC}

MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
CONTENT_SECURITY_POLICY = (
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
STATUS_PAGE_HEADERS = {
    "content-security-policy": "; ".join(CONTENT_SECURITY_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",  # so that an upgrade never mixes old scripts with new
}

BOUND_PHRASES = {
    "minimum": "at least {:,}",
    "maximum": "at most {:,}",
    "maxItems": "at most {:,} entries",
    "maxLength": "at most {:,} characters",
}


def status_page_routes() -> list[HTTPRouteHandler]:
    """Serve `static/` from memory, so that no name from a request reaches the file system.

    Litestar's static files answer a name that is too long, or holds a NUL, with a 500 and a traceback.
    """
    folder = files(__package__) / "static"
    contents = {file.name: file.read_bytes() for file in folder.iterdir() if PurePath(file.name).suffix in MEDIA_TYPES}

    def file_response(name: str) -> Response[bytes]:
        if name not in contents:
            raise NotFoundException
        return Response(contents[name], media_type=MEDIA_TYPES[PurePath(name).suffix], headers=STATUS_PAGE_HEADERS)

    @route("/", http_method=["GET", "HEAD"], opt=PUBLIC)  # Ollama's clients send a HEAD to see whether a server runs
    async def index() -> Response[bytes]:
        return file_response("index.html")

    @get("/status-page/{name:str}", opt=PUBLIC)
    async def static_file(request: HttpRequest) -> Response[bytes]:
        return file_response(request.path_params["name"])

    return [index, static_file]


def reference_routes(specs: Sequence[RouteSpec]) -> list[HTTPRouteHandler]:
    """Serve the OpenAPI document, and a page made from it. Both are made at first use, to keep start-up short."""
    document = cache(lambda: openapi_document(specs))
    page = cache(lambda: _render_reference(document()))

    @get("/openapi.json", opt=PUBLIC, sync_to_thread=True)
    def openapi() -> JsonObject:
        return document()

    @get("/docs", media_type=MediaType.HTML, opt=PUBLIC, sync_to_thread=True)
    def docs(request: HttpRequest) -> Response[str]:
        path = request.scope["raw_path"].partition(b"?")[0]
        if slashes := len(path) - len(path.rstrip(b"/")):  # the page's links are relative, for a proxy's sake
            return Response("", status_code=308, headers={"location": "../" * slashes + "docs"})
        return Response(page())

    return [openapi, docs]


def _render_reference(document: JsonObject) -> str:
    """One page without scripts, so that it works offline. Litestar's own pages load theirs from a CDN."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["notes"] = _field_notes
    source = (files(__package__) / "reference.html").read_text(encoding="utf-8")
    return environment.from_string(source).render(document)


def _field_notes(field: JsonObject) -> str:
    """A field's description, bounds and default, as sentences."""
    notes = []
    facts = []
    for variant in (field, *field.get("anyOf", ())):
        if "description" in variant:
            notes.append(variant["description"])
        for bound, phrase in BOUND_PHRASES.items():
            if bound in variant and abs(variant[bound]) < INT32_MAX:  # larger ones only say what an integer holds
                facts.append(phrase.format(variant[bound]))
    if field.get("default") not in (None, [], {}):
        facts.append(f"by default {json.dumps(field['default'])}")
    if facts:
        notes.append(f"{', '.join(facts).capitalize()}.")
    return " ".join(notes)
