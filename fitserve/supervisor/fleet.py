"""All the models of one server: routing, loading in turn, eviction and draining."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from fitserve.fit.remedies import Lessons
from fitserve.fit.settings import Wish
from fitserve.supervisor.errors import CannotServeError, UnavailableError, UnknownModelError
from fitserve.supervisor.ledger import Ledger
from fitserve.supervisor.runner import Runner
from fitserve.supervisor.served import Served
from fitserve.supervisor.site import Claimed, ModelSpec, Policy, Site
from fitserve.supervisor.snapshot import snapshot
from fitserve.supervisor.status import ModelStatus
from fitserve.supervisor.tenancy import claims_of, evict_idle, make_room, plan_together

IDLE_UNLOAD_ON_DEMAND = 300
RETRY_A_FAILED_MODEL_AFTER = 30
RETRY_A_DOWNLOAD_AFTER = 300
ROUND_SECONDS = 0.5


class Fleet:
    def __init__(self, specs: Sequence[ModelSpec], policy: Policy, ledger: Ledger) -> None:
        site = Site(policy=policy, claimed_by_others=self._claimed_by_others, evict_idle_for=self._evict_idle_for)
        self._ledger = ledger
        self._runners = {spec.id: Runner(spec, site, ledger, self._check_for_survivors) for spec in specs}
        self._aliases = {alias: spec.id for spec in specs for alias in spec.aliases}
        self._turn = asyncio.Lock()  # held from choosing whom to evict until the newcomer is loaded
        self._loads: dict[Runner, asyncio.Task[None]] = {}
        self._shares: dict[str, dict[str, int]] = {}  # kept for the start-up models that are yet to load
        self._resident: set[str] = set()
        self._draining = False
        self._caretaker: asyncio.Task[None] | None = None
        self.started = asyncio.Event()
        self.all_failed = asyncio.Event()

    @property
    def ready(self) -> bool:
        return self.started.is_set() and not self._draining and not self.all_failed.is_set()

    def aliases(self) -> dict[str, str]:
        return self._aliases

    def status(self) -> list[ModelStatus]:
        return snapshot(list(self._runners.values()))

    def start(self) -> None:
        self._caretaker = asyncio.create_task(self._take_care())

    async def drain(self, seconds: float) -> None:
        self._draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                for runner in self._runners.values():
                    await runner.leases.until_unused()

    async def stop(self) -> None:
        self._draining = True
        tasks = [*self._loads.values(), *([self._caretaker] if self._caretaker else [])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(runner.stop() for runner in self._runners.values()))
        await asyncio.to_thread(self._ledger.close)

    @asynccontextmanager
    async def lease(self, name: str | None) -> AsyncIterator[Served]:
        runner = self._route(name or "")
        served, leases = Served(runner), runner.leases
        if self._draining:
            raise UnavailableError("The server is stopping.")
        if runner.state == "failed" and time.monotonic() - runner.failed_at < RETRY_A_FAILED_MODEL_AFTER:
            raise UnavailableError(f"The model {runner.spec.id} is not available: {runner.error}")
        if runner.model.awaits_download and self.started.is_set():  # a request never starts a download
            raise UnavailableError(f"The model {runner.spec.id} could not be downloaded; the server's log says why.")
        served.check_queue(leases.count)
        ticket = leases.request()
        try:
            if runner.loaded and not leases.closing:
                leases.grant_waiting()
            elif runner not in self._loads:
                self._loads[runner] = asyncio.create_task(self._load_on_demand(runner))
            if refusal := await ticket:
                raise refusal
            yield served
        finally:
            leases.give_back(ticket)

    def _route(self, name: str) -> Runner:
        if len(self._runners) == 1:
            return next(iter(self._runners.values()))
        if runner := self._runners.get(self._aliases.get(name, name)):
            return runner
        raise UnknownModelError(name, [*self._runners, *self._aliases])

    async def _take_care(self) -> None:
        async with self._turn:
            await self._load_at_start()
            await self._download([each for each in self._runners.values() if each.spec.load == "demand"])
        self.started.set()
        self._check_for_survivors()
        await asyncio.gather(self._make_rounds(), self._retry_downloads())

    async def _make_rounds(self) -> None:
        while True:
            await asyncio.sleep(ROUND_SECONDS)
            for runner in self._runners.values():
                await runner.look_after()
                await self._unload_if_idle(runner)

    async def _retry_downloads(self) -> None:
        while missing := [each for each in self._runners.values() if each.model.awaits_download]:
            await asyncio.sleep(RETRY_A_DOWNLOAD_AFTER)
            await self._download(missing)

    @staticmethod
    async def _download(runners: Sequence[Runner]) -> None:
        for runner in (each for each in runners if each.model.awaits_download):
            try:
                await runner.model.locate()
            except CannotServeError as error:
                runner.record.say(logging.ERROR, "failed", str(error))

    async def _load_at_start(self) -> None:
        runners = [runner for runner in self._runners.values() if runner.spec.load != "demand"]
        self._shares = await plan_together(runners) if len(runners) > 1 else {each.spec.id: {} for each in runners}
        self._resident = set(self._shares)
        for runner in runners:
            if runner.spec.id not in self._resident:
                await runner.model.close()
                runner.record.say(logging.INFO, "on_demand", "does not fit beside the others, so it loads on demand")
        for runner in runners:
            if self._shares.pop(runner.spec.id, None) is not None:
                await runner.load(make_room=lambda: asyncio.sleep(0))
                self._answer_waiting(runner)

    async def _load_on_demand(self, runner: Runner) -> None:
        try:
            async with self._turn:
                if runner.leases.waiting and not runner.loaded and not runner.model.awaits_download:
                    await runner.load(make_room=lambda: make_room(runner, self._evictable_for(runner)))
                self._answer_waiting(runner)
        finally:
            del self._loads[runner]

    @staticmethod
    def _answer_waiting(runner: Runner) -> None:
        if runner.loaded:
            runner.leases.grant_waiting()
        else:
            runner.leases.refuse_waiting(
                UnavailableError(f"The model {runner.spec.id} is not available: {runner.error or 'see the log'}")
            )

    async def _evict_idle_for(self, model: str, wish: Wish, lessons: Lessons) -> bool:
        claimant = self._runners[model]
        return self.started.is_set() and await evict_idle(claimant, self._evictable_for(claimant), wish, lessons)

    def _evictable_for(self, claimant: Runner) -> list[Runner]:
        others = [each for each in self._runners.values() if each is not claimant]
        evictable = [each for each in others if each.loaded and each.spec.load != "start"]
        return sorted(evictable, key=lambda each: (bool(each.leases.held), each.leases.last_used))

    async def _unload_if_idle(self, runner: Runner) -> None:
        limit = runner.spec.idle_unload
        if limit is None:
            limit = 0 if runner.spec.id in self._resident else IDLE_UNLOAD_ON_DEMAND
        if not (limit and runner.state == "ready" and runner.leases.idle_seconds >= limit) or self._turn.locked():
            return
        async with self._turn:
            if not runner.leases.count:
                runner.leases.closing = True
                runner.record.say(logging.INFO, "unloaded", f"unloaded after {limit:g} s without a request")
                await runner.unload("it was idle")
                runner.leases.closing = False

    def _claimed_by_others(self, model: str) -> Claimed:
        held: Counter[str] = Counter()
        promised: Counter[str] = Counter()
        for other, runner in self._runners.items():
            if other != model:
                holds, needs = claims_of(runner)
                held.update(holds)
                promised.update(needs or self._shares.get(other, {}))
        return Claimed(held, promised)

    def _check_for_survivors(self) -> None:
        if self._resident and all(runner.state == "failed" for runner in self._runners.values()):
            self.all_failed.set()
