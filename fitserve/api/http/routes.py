"""Describes a route once, for Litestar, the OpenAPI document and the manual.

There are three decorators: `get_route` here, `model_route` in `request.py`, and `admin_route` in `api/admin.py`.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence

from litestar import route
from litestar.handlers import HTTPRouteHandler
from msgspec import Struct

from fitserve.api.errors import ErrorBody, ErrorShape
from fitserve.api.http.access import Access
from fitserve.api.http.body import Unsupported
from fitserve.api.http.events import SERVER_SENT_EVENTS


class RouteSpec(Struct, frozen=True, kw_only=True):
    path: str
    other_paths: Sequence[str] = ()
    name: str
    summary: str
    access: Access = Access.API_KEY
    request: type | None = None  # the body of a POST
    uploads: Sequence[str] = ()  # its fields that are files, which make it a multipart form and not JSON
    response: type
    events: type | None = None  # what `stream` turns the response into
    media_type: str = SERVER_SENT_EVENTS  # of those
    unsupported: Mapping[str, Unsupported] = {}
    error: type[ErrorShape] = ErrorBody

    def handled_by(self, handler: Callable[..., Awaitable[object]]) -> HTTPRouteHandler:
        return route(
            [self.path, *self.other_paths],
            http_method=["POST"] if self.request else ["GET", "HEAD"],
            opt={"spec": self, "access": self.access, "error": self.error},
        )(handler)


def spec_of(handler: HTTPRouteHandler) -> RouteSpec:
    spec: RouteSpec = handler.opt["spec"]
    return spec


def get_route(
    path: str,
    response: type,
    *,
    access: Access = Access.API_KEY,
    error: type[ErrorShape] = ErrorBody,
    also: Sequence[str] = (),
) -> Callable[[Callable[..., Awaitable[object]]], HTTPRouteHandler]:
    """Declare a GET. The function is an ordinary Litestar handler, and its docstring describes the route."""

    def declare(handler: Callable[..., Awaitable[object]]) -> HTTPRouteHandler:
        spec = RouteSpec(
            path=path,
            other_paths=also,
            name=handler.__name__,
            summary=handler.__doc__ or "",
            access=access,
            response=response,
            error=error,
        )
        return spec.handled_by(handler)

    return declare
