"""Declares a route once, for Litestar and for the OpenAPI document."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from litestar import Request, post, route
from litestar.handlers import HTTPRouteHandler
from litestar.types import ASGIApp, Receive, Scope, Send
from msgspec import Struct

from fitserve.api.access import NO_KEY_NEEDED
from fitserve.api.errors import ErrorBody, ErrorShape
from fitserve.api.exchange import Exchange
from fitserve.api.wire.unsupported import Unsupported

T = TypeVar("T")

CONTRACT = "contract"  # its key in a route's `opt`


class Contract(Struct, frozen=True, kw_only=True):
    name: str
    summary: str
    response: type
    request: type | None = None
    events: type | None = None  # what `stream` turns the response into
    unsupported: Mapping[str, Unsupported] = {}
    error: type[ErrorShape] = ErrorBody


def model_route(
    path: str,
    request: type[T],
    response: type,
    *,
    events: type | None = None,
    unsupported: Mapping[str, Unsupported] | None = None,
    error: type[ErrorShape] = ErrorBody,
) -> Callable[[Callable[[T, Exchange], Awaitable[object]]], HTTPRouteHandler]:
    """A POST that runs as an `Exchange`, because Litestar's own handlers carry on after their client has left."""
    kind, refused = request, unsupported or {}

    def declare(answer: Callable[[T, Exchange], Awaitable[object]]) -> HTTPRouteHandler:
        async def handler(request: Request[Any, Any, Any]) -> ASGIApp:
            async def respond(scope: Scope, receive: Receive, send: Send) -> None:
                await Exchange(request, path, send, error).run(kind, refused, answer)

            return respond

        name, summary = answer.__name__, answer.__doc__ or ""
        contract = Contract(
            name=name, summary=summary, request=kind, response=response, events=events, unsupported=refused, error=error
        )
        return post(path, opt={CONTRACT: contract})(handler)

    return declare


def plain_route(
    path: str, response: type, *, needs_key: bool = True
) -> Callable[[Callable[..., Awaitable[object]]], HTTPRouteHandler]:
    def declare(answer: Callable[..., Awaitable[object]]) -> HTTPRouteHandler:
        contract = Contract(name=answer.__name__, summary=answer.__doc__ or "", response=response)
        return route(path, http_method=["GET", "HEAD"], opt={CONTRACT: contract, NO_KEY_NEEDED: not needs_key})(answer)

    return declare
