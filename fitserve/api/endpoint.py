"""Declares a route once, for Litestar and for the OpenAPI document."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

from litestar import Request, Response, post, route
from litestar.handlers import HTTPRouteHandler
from litestar.types import ASGIApp, Receive, Scope, Send
from msgspec import Struct

from fitserve.api.access import ADMIN_MAY_READ, NO_KEY_NEEDED, STEERS
from fitserve.api.action import Action
from fitserve.api.errors import ErrorBody, ErrorShape
from fitserve.api.exchange import Exchange
from fitserve.api.wire.unsupported import ELSEWHERE, Unsupported

T = TypeVar("T")

CONTRACT = "contract"  # its key in a route's `opt`


class Contract(Struct, frozen=True, kw_only=True):
    path: str
    other_paths: Sequence[str] = ()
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
    also: Sequence[str] = (),
) -> Callable[[Callable[[T, Exchange], Awaitable[object]]], HTTPRouteHandler]:
    """A POST that runs as an `Exchange`, because Litestar's own handlers carry on after their client has left."""
    kind = request
    taken = ELSEWHERE.keys() & getattr(kind, "__struct_fields__", ())
    refused = {name: field for name, field in (unsupported or {}).items() if name not in taken}

    def declare(answer: Callable[[T, Exchange], Awaitable[object]]) -> HTTPRouteHandler:
        async def handler(request: Request[Any, Any, Any]) -> ASGIApp:
            async def respond(scope: Scope, receive: Receive, send: Send) -> None:
                await Exchange(request, path, send, error).run(kind, refused, answer)

            return respond

        contract = Contract(
            path=path,
            other_paths=also,
            name=answer.__name__,
            summary=answer.__doc__ or "",
            request=kind,
            response=response,
            events=events,
            unsupported=refused,
            error=error,
        )
        return post([path, *also], opt={CONTRACT: contract})(handler)

    return declare


def steering_route(
    path: str, request: type[T], response: type
) -> Callable[[Callable[[T, Action], Awaitable[object]]], HTTPRouteHandler]:
    """A POST that only an operator may send."""
    kind = request

    def declare(act: Callable[[T, Action], Awaitable[object]]) -> HTTPRouteHandler:
        async def handler(request: Request[Any, Any, Any]) -> Response[object]:
            return await Action(request, path).run(kind, act)

        contract = Contract(path=path, name=act.__name__, summary=act.__doc__ or "", request=kind, response=response)
        return post(path, opt={CONTRACT: contract, STEERS: True})(handler)

    return declare


def plain_route(
    path: str, response: type, *, needs_key: bool = True, admin_may_read: bool = False, also: Sequence[str] = ()
) -> Callable[[Callable[..., Awaitable[object]]], HTTPRouteHandler]:
    def declare(answer: Callable[..., Awaitable[object]]) -> HTTPRouteHandler:
        name, summary = answer.__name__, answer.__doc__ or ""
        contract = Contract(path=path, other_paths=also, name=name, summary=summary, response=response)
        options = {CONTRACT: contract, NO_KEY_NEEDED: not needs_key, ADMIN_MAY_READ: admin_may_read}
        return route([path, *also], http_method=["GET", "HEAD"], opt=options)(answer)

    return declare
