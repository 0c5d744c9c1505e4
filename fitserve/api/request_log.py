"""The one place where a finished request is counted and logged, so that the two agree."""

from msgspec import Struct
from msgspec.structs import asdict

from fitserve.api.errors import log
from fitserve.api.metrics.traffic import Traffic

LINE = (
    "%(route)s %(status)d %(model)s: %(prompt_tokens)d tokens in (%(cached_tokens)d cached), "
    "%(completion_tokens)d out, %(seconds).2f s, request %(request_id)s"
)
WHY = "; %(error)s: %(reason)s"


class Finished(Struct, frozen=True, kw_only=True):
    request_id: str
    route: str
    model: str
    status: int
    error: str | None  # the code
    reason: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0

    def record(self, traffic: Traffic) -> None:
        traffic.count_request(self.model, self.route, self.status)
        fields = {"event": "request", **asdict(self)}
        log.info(LINE + WHY if self.error else LINE, fields, extra={"fields": fields})
