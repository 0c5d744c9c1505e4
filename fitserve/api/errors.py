"""Turns every failure into an HTTP status and OpenAI's error object."""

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
# Each exception's status and code. The first row that matches counts.
KNOWN_ERRORS: tuple[tuple[type[Exception], int, str], ...] = (
    (ChatError, 400, "invalid_request"),
    (errors.BadInputError, 400, "invalid_request"),
    (errors.ContextExceededError, 400, "context_length_exceeded"),
    (errors.PoisonousRequestError, 400, "request_crashes_engine"),  # not a 500, which clients retry
    (errors.UnknownModelError, 404, "model_not_found"),
    (errors.QueueFullError, 429, "queue_full"),
    (errors.UnavailableError, 503, "model_unavailable"),
    (errors.ServeError, 500, "engine_error"),
)

# The messages with these codes never quote a request, so the log can have them whole.
CODES_SAFE_TO_LOG = ("context_length_exceeded", "model_unavailable", "queue_full", "request_too_large", "server_busy")
QUOTED_TEXT = re.compile(r"""(?<!\w)['"](?:.*['"](?!\w)|.*)""", re.DOTALL)  # from the first quote to the last
END_OF_CLAUSE = re.compile(r": |\. |\n")
MAX_REASON_LENGTH = 200


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str


class ErrorShape(Protocol):
    """The JSON in which a dialect reports an error."""

    @classmethod
    def of(cls, error: "ApiError") -> object: ...


class ErrorBody(Struct):
    error: ErrorDetail

    @classmethod
    def of(cls, error: "ApiError") -> "ErrorBody":
        return error.body


class ApiError(Exception):
    """An error whose message is written for the client."""

    def __init__(self, message: str, *, status: int = 400, code: str = "invalid_request", param: str | None = None):
        super().__init__(message)
        self.status = status
        self.code = code
        error_type = "server_error" if status >= 500 else ERROR_TYPES.get(status, "invalid_request_error")
        self.body = ErrorBody(ErrorDetail(message, error_type, param, code))
        self.headers: dict[str, str] = {}
        if status in RETRY_AFTER_SECONDS:
            self.headers["retry-after"] = str(RETRY_AFTER_SECONDS[status])
        if status == 401:
            self.headers["www-authenticate"] = "Bearer"

    @property
    def reason(self) -> str:
        """The message for the log, without the request's own text, which stands in quotes or after a colon."""
        if self.code in CODES_SAFE_TO_LOG:
            return str(self)
        without_quotes = QUOTED_TEXT.sub("[...]", str(self))
        first_clause = END_OF_CLAUSE.split(without_quotes, maxsplit=1)[0]
        return first_clause.removesuffix(".")[:MAX_REASON_LENGTH]


def as_api_error(error: Exception, request_id: str) -> ApiError:
    """What the client is told of any exception. An unknown one is logged as a bug, and its details are not sent."""
    if isinstance(error, ApiError):
        return error
    for error_class, status, code in KNOWN_ERRORS:
        if isinstance(error, error_class):
            api_error = ApiError(str(error), status=status, code=code)
            api_error.__cause__ = error
            return api_error
    if isinstance(error, HTTPException) and error.status_code < 500:
        api_error = ApiError(f"{error.detail}. The routes are listed at /docs.", status=error.status_code)
        api_error.headers.update(error.headers or {})
        return api_error
    fields = {"event": "internal_error", "request_id": request_id}
    log.error("Request %s met a bug in fitserve", request_id, exc_info=error, extra={"fields": fields})
    message = f"fitserve failed on this request. Its log has the details under {request_id}."
    return ApiError(message, status=500, code="internal_error")
