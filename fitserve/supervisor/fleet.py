"""All the models of one server: the start, leases for requests, an operator's actions, and the stop."""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import psutil
from msgspec.structs import replace

from fitserve.fit.attempt import Attempt
from fitserve.fit.budget import Limits, TrafficBounds
from fitserve.fit.device_amounts import DeviceAmounts
from fitserve.fit.sharing import Claim
from fitserve.planning.spec import ModelSpec, Policy
from fitserve.planning.surveyor import WorkerFacts
from fitserve.protocol.errors import CannotServeError, ServeError, UnavailableError
from fitserve.protocol.status import ModelStatus, Phase, PodLoad
from fitserve.protocol.tokens import Task
from fitserve.supervisor.arbiter import Arbiter
from fitserve.supervisor.interface import Description
from fitserve.supervisor.leased_model import LeasedModel, make_room_in_queue
from fitserve.supervisor.ledger import Ledger
from fitserve.supervisor.limits import LimitChanger
from fitserve.supervisor.lookout import CARDS_SECONDS, MODELS_SECONDS, Lookout, read_cards
from fitserve.supervisor.model.lifecycle import Lifecycle
from fitserve.supervisor.model.moves import Forget, Load, Size, Unload
from fitserve.supervisor.record.log import ModelLog
from fitserve.supervisor.routing import ReadEntries, Router
from fitserve.supervisor.states import LOADED, State
from fitserve.supervisor.status import pod_load, statuses, unwatched_cards

RETRY_A_FAILED_MODEL_AFTER = 30
RETRY_A_DOWNLOAD_AFTER = 300


class Fleet:
    """The supervisor as a whole. `interface.Models` says what its methods promise."""

    def __init__(
        self, specs: Sequence[ModelSpec], policy: Policy, ledger: Ledger, read_again: ReadEntries | None = None
    ) -> None:
        self.started = asyncio.Event()
        self.all_failed = asyncio.Event()
        self._policy = policy
        self._ledger = ledger
        self._arbiter = Arbiter(policy)
        self._router = Router(specs, read_again, policy, self._arbiter, ledger, self._spawn)
        self._models = self._router.known
        self._limit_changer = LimitChanger(self._arbiter, lambda: self._router.shown, self._spawn)
        self._models_lookout = Lookout("the list of models", self._router.look_again, MODELS_SECONDS, self._spawn)
        self._cards_lookout = Lookout("the idle cards", self._read_idle_cards, CARDS_SECONDS, self._spawn)
        self._scouted = WorkerFacts()
        self._tasks: set[asyncio.Task[None]] = set()
        self._broken = asyncio.Event()
        self._draining = self._stopped = False
        self._open_leases = 0
        self._lease_closed = asyncio.Event()

    @property
    def ready(self) -> bool:
        models = self._router.shown
        stuck = [model for model in models if model.stalled or model.source.awaits_download]
        is_stuck = bool(stuck) and all(model in stuck or model.snapshot.error for model in models)
        return self.started.is_set() and not (self._draining or is_stuck or self._have_all_failed())

    def unserved(self) -> list[str]:
        offered = self._router.offered.items()
        return [id for id, model in offered if model.source.awaits_download or model.snapshot.state is State.FAILED]

    @property
    def phase(self) -> Phase:
        if self._draining:
            return "draining"
        if not self.started.is_set():
            return "starting"
        return "serving" if self.ready else "failed"

    @property
    def ids(self) -> list[str]:
        return list(self._router.offered)

    @property
    def entries(self) -> list[ModelSpec]:
        return [route.entry for route in self._router.routes.values()]

    @property
    def limits(self) -> Limits:
        return self._arbiter.limits

    @property
    def traffic_bounds(self) -> TrafficBounds:
        return self._arbiter.traffic_bounds

    def aliases(self) -> dict[str, str]:
        return self._router.aliases

    def status(self) -> list[ModelStatus]:
        models = self._router.shown
        pairs = zip(models, statuses(models, self._scouted), strict=True)
        return [replace(status, id=self._router.id_of(model)) for model, status in pairs]

    def pod_load(self) -> PodLoad:
        return pod_load(self._router.shown)

    async def refresh_status(self, *, idle_cards: bool) -> None:
        if self.started.is_set() and not self._draining:
            await self._models_lookout.ask()
            if idle_cards and self._unwatched_cards(CARDS_SECONDS) and not self._arbiter.load_lock.locked():
                await self._cards_lookout.ask()

    def _unwatched_cards(self, seconds: float) -> list[str]:
        cards = unwatched_cards([model.snapshot for model in self._router.shown], self._scouted, seconds)
        return [card.name for card in cards if not self.limits.bars(card)]

    async def _read_idle_cards(self) -> None:
        self._scouted = await read_cards(self._unwatched_cards(0), self._policy, self._arbiter)

    def attempts_of(self, model_id: str) -> Sequence[Attempt]:
        route = self._router.routes.get(model_id)
        return route.model.snapshot.attempts if route else ()

    # Starting and stopping

    def start(self) -> None:
        for model in self._models.values():
            self._spawn(model.run())
        self._spawn(self._start_models())

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, and give the running ones this long to finish."""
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
        for ending in endings:
            if isinstance(ending, Exception):
                raise ending

    async def until_broken(self) -> None:
        """Returns if a model's task ends, which only a bug can make it do. `stop` then raises that."""
        await self._broken.wait()

    # Requests

    @asynccontextmanager
    async def lease(self, name: str | None, request_id: str = "", task: Task = "text") -> AsyncIterator[LeasedModel]:
        route = await self._router.for_request(name, task)
        model = route.model
        self._require_running()
        snapshot, leases = model.snapshot, model.leases
        failed_lately = (
            snapshot.state is State.FAILED and time.monotonic() - snapshot.since < RETRY_A_FAILED_MODEL_AFTER
        )
        if failed_lately and model.spec is model.wanted_spec:
            raise model.unavailable()
        if model.source.awaits_download and self.started.is_set():  # a request never starts a download
            raise _not_downloaded(model.spec.id)
        make_room_in_queue(model, self._policy, newcomers=leases.waiting + leases.holding + 1)

        ticket = leases.request(request_id, granted=model.admits)
        self._open_leases += 1
        try:
            if refusal := await ticket:
                raise refusal
            yield LeasedModel(route, self._policy, self.traffic_bounds, release=lambda: leases.give_back(ticket))
        finally:
            leases.give_back(ticket)
            self._open_leases -= 1
            self._lease_closed.set()

    async def id_for(self, name: str | None) -> str:
        return (await self._router.for_request(name, "text")).model_id

    async def listed_name(self, name: str) -> str:
        return (await self._router.named(name)).entry.id

    async def look_for_models(self) -> None:
        await self._router.look_again()

    async def files_ids(self) -> dict[str, str]:
        found = {name: await model.source.files_id() for name, model in self._router.offered.items()}
        return {name: files_id for name, files_id in found.items() if files_id}

    async def describe(self, name: str | None, *, read_files: bool = True) -> Description:
        entry, model, model_id = self._router.leaving(name) or await self._router.for_request(name, "text")
        located = await model.source.peek() if read_files or not entry.found_at else None
        return Description(entry, model_id, located, model.idle.seconds_left)

    def keep_loaded(self, model_id: str, seconds: float, *, by_operator: bool) -> bool:
        route = self._router.routes.get(model_id)
        return route is not None and route.model.idle.wish(seconds, by_operator=by_operator)

    # An operator's actions

    async def load(self, name: str) -> str:
        _, model, model_id = await self._router.named(name)
        await self._until_started()
        if model.source.awaits_download:
            raise _not_downloaded(model.spec.id)
        ticket = model.leases.request(None, granted=model.admits)  # so that it waits as a request would
        try:
            if refusal := await ticket:
                raise refusal
        finally:
            model.leases.give_back(ticket)
        return model_id

    async def unload(self, name: str) -> str:
        _, model, model_id = await self._router.named(name)
        await self._until_started()
        await model.ask(Unload("unloaded at an operator's request"))
        return model_id

    async def forget(self, name: str | None) -> list[str]:
        models = [(await self._router.named(name)).model] if name else self._router.shown
        await self._until_started()
        for model in models:
            await model.ask(Forget())
        return list(map(self._router.id_of, models))

    async def change_limits(self, changes: Mapping[str, DeviceAmounts | None]) -> None:
        await self._until_started()
        await asyncio.shield(self._limit_changer.change(changes))  # a client that leaves must not leave it half done
        self._require_running()

    async def reconfigure(
        self,
        entries: Sequence[ModelSpec],
        read_again: ReadEntries | None,
        default_model: str | None,
        limits: Mapping[str, DeviceAmounts | None],
    ) -> list[Lifecycle]:
        """Serve these entries from now on, and return the models to `settle`.

        Raises `BadInputError`, and changes nothing, if a loaded model could not take its new settings or the limits.
        """
        await self._until_started()
        before = {model: model.spec for model in self._router.offered.values()}
        await self._limit_changer.decide(limits, self._router.new_settings(entries))
        self._router.reconfigure(entries, read_again, default_model)  # before the refits that were just spawned begin

        def must_load(model: Lifecycle) -> bool:
            old, new = before.get(model), model.wanted_spec
            if model.snapshot.state in LOADED:
                return new is not model.spec  # it unloads for a new worker
            return new.load == "start" and not (old and old.load == "start" and old.loads_as(new))

        return list(filter(must_load, self._router.offered.values()))

    async def settle(self, to_load: Sequence[Lifecycle]) -> list[str]:
        """Wait for the refits, downloads and loads that `reconfigure` calls for. Returns what went wrong."""
        await self._limit_changer.until_applied()
        await self._arbiter.until(lambda: self._draining or all(model.spec is model.wanted_spec for model in to_load))
        problems = await self._download(self._undownloaded())
        for model in to_load:
            if not model.source.awaits_download:
                try:
                    await self.load(self._router.id_of(model))
                except ServeError as error:
                    problems.append(str(error))
        self._require_running()
        return problems

    @asynccontextmanager
    async def without_worker(self, name: str) -> AsyncIterator[None]:
        """For `fitserve check`: kill a model's worker, as a fault would, and hold back its recovery meanwhile."""
        model = self._models[name]
        async with self._arbiter.load_lock:
            if pid := model.snapshot.worker.pid:
                psutil.Process(pid).kill()
            await self._arbiter.until(lambda: model.snapshot.worker.pid != pid)
            yield

    def _require_running(self) -> None:
        if self._draining:
            raise UnavailableError("The server is stopping.")

    async def _until_started(self) -> None:
        await self._arbiter.until(lambda: self._arbiter.started or self._draining)
        self._require_running()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def ended(task: asyncio.Task[None]) -> None:
            if task.cancelled() or not task.exception():
                self._tasks.discard(task)
            else:
                self._broken.set()

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(ended)
        if self._stopped:
            task.cancel()
        return task

    async def _start_models(self) -> None:
        models = list(self._models.values())
        await self._load_at_start([model for model in models if model.spec.load != "demand"])
        await self._download([model for model in models if model.spec.load == "demand"])
        for model in self._undownloaded():
            model.leases.refuse_waiting(_not_downloaded(model.spec.id))
        self._arbiter.finish_start()
        self.started.set()
        await asyncio.gather(self._retry_downloads(), self._watch_for_survivors(), self._router.watch_loaded_models())

    async def _load_at_start(self, models: Sequence[Lifecycle]) -> None:
        claims: dict[str, Claim | None] = {}
        for model in models:
            claims[model.spec.id] = await model.ask(Size()) if len(models) > 1 else None
        residents = self._arbiter.share_at_start(claims)
        for model in models:
            if model.spec.id not in residents:
                ModelLog(model.spec.id).on_demand()
                await model.ask(Unload("it loads on demand"))
        for model in models:
            if model.spec.id in residents:
                await model.ask(Load(at_start=True))

    async def _download(self, models: Sequence[Lifecycle]) -> list[str]:
        problems = []
        for model in models:
            if model.source.awaits_download:
                try:
                    await model.source.locate()
                except CannotServeError as error:
                    ModelLog(model.spec.id).failed(str(error))
                    problems.append(f"{model.spec.id}: {error}")
        return problems

    def _undownloaded(self) -> list[Lifecycle]:
        return [model for model in self._router.offered.values() if model.source.awaits_download]

    async def _retry_downloads(self) -> None:
        while True:
            await asyncio.sleep(RETRY_A_DOWNLOAD_AFTER)
            missing = self._undownloaded()
            await self._download(missing)
            for model in missing:
                if model.snapshot.state is State.FAILED:  # it keeps a pod unready, so no request comes to load it
                    with suppress(ServeError):
                        await self.load(self._router.id_of(model))

    async def _watch_for_survivors(self) -> None:
        await self._arbiter.until(self._have_all_failed)
        self.all_failed.set()

    def _have_all_failed(self) -> bool:
        """Whether the server should exit. A load on demand that fails never ends it, since a later one may succeed."""
        snapshots = [model.snapshot for model in self._router.shown]
        if not all(snapshot.error for snapshot in snapshots):
            return False
        if not any(self._arbiter.is_resident(model.spec.id) for model in self._router.shown):
            return False
        last_to_fail = max(snapshots, key=lambda snapshot: snapshot.since)
        return not last_to_fail.failed_on_demand


def _not_downloaded(model: str) -> UnavailableError:
    return UnavailableError(f"The model {model} is still on its way, or could not be downloaded; see the server's log.")
