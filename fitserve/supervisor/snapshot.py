"""All that is known of one model at one moment. Only its own task makes a new one, and everyone else reads them."""

from collections.abc import Iterable, Mapping

from msgspec import Struct, field
from msgspec.structs import replace

from fitserve.fit.attempt import Attempt, Fallback, Regression
from fitserve.fit.budget import Limits
from fitserve.fit.causes import Cause
from fitserve.fit.learned_limits import LearnedLimits
from fitserve.fit.memory import Hardware, Memory
from fitserve.fit.plan import Plan
from fitserve.fit.planner.speed import Speed
from fitserve.fit.settings import Settings
from fitserve.fit.sharing import Claim
from fitserve.protocol.messages import ModelInfo, Stamp
from fitserve.protocol.status import Happening
from fitserve.supervisor.states import LOADED, State


class WorkerFacts(Struct, frozen=True, kw_only=True):
    """What the latest worker found."""

    pid: int | None = None  # while it lives
    engine: str = ""
    info: ModelInfo | None = None
    fingerprint: str = ""
    stamps: dict[str, Stamp | None] = {}  # of the files that it opened
    warnings: tuple[str, ...] = ()  # about the engine and the GPUs that it cannot use
    hardware: Hardware | None = None
    read_at: dict[str, float] = {}  # when each device last said what is free, on the monotonic clock
    ours_when_surveyed: dict[str, int] = {}  # what all of this server's models held then


class Fit(Struct, frozen=True, kw_only=True):
    """The latest successful load, which is what a failed refit goes back to."""

    plan: Plan
    actual: Memory
    learned: LearnedLimits
    fallbacks: tuple[Fallback, ...]  # those that failures caused and nothing has undone
    degraded: bool
    limits: Limits  # under which it was planned
    warnings: tuple[str, ...] = ()  # about what makes it slow
    usual_context: int | None = None  # set while the context is longer than that for some request's sake
    speed: Speed | None = None  # as predicted


class Totals(Struct, frozen=True, kw_only=True):
    loads: Mapping[str, int] = field(default_factory=lambda: {"loaded": 0, "failed": 0})
    load_seconds: tuple[float, ...] = ()
    fallbacks: Mapping[tuple[Cause, str], int] = {}
    last_fallback: float | None = None
    refits: Mapping[str, int] = field(default_factory=lambda: {"comeback": 0, "longer_prompt": 0, "limit": 0})
    worker_restarts: int = 0
    evictions: int = 0

    def plus(self, total: str, keys: Iterable[object] | None = None) -> "Totals":
        """One more in that total, or under each of its keys."""
        if keys is None:
            return replace(self, **{total: getattr(self, total) + 1})
        counts = dict(getattr(self, total))
        for key in keys:
            counts[key] = counts.get(key, 0) + 1
        return replace(self, **{total: counts})


class Snapshot(Struct, frozen=True, kw_only=True):
    state: State = State.UNLOADED
    since: float = 0.0  # like `last_used`, on the monotonic clock
    error: str | None = None  # why it has failed
    withheld_at_failure: dict[str, int] = {}
    admits: bool = False  # whether a new request may use it at once
    in_use: bool = False
    last_used: float = 0.0
    worker: WorkerFacts = field(default_factory=WorkerFacts)
    claim: Claim | None = None
    requested: Settings | None = None  # named settings as named, automatic ones as first planned
    fit: Fit | None = None
    attempts: tuple[Attempt, ...] = ()
    happenings: tuple[Happening, ...] = ()
    regressions: tuple[Regression, ...] = ()
    totals: Totals = field(default_factory=Totals)

    @property
    def context(self) -> int:
        return self.fit.plan.settings.context if self.fit else 0

    @property
    def memory(self) -> Memory:
        return self.fit.actual if self.fit and self.state in LOADED else ()

    @property
    def withheld(self) -> dict[str, int]:
        """What each device reports as free but refused, where that explains the model's settings or its failure."""
        if self.fit and self.state in LOADED:
            return self.fit.learned.corrections.withheld
        return self.withheld_at_failure if self.state is State.FAILED else {}

    @property
    def degraded(self) -> bool:
        return self.fit is not None and self.fit.degraded and self.state in LOADED

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.worker.warnings + (self.fit.warnings if self.fit and self.state in LOADED else ())

    @property
    def why_context_is_short(self) -> str:
        """A sentence to add to a refusal, or nothing."""
        if not self.fit or not self.requested:
            return ""
        plan, causes = self.fit.plan, [each.cause for each in self.fit.fallbacks if each.setting == "context"]
        limit = plan.budget.binding_limit(plan.settings.devices)
        if limit and not causes and plan.wanted.context > self.context:
            return f" The context was lowered from {plan.wanted.context} tokens to stay within {limit}."
        if self.requested.context <= self.context:
            return ""
        why = f"after a failure ({causes[-1]})" if causes else "to fit"
        return f" A fallback lowered the context from {self.requested.context} tokens {why}."
