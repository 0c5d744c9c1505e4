"""Keep a worker open on one model, and ask it what there is and what would fit."""

import asyncio
import logging
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from fitserve import messages as m
from fitserve.errors import CannotServeError
from fitserve.file_stamps import overwritten
from fitserve.fit.budget import Budget
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.eviction import Machine, candidates
from fitserve.fit.lessons import Lessons
from fitserve.fit.memory import HOST, Device, Hardware, Memory
from fitserve.fit.plan import NoFitError, Plan, Proposal
from fitserve.fit.settings import ModelShape, Settings
from fitserve.fit.wish import Wish
from fitserve.hardware.cores import usable_cores
from fitserve.hardware.devices import cross_check, missing_backend_advice
from fitserve.hardware.host import anonymous_bytes, read_host
from fitserve.intake.pool import Intake, Lane
from fitserve.nodes.client import NodeError, NodeInfo, ask_node
from fitserve.process.worker import RefusedError, Worker, WorkerFailedError
from fitserve.supervisor.neighbours import Neighbours
from fitserve.supervisor.snapshot import WorkerFacts
from fitserve.supervisor.source import Source, changed_files
from fitserve.supervisor.spec import ModelSpec, Policy

logger = logging.getLogger("fitserve")

R = TypeVar("R", bound=m.Reply)


class Connection(NamedTuple):
    worker: Worker
    intake: Intake


class ModelWorker:
    def __init__(
        self, spec: ModelSpec, policy: Policy, source: Source, neighbours: Neighbours, lanes: tuple[Lane, ...] = ()
    ) -> None:
        """Without `lanes` it only plans, and takes no client's input."""
        self.spec, self._policy, self._source, self._neighbours, self._lanes = spec, policy, source, neighbours, lanes
        self.facts = WorkerFacts()
        self._worker: Worker | None = None
        self._intake: Intake | None = None
        self._engine_source = ""
        self._idle_bytes = 0  # of the worker with nothing loaded
        self._connected: set[str] = set()
        self._warnings: set[str] = set()

    @property
    def shape(self) -> ModelShape:
        assert self.facts.info, "it has been opened"
        return self.facts.info.shape

    @property
    def connection(self) -> Connection:
        assert self._worker and self._intake, "it is open for serving"
        return Connection(self._worker, self._intake)

    @property
    def failure(self) -> WorkerFailedError | None:
        return self._worker.failure if self._worker else None

    @property
    def stalled(self) -> bool:
        return self._worker is not None and self._worker.stalled

    async def locate(self) -> m.ModelFiles:
        return (await self._source.locate()).files

    async def changed_files(self) -> list[str]:
        """Since the latest worker opened them."""
        return await changed_files(self.facts.stamps)

    async def fail_if_overwritten(self) -> None:
        if self._worker and (paths := await asyncio.to_thread(overwritten, self.facts.stamps)):
            self._worker.fail(Failure(Cause.UNKNOWN, words=f"{paths[0]} was overwritten"), outside=True)

    async def open(self) -> None:
        """Start a worker, unless a sound one has the present files open. Nothing else here starts one."""
        located, policy = await self._source.locate(), self._policy
        if self._worker and not self.failure and located.files.stamps == self.facts.stamps:
            return
        await self.close()
        try:
            opened = await self._start(located.files)
            survey = await self.call(m.Survey(), m.Surveyed)
        except RefusedError as error:
            raise CannotServeError(str(error)) from error
        info = replace(opened.info, sampling=opened.info.sampling | self.spec.sampling)
        self.facts = replace(self.facts, engine=survey.engine, info=info, fingerprint=located.fingerprint)
        self._engine_source, self._idle_bytes = survey.engine_source, anonymous_bytes(self.facts.pid or 0)
        if policy.nodes and "RPC" not in survey.backends:
            raise CannotServeError(m.NO_RPC)
        self._warn_once(missing_backend_advice(survey.backends, survey.devices))
        if not opened.can_estimate:
            self._warn_once("this engine's dry runs cannot be read, so estimates are rough and real loads decide")

    async def _start(self, files: m.ModelFiles) -> m.Opened:
        policy, inbox = self._policy, self._neighbours.inboxes.get(self.spec.id)
        intake = self._intake = Intake(self._lanes) if self._lanes else None
        descriptor = intake.workers_end.fileno() if intake else None
        self._worker = await Worker.start(
            verbose=policy.verbose,
            hang_seconds=policy.hang_seconds,
            command=policy.worker_command,
            descriptors=() if descriptor is None else (descriptor,),
            on_failure=inbox.ring if inbox else lambda: None,
        )
        if intake:
            intake.workers_end.close()
        self.facts, self._connected = replace(self.facts, pid=self._worker.pid, stamps=files.stamps), set()
        threads = self.spec.wish.threads or usable_cores()
        return await self.call(m.Open(files, threads, self.spec.chat_template, descriptor), m.Opened)

    async def close(self) -> None:
        if self._intake:
            self._intake.close()
        if self._worker:
            await self._worker.stop()
        self._worker, self._intake, self.facts = None, None, replace(self.facts, pid=None)

    async def call(self, call: m.Call, expected: type[R]) -> R:
        if self._worker is None:
            raise WorkerFailedError(Failure(Cause.NONE, words="the worker was stopped"), outside=True)
        return await self._worker.call(call, expected)

    async def survey(self, trial: Mapping[str, int] | None = None) -> Hardware:
        """With `trial`, it finds out by allocating whether those devices give that much."""
        nodes = await self._usable_nodes()
        try:
            call = m.Survey(dict(trial or {}), tuple(nodes), self._policy.assumed_gpus)
            devices = (await self.call(call, m.Surveyed)).devices
        except RefusedError as error:
            raise CannotServeError(str(error)) from error
        self._connected |= nodes.keys()
        neighbours = self._neighbours.of(self.spec.id)

        def others(name: str) -> int:
            return sum(each.held.get(name, 0) for each in neighbours)

        held = max(0, anonymous_bytes(self.facts.pid or 0) - self._idle_bytes)
        host = read_host(own=anonymous_bytes(os.getpid()) + self._idle_bytes + others(HOST), held=held)
        hardware = Hardware(cross_check([_within_offer(device, nodes) for device in devices]), host)
        ours = {device.name: device.held + others(device.name) for device in devices}
        self.facts = replace(self.facts, hardware=hardware, surveyed=time.monotonic(), ours_when_surveyed=ours)
        return hardware

    def budget(self, hardware: Hardware, lessons: Lessons) -> Budget:
        return self._machine(hardware, lessons).budget()

    def credible(self, hardware: Hardware, lessons: Lessons) -> Lessons:
        return lessons.with_withheld(self._machine(hardware, lessons).credible_withheld())

    async def plan(self, wish: Wish, budget: Budget, lessons: Lessons) -> Plan:
        try:
            return (await self.call(m.MakePlan(self._possible(wish, budget), budget, lessons.ceilings), m.Planned)).plan
        except RefusedError as error:
            raise NoFitError(str(error)) from error

    async def propose(self, hardware: Hardware, lessons: Lessons, floors: Sequence[int] = ()) -> Proposal:
        """The best plan, stretched to the first of the contexts in `floors` that any settings can hold."""
        wish, budget = self.spec.wish, self.budget(hardware, lessons)
        plan = await self.plan(wish, budget, lessons)
        for floor in floors:
            if floor <= plan.settings.context:
                break
            with suppress(NoFitError):
                longer = await self.plan(replace(wish, min_context=floor), budget, lessons)
                return Proposal(plan=longer, lessons=lessons, usual_context=plan.settings.context)
        return Proposal(plan=plan, lessons=lessons)

    def evictable(self, *, idle_since: float | None = None) -> list[str]:
        return candidates(self._neighbours.of(self.spec.id), idle_since=idle_since)

    async def choose_victims(self, order: list[str], wish: Wish, hardware: Hardware, lessons: Lessons) -> list[str]:
        if not order:
            return []
        machine = self._machine(hardware, lessons)
        call = m.ChooseVictims(self._possible(wish, machine.budget()), machine, lessons.ceilings, order)
        return (await self.call(call, m.Chosen)).victims

    async def dry_run(self, settings: Settings) -> Memory:
        """Raises `RefusedError` for settings that the engine will not take."""
        return (await self.call(m.DryRun(settings), m.Measured)).memory

    async def load(self, plan: Plan) -> Memory:
        settings, worker = plan.settings, self.connection.worker
        uses_nodes = any(each.remote and each.name in settings.devices for each in plan.budget.devices)
        worker.expect(serving=False, uses_nodes=uses_nodes)
        try:
            actual = (await self.call(m.Load(settings), m.Measured)).memory
        except RefusedError as error:
            raise WorkerFailedError(Failure(Cause.NOT_MEMORY, words=str(error))) from error
        if paths := await self.changed_files():
            raise WorkerFailedError(Failure(Cause.NONE, words=f"{paths[0]} changed while it was read"), outside=True)
        worker.expect(serving=True, only_gpus=settings.all_on_gpus(self.shape.layers), uses_nodes=uses_nodes)
        return actual

    def _machine(self, hardware: Hardware, lessons: Lessons) -> Machine:
        return Machine(hardware, self._policy.limits, lessons.corrections, self._neighbours.of(self.spec.id))

    def _possible(self, wish: Wish, budget: Budget) -> Wish:
        """Without the named devices of nodes that are gone, which are no typing errors."""
        if not wish.devices:
            return wish
        present = {device.name for device in budget.devices}
        kept = (name for name in wish.devices if name in present or name.rpartition("/")[0] not in self._policy.nodes)
        return replace(wish, devices=tuple(kept))

    async def _usable_nodes(self) -> dict[str, NodeInfo]:
        usable = {}
        for endpoint in self._policy.nodes:
            try:
                usable[endpoint] = await ask_node(endpoint, self._engine_source, ours=endpoint in self._connected)
            except NodeError as error:
                self._warn_once(f"not using the node {endpoint}: {error}")
        return usable

    def _warn_once(self, warning: str | None) -> None:
        if warning and warning not in self._warnings:
            self._warnings.add(warning)
            logger.warning("%s", warning)


def _within_offer(device: Device, nodes: Mapping[str, NodeInfo]) -> Device:
    if not device.endpoint:
        return device
    offer = nodes[device.endpoint].devices[int(device.name.rpartition("/")[2])]
    total = device.total if offer.limit is None else min(device.total, offer.limit)
    free = device.free if offer.free is None else offer.free
    return replace(device, total=total, free=max(0, min(free, total - device.held)))
