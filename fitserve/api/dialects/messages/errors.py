"""Anthropic's error object."""

from typing import Self

from msgspec import Struct

from fitserve.api.errors import ApiError
from fitserve.protocol.errors import ContextExceededError

TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class MessagesErrorDetail(Struct):
    type: str
    message: str


class MessagesError(Struct, tag="error"):
    error: MessagesErrorDetail

    @classmethod
    def of(cls, error: ApiError) -> Self:
        kind, message = (
            TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error"),
            str(error),
        )
        if isinstance(cause := error.__cause__, ContextExceededError):
            # Claude Code compacts on these words, and by the difference. A full context leaves no room to answer.
            tokens = max(cause.tokens, cause.context + 1)
            message = f"prompt is too long: {tokens} tokens > {cause.context} maximum. {message}"
        return cls(MessagesErrorDetail(kind, message))
