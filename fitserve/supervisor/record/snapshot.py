"""All that is known of one model at one moment. Only its own task makes a new one, and everyone else reads them."""

from collections.abc import Mapping
from typing import get_args

from msgspec import Struct, field

from fitserve.fit.attempt import Attempt, Fallback, Regression
from fitserve.fit.budget import Limits
from fitserve.fit.causes import Cause
from fitserve.fit.learned_limits import LearnedLimits
from fitserve.fit.memory import Memory
from fitserve.fit.plan import Plan, Proposal
from fitserve.fit.planner.speed import Speed
from fitserve.fit.settings import Settings
from fitserve.planning.surveyor import WorkerFacts
from fitserve.protocol.status import Happening, RefitReason
from fitserve.supervisor.ledger import Scope
from fitserve.supervisor.states import LOADED, State


class LastLoad(Struct, frozen=True, kw_only=True):
    """The latest successful load, which is what a failed refit goes back to."""

    plan: Plan
    reference: Settings  # the snapshot's when it loaded, which may since have moved on to the next load's
    scope: Scope  # under which the ledger has it
    actual: Memory
    learned: LearnedLimits
    fallbacks: tuple[Fallback, ...]  # those that failures caused and nothing has undone
    degraded: bool
    outlook: tuple[str, ...] = ()  # if it is degraded: what happens next, and what would help
    limits: Limits  # under which it was planned
    warnings: tuple[str, ...] = ()  # about what makes it slow
    usual_context: int | None = None  # set while the context is longer than that for some request's sake
    speed: Speed | None = None  # as predicted

    @property
    def proposal(self) -> Proposal:
        return Proposal(plan=self.plan, learned=self.learned, limits=self.limits, usual_context=self.usual_context)


class Totals(Struct, frozen=True, kw_only=True):
    """Counts since the server started."""

    loads: Mapping[str, int] = field(default_factory=lambda: {"loaded": 0, "failed": 0})
    load_seconds: tuple[float, ...] = ()
    fallbacks: Mapping[tuple[Cause, str], int] = {}
    last_fallback: float | None = None
    refits: Mapping[str, int] = field(default_factory=lambda: dict.fromkeys(get_args(RefitReason), 0))
    worker_restarts: int = 0
    evictions: int = 0


class Snapshot(Struct, frozen=True, kw_only=True):
    state: State = State.UNLOADED
    since: float = 0.0  # like `last_used`, on the monotonic clock
    error: str | None = None  # why it has failed
    failed_on_demand: bool = False  # in a load for a request or an operator
    withheld_at_failure: dict[str, int] = {}
    in_use: bool = False
    last_used: float = 0.0
    worker: WorkerFacts = field(default_factory=WorkerFacts)
    reference: Settings | None = None  # named settings as named, automatic ones as first planned
    load: LastLoad | None = None
    attempts: tuple[Attempt, ...] = ()
    happenings: tuple[Happening, ...] = ()
    regressions: tuple[Regression, ...] = ()
    totals: Totals = field(default_factory=Totals)

    @property
    def context(self) -> int:
        return self.load.plan.settings.context if self.load else 0

    @property
    def promised_context(self) -> int:
        return self.load.plan.promised_context if self.load else 0

    @property
    def slots(self) -> int:
        return self.load.plan.settings.parallel if self.load else 1

    @property
    def memory(self) -> Memory:
        return self.load.actual if self.load and self.state in LOADED else ()

    @property
    def withheld(self) -> dict[str, int]:
        """What each device reports as free but refused, where that explains the model's settings or its failure."""
        if self.load and self.state in LOADED:
            return self.load.learned.corrections.withheld
        return self.withheld_at_failure if self.state is State.FAILED else {}

    @property
    def gave_room(self) -> bool:
        """Whether its latest refit was to give a newcomer memory."""
        return bool(self.happenings) and self.happenings[-1].kind == "newcomer"

    @property
    def degraded(self) -> bool:
        return self.load is not None and self.load.degraded and self.state in LOADED

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.worker.warnings + (self.load.warnings if self.load and self.state in LOADED else ())

    def context_against(self, tokens: int) -> tuple[int, str]:
        """The context to name in refusing so many tokens, and a sentence on why it is short, or nothing."""
        if self.context < self.promised_context and tokens < self.promised_context:
            return self.context, f" It could not grow to {self.promised_context} tokens; the server's log says why."
        return self.promised_context, self._why_promise_is_short()

    def _why_promise_is_short(self) -> str:
        if not self.load or not self.reference:
            return ""
        plan = self.load.plan
        causes = [fallback.cause for fallback in self.load.fallbacks if fallback.setting == "context"]
        limit = plan.budget.binding_limit(plan.settings.devices)
        if limit and not causes and plan.wanted.context > self.promised_context:
            return f" The context was lowered from {plan.wanted.context} tokens to stay within {limit}."
        if self.reference.context <= self.promised_context:
            return ""
        why = f"after a failure ({causes[-1]})" if causes else "to fit"
        return f" A fallback lowered the context from {self.reference.context} tokens {why}."
