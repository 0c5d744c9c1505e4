"""One steering request, from its body to its log line."""

import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from litestar import Request, Response

from fitserve.api import limits
from fitserve.api.body import decode_body, decoded_size, read_body
from fitserve.api.errors import ApiError, ErrorBody, as_api_error, log
from fitserve.api.exchange import new_request_id
from fitserve.api.service import service_of
from fitserve.protocol.errors import UnknownModelError

T = TypeVar("T")


class Action:
    """It takes no share of the limits on traffic, so a full server can be steered. It outlasts its client."""

    def __init__(self, request: Request[Any, Any, Any], route: str) -> None:
        self.service = service_of(request)
        self.models = self.service.models
        self.subject = ""  # for the log: ids and amounts, never the request's own text
        self._request = request
        self._name = route.rpartition("/")[2]
        self._id = new_request_id()
        self._started = time.monotonic()

    def is_about_model(self, name: str) -> None:
        self.subject = self.service.model_label(name)

    async def run(self, kind: type[T], act: Callable[[T, "Action"], Awaitable[object]]) -> Response[object]:
        headers = {"x-request-id": self._id}
        try:
            result = await act(await self._read(kind), self)
        except Exception as cause:
            if isinstance(cause, UnknownModelError):
                self.subject = ""
            error = as_api_error(cause, self._id)
            self._record(error.status, error.code)
            return Response(ErrorBody.of(error), status_code=error.status, headers=headers | error.headers)
        self._record(200, None)
        return Response(result, status_code=200, headers=headers)

    async def _read(self, kind: type[T]) -> T:
        body = await read_body(self._request, None, limits.STEERING_BYTES)
        if body is None:
            raise ApiError("The body ended early. Send all of it.")
        decoded_size(body)
        return decode_body(body, kind, {})

    def _record(self, status: int, code: str | None) -> None:
        by = "admin key" if self.service.options.admin_key else "local"
        seconds = round(time.monotonic() - self._started, 3)
        fields = {
            "event": "steering",
            "request_id": self._id,
            "action": self._name,
            "subject": self.subject,
            "by": by,
            "status": status,
            "error": code,
            "seconds": seconds,
        }
        outcome = f"failed with {status} {code}" if code else f"done in {seconds:.2f} s"
        what = f"{self._name} {self.subject}".rstrip()
        log.info("steering (%s): %s, %s", by, what, outcome, extra={"fields": fields})
