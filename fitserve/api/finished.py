"""What is counted, logged and traced of a request once it has ended."""

from msgspec import Struct
from msgspec.structs import asdict

from fitserve.api.errors import log
from fitserve.api.metrics import RequestMetrics

LOG_LINE = (
    "%(route)s %(status)d %(model)s: %(prompt_tokens)d tokens in (%(cached_tokens)d cached), "
    "%(completion_tokens)d out, %(seconds).2f s, request %(request_id)s"
)
LOG_KEY_NAME = ", key %(key_name)s"
LOG_ERROR = "; %(error)s: %(reason)s"


class FinishedRequest(Struct, frozen=True, kw_only=True):
    request_id: str
    route: str
    model: str
    status: int
    error: str | None  # the code
    reason: str | None = None
    key_name: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0

    def record(self, metrics: RequestMetrics) -> None:
        """Count it and log it in one place, so that the metrics and the log agree."""
        metrics.count_request(self.model, self.route, self.status, self.key_name or "")
        fields = {"event": "request", **asdict(self)}
        line = LOG_LINE + (LOG_KEY_NAME if self.key_name else "") + (LOG_ERROR if self.error else "")
        log.info(line, fields, extra={"fields": fields})
