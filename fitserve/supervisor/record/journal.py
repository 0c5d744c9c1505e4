"""Record what happens to a model: as its next snapshot, in the log and in the ledger. Only its own task does so."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from fitserve.fit.attempt import Attempt, Fallback, Regression
from fitserve.fit.causes import Failure
from fitserve.fit.learned_limits import Backoff, LearnedLimits
from fitserve.fit.memory import Host, Memory
from fitserve.fit.plan import Plan, Proposal, slow_paths
from fitserve.fit.planner.reasons import differences, transition
from fitserve.fit.planner.speed import Speedometer
from fitserve.fit.recovery.fallbacks import in_force, named_losses, reference_settings
from fitserve.fit.recovery.outlook import growth_outlook, outlook
from fitserve.fit.settings import Settings
from fitserve.hardware.host import under_pressure
from fitserve.planning.session import PlanningSession
from fitserve.protocol.status import Happening, RefitReason
from fitserve.supervisor.ledger import Baseline, Inheritance, Ledger, Scope
from fitserve.supervisor.record.log import ModelLog
from fitserve.supervisor.record.pauses import expected_pause
from fitserve.supervisor.record.snapshot import LastLoad, Snapshot

K = TypeVar("K")

KEPT_ATTEMPTS = KEPT_HAPPENINGS = 50
KEPT_LOAD_TIMES = 1000
NOTABLE_MEMORY_CHANGE = 0.05


class Journal:
    def __init__(self, session: PlanningSession, ledger: Ledger, publish: Callable[[Snapshot], None]) -> None:
        """It only reads what the session has found, and never calls its worker."""
        self.snapshot = Snapshot()
        self.log = ModelLog(session.spec.id)
        self._session = session
        self._ledger = ledger
        self._publish = publish
        self._row: int | None = None  # the latest attempt's, in the ledger
        self._attempt_began = 0.0
        self._fallbacks_for_next_attempt: tuple[Fallback, ...] = ()
        self._noted_host_use = 0
        self._noted_pressure = False

    @property
    def last_load(self) -> LastLoad:
        assert self.snapshot.load, "it has been loaded"
        return self.snapshot.load

    @property
    def is_loading(self) -> bool:
        return bool(self.snapshot.attempts) and self.snapshot.attempts[-1].outcome == "loading"

    def update(self, **changes: Any) -> None:
        """Publish a snapshot with these changes, and with what the worker has found since the last one."""
        old_warnings = _warnings(self.snapshot)
        self.snapshot = replace(self.snapshot, worker=self._session.facts, **changes)
        self._publish(self.snapshot)
        self.log.slow_paths(warning for warning in _warnings(self.snapshot) if warning not in old_warnings)

    # Plans

    def first_planned(
        self, plan: Plan, reference: Settings, losses: tuple[Fallback, ...], inherited: tuple[Fallback, ...]
    ) -> None:
        """`losses` are the named settings that did not fit, and `inherited` what the ledger's lessons cost."""
        self.update(reference=reference)
        counted = self.snapshot.totals.fallbacks  # after a swap, a model inherits what this very server has counted
        uncounted = tuple(fallback for fallback in inherited if (fallback.cause, fallback.setting) not in counted)
        self._count_fallbacks(losses + uncounted)
        self._fallbacks_for_next_attempt = losses
        self.log.planned(plan, losses, self._speedometer)
        self.log.inherited(inherited)

    def fell_back(self, failure: Failure, before: Settings, after: Settings, fallbacks: tuple[Fallback, ...]) -> None:
        self._count_fallbacks(fallbacks)
        self._fallbacks_for_next_attempt += fallbacks
        self.log.fell_back(failure, before, after, fallbacks, self._speedometer)

    def regressed(self, regressions: tuple[Regression, ...], before: Settings, now: Settings) -> None:
        self.update(regressions=regressions)
        self.log.regressed(regressions, before, now)

    # Attempts

    async def begin_attempt(
        self, plan: Plan, scope: Scope, learned: LearnedLimits, fallbacks: tuple[Fallback, ...]
    ) -> None:
        """Returns once the ledger has it. If the server is killed now, the next start goes on from `learned`."""
        attempt = Attempt(
            started=time.time(),
            outcome="loading",
            settings=plan.settings,
            predicted=plan.memory,
            pages_from_disk=plan.pages_from_disk,
            fallbacks=self._fallbacks_for_next_attempt,
        )
        self._fallbacks_for_next_attempt = ()
        await self.close_attempt()
        self._add(attempt)
        self._row = await self._ledger.in_order(lambda: self._ledger.begin(scope, attempt, learned, fallbacks))
        self._attempt_began = time.monotonic()

    async def loaded(self, proposal: Proposal, scope: Scope, actual: Memory, fallbacks: tuple[Fallback, ...]) -> None:
        seconds = time.monotonic() - self._attempt_began
        attempt = replace(self.snapshot.attempts[-1], outcome="loaded", actual=actual, seconds=seconds)
        load = self._last_load_of(proposal, scope, actual, fallbacks)
        old_outlook = self.snapshot.load.outlook if self.snapshot.load else ()
        totals = self.snapshot.totals
        totals = replace(
            totals,
            loads=_counted(totals.loads, ["loaded"]),
            load_seconds=(*totals.load_seconds, seconds)[-KEPT_LOAD_TIMES:],
        )
        self._session.speeds.start_measuring(self._session.facts)
        self.update(load=load, attempts=(*self.snapshot.attempts[:-1], attempt), totals=totals)
        self.log.loaded(attempt)
        if load.outlook and (attempt.fallbacks or load.outlook != old_outlook):
            self.log.outlook(load.outlook)
        self._noted_host_use, self._noted_pressure = 0, False
        await self._ledger.in_order(lambda: self._ledger.serving(self._row, attempt, load.learned, load.fallbacks))

    async def load_failed(self, failure: Failure) -> None:
        seconds = time.monotonic() - self._attempt_began
        attempt = replace(self.snapshot.attempts[-1], outcome="failed", failure=failure, seconds=seconds)
        totals = replace(self.snapshot.totals, loads=_counted(self.snapshot.totals.loads, ["failed"]))
        self.update(attempts=(*self.snapshot.attempts[:-1], attempt), totals=totals)
        await self._end_row(attempt)

    async def crashed(self, failure: Failure) -> Attempt:
        loaded = self.snapshot.attempts[-1]
        attempt = replace(loaded, outcome="crashed", failure=failure, started=time.time(), seconds=0, fallbacks=())
        self._add(attempt)
        await self._end_row(attempt)
        return attempt

    async def close_attempt(self) -> None:
        """The load in force has ended without a failure."""
        attempts = self.snapshot.attempts
        if attempts and attempts[-1].outcome == "loaded":
            await self._end_row(attempts[-1])

    def worker_restarted(self) -> None:
        self._update_totals(worker_restarts=self.snapshot.totals.worker_restarts + 1)

    # Choices

    def refitting(self, settings: Settings, reason: RefitReason, why: str, tokens: int) -> None:
        """`tokens` is the length of the longest answer that waits for the refit."""
        changes = differences(self.last_load.plan.settings, settings, ["prompt_cache"])
        described = ", ".join(transition(*change) for change in changes) or "the layers move between the GPUs"
        if tokens:
            load_seconds = self.snapshot.totals.load_seconds[-1]
            pause = expected_pause(self.last_load, load_seconds, settings, tokens, self._speedometer)
            described += f"; answers pause for about {max(1, pause):.0f} s"
        self._update_totals(refits=_counted(self.snapshot.totals.refits, [reason]))
        self._happened(Happening(time.time(), reason, f"{why}: {described}"))

    def keep_load(self, proposal: Proposal, scope: Scope, fallbacks: tuple[Fallback, ...]) -> None:
        """Under new limits, the plan came to the settings that are loaded already."""
        last = self.last_load
        plan = replace(proposal.plan, settings=last.plan.settings, memory=last.plan.memory)
        self.update(load=self._last_load_of(replace(proposal, plan=plan), scope, last.actual, fallbacks))

    def count_retrial(self, retrials: Backoff) -> None:
        last = self.last_load
        self.update(load=replace(last, learned=replace(last.learned, retrials=retrials)))

    async def drop_lessons(self) -> None:
        """No lesson bears on the load in force, so its settings become the reference, as at a first start."""
        old, attempt = self.last_load, self.snapshot.attempts[-1]
        load = replace(old, learned=old.learned.forgotten(), fallbacks=(), degraded=self._falls_short(old.plan))
        if not load.usual_context:
            load = replace(load, reference=reference_settings(load.plan, self._session.spec.requested))
        self.update(load=self._with_outlook(load), reference=load.reference)
        await self._ledger.in_order(lambda: self._ledger.serving(self._row, attempt, load.learned, ()))

    def unloading(self, why: str) -> None:
        self._happened(Happening(time.time(), "unloaded", why))

    def evicted(self, why: str) -> None:
        self._update_totals(evictions=self.snapshot.totals.evictions + 1)
        self._happened(Happening(time.time(), "evicted", why))

    # The rest of the ledger

    async def inheritance(self, scope: Scope) -> Inheritance | None:
        return await self._ledger.in_order(lambda: self._ledger.inherit(scope))

    async def baseline(self, scope: Scope, settings: Settings) -> Baseline | None:
        return await self._ledger.in_order(lambda: self._ledger.baseline(scope, settings))

    async def set_baseline(self, scope: Scope, plan: Plan) -> None:
        await self._ledger.in_order(lambda: self._ledger.set_baseline(scope, plan.settings, plan.memory))

    async def forget_ledger_rows(self) -> None:
        self._row = None  # its number may be given to another model's attempt
        await self._ledger.in_order(lambda: self._ledger.forget(self._session.spec.id))

    def note_host_memory(self, host: Host) -> None:
        """So that the next start can tell whether a kill of the whole server was for memory."""
        used, pressure, row = host.total - host.free, under_pressure(host), self._row
        has_moved = abs(used - self._noted_host_use) > NOTABLE_MEMORY_CHANGE * host.total
        if has_moved or pressure != self._noted_pressure:
            self._noted_host_use, self._noted_pressure = used, pressure
            self._ledger.in_order(lambda: self._ledger.note_memory(row, host))

    @property
    def _speedometer(self) -> Speedometer:
        return self._session.speeds.meter(self._session.facts)

    def _last_load_of(
        self, proposal: Proposal, scope: Scope, actual: Memory, fallbacks: tuple[Fallback, ...]
    ) -> LastLoad:
        plan = proposal.plan
        reference = self.snapshot.reference or plan.settings
        fallbacks = in_force(fallbacks, reference, plan.settings)
        load = LastLoad(
            plan=plan,
            reference=reference,
            scope=scope,
            actual=actual,
            learned=proposal.learned,
            fallbacks=fallbacks,
            degraded=bool(fallbacks) or self._falls_short(plan),
            limits=proposal.limits,
            warnings=tuple(slow_paths(plan, self._session.hardware)),
            usual_context=proposal.usual_context,
            speed=None if plan.pages_from_disk else self._speedometer.of(plan.settings),
        )
        return self._with_outlook(load)

    def _with_outlook(self, load: LastLoad) -> LastLoad:
        if not load.degraded:
            return replace(load, outlook=())
        session = self._session
        period = session.policy.comeback_seconds if session.policy.comeback else None
        told = outlook(load.plan, session.spec.requested, session.shape, load.learned, load.fallbacks, period)
        return replace(load, outlook=(*growth_outlook(load.plan), *told))

    def _falls_short(self, plan: Plan) -> bool:
        return plan.pages_from_disk or bool(named_losses(plan, self._session.spec.requested, 0))

    def _count_fallbacks(self, fallbacks: tuple[Fallback, ...]) -> None:
        if fallbacks:
            keys = [(fallback.cause, fallback.setting) for fallback in fallbacks]
            self._update_totals(fallbacks=_counted(self.snapshot.totals.fallbacks, keys), last_fallback=time.time())

    def _update_totals(self, **changes: Any) -> None:
        self.update(totals=replace(self.snapshot.totals, **changes))

    def _happened(self, happening: Happening) -> None:
        self.update(happenings=(*self.snapshot.happenings, happening)[-KEPT_HAPPENINGS:])
        self.log.happened(happening)

    def _add(self, attempt: Attempt) -> None:
        self.update(attempts=(*self.snapshot.attempts, attempt)[-KEPT_ATTEMPTS:])

    async def _end_row(self, attempt: Attempt) -> None:
        row, self._row = self._row, None
        if row is not None:
            await self._ledger.in_order(lambda: self._ledger.end(row, attempt))


def _counted(counts: Mapping[K, int], keys: Iterable[K]) -> Counter[K]:
    """A copy with one more under each of the keys."""
    copy = Counter(counts)
    copy.update(keys)
    return copy


def _warnings(snapshot: Snapshot) -> tuple[str, ...]:
    return snapshot.worker.warnings + (snapshot.load.warnings if snapshot.load else ())
