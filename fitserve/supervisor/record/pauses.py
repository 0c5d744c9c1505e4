"""Predict and time how long each refit holds a model's answers up."""

import time
from collections import deque

from fitserve.fit.planner.speed import Speedometer
from fitserve.fit.settings import Settings
from fitserve.protocol.status import Pause, RefitReason
from fitserve.supervisor.record.log import ModelLog
from fitserve.supervisor.record.snapshot import LastLoad

KEPT_PAUSES = 50
COPIED_BYTES_A_SECOND = 1e9  # from the KV cache to the host and back


def expected_pause(last: LastLoad, load_seconds: float, settings: Settings, tokens: int, meter: Speedometer) -> float:
    """A load like the last one, and then the time to restore an answer of so many tokens, or to read it again."""
    before = last.plan.settings
    state_bytes = sum(usage.cache for usage in last.plan.memory) * tokens / before.context
    if settings.kv_type == before.kv_type and state_bytes <= min(before.prompt_cache, settings.prompt_cache):
        return load_seconds + state_bytes / COPIED_BYTES_A_SECOND
    return load_seconds + (meter.prefill_seconds(settings, tokens) or 0)


class Pauses:
    def __init__(self, log: ModelLog) -> None:
        self.latest: deque[Pause] = deque(maxlen=KEPT_PAUSES)
        self._log = log
        self._open: tuple[RefitReason, float] | None = None

    def begin(self, reason: RefitReason, since: float) -> None:
        """`since` is when planning began, on the monotonic clock: the worker does not decode while it plans."""
        self.end()
        self._open = reason, since

    def end(self) -> None:
        if self._open:
            reason, since = self._open
            self._open = None
            self.latest.append(Pause(time.time(), reason, round(time.monotonic() - since, 3)))
            self._log.paused(self.latest[-1])
