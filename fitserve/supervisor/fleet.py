"""All the models of one server: the start, leases, an operator's actions, and the stop."""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import psutil
from msgspec.structs import replace

from fitserve.fit.budget import Limits, TrafficBounds
from fitserve.fit.sharing import share_out
from fitserve.fit.sizes import Amount
from fitserve.planning.spec import ModelSpec, Policy
from fitserve.protocol.errors import CannotServeError, UnavailableError
from fitserve.protocol.status import ModelStatus, Phase
from fitserve.protocol.tokens import Task
from fitserve.supervisor import limiting
from fitserve.supervisor.leased_model import LeasedModel, make_room_in_queue
from fitserve.supervisor.ledger import Ledger
from fitserve.supervisor.lifecycle import Lifecycle
from fitserve.supervisor.log_lines import LogLines
from fitserve.supervisor.neighbours import Neighbours
from fitserve.supervisor.report import statuses
from fitserve.supervisor.roster import ReadFolder, Roster
from fitserve.supervisor.states import Evict, Forget, Load, Size, State

RETRY_A_FAILED_MODEL_AFTER = 30
RETRY_A_DOWNLOAD_AFTER = 300


class Fleet:
    def __init__(
        self, specs: Sequence[ModelSpec], policy: Policy, ledger: Ledger, read_folder: ReadFolder | None = None
    ) -> None:
        self._policy, self._ledger, self._neighbours = policy, ledger, Neighbours(policy.limits, policy.max_queue)
        self._roster = Roster(specs, read_folder, policy, self._neighbours, ledger, self._spawn)
        self._models = self._roster.known
        self._tasks: set[asyncio.Task[None]] = set()
        self._broken, self._limiting = asyncio.Event(), asyncio.Lock()
        self._draining = self._stopped = False
        self._open_leases = 0
        self._lease_closed = asyncio.Event()
        self.started = asyncio.Event()
        self.all_failed = asyncio.Event()

    @property
    def ready(self) -> bool:
        models = self._models.values()
        stuck = any(each.stalled for each in models) and all(each.stalled or each.snapshot.error for each in models)
        return self.started.is_set() and not (self._draining or stuck or self._have_all_failed())

    @property
    def phase(self) -> Phase:
        if self._draining or not self.started.is_set():
            return "draining" if self._draining else "starting"
        return "serving" if self.ready else "failed"

    @property
    def ids(self) -> list[str]:
        return list(self._roster.offered)

    @property
    def limits(self) -> Limits:
        return self._neighbours.limits

    @property
    def traffic_bounds(self) -> TrafficBounds:
        return self._neighbours.traffic_bounds

    def aliases(self) -> dict[str, str]:
        return self._roster.aliases

    def status(self) -> list[ModelStatus]:
        return statuses(self._roster.shown)

    def start(self) -> None:
        for work in (*(model.run() for model in self._models.values()), self._take_care()):
            self._spawn(work)

    async def drain(self, seconds: float) -> None:
        self._draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._open_leases and self.started.is_set():
                    self._lease_closed.clear()
                    await self._lease_closed.wait()

    async def stop(self) -> None:
        self._draining = self._stopped = True
        for task in self._tasks:
            task.cancel()
        endings = await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._ledger.in_order(self._ledger.close)
        if bugs := [each for each in endings if isinstance(each, Exception)]:
            raise bugs[0]

    async def until_broken(self) -> None:
        """Returns if a model's task ends, which only a bug can make it do. `stop` then raises that."""
        await self._broken.wait()

    @asynccontextmanager
    async def lease(self, name: str | None, request_id: str = "", task: Task = "text") -> AsyncIterator[LeasedModel]:
        model = await self._roster.for_request(name, task)
        snapshot, leases = model.snapshot, model.leases
        self._require_running()
        if snapshot.state is State.FAILED and time.monotonic() - snapshot.since < RETRY_A_FAILED_MODEL_AFTER:
            raise model.unavailable()
        if model.source.awaits_download and self.started.is_set():  # a request never starts one
            raise _not_downloaded(model.spec.id)
        make_room_in_queue(model, self._policy, lambda: leases.waiting + leases.holding + model.requests.queued + 1)
        ticket = leases.request(request_id, granted=snapshot.admits)
        self._open_leases += 1
        try:
            if refusal := await ticket:
                raise refusal
            yield LeasedModel(model, self._policy, self.traffic_bounds, let_go=lambda: leases.give_back(ticket))
        finally:
            leases.give_back(ticket)
            self._open_leases -= 1
            self._lease_closed.set()

    async def id_for(self, name: str | None) -> str:
        return (await self._roster.for_request(name, "text")).spec.id

    async def look_for_models(self) -> None:
        await self._roster.read_folder()

    async def files_ids(self) -> dict[str, str]:
        found = {id: await model.source.peek() for id, model in list(self._roster.offered.items())}
        return {id: located.files_id for id, located in found.items() if located}

    async def load(self, name: str) -> str:
        model = await self._roster.named(name)
        await self._until_started()
        if model.source.awaits_download:
            raise _not_downloaded(model.spec.id)
        ticket = model.leases.request(None, granted=model.snapshot.admits)  # so that it waits as a request would
        try:
            if refusal := await ticket:
                raise refusal
        finally:
            model.leases.give_back(ticket)
        return model.spec.id

    async def unload(self, name: str) -> str:
        model = await self._roster.named(name)
        await self._until_started()
        await model.ask(Evict("unloaded at an operator's request"))
        return model.spec.id

    async def forget(self, name: str | None) -> list[str]:
        models = [await self._roster.named(name)] if name else self._roster.shown
        await self._until_started()
        for model in models:
            await model.ask(Forget())
        return [model.spec.id for model in models]

    async def change_limits(self, changes: Mapping[str, Amount | None]) -> None:
        async def change() -> None:
            async with self._limiting:
                if (limits := replace(self.limits, **changes)) != self.limits:
                    await limiting.change_limits(self._roster.shown, self._neighbours, limits)

        await self._until_started()
        await asyncio.shield(change())  # a client that leaves must not leave it half done
        self._require_running()

    @asynccontextmanager
    async def without_worker(self, name: str) -> AsyncIterator[None]:
        """Kill a model's worker, as a fault would, and hold back its recovery meanwhile."""
        async with self._neighbours.turn:
            if pid := self._models[name].snapshot.worker.pid:
                psutil.Process(pid).kill()
            await self._neighbours.until(lambda: self._models[name].snapshot.worker.pid != pid)
            yield

    def _require_running(self) -> None:
        if self._draining:
            raise UnavailableError("The server is stopping.")

    async def _until_started(self) -> None:
        await self._neighbours.until(lambda: self._neighbours.started or self._draining)
        self._require_running()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            if task.cancelled() or not task.exception():
                self._tasks.discard(task)
            else:
                self._broken.set()

        if self._stopped:
            return work.close()
        self._tasks.add(task := asyncio.create_task(work))
        return task.add_done_callback(ended)

    async def _take_care(self) -> None:
        await self._load_at_start([model for model in self._models.values() if model.spec.load != "demand"])
        await self._download([name for name, model in self._models.items() if model.spec.load == "demand"])
        for name in self._undownloaded():
            self._models[name].leases.refuse_waiting(_not_downloaded(name))
        self._neighbours.finish_start()
        self.started.set()
        await asyncio.gather(self._retry_downloads(), self._watch_for_survivors())

    async def _load_at_start(self, models: Sequence[Lifecycle]) -> None:
        for model in models if len(models) > 1 else ():
            await model.ask(Size())
        claims = [claim for model in models if (claim := model.snapshot.claim)]
        # One that could not be sized is loaded all the same, and so says what is wrong with it.
        unsized = {model.spec.id: dict[str, int]() for model in models if not model.snapshot.claim}
        shares = share_out(claims, (claims and claims[-1].room) or {}) | unsized
        self._neighbours.share_out(shares)
        for model in (each for each in models if each.spec.id not in shares):
            LogLines(model.spec.id).on_demand()
            await model.ask(Evict("it loads on demand"))
        for model in (each for each in models if each.spec.id in shares):
            await model.ask(Load(at_start=True))

    async def _download(self, names: Sequence[str]) -> None:
        for name in (each for each in names if self._models[each].source.awaits_download):
            try:
                await self._models[name].source.locate()
            except CannotServeError as error:
                LogLines(name).failed(str(error))

    def _undownloaded(self) -> list[str]:
        return [name for name, model in self._models.items() if model.source.awaits_download]

    async def _retry_downloads(self) -> None:
        while missing := self._undownloaded():
            await asyncio.sleep(RETRY_A_DOWNLOAD_AFTER)
            await self._download(missing)

    async def _watch_for_survivors(self) -> None:
        await self._neighbours.until(self._have_all_failed)
        self.all_failed.set()

    def _have_all_failed(self) -> bool:
        """A server whose models all load on demand goes on, and tries them again."""
        snapshots = self._neighbours.snapshots
        return any(map(self._neighbours.is_resident, snapshots)) and all(each.error for each in snapshots.values())


def _not_downloaded(model: str) -> UnavailableError:
    return UnavailableError(f"The model {model} could not be downloaded; the server's log says why.")
