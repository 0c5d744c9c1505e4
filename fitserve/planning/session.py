"""Keep a worker open on one model, and ask it what there is and what would fit."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from fitserve.fit.budget import Budget, Limits
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.learned_limits import LearnedLimits
from fitserve.fit.memory import Hardware, Memory, ModelShape
from fitserve.fit.plan import NoFitError, Plan, Proposal
from fitserve.fit.planner.reasons import in_words
from fitserve.fit.planner.speed import Speedometer
from fitserve.fit.settings import RequestedSettings, Settings
from fitserve.fit.sharing import Machine, candidates
from fitserve.hardware.host import usable_cores
from fitserve.hardware.unused_gpus import unused_gpu_advice
from fitserve.planning.source import Source, changed_files
from fitserve.planning.spec import Located, ModelSpec, Policy
from fitserve.planning.speeds import Speeds
from fitserve.planning.surveyor import Surveyor
from fitserve.protocol import messages as m
from fitserve.protocol.errors import CannotServeError
from fitserve.protocol.file_stamps import overwritten
from fitserve.supervisor.load_steps import load_in_steps
from fitserve.supervisor.neighbours import Neighbours
from fitserve.supervisor.snapshot import WorkerFacts
from fitserve.worker.gpus import Cards
from fitserve.worker.intake.pool import Intake, Lanes
from fitserve.worker.process import RefusedError, Worker, WorkerFailedError
from fitserve.worker.visible_gpus import CardView

R = TypeVar("R", bound=m.Reply)

CATCH_UP_SECONDS = 10
ROUGH_ESTIMATES = "this engine's dry runs cannot be read, so estimates are rough and real loads decide"


class Connection(NamedTuple):
    worker: Worker
    intake: Intake


class PlanningSession:
    def __init__(
        self, spec: ModelSpec, policy: Policy, source: Source, neighbours: Neighbours, lanes: Lanes | None = None
    ) -> None:
        """Without `lanes` it only plans, and takes no client's input."""
        self.spec, self._policy, self._source, self._neighbours, self._lanes = spec, policy, source, neighbours, lanes
        self.facts = WorkerFacts()
        self._worker: Worker | None = None
        self._intake: Intake | None = None
        named = () if policy.assumed_gpus else spec.requested.devices
        self._cards = Cards(
            policy.start_worker, named, neighbours.driver_costs, lambda: neighbours.held_beside(spec.id)
        )
        self._surveyor, self._threads = Surveyor(policy), spec.requested.threads or usable_cores()
        self.speeds = Speeds(policy, self._threads)
        self._head_crashed: tuple[str, str] = "", ""  # under which fingerprint, and with which words
        self._located = Located(m.ModelFiles(""), "")
        self._can_estimate = True
        self._loaded: Memory = ()

    @property
    def shape(self) -> ModelShape:
        assert self.facts.info, "it has been opened"
        return self.facts.info.shape

    @property
    def limits(self) -> Limits:
        return self._neighbours.limits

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

    async def also_without_projector(self, work: Callable[[], Awaitable[None]]) -> None:
        await self._source.also_without_projector(work)

    async def changed_files(self) -> list[str]:
        """Since the latest worker opened them."""
        return await changed_files(self.facts.stamps)

    async def fail_if_overwritten(self) -> None:
        if self._worker and (paths := await asyncio.to_thread(overwritten, self.facts.stamps)):
            self._worker.fail(Failure(Cause.UNKNOWN, words=f"{paths[0]} was overwritten"), outside=True)

    @property
    def holds_cards(self) -> bool:
        return self._worker is not None and bool(self._cards.touched)

    def stand_ins(self, devices: Collection[str]) -> list[str]:
        """Those of them that dry runs only imitate."""
        return [name for name in self._cards.among(devices) if name not in self._cards.touched]

    async def open(self, devices: Collection[str] | None = None) -> None:
        """Start a worker on these cards or on all with room, unless a sound one has the present files open."""
        located = await self._source.locate()
        if self._worker and not self.failure and located.files.stamps == self.facts.stamps:
            return
        await self.close()
        self._located = located
        await self._open_cards(devices)
        engine, seen = self._cards.engine, self._cards.complete((await self.call(m.Survey(), m.Surveyed)).devices)
        if self._policy.nodes and "RPC" not in engine.backends:
            raise CannotServeError(m.NO_RPC)
        wants_gpu = self.spec.requested.devices != () and not self._policy.assumed_gpus
        warnings = unused_gpu_advice(engine.backends, engine.failed, seen) if wants_gpu else []
        warnings += [] if self._can_estimate else [ROUGH_ESTIMATES]
        if self._source.projector_problem:
            warnings.append(self._source.projector_problem)
        self.facts = replace(self.facts, engine=engine.engine, warnings=tuple(warnings))

    async def move_to(self, source: Source) -> None:
        """Plan for another quantization from now on, in the same worker if it is sound."""
        self._source, self.speeds = source, Speeds(self._policy, self._threads)
        if self._worker and not self.failure and self.facts.info:
            self._located = await source.locate()
            await self._read_files(self._worker)
        await self.open()

    async def prepare_for(self, settings: Settings) -> bool:
        """Move to the cards that these settings use, in a new worker if need be. False if they must be planned anew."""
        assert self.facts.hardware, "it has been surveyed"
        if not all(map(self.facts.hardware.device, settings.devices)):
            return False
        if self.stand_ins(settings.devices):
            await self._open_cards([*self._cards.touched, *settings.devices])
            return False
        if len(self._cards.touched) > len(self._cards.among(settings.devices)):
            await self._open_cards(settings.devices)
            await self.survey()
        return not self.stand_ins(settings.devices)

    async def look_at_other_cards(self) -> None:
        await self._cards.look_again()
        self.facts = replace(self.facts, read_at=dict.fromkeys(self.facts.read_at, time.monotonic()))

    async def _open_cards(self, devices: Collection[str] | None) -> None:
        try:
            self._surveyor.meet((await self._cards.open(self._start, devices)).pid)
        except RefusedError as error:
            raise CannotServeError(str(error)) from error

    async def _start(self, view: CardView) -> Worker:
        """It forks its intake before any card is touched, so that no fork holds on to a context."""
        await self.close()
        inbox = self._neighbours.inboxes.get(self.spec.id)
        intake = self._intake = Intake(self._lanes) if self._lanes else None
        descriptor = intake.workers_end.fileno() if intake else None
        worker = self._worker = await self._policy.start_worker(
            view,
            descriptors=() if descriptor is None else (descriptor,),
            on_failure=inbox.ring if inbox else lambda: None,
        )
        if intake:
            intake.workers_end.close()
        return worker if await self._read_files(worker, descriptor) else await self._start(view)

    async def _read_files(self, worker: Worker, descriptor: int | None = None) -> bool:
        """False if the head crashed the worker. The next one goes without it."""
        files, fingerprint = self._located.files, self._located.fingerprint
        self.facts = replace(self.facts, pid=worker.pid, stamps=files.stamps)
        spec = self.spec
        opened = await worker.call(m.Open(files, self._threads, spec.chat_template, descriptor, spec.pooling), m.Opened)
        shape = opened.info.shape
        if shape.has_head and not shape.head_problem and self.spec.requested.mtp is not False:
            known = self._head_crashed[1] if self._head_crashed[0] == fingerprint else ""
            try:
                shape = replace(shape, head_problem=(await worker.call(m.TryHead(known), m.Tried)).problem)
            except WorkerFailedError as error:
                if known or error.outside:
                    raise
                self._head_crashed = fingerprint, in_words(error.failure) or "it crashes the engine"
                return False
        info = replace(opened.info, shape=shape, sampling=opened.info.sampling | spec.sampling)
        info = replace(info, prefill_assistant=spec.prefill_assistant, template_kwargs=spec.template_kwargs)
        self.facts, self._can_estimate = replace(self.facts, info=info, fingerprint=fingerprint), opened.can_estimate
        return True

    async def close(self) -> None:
        await self._keep_conversations()
        if self._intake:
            self._intake.close()
        if self._worker:
            await self._worker.stop()
        self._worker, self._intake, self.facts = None, None, replace(self.facts, pid=None)
        self._loaded = ()

    async def call(self, call: m.Call, expected: type[R]) -> R:
        if self._worker is None:
            raise WorkerFailedError(Failure(Cause.NONE, words="the worker was stopped"), outside=True)
        return await self._worker.call(call, expected)

    async def survey(self, trial: Mapping[str, int] | None = None) -> Hardware:
        """With `trial`, it finds out by allocating whether those devices give that much."""
        nodes = await self._surveyor.usable_nodes(self._cards.engine.engine_source)
        try:
            found = (await self.call(m.Survey(dict(trial or {}), tuple(nodes)), m.Surveyed)).devices
        except RefusedError as error:
            raise CannotServeError(str(error)) from error
        others = self._neighbours.held_beside(self.spec.id)
        hardware = self._surveyor.hardware(self._cards.complete(found), nodes, self._loaded, others)
        ours = {each.name: each.held + each.driver - each.driver_due + others[each.name] for each in hardware.devices}
        now, before = time.monotonic(), self.facts.read_at
        read_at = {each.name: before.get(each.name, now) if each.untouched else now for each in hardware.devices}
        self.facts = replace(self.facts, hardware=hardware, read_at=read_at, ours_when_surveyed=ours)
        return hardware

    async def unload(self) -> None:
        """All but the weights."""
        await self._keep_conversations()
        await self.call(m.Unload(), m.Done)
        self._loaded = ()

    def machine(self, hardware: Hardware, learned: LearnedLimits) -> Machine:
        return Machine(
            hardware, self.limits, learned.corrections, self._neighbours.of(self.spec.id), self._neighbours.traffic
        )

    def budget(self, hardware: Hardware, learned: LearnedLimits) -> Budget:
        return self.machine(hardware, learned).budget()

    def credible(self, hardware: Hardware, learned: LearnedLimits) -> LearnedLimits:
        return learned.with_withheld(self.machine(hardware, learned).credible_withheld())

    async def plan(self, requested: RequestedSettings, budget: Budget, learned: LearnedLimits) -> Plan:
        try:
            return (
                await self.call(
                    m.MakePlan(self._surveyor.possible(requested, budget), budget, learned.ceilings), m.Planned
                )
            ).plan
        except RefusedError as error:
            raise NoFitError(str(error)) from error

    async def propose(self, hardware: Hardware, learned: LearnedLimits, floors: Sequence[int] = ()) -> Proposal:
        """The best plan, stretched to the first of the contexts in `floors` that any settings can hold."""
        requested, limits, budget = self.spec.requested, self.limits, self.budget(hardware, learned)
        plan = await self.plan(requested, budget, learned)
        for floor in floors:
            if floor <= plan.settings.context:
                break
            with suppress(NoFitError):
                longer = await self.plan(replace(requested, min_context=floor), budget, learned)
                return Proposal(plan=longer, learned=learned, limits=limits, usual_context=plan.settings.context)
        return Proposal(plan=plan, learned=learned, limits=limits)

    def evictable(self, *, idle_since: float | None = None) -> list[str]:
        return candidates(self._neighbours.of(self.spec.id), idle_since=idle_since)

    async def choose_victims(
        self, order: list[str], requested: RequestedSettings, hardware: Hardware, learned: LearnedLimits
    ) -> list[str]:
        if not order:
            return []
        machine = self.machine(hardware, learned)
        call = m.ChooseVictims(self._surveyor.possible(requested, machine.budget()), machine, learned.ceilings, order)
        return (await self.call(call, m.Chosen)).victims

    async def speedometer(self, plan: Plan) -> Speedometer:
        """One that knows the devices of this plan, and of earlier ones."""
        await self.speeds.prepare(plan, self.facts, lambda call: self.call(call, m.Timed))
        return self.speeds.meter(self.facts)

    async def dry_run(self, settings: Settings) -> Memory:
        """Raises `RefusedError` for settings that the engine will not take."""
        return (await self.call(m.DryRun(settings), m.Measured)).memory

    async def load(self, plan: Plan) -> Memory:
        settings, worker = plan.settings, self.connection.worker
        await self._keep_conversations()
        uses_nodes = any(each.remote and each.name in settings.devices for each in plan.budget.devices)
        worker.expect(serving=False, uses_nodes=uses_nodes)
        self._loaded = ()
        quota = self._policy.disk_cache
        disk_cache = await asyncio.to_thread(quota.cache_for, self.facts.engine, self._located) if quota else None
        grammars = plan.budget.traffic.bounds.grammars if plan.budget.traffic else 0
        try:
            actual = await load_in_steps(worker, m.Load(settings, disk_cache, grammars))
        except RefusedError as error:
            raise WorkerFailedError(Failure(Cause.NOT_MEMORY, words=str(error))) from error
        if paths := await self.changed_files():
            raise WorkerFailedError(Failure(Cause.NONE, words=f"{paths[0]} changed while it was read"), outside=True)
        worker.expect(serving=True, only_gpus=settings.all_on_gpus(self.shape.layers), uses_nodes=uses_nodes)
        drivers = {each.name: each.driver for each in self.facts.hardware.devices} if self.facts.hardware else {}
        self._loaded = tuple(replace(usage, driver=drivers.get(usage.device, 0)) for usage in actual)
        return self._loaded

    async def _keep_conversations(self) -> None:
        if self._loaded and self._policy.disk_cache and not self.failure:
            with suppress(WorkerFailedError, TimeoutError):
                async with asyncio.timeout(CATCH_UP_SECONDS + 1):
                    await self.call(m.CatchUp(CATCH_UP_SECONDS), m.Done)
