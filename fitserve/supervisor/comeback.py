"""Return a degraded model to its wish once memory is free again."""

import time

from fitserve.fit.gains import has_grown, is_step_up
from fitserve.fit.memory import HOST
from fitserve.fit.plan import NoFitError, Plan
from fitserve.fit.reasons import differences
from fitserve.fit.remedies import Lessons, relaxed
from fitserve.process.worker import WorkerFailedError
from fitserve.supervisor.errors import CannotServeError
from fitserve.supervisor.fitter import Fitter
from fitserve.supervisor.model_worker import ModelWorker
from fitserve.supervisor.record import Record
from fitserve.supervisor.site import Policy

LONGEST_WAIT = 3600
STRETCHED_STAYS_FOR = 10  # comeback times: the conversation that needed the context may go on


class Comeback:
    def __init__(self, model: ModelWorker, fitter: Fitter, record: Record, policy: Policy) -> None:
        self._model, self._fitter, self._record, self._policy = model, fitter, record, policy
        self._wait = policy.comeback_seconds
        self._looked = self._tried = -float("inf")

    def is_due(self, idle_seconds: float) -> bool:
        policy, stretched = self._policy, self._fitter.stretched
        if not policy.comeback or not (stretched or self._record.degraded):
            return False
        now = time.monotonic()
        if now - self._tried > 2 * LONGEST_WAIT:
            self._wait = policy.comeback_seconds
        rested = idle_seconds >= policy.comeback_seconds * (STRETCHED_STAYS_FOR if stretched else 1)
        return rested and now - self._looked >= policy.comeback_seconds and now - self._tried >= self._wait

    async def better_plan(self) -> tuple[Plan, Lessons] | None:
        self._looked = time.monotonic()
        current, lessons, stretched = self._record.plan, self._fitter.lessons, self._fitter.stretched
        try:
            # Trial allocations briefly take all that is free, so they are kept for a device that has misreported.
            hardware = await self._model.survey(trial=any(name != HOST for name in lessons.available))
            lessons = relaxed(lessons, hardware)
            budget = self._model.budget(hardware, lessons)
            if not current or not (stretched or lessons != self._fitter.lessons or has_grown(current.budget, budget)):
                return None
            plan, _ = await self._fitter.plan(hardware, lessons)
        except (NoFitError, WorkerFailedError, CannotServeError):
            return None
        worth_it = differences(current.settings, plan.settings) if stretched else is_step_up(current, plan)
        return (plan, lessons) if worth_it else None

    async def attempt(self, plan: Plan, lessons: Lessons) -> None:
        """Each try doubles the wait for the next, whatever comes of it, so that nothing can flap."""
        self._tried, self._wait = time.monotonic(), min(LONGEST_WAIT, 2 * self._wait)
        if self._record.plan:
            why = "no request needs the longer context" if self._fitter.stretched else "memory is free again"
            self._record.refitted("comeback", why, self._record.plan.settings, plan.settings)
        await self._fitter.try_instead(plan, lessons)
