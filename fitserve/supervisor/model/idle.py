"""How long a model stays loaded without a request: as configured, or as a client wishes."""

import math
import time

from fitserve.supervisor.arbiter import Arbiter
from fitserve.supervisor.model.periodic import PeriodicChecks
from fitserve.supervisor.model.worker import ModelWorker
from fitserve.supervisor.record.journal import Journal
from fitserve.supervisor.states import LOADED

IDLE_UNLOAD_ON_DEMAND = 300


class IdleTimer:
    def __init__(self, worker: ModelWorker, journal: Journal, checks: PeriodicChecks, arbiter: Arbiter) -> None:
        self._worker = worker
        self._journal = journal
        self._checks = checks
        self._arbiter = arbiter
        self._wished: float | None = None

    @property
    def limit(self) -> float:
        """The seconds that the model may stay idle, which may be infinite."""
        return self._configured_limit if self._wished is None else self._wished

    @property
    def seconds_left(self) -> float:
        snapshot = self._journal.snapshot
        if snapshot.in_use:
            return self.limit
        idle_for = time.monotonic() - max(snapshot.last_used, self._checks.loaded_at)
        return max(0, self.limit - idle_for)

    @property
    def has_run_out(self) -> bool:
        return not self._journal.snapshot.in_use and self.seconds_left == 0

    def wish(self, seconds: float, *, by_operator: bool) -> bool:
        """Set the limit until the model unloads. Returns False if the configuration keeps the model loaded."""
        spec = self._worker.spec
        if self._configured_limit == math.inf and seconds != math.inf:
            is_told_to_stay = spec.load == "start" or spec.idle_unload == 0
            if is_told_to_stay or not by_operator:
                return False
        if self._journal.snapshot.state in LOADED:
            self._wished = seconds
        return True

    def forget_wish(self) -> None:
        self._wished = None

    @property
    def _configured_limit(self) -> float:
        spec = self._worker.spec
        if spec.idle_unload is None:
            return math.inf if self._arbiter.is_resident(spec.id) else IDLE_UNLOAD_ON_DEMAND
        return spec.idle_unload or math.inf
