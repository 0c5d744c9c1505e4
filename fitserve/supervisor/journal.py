"""Record what happens to a model: as its next snapshot, in the log and in the ledger. Only its own task does so."""

import time
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from fitserve.fit.attempt import Attempt, Fallback
from fitserve.fit.causes import Failure
from fitserve.fit.learned_limits import LearnedLimits
from fitserve.fit.memory import Host, Memory
from fitserve.fit.plan import Plan, Proposal, slow_paths
from fitserve.fit.planner.reasons import differences, transition
from fitserve.fit.recovery.fallbacks import in_force, named_losses, requested_settings
from fitserve.hardware.host import under_pressure
from fitserve.planning.session import PlanningSession
from fitserve.protocol.status import Happening
from fitserve.supervisor.job import Refit
from fitserve.supervisor.ledger import Ledger, Scope
from fitserve.supervisor.log_lines import LogLines
from fitserve.supervisor.neighbours import Neighbours
from fitserve.supervisor.snapshot import Fit, Snapshot

KEPT_ATTEMPTS = 50
KEPT_LOAD_TIMES = 1000
NOTABLE_MEMORY_CHANGE = 0.05


class Journal:
    def __init__(self, model: PlanningSession, neighbours: Neighbours, ledger: Ledger) -> None:
        self._model, self._neighbours, self._ledger = model, neighbours, ledger
        self.log = LogLines(model.spec.id)
        self.scope: Scope | None = None  # under which the ledger files this model's attempts
        self._row: int | None = None  # the latest attempt's
        self._noted_memory = (0, False)

    @property
    def snapshot(self) -> Snapshot:
        return self._neighbours.snapshots[self._model.spec.id]

    @property
    def fit(self) -> Fit:
        assert self.snapshot.fit, "it has been loaded"
        return self.snapshot.fit

    def update(self, **changes: Any) -> None:
        before, now = self.snapshot, replace(self.snapshot, worker=self._model.facts, **changes)
        self._neighbours.publish(self._model.spec.id, now)
        self.log.slow_paths(each for each in _warnings(now) if each not in _warnings(before))

    def count(self, total: str, keys: Iterable[object] | None = None) -> None:
        self.update(totals=self.snapshot.totals.plus(total, keys))

    def count_fallbacks(self, fallbacks: tuple[Fallback, ...]) -> None:
        if fallbacks:
            totals = self.snapshot.totals.plus("fallbacks", ((each.cause, each.setting) for each in fallbacks))
            self.update(totals=replace(totals, last_fallback=time.time()))

    async def began(self, attempt: Attempt, learned: LearnedLimits, fallbacks: tuple[Fallback, ...]) -> None:
        """Returns once the ledger has it. If the server is killed now, the next start goes on from `lessons`."""
        await self.let_go()
        self._add(attempt)
        if scope := self.scope:
            self._row = await self._ledger.in_order(lambda: self._ledger.begin(scope, attempt, learned, fallbacks))

    async def loaded(self, proposal: Proposal, actual: Memory, fallbacks: tuple[Fallback, ...], seconds: float) -> None:
        fit, totals = self._fit_of(proposal, actual, fallbacks), self.snapshot.totals.plus("loads", ["loaded"])
        self._model.speeds.loaded()
        attempt = replace(self.snapshot.attempts[-1], outcome="loaded", actual=actual, seconds=seconds)
        totals = replace(totals, load_seconds=(*totals.load_seconds, seconds)[-KEPT_LOAD_TIMES:])
        self.update(fit=fit, attempts=(*self.snapshot.attempts[:-1], attempt), totals=totals)
        self.log.loaded(attempt)
        self._noted_memory = (0, False)
        await self._ledger.in_order(lambda: self._ledger.serving(self._row, attempt, fit.learned, fit.fallbacks))

    def keep_load(self, proposal: Proposal, fallbacks: tuple[Fallback, ...]) -> None:
        """Under new limits, the plan came to the settings that are loaded already."""
        plan = replace(proposal.plan, settings=self.fit.plan.settings, memory=self.fit.plan.memory)
        self.update(fit=self._fit_of(replace(proposal, plan=plan), self.fit.actual, fallbacks))

    def refitting(self, refit: Refit) -> None:
        assert refit.job.next, "a refit starts with a plan"
        changes = differences(self.fit.plan.settings, refit.job.next.plan.settings, ["prompt_cache"])
        self.count("refits", [refit.reason])
        said = ", ".join(transition(*each) for each in changes) or "the layers move between the GPUs"
        self._tell(Happening(time.time(), refit.reason, f"{refit.why}: {said}"))

    def unloading(self, why: str, *, evicted: bool) -> None:
        if evicted:
            self.count("evictions")
        self._tell(Happening(time.time(), "evicted" if evicted else "unloaded", why))

    async def forget_rows(self) -> None:
        self._row = None  # its number may be given to another model's attempt
        await self._ledger.in_order(lambda: self._ledger.forget(self._model.spec.id))

    async def start_afresh(self) -> None:
        """No lesson bears on the load in force, so automatic settings are what it made of them, as at a first start."""
        old, attempt = self.fit, self.snapshot.attempts[-1]
        fit = replace(old, learned=old.learned.forgotten(), fallbacks=(), degraded=self._falls_short(old.plan))
        reference = (
            self.snapshot.requested if fit.usual_context else requested_settings(fit.plan, self._model.spec.requested)
        )
        self.update(fit=fit, requested=reference)
        await self._ledger.in_order(lambda: self._ledger.serving(self._row, attempt, fit.learned, ()))

    async def load_failed(self, failure: Failure, seconds: float) -> Attempt:
        attempt = replace(self.snapshot.attempts[-1], outcome="failed", failure=failure, seconds=seconds)
        self.update(
            attempts=(*self.snapshot.attempts[:-1], attempt), totals=self.snapshot.totals.plus("loads", ["failed"])
        )
        await self._end_row(attempt)
        return attempt

    async def crashed(self, failure: Failure) -> Attempt:
        loaded = self.snapshot.attempts[-1]
        attempt = replace(loaded, outcome="crashed", failure=failure, started=time.time(), seconds=0, fallbacks=())
        self._add(attempt)
        await self._end_row(attempt)
        return attempt

    async def let_go(self) -> None:
        """The load in force has ended without a failure."""
        if (attempts := self.snapshot.attempts) and attempts[-1].outcome == "loaded":
            await self._end_row(attempts[-1])

    def note_memory(self, host: Host) -> None:
        """So that the next start can tell whether a kill of the whole server was for memory."""
        used, pressure, row = host.total - host.free, under_pressure(host), self._row
        if abs(used - self._noted_memory[0]) > NOTABLE_MEMORY_CHANGE * host.total or pressure != self._noted_memory[1]:
            self._noted_memory = used, pressure
            self._ledger.in_order(lambda: self._ledger.note_memory(row, host))

    def _fit_of(self, proposal: Proposal, actual: Memory, fallbacks: tuple[Fallback, ...]) -> Fit:
        plan = proposal.plan
        kept = in_force(fallbacks, self.snapshot.requested or plan.settings, plan.settings)
        return Fit(
            plan=plan,
            actual=actual,
            learned=proposal.learned,
            fallbacks=kept,
            degraded=bool(kept) or self._falls_short(plan),
            limits=proposal.limits,
            warnings=tuple(slow_paths(plan, hardware)) if (hardware := self._model.facts.hardware) else (),
            usual_context=proposal.usual_context,
            speed=None if plan.pages_from_disk else self._model.speeds.meter(self._model.facts).of(plan.settings),
        )

    def _tell(self, happening: Happening) -> None:
        self.update(happenings=(*self.snapshot.happenings, happening)[-KEPT_ATTEMPTS:])
        self.log.happened(happening)

    def _falls_short(self, plan: Plan) -> bool:
        return plan.pages_from_disk or bool(named_losses(plan, self._model.spec.requested, 0))

    def _add(self, attempt: Attempt) -> None:
        self.update(attempts=(*self.snapshot.attempts, attempt)[-KEPT_ATTEMPTS:])

    async def _end_row(self, attempt: Attempt) -> None:
        row, self._row = self._row, None
        if row is not None:
            await self._ledger.in_order(lambda: self._ledger.end(row, attempt))


def _warnings(snapshot: Snapshot) -> tuple[str, ...]:
    return snapshot.worker.warnings + (snapshot.fit.warnings if snapshot.fit else ())
