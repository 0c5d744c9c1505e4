"""The API's own description. It holds nothing about this server, so it needs no key."""

from collections.abc import Sequence
from functools import cache

from litestar import MediaType, get
from litestar.handlers import HTTPRouteHandler

from fitserve.api.access import NO_KEY_NEEDED
from fitserve.api.reference.openapi import Json, openapi_document
from fitserve.api.reference.page import reference_page


def routes_describing(routes: Sequence[HTTPRouteHandler]) -> list[HTTPRouteHandler]:
    """Both are made at first use, to keep start-up short."""
    document = cache(lambda: openapi_document(routes))
    page = cache(lambda: reference_page(document()))

    @get("/openapi.json", opt={NO_KEY_NEEDED: True}, sync_to_thread=True)
    def openapi() -> Json:
        return document()

    @get("/docs", media_type=MediaType.HTML, opt={NO_KEY_NEEDED: True}, sync_to_thread=True)
    def docs() -> str:
        return page()

    return [openapi, docs]
