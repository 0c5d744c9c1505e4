"""Plan, load, and on failure learn and try again, until the model serves or nothing can help."""

import logging
import time
from asyncio import to_thread
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, stop_after_attempt

from fitserve import messages as m
from fitserve.fit.attempt import Attempt, Fallback
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.memory import HOST, Hardware
from fitserve.fit.plan import NoFitError, Plan
from fitserve.fit.regressions import regressions
from fitserve.fit.remedies import OUT_OF_MEMORY, Lessons, devices_at_fault, learn
from fitserve.process.worker import RefusedError, WorkerFailedError
from fitserve.supervisor.errors import CannotServeError
from fitserve.supervisor.ledger import Ledger, Scope
from fitserve.supervisor.model_worker import ModelWorker
from fitserve.supervisor.record import Record, in_words
from fitserve.supervisor.site import Site

MOST_ATTEMPTS = 16
MOST_FAILURES_BEFORE_A_LOAD = 4
KILLS_THAT_MEAN_MEMORY = 3  # in a row while loading: some killers, such as earlyoom, leave no other trace

Floors = Callable[[], Sequence[int]]  # contexts that requests need, the most generous first


class Fitter:
    def __init__(self, model: ModelWorker, record: Record, site: Site, ledger: Ledger) -> None:
        self._model, self._record, self._site, self._ledger = model, record, site, ledger
        self.lessons = Lessons()
        self.stretched = False  # whether the context in force is there only for a request's sake
        self.row: int | None = None  # the latest attempt's, in the ledger
        self._scope: Scope | None = None
        self._unremedied: Attempt | None = None
        self._next: Plan | None = None  # to load without planning again
        self._kills = self._failures_before_a_load = 0
        self._may_evict = False

    async def fit(self, floors: Floors = tuple, first: Plan | None = None, *, may_evict: bool = False) -> None:
        """Raises `CannotServeError` when it gives up."""
        self._may_evict = may_evict
        self._next, self._kills, self._failures_before_a_load = first or self._next, 0, 0
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(WorkerFailedError),
            stop=stop_after_attempt(MOST_ATTEMPTS),
            wait=_pause,
            reraise=True,
        )
        try:
            await retrying(self._try, floors)
        except WorkerFailedError as error:
            raise CannotServeError(f"gave up after {MOST_ATTEMPTS} attempts: {in_words(error.failure)}") from error

    async def try_instead(self, plan: Plan, lessons: Lessons) -> None:
        """Load a better plan, and go back to the one that worked if that fails."""
        worked, learnt = self._record.plan, self.lessons
        self.lessons = lessons
        try:
            await self._load(plan, ())
            self.stretched = False
        except WorkerFailedError as error:
            self.lessons, self._unremedied = learnt, None
            self._record.say(logging.WARNING, "went_back", f"{in_words(error.failure)}; going back to what worked")
            await self.fit(first=worked)

    async def crashed(self, error: WorkerFailedError) -> None:
        """Note that the loaded worker failed. The next `fit` acts on it."""
        await self._model.close()
        loaded = self._record.attempts[-1]
        attempt = replace(loaded, outcome="crashed", started=time.time(), seconds=0, fallbacks=())
        await self._failed(attempt, error, self._record.plan)
        self._record.attempts.append(self._unremedied or replace(attempt, failure=error.failure))
        self._record.worker_restarts += 1

    async def let_go(self) -> None:
        """The model is unloaded. Its next load starts from the ledger."""
        await self._model.close()
        if self._record.attempts and (latest := self._record.attempts[-1]).outcome == "loaded":
            await to_thread(self._ledger.update, self.row, latest)
        self._scope = self._unremedied = self._next = None
        self.lessons, self.stretched = Lessons(), False

    async def plan(self, hardware: Hardware, lessons: Lessons, floors: Sequence[int] = ()) -> tuple[Plan, bool]:
        """The plan, and whether it had to be stretched to reach one of the floors."""
        wish, budget = self._model.spec.wish, self._model.budget(hardware, lessons)
        plan = await self._model.plan(wish, budget, lessons)
        for floor in floors:
            if floor <= plan.settings.context:
                break
            with suppress(NoFitError):
                return await self._model.plan(replace(wish, min_context=floor), budget, lessons), True
        return plan, False

    async def plan_longer(self, floors: Sequence[int], roomy: int) -> Plan:
        """With room for the next turn, unless only that room would push the model off the GPUs."""
        spec = self._model.spec
        await self._site.evict_idle_for(spec.id, replace(spec.wish, min_context=floors[-1]), self.lessons)
        hardware, layers = await self._model.survey(), self._model.info.shape.layers
        tight, spare = [(await self.plan(hardware, self.lessons, each))[0] for each in (floors, [roomy, *floors])]
        return tight if tight.settings.all_on_gpus(layers) and not spare.settings.all_on_gpus(layers) else spare

    async def _try(self, floors: Floors) -> None:
        try:
            plan, fallbacks = await self._choose(floors)
        except WorkerFailedError as error:
            self._failures_before_a_load += 1
            if error.failure.cause is Cause.NOT_MEMORY or self._failures_before_a_load >= MOST_FAILURES_BEFORE_A_LOAD:
                raise CannotServeError(in_words(error.failure)) from error
            await self._model.close()
            raise
        except NoFitError as error:
            failure = self._unremedied and self._unremedied.failure
            raise CannotServeError(f"{in_words(failure)}, and now {error}" if failure else str(error)) from error
        self._failures_before_a_load = 0
        await self._load(plan, fallbacks)

    async def _choose(self, floors: Floors) -> tuple[Plan, tuple[Fallback, ...]]:
        worker = await self._model.open()
        if self._scope is None:
            return await self._first_plan()
        if self._next:
            await self._model.survey()  # a new worker has yet to meet the nodes
            if self._has_devices_for(self._next):
                return self._next, ()
            self._next = None
        await worker.call(m.Unload(), m.Done)
        failed = self._unremedied
        hardware = await self._model.survey(trial=failed is not None)
        lessons = self._after(failed, hardware, self.lessons) if failed else self.lessons
        if lessons is None and failed and failed.failure and failed.outcome == "failed":
            raise CannotServeError(f"cannot be loaded ({failed.failure.cause}): {in_words(failed.failure)}")
        hardware = await self._with_room_made(hardware, lessons or self.lessons)
        plan, self.stretched = await self.plan(hardware, lessons or self.lessons, floors())
        self.lessons = lessons or self.lessons
        before = (failed or self._record.attempts[-1]).settings
        failure = (failed and failed.failure) or Failure(Cause.RPC, words="a node is gone")
        if failure.cause in OUT_OF_MEMORY and failed and len(named := devices_at_fault(failure, failed, hardware)) == 1:
            failure = replace(failure, device=named[0])
        return plan, self._record.fell_back(failure, before, plan.settings)

    async def _first_plan(self) -> tuple[Plan, tuple[Fallback, ...]]:
        model, record = self._model, self._record
        hardware = await model.survey()
        fingerprint = model.located.fingerprint if model.located else ""
        scope = Scope.of(model.spec.id, fingerprint, model.engine, hardware, model.spec.wish, self._site.policy.limits)
        first = plan = (await self.plan(hardware, Lessons()))[0]
        inherited = await to_thread(self._ledger.inherit, scope)
        failed = inherited and inherited.unremedied
        if inherited and (failed or inherited.lessons != Lessons()):
            hardware = await model.survey(trial=True) if failed else hardware
            lessons = (failed and self._after(failed, hardware, inherited.lessons)) or inherited.lessons
            hardware = await self._with_room_made(hardware, lessons)
            try:
                plan, self.lessons = (await self.plan(hardware, lessons))[0], lessons
            except NoFitError:  # a wrong lesson must not refuse a model for ever
                record.say(
                    logging.WARNING, "inherited", "nothing fits under what earlier failures taught; trying afresh"
                )
                inherited = failed = None
        await self._look_for_regressions(scope, first)
        record.start_from(first)
        fallbacks = record.estimated(first)
        if inherited:
            record.inherited(inherited.fallbacks, plan.settings)
        if failed and failed.failure:
            fallbacks += record.fell_back(failed.failure, failed.settings, plan.settings)
        self._scope = scope
        return plan, fallbacks

    async def _with_room_made(self, hardware: Hardware, lessons: Lessons) -> Hardware:
        """A failure can show that less fits beside the other models than the estimate had said."""
        spec = self._model.spec
        if self._may_evict and await self._site.evict_idle_for(spec.id, spec.wish, lessons):
            return await self._model.survey()
        return hardware

    async def _look_for_regressions(self, scope: Scope, plan: Plan) -> None:
        """The baseline stays until the engine is as lean again, or the model's history is forgotten."""
        self._record.regressions = ()
        if baseline := await to_thread(self._ledger.baseline, scope, plan.settings):
            with suppress(RefusedError):
                found = regressions(baseline.memory, await self._model.dry_run(baseline.settings), baseline.engine)
                self._record.regressed(found, baseline.settings, plan.settings)
        if not self._record.regressions:
            await to_thread(self._ledger.set_baseline, scope, plan.settings, plan.memory)

    def _after(self, failed: Attempt, hardware: Hardware, lessons: Lessons) -> Lessons | None:
        return learn(failed, self._model.spec.wish, self._model.info.shape, hardware, lessons)

    def _has_devices_for(self, plan: Plan) -> bool:
        present = self._model.hardware.devices if self._model.hardware else ()
        return set(plan.settings.devices) <= {device.name for device in present}

    async def _load(self, plan: Plan, fallbacks: tuple[Fallback, ...]) -> None:
        worker, record, settings = await self._model.open(), self._record, plan.settings
        self._unremedied = self._next = None
        attempt = Attempt(
            started=time.time(),
            outcome="loading",
            settings=settings,
            predicted=plan.memory,
            pages_from_disk=plan.pages_from_disk,
            fallbacks=fallbacks,
        )
        if record.attempts and record.attempts[-1].outcome == "loaded":
            await to_thread(self._ledger.update, self.row, record.attempts[-1])
        record.attempts.append(attempt)
        if self._scope:
            self.row = await to_thread(self._ledger.begin, self._scope, attempt, self.lessons, record.in_force)
        worker.vitals.only_gpus = False
        worker.vitals.uses_nodes = any(each.remote and each.name in settings.devices for each in plan.budget.devices)
        started = time.monotonic()
        try:
            actual = (await worker.call(m.Load(settings), m.Measured)).memory
        except (WorkerFailedError, RefusedError) as error:
            failed = self._as_load_failure(error)
            attempt = replace(attempt, outcome="failed", seconds=time.monotonic() - started)
            record.finished(replace(attempt, failure=failed.failure), plan)
            await self._failed(attempt, failed, plan)
            if failed.failure.cause is Cause.NOT_MEMORY:
                raise CannotServeError(f"cannot be loaded: {in_words(failed.failure)}") from error
            if not worker.alive or failed.failure.cause not in OUT_OF_MEMORY:
                await self._model.close()
                record.worker_restarts += 1
            raise failed from error
        attempt = replace(attempt, outcome="loaded", actual=actual, seconds=time.monotonic() - started)
        on_gpus = settings.all_on_gpus(self._model.info.shape.layers)
        worker.vitals.only_gpus = on_gpus and not worker.vitals.uses_nodes
        record.finished(attempt, plan)
        await to_thread(self._ledger.update, self.row, attempt, serving=True)
        # Whoever takes the worker into service notices its death, which a survey would hide behind a new, empty worker.
        if worker.alive:
            with suppress(WorkerFailedError):
                await self._model.survey()

    def _as_load_failure(self, error: WorkerFailedError | RefusedError) -> WorkerFailedError:
        if isinstance(error, RefusedError):
            return WorkerFailedError(Failure(Cause.NOT_MEMORY, words=str(error)))
        self._kills = self._kills + 1 if error.blameless else 0
        if self._kills >= KILLS_THAT_MEAN_MEMORY:
            return WorkerFailedError(Failure(Cause.OOM_KILLED, HOST, words="the worker keeps dying while loading"))
        return error

    async def _failed(self, attempt: Attempt, error: WorkerFailedError, plan: Plan | None) -> None:
        attempt = replace(attempt, failure=error.failure)
        if error.blameless:
            self._next = plan
            self._record.say(logging.WARNING, "restart", f"{error.failure.words}; restarting with the same settings")
        else:
            self._unremedied = attempt
        await to_thread(self._ledger.update, self.row, attempt)


def _pause(state: RetryCallState) -> float:
    """After a lack of memory the next plan differs, so there is nothing to wait for."""
    error = state.outcome and state.outcome.exception()
    if isinstance(error, WorkerFailedError) and error.failure.cause in OUT_OF_MEMORY:
        return 0
    return float(min(5, 0.1 * 2 ** (state.attempt_number - 1)))
