"""All the models of one server: routing, the start, and the stop."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

import psutil

from fitserve.errors import CannotServeError, UnavailableError, UnknownModelError
from fitserve.fit.sharing import share_out
from fitserve.intake.pool import new_lanes
from fitserve.supervisor.leased_model import LeasedModel, make_room_in_queue
from fitserve.supervisor.ledger import Ledger
from fitserve.supervisor.lifecycle import Lifecycle
from fitserve.supervisor.log_lines import LogLines
from fitserve.supervisor.neighbours import Neighbours
from fitserve.supervisor.report import statuses
from fitserve.supervisor.source import Source
from fitserve.supervisor.spec import ModelSpec, Policy
from fitserve.supervisor.states import Evict, Load, Size, State
from fitserve.supervisor.status import ModelStatus

RETRY_A_FAILED_MODEL_AFTER = 30
RETRY_A_DOWNLOAD_AFTER = 300


class Fleet:
    def __init__(self, specs: Sequence[ModelSpec], policy: Policy, ledger: Ledger) -> None:
        self._policy, self._ledger, self._neighbours = policy, ledger, Neighbours(specs)
        self._sources, lanes = {spec.id: Source(spec) for spec in specs}, new_lanes()
        self._models = {
            spec.id: Lifecycle(spec, policy, self._sources[spec.id], self._neighbours, ledger, lanes) for spec in specs
        }
        self._aliases = {alias: spec.id for spec in specs for alias in spec.aliases}
        self._tasks: list[asyncio.Task[None]] = []
        self._draining = False
        self._open_leases = 0
        self._lease_closed = asyncio.Event()
        self.started = asyncio.Event()
        self.all_failed = asyncio.Event()

    @property
    def ready(self) -> bool:
        models = self._models.values()
        stuck = any(each.stalled for each in models) and all(each.stalled or each.snapshot.error for each in models)
        return self.started.is_set() and not (self._draining or stuck or self._have_all_failed())

    def aliases(self) -> dict[str, str]:
        return self._aliases

    def status(self) -> list[ModelStatus]:
        return statuses(list(self._models.values()))

    def start(self) -> None:
        lives = [asyncio.create_task(model.run()) for model in self._models.values()]
        self._tasks = [asyncio.create_task(self._take_care()), *lives]

    async def drain(self, seconds: float) -> None:
        self._draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._open_leases and self.started.is_set():
                    self._lease_closed.clear()
                    await self._lease_closed.wait()

    async def stop(self) -> None:
        self._draining = True
        for task in self._tasks:
            task.cancel()
        endings = await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._ledger.in_order(self._ledger.close)
        if bugs := [each for each in endings if isinstance(each, Exception)]:
            raise bugs[0]

    async def until_broken(self) -> None:
        """Returns if a model's task ends, which only a bug can make it do. `stop` then raises that."""
        await asyncio.wait(self._tasks, return_when=asyncio.FIRST_EXCEPTION)

    @asynccontextmanager
    async def lease(self, name: str | None) -> AsyncIterator[LeasedModel]:
        model = self._route(name or "")
        snapshot, leases = model.snapshot, model.leases
        if self._draining:
            raise UnavailableError("The server is stopping.")
        if snapshot.state is State.FAILED and time.monotonic() - snapshot.since < RETRY_A_FAILED_MODEL_AFTER:
            raise model.unavailable()
        if self._sources[model.spec.id].awaits_download and self.started.is_set():  # a request never starts one
            raise _not_downloaded(model.spec.id)
        make_room_in_queue(model, self._policy, lambda: leases.waiting + leases.holding + model.requests.queued + 1)
        ticket = leases.request(granted=snapshot.admits)
        self._open_leases += 1
        try:
            if refusal := await ticket:
                raise refusal
            yield LeasedModel(model, self._policy, let_go=lambda: leases.give_back(ticket))
        finally:
            leases.give_back(ticket)
            self._open_leases -= 1
            self._lease_closed.set()

    @asynccontextmanager
    async def without_worker(self, name: str) -> AsyncIterator[None]:
        """Kill a model's worker, as a fault would, and hold back its recovery meanwhile."""
        async with self._neighbours.turn:
            if pid := self._models[name].snapshot.worker.pid:
                psutil.Process(pid).kill()
            await self._neighbours.until(lambda: self._models[name].snapshot.worker.pid != pid)
            yield

    def _route(self, name: str) -> Lifecycle:
        if len(self._models) == 1:
            return next(iter(self._models.values()))
        if model := self._models.get(self._aliases.get(name, name)):
            return model
        raise UnknownModelError(name, [*self._models, *self._aliases])

    async def _take_care(self) -> None:
        await self._load_at_start([model for model in self._models.values() if model.spec.load != "demand"])
        await self._download([name for name, model in self._models.items() if model.spec.load == "demand"])
        for name in (name for name, source in self._sources.items() if source.awaits_download):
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
        for name in (each for each in names if self._sources[each].awaits_download):
            try:
                await self._sources[name].locate()
            except CannotServeError as error:
                LogLines(name).failed(str(error))

    async def _retry_downloads(self) -> None:
        while missing := [name for name, source in self._sources.items() if source.awaits_download]:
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
