"""Plan, load, prove and try again, until the model serves or nothing can help. Giving up raises `CannotServeError`."""

import asyncio
import time
from contextlib import suppress

from msgspec.structs import replace
from tenacity import AsyncRetrying, retry_if_exception_type

from fitserve.fit.attempt import Attempt
from fitserve.fit.causes import Failure
from fitserve.fit.plan import Proposal
from fitserve.fit.recovery.retry import GiveUp, Retry, Setback, after_crash, after_setbacks
from fitserve.planning.session import PlanningSession
from fitserve.planning.source import changed_files
from fitserve.protocol.errors import CannotServeError
from fitserve.supervisor.job import Floors, Job
from fitserve.supervisor.journal import Journal
from fitserve.supervisor.neighbours import Neighbours
from fitserve.supervisor.planning import Choice, Planning
from fitserve.worker.process import WorkerFailedError


class Loader:
    def __init__(self, model: PlanningSession, journal: Journal, planning: Planning, neighbours: Neighbours) -> None:
        self._model, self._journal, self._planning, self._neighbours = model, journal, planning, neighbours
        self._stamps = model.facts.stamps  # of the files that the latest plan was made for

    async def load(self, floors: Floors, *, at_start: bool) -> None:
        async def first_load() -> None:
            await self.run(Job(floors=floors, evicts=not at_start, from_ledger=True))

        await self._model.also_without_projector(first_load)

    async def recover(self, crash: WorkerFailedError, floors: Floors, *, in_a_row: int) -> bool:
        """Returns whether the crash had a remedy."""
        await self._replace_worker()
        crashed = await self._journal.crashed(crash.failure)
        job = self._resumed(floors)
        if in_a_row == 1:  # it had been serving, so each single extra try is there to be had again
            job.learned = replace(job.learned, tried=())
        if not await self._model.changed_files():  # that would explain any crash
            setback = Setback(crash.failure, crash.outside)
            step = after_crash(setback, in_a_row=in_a_row, held_requests=crash.held_requests)
            self._take(step, job, crashed)
            await asyncio.sleep(job.pause)
        await self.run(job)
        return job.remedied

    async def go_back(self, failure: Failure, floors: Floors) -> None:
        """To the settings that worked before a refit by choice, in a new worker, whatever state the old one is in."""
        self._journal.log.went_back(failure)
        await self._replace_worker()
        await self.run(self._resumed(floors))

    async def run(self, job: Job) -> None:
        try:
            await self._until_loaded(job)
        except CannotServeError:
            self._journal.update(withheld_at_failure=job.learned.corrections.withheld)
            raise

    async def _until_loaded(self, job: Job) -> None:
        retrying = AsyncRetrying(retry=retry_if_exception_type(WorkerFailedError), wait=lambda _: job.pause)
        while True:
            await self._model.locate()  # this can take long, so other models may load meanwhile
            async with self._neighbours.turn:
                victims: list[str] = await retrying(self._attempt, job)
            if not victims:
                return
            await self._neighbours.evict(victims, self._model.spec.id, idle_only=False)

    def _resumed(self, floors: Floors) -> Job:
        fit = self._journal.fit
        if fit.limits != self._model.limits:  # what worked may no longer be allowed
            return Job(floors=floors, learned=fit.learned, fallbacks=fit.fallbacks, from_ledger=True)
        same = Proposal(plan=fit.plan, learned=fit.learned, limits=fit.limits, usual_context=fit.usual_context)
        return Job(floors=floors, learned=fit.learned, fallbacks=fit.fallbacks, next=same)

    async def _attempt(self, job: Job) -> list[str]:
        """Returns the models that must be evicted first, or none once it is loaded."""
        try:
            await self._open(job)
            choice = await self._planning.choose(job)
        except WorkerFailedError as error:
            await self._model.close()
            await self._note_setback(job, error, None)
            raise
        if isinstance(choice, list):
            return choice
        await self._load(job, choice)
        return []

    async def _open(self, job: Job) -> None:
        if job.by_choice and (paths := await self._model.changed_files()):
            raise CannotServeError(f"{paths[0]} has changed")
        await self._model.open(job.next.plan.settings.devices if job.next else None)
        before, self._stamps = self._stamps, self._model.facts.stamps
        if any(self._stamps.get(path) != stamp for path, stamp in before.items()):
            for path in (await changed_files(before))[:1]:  # none has, if only the projector was given up
                self._journal.log.file_changed(path, loading=True)
            job.start_over()
        self._journal.update()

    async def _load(self, job: Job, choice: Choice) -> None:
        proposal = job.next = replace(choice.proposal, learned=job.learned)
        plan, job.failed = proposal.plan, None
        attempt = Attempt(
            started=time.time(),
            outcome="loading",
            settings=plan.settings,
            predicted=plan.memory,
            pages_from_disk=plan.pages_from_disk,
            fallbacks=choice.fallbacks,
        )
        safe = self._journal.fit if job.by_choice else job  # a try that kills the server must not cost what worked
        await self._journal.began(attempt, safe.learned, safe.fallbacks)
        started = time.monotonic()
        try:
            actual = await self._model.load(plan)
        except WorkerFailedError as error:
            failed = await self._journal.load_failed(error.failure, time.monotonic() - started)
            if self._model.failure or not error.failure.out_of_memory:
                await self._replace_worker()
            await self._note_setback(job, error, failed)
            raise
        seconds = time.monotonic() - started
        with suppress(WorkerFailedError):  # the life cycle notices a death once the worker is in service
            await self._model.survey()
        await self._journal.loaded(proposal, actual, job.fallbacks, seconds)

    async def _note_setback(self, job: Job, error: WorkerFailedError, failed: Attempt | None) -> None:
        outside = error.outside or bool(await self._model.changed_files())
        job.setbacks.append(Setback(error.failure, outside, loading=failed is not None))
        self._take(after_setbacks(job.setbacks, by_choice=job.by_choice), job, failed)

    def _take(self, step: Retry | GiveUp, job: Job, failed: Attempt | None) -> None:
        if isinstance(step, GiveUp):
            raise CannotServeError(step.reason)
        job.pause = step.pause
        if failed and step.learn_from:
            job.answer(replace(failed, failure=step.learn_from))
        elif failed and failed.failure:
            self._journal.log.restart(failed.failure)

    async def _replace_worker(self) -> None:
        if self._model.facts.pid:
            await self._model.close()
            self._journal.count("worker_restarts")
