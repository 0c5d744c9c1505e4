"""One model's life: load, serve, recover, refit, unload."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from fitserve.fit.memory import Memory
from fitserve.fit.plan import NoFitError
from fitserve.fit.remedies import OUT_OF_MEMORY
from fitserve.fit.start import longest_context
from fitserve.hardware.host import read_host
from fitserve.process.vitals import under_pressure
from fitserve.process.worker import Worker, WorkerFailedError
from fitserve.supervisor.comeback import Comeback
from fitserve.supervisor.errors import CannotServeError, ServeError, UnavailableError
from fitserve.supervisor.fitter import Fitter
from fitserve.supervisor.leases import Leases
from fitserve.supervisor.ledger import Ledger
from fitserve.supervisor.model_worker import ModelWorker
from fitserve.supervisor.record import Record, in_words
from fitserve.supervisor.requests import InFlight
from fitserve.supervisor.site import ModelSpec, Site
from fitserve.supervisor.status import State

logger = logging.getLogger("fitserve")

MOST_CRASHES_IN_A_ROW = 8
CRASHES_ARE_UNRELATED_AFTER = 60
REFUSAL_HOLDS_SECONDS = 60
NOTABLE_MEMORY_CHANGE = 0.05


class Runner:
    def __init__(self, spec: ModelSpec, site: Site, ledger: Ledger, on_failed: Callable[[], None]) -> None:
        self.spec, self.site, self._ledger, self._on_failed = spec, site, ledger, on_failed
        self.state: State = "unloaded"
        self.error: str | None = None
        self.failed_at = 0.0
        self.model = ModelWorker(spec, site)
        self.record = Record(spec.id, spec.wish)
        self.fitter = Fitter(self.model, self.record, site, ledger)
        self.requests = InFlight(self.why_context_is_short)
        self.leases = Leases()
        self._comeback = Comeback(self.model, self.fitter, self.record, site.policy)
        self._settled = asyncio.Event()  # clear while the model is loading or recovering
        self._changing = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._crashes, self._ready_since = 0, 0.0
        self._out_of_reach = (0, 0.0)  # a prompt length that no settings could hold, and when
        self._noted_memory = (0, False)

    @property
    def loaded(self) -> bool:
        return self.state in ("ready", "recovering")

    @property
    def idle(self) -> bool:
        """Whether it could be unloaded without waiting."""
        return self.state == "ready" and not (self.leases.count or self._tasks or self._changing.locked())

    @property
    def context(self) -> int:
        return self.record.plan.settings.context if self.record.plan else 0

    @property
    def memory(self) -> Memory:
        return self.record.actual if self.loaded else ()

    def why_context_is_short(self) -> str:
        record = self.record
        causes = [each.cause for each in record.in_force if each.setting == "context"]
        if not record.requested or record.requested.context <= self.context:
            return ""
        why = f"after a failure ({causes[-1]})" if causes else "to fit"
        return f" A fallback lowered the context from {record.requested.context} tokens {why}."

    async def worker(self) -> Worker:
        """Waits out a refit."""
        while self.state in ("loading", "recovering"):
            await self._settled.wait()
        if self.state != "ready" or not self.model.worker:
            raise UnavailableError(f"The model {self.spec.id} is not available: {self.error or 'it was unloaded'}")
        return self.model.worker

    async def load(self, make_room: Callable[[], Awaitable[None]]) -> None:
        async with self._changing:
            self._enter("loading")
            await self._change(lambda: self.fitter.fit(may_evict=True), before=make_room)

    async def unload(self, why: str) -> None:
        async with self._changing:
            self._enter("unloaded")
            self.requests.fail_all(UnavailableError(f"The model {self.spec.id} was unloaded: {why}."))
            await self.fitter.let_go()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self.leases.refuse_waiting(UnavailableError("The server is stopping."))
        await self.unload("the server is stopping")

    async def grow(self, prompt: int, answer: int) -> None:
        """Refit for a prompt that is longer than an automatic context, if any settings can hold it."""
        wish, most = self.spec.wish, longest_context(self.spec.wish, self.model.info.shape)
        if self.site.policy.grow_context and not wish.names("context") and prompt <= most:
            await asyncio.shield(self._spawn(self._grow([min(most, prompt + answer), prompt], most)))

    def worker_failed(self, worker: Worker, error: WorkerFailedError) -> None:
        if self.state == "ready" and worker is self.model.worker:
            self._enter("recovering")
            self.requests.worker_died(of_memory=error.failure.cause in OUT_OF_MEMORY)
            self._spawn(self._recover(error))

    async def look_after(self) -> None:
        """Called every second or so."""
        if self.state != "ready":
            return
        host = read_host()
        used, pressure = host.total - host.free, under_pressure(host)
        if abs(used - self._noted_memory[0]) > NOTABLE_MEMORY_CHANGE * host.total or pressure != self._noted_memory[1]:
            self._noted_memory = used, pressure
            await asyncio.to_thread(self._ledger.note_memory, self.fitter.row, host)
        if not self._tasks and self._comeback.is_due(
            min(self.leases.idle_seconds, time.monotonic() - self._ready_since)
        ):
            self._spawn(self._come_back())

    async def _recover(self, error: WorkerFailedError) -> None:
        async def note_and_back_off() -> None:
            fresh = self.requests.progressed or time.monotonic() - self._ready_since > CRASHES_ARE_UNRELATED_AFTER
            self._crashes = 1 if fresh else self._crashes + 1
            await self.fitter.crashed(error)
            if self._crashes > MOST_CRASHES_IN_A_ROW:
                raise CannotServeError(f"the worker keeps failing: {in_words(error.failure)}")
            await asyncio.sleep(min(5, 0.1 * (2 ** (self._crashes - 1) - 1)))

        async with self._changing:
            if self.state == "recovering":
                await self._change(lambda: self.fitter.fit(self.requests.floors), before=note_and_back_off)

    async def _grow(self, floors: list[int], most: int) -> None:
        async with self._changing:
            needed, (too_long, when) = floors[-1], self._out_of_reach
            hopeless = 0 < too_long <= needed and time.monotonic() - when < REFUSAL_HOLDS_SECONDS
            if self.state != "ready" or not self.record.plan or needed <= self.context or hopeless:
                return
            try:
                async with self.site.load_lock:
                    plan = await self.fitter.plan_longer(floors, roomy=min(most, floors[0] * 5 // 4))
            except (NoFitError, WorkerFailedError, CannotServeError):
                return
            if plan.settings.context >= needed and self.state == "ready":
                why = f"refitting for a prompt of {needed:,} tokens"
                self.record.refitted("longer_prompt", why, self.record.plan.settings, plan.settings)
                self.fitter.stretched = True
                await self._refit(lambda: self.fitter.fit(lambda: floors, first=plan))
            if self.context < needed:
                self._out_of_reach = needed, time.monotonic()

    async def _come_back(self) -> None:
        async with self._changing:
            async with self.site.load_lock:
                better = await self._comeback.better_plan() if self.state == "ready" else None
            if better and self.state == "ready" and not self.leases.count:
                await self._refit(lambda: self._comeback.attempt(*better))

    async def _refit(self, fit: Callable[[], Awaitable[None]]) -> None:
        self._enter("recovering")
        self.requests.detach()
        await self._change(fit)

    async def _change(
        self, fit: Callable[[], Awaitable[None]], before: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Ends ready or failed."""
        try:
            if before:
                await before()
            async with self.site.load_lock:
                await fit()
        except Exception as error:
            if not isinstance(error, ServeError):
                logger.exception("unexpected error while loading %s", self.spec.id)
            await self._fail(str(error))
            return
        worker = self.model.worker
        assert worker, "a successful fit leaves a worker"
        self._enter("ready")
        self._ready_since, self._noted_memory = time.monotonic(), (0, False)
        worker.on_failure = lambda error: self.worker_failed(worker, error)
        if worker.death:
            self.worker_failed(worker, worker.death)
        else:
            self.requests.attach(worker, self.context)

    async def _fail(self, reason: str) -> None:
        await self.fitter.let_go()
        self.record.say(logging.ERROR, "failed", reason)
        self._enter("failed")
        self.error, self.failed_at = reason, time.monotonic()
        self.requests.fail_all(UnavailableError(f"The model {self.spec.id} is not available: {reason}"))
        self._on_failed()

    def _enter(self, state: State) -> None:
        self.state, self.error = state, None
        if state in ("loading", "recovering"):
            self._settled.clear()
        else:
            self._settled.set()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
