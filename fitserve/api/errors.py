"""Every failure, as a status and OpenAI's error object."""

import logging
import re
from typing import Protocol

from litestar.exceptions import HTTPException
from msgspec import Struct

from fitserve.chat import ChatError
from fitserve.protocol import errors

log = logging.getLogger("fitserve.api")

RETRY_AFTER_SECONDS = {429: 1, 503: 5}
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
QUOTE_NO_REQUEST = ("context_length_exceeded", "model_unavailable", "queue_full", "request_too_large", "server_busy")
QUOTED = re.compile(r"""(?<!\w)['"](?:.*['"](?!\w)|.*)""", re.DOTALL)  # from the first quote to the last
LONGEST_REASON = 200
KNOWN_ERRORS: tuple[tuple[type[Exception], int, str], ...] = (
    (ChatError, 400, "invalid_request"),
    (errors.BadInputError, 400, "invalid_request"),
    (errors.ContextExceededError, 400, "context_length_exceeded"),
    # Not a 500, which clients retry.
    (errors.PoisonousRequestError, 400, "request_crashes_engine"),
    (errors.UnknownModelError, 404, "model_not_found"),
    (errors.QueueFullError, 429, "queue_full"),
    (errors.UnavailableError, 503, "model_unavailable"),
    (errors.ServeError, 500, "engine_error"),
)


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str


class ErrorShape(Protocol):
    """The JSON in which a dialect says what went wrong."""

    @classmethod
    def of(cls, error: "ApiError") -> object: ...


class ErrorBody(Struct):
    error: ErrorDetail

    @classmethod
    def of(cls, error: "ApiError") -> "ErrorBody":
        return error.body


class ApiError(Exception):
    def __init__(self, message: str, *, status: int = 400, code: str = "invalid_request", param: str | None = None):
        super().__init__(message)
        kind = "server_error" if status >= 500 else ERROR_TYPES.get(status, "invalid_request_error")
        self.status, self.code = status, code
        self.body = ErrorBody(ErrorDetail(message, kind, param, code))
        self.headers: dict[str, str] = {}
        if status in RETRY_AFTER_SECONDS:
            self.headers["retry-after"] = str(RETRY_AFTER_SECONDS[status])
        if status == 401:
            self.headers["www-authenticate"] = "Bearer"

    @property
    def reason(self) -> str:
        """For the log, which holds nothing of a request. That stands in quotes, or after a colon."""
        if self.code in QUOTE_NO_REQUEST:
            return str(self)
        return re.split(r": |\. |\n", QUOTED.sub("[...]", str(self)), maxsplit=1)[0].removesuffix(".")[:LONGEST_REASON]


def as_api_error(error: Exception, request_id: str) -> ApiError:
    if isinstance(error, ApiError):
        return error
    for kind, status, code in KNOWN_ERRORS:
        if isinstance(error, kind):
            refusal = ApiError(str(error), status=status, code=code)
            refusal.__cause__ = error
            return refusal
    if isinstance(error, HTTPException) and error.status_code < 500:
        refusal = ApiError(f"{error.detail}. The routes are listed at /docs.", status=error.status_code)
        refusal.headers.update(error.headers or {})
        return refusal
    fields = {"event": "internal_error", "request_id": request_id}
    log.error("Request %s met a bug in fitserve", request_id, exc_info=error, extra={"fields": fields})
    message = f"fitserve failed on this request. Its log has the details under {request_id}."
    return ApiError(message, status=500, code="internal_error")
