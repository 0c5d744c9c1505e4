"""Keep a worker open on one model, and ask it what the machine has and what would fit.

`plan`, `compare` and `:auto` use a session as it is. The supervisor's `ModelWorker` is one that also loads and serves.
"""

import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from fitserve.fit.budget import Budget, Limits, Traffic, with_host_share
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.ladder import ROOMY_CONTEXT
from fitserve.fit.learned_limits import LearnedLimits
from fitserve.fit.memory import HOST, Hardware, Memory, ModelShape, footprints
from fitserve.fit.plan import NoFitError, Plan, Proposal
from fitserve.fit.planner import card_choice
from fitserve.fit.planner.reasons import in_words
from fitserve.fit.planner.speed import Speedometer
from fitserve.fit.settings import RequestedSettings, Settings
from fitserve.fit.sharing import Claim, Machine, Neighbour
from fitserve.hardware.host import read_host, usable_cores
from fitserve.hardware.unused_gpus import unused_gpu_advice
from fitserve.planning.source import Source, changed_files
from fitserve.planning.spec import Located, ModelSpec, Policy
from fitserve.planning.speeds import Speeds
from fitserve.planning.stages import Stages
from fitserve.planning.surveyor import Surveyor, WorkerFacts
from fitserve.protocol import messages as m
from fitserve.protocol.errors import CannotServeError
from fitserve.worker.gpus import Cards
from fitserve.worker.host_memory import HostMemory
from fitserve.worker.process import RefusedError, Worker, WorkerFailedError
from fitserve.worker.visible_gpus import CardView

R = TypeVar("R", bound=m.Reply)

ROUGH_ESTIMATES = "this engine's dry runs cannot be read, so estimates are rough and real loads decide"


class Neighbourhood:
    """What a plan must leave room for. This one has no other models in it; a server's `Arbiter` has."""

    def __init__(self, policy: Policy) -> None:
        host = read_host()
        self.limits = policy.limits  # on all models together
        self.traffic = Traffic(host.total if host.limited else host.free, policy.max_queue)
        self.driver_costs: dict[str, int] = {}  # of a context on each kind of card, once any worker has measured it

    def neighbours_of(self, model: str) -> tuple[Neighbour, ...]:
        return ()

    def parked_bytes(self) -> int:
        """The host memory that holds the conversations of unloaded models. A plan may take it, as it may page cache."""
        return 0

    def held_beside(self, model: str) -> Counter[str]:
        """The bytes that the other models hold on each device."""
        held = Counter[str]()
        for neighbour in self.neighbours_of(model):
            held += Counter(neighbour.held)
        return held


class PlanningSession:
    def __init__(
        self, spec: ModelSpec, policy: Policy, source: Source | None = None, neighbourhood: Neighbourhood | None = None
    ) -> None:
        self.spec = spec
        self.facts = WorkerFacts()
        self.host_memory = HostMemory()  # only a server's workers use it
        self._policy = policy
        self._source = source or Source(spec)
        self._neighbourhood = neighbourhood or Neighbourhood(policy)
        self._threads = spec.requested.threads or usable_cores()
        self.speeds = Speeds(policy, self._threads)
        self._surveyor = Surveyor(policy)
        self._cards = Cards(
            policy.start_worker,
            named=() if policy.assumed_gpus else spec.requested.devices,
            costs=self._neighbourhood.driver_costs,
            ours=lambda: self._neighbourhood.held_beside(spec.id),
            limits=lambda: self.limits,
        )
        self._gpus_seen: dict[str, None] = {}  # in order; a limit may go on naming one that was lost
        self._worker: Worker | None = None
        self._located = Located(m.ModelFiles(""), "")
        self._loaded: Memory = ()
        self._can_estimate = True
        self._head_crashes: dict[str, str] = {}  # by fingerprint: what the worker said as the MTP head killed it

    @property
    def shape(self) -> ModelShape:
        assert self.facts.info, "it has been opened"
        return self.facts.info.shape

    @property
    def hardware(self) -> Hardware:
        """As the latest survey found it."""
        assert self.facts.hardware, "it has been surveyed"
        return self.facts.hardware

    @property
    def policy(self) -> Policy:
        return self._policy

    @property
    def limits(self) -> Limits:
        return self._neighbourhood.limits

    @property
    def failure(self) -> WorkerFailedError | None:
        return self._worker.failure if self._worker else None

    def follow(self, spec: ModelSpec) -> None:
        """Plan by this spec from now on. Other threads or devices are only for a session with no worker."""
        if spec.requested.threads != self.spec.requested.threads:
            self._threads = self.speeds.threads = spec.requested.threads or usable_cores()
        self._cards.named = spec.requested.devices
        self.spec = spec

    # The model's files

    async def locate(self) -> m.ModelFiles:
        return (await self._source.locate()).files

    async def also_without_projector(self, work: Callable[[], Awaitable[object]]) -> None:
        await self._source.also_without_projector(work)

    async def changed_files(self) -> list[str]:
        """Those that have changed since the latest worker opened them."""
        return await changed_files(self.facts.stamps)

    # The worker

    async def open(self, devices: Collection[str] | None = None) -> None:
        """Start a worker on these cards or on all with room, unless a sound one has the present files open."""
        located = await self._source.locate()
        if self._worker and not self.failure and located.files.stamps == self.facts.stamps:
            return
        await self.close()
        self._located = located
        await self._open_cards(devices)
        engine = self._cards.engine
        devices_seen = self._cards.complete((await self.call(m.Survey(), m.Surveyed)).devices)
        if self._policy.nodes and "RPC" not in engine.backends:
            raise CannotServeError(m.NO_RPC)

        warnings = []
        wants_gpu = self.spec.requested.devices != () and not self._policy.assumed_gpus
        if wants_gpu:
            warnings += unused_gpu_advice(engine.backends, engine.failed, devices_seen)
        if not self._can_estimate:
            warnings.append(ROUGH_ESTIMATES)
        if self._source.projector_problem:
            warnings.append(self._source.projector_problem)
        self.facts = replace(self.facts, engine=engine.engine, warnings=tuple(warnings))

    async def move_to(self, source: Source) -> None:
        """Plan for another quantization from now on, in the same worker if it is sound."""
        self._source = source
        self.speeds = Speeds(self._policy, self._threads)
        if self._worker and not self.failure and self.facts.info:
            self._located = await source.locate()
            await self._read_files(self._worker)
        await self.open()

    async def close(self) -> None:
        if self._worker:
            await self._worker.stop()
        self._worker = None
        self._loaded = ()
        self.facts = replace(self.facts, pid=None)

    async def call(self, call: m.Call, expected: type[R]) -> R:
        if self._worker is None:
            raise WorkerFailedError(Failure(Cause.NONE, words="the worker was stopped"), outside=True)
        return await self._worker.call(call, expected)

    async def _open_cards(self, devices: Collection[str] | None) -> None:
        try:
            worker = await self._cards.open(self._restart, devices)
        except RefusedError as error:
            raise CannotServeError(str(error)) from error
        self._surveyor.record_baseline_rss(worker.pid)

    async def _restart(self, view: CardView) -> Worker:
        while True:
            await self.close()
            self._worker, intake = await self._start_process(view)
            if await self._read_files(self._worker, intake):
                return self._worker

    async def _start_process(self, view: CardView) -> tuple[Worker, int | None]:
        """Returns it with the descriptor on which it is to offer intake processes. One that only plans has none."""
        return await self._policy.start_worker(view), None

    async def _read_files(self, worker: Worker, intake: int | None = None) -> bool:
        """Returns False if the model's MTP head crashed the worker. The next worker then goes without the head."""
        spec, files, fingerprint = self.spec, self._located.files, self._located.fingerprint
        self.facts = replace(self.facts, pid=worker.pid, stamps=files.stamps)
        call = m.Open(files, self._threads, spec.chat_template, intake, spec.pooling, self.host_memory.descriptor)
        opened = await worker.call(call, m.Opened)

        shape = opened.info.shape
        if shape.has_head and not shape.head_problem and spec.requested.mtp is not False:
            earlier_crash = self._head_crashes.get(fingerprint, "")
            try:
                tried = await worker.call(m.TryHead(earlier_crash), m.Tried)
            except WorkerFailedError as error:
                if earlier_crash or error.outside:
                    raise
                self._head_crashes[fingerprint] = in_words(error.failure) or "it crashes the engine"
                return False
            shape = replace(shape, head_problem=tried.problem)

        info = replace(opened.info, shape=shape)
        self.facts = replace(self.facts, info=info, fingerprint=fingerprint)
        self._can_estimate = opened.can_estimate
        return True

    # The devices

    @property
    def holds_cards(self) -> bool:
        return self._worker is not None and bool(self._cards.touched)

    def stand_ins(self, devices: Collection[str]) -> list[str]:
        """The cards among these that the worker has not touched, so that its dry runs only imitate them."""
        return [name for name in self._cards.among(devices) if name not in self._cards.touched]

    async def survey(self, trial: Mapping[str, int] | None = None) -> Hardware:
        """Read what is free. With `trial`, also find out by allocating whether those devices give that much."""
        nodes = await self._surveyor.usable_nodes(self._cards.engine.engine_source)
        try:
            surveyed = await self.call(m.Survey(dict(trial or {}), tuple(nodes)), m.Surveyed)
        except RefusedError as error:
            raise CannotServeError(str(error)) from error
        others = self._neighbourhood.held_beside(self.spec.id)
        hardware = self._surveyor.hardware(self._cards.complete(surveyed.devices), nodes, self._loaded, others)
        host = hardware.host  # no process shows the memory of saved conversations as its own
        host = replace(
            host, held=host.held + self.host_memory.size, free=host.free + self._neighbourhood.parked_bytes()
        )
        hardware = replace(hardware, host=host)

        self._gpus_seen |= dict.fromkeys(device.name for device in hardware.devices)
        now = time.monotonic()
        read_at, ours = {}, {}
        for device in hardware.devices:
            read_at[device.name] = self.facts.read_at.get(device.name, now) if device.untouched else now
            ours[device.name] = device.held + device.driver - device.driver_due + others[device.name]
        self.facts = replace(self.facts, hardware=hardware, read_at=read_at, ours_when_surveyed=ours)
        return hardware

    # Plans

    def machine(self, hardware: Hardware, learned: LearnedLimits) -> Machine:
        neighbours = self._neighbourhood.neighbours_of(self.spec.id)
        return Machine(hardware, self.limits, learned.corrections, neighbours, self._neighbourhood.traffic)

    def budget(self, hardware: Hardware, learned: LearnedLimits) -> Budget:
        self._check_names_in(self.limits)
        return self.machine(hardware, learned).budget()

    async def plan(self, requested: RequestedSettings, budget: Budget, learned: LearnedLimits) -> Plan:
        """The best settings within the budget. Raises `NoFitError`."""
        call = m.MakePlan(self._surveyor.without_lost_nodes(requested, budget), budget, learned.ceilings)
        try:
            return (await self.call(call, m.Planned)).plan
        except RefusedError as error:
            raise NoFitError(str(error)) from error

    def stages(self, hardware: Hardware, learned: LearnedLimits) -> Stages:
        budget = self.budget(hardware, learned)
        return Stages(
            self.spec.requested,
            self.shape,
            lambda requested: self.plan(requested, budget, learned),
            grows=self._policy.grow_context,
            kv_type=self.kv_type_to_keep,
        )

    @property
    def kv_type_to_keep(self) -> str | None:
        """Only a session that serves has conversations."""
        return None

    async def propose(
        self, hardware: Hardware, learned: LearnedLimits, required_contexts: Sequence[int] = ()
    ) -> Proposal:
        """The best plan, stretched to the first of the required contexts that any settings can hold."""
        limits, stages = self.limits, self.stages(hardware, learned)
        first = await stages.first()
        proposal = Proposal(plan=first, learned=learned, limits=limits)
        for context in required_contexts:
            if context <= first.settings.context:
                break
            with suppress(NoFitError):
                return proposal.stretched_to(await stages.holding(context))
        return proposal

    async def claim(self, limits: Limits, learned: LearnedLimits, requested: RequestedSettings | None = None) -> Claim:
        """What the model needs under these limits to give nothing up, and what it would take if it were alone."""
        requested = requested or self.spec.requested
        await self._cards.look_at_newly_allowed(limits)
        hardware = await self.survey()
        self._check_names_in(limits)
        machine = replace(self.machine(hardware, learned), limits=limits)
        budget = machine.budget(without=[neighbour.model for neighbour in machine.neighbours])
        alone = await self.plan(requested, budget, learned)
        if alone.settings.devices and len(alone.wanted.devices) > 1 and card_choice.are_left_to_us(requested):
            # Every model would pick the same card, and seem not to fit beside the others. So it claims a part of each.
            requested = replace(requested, devices=alone.wanted.devices)
            alone = await self.plan(requested, budget, learned)
        modest = alone
        roomy_context = max(ROOMY_CONTEXT, requested.min_context or 0, requested.soft_min_context or 0)
        if not requested.names("context") and alone.settings.context > roomy_context:
            modest = await self.plan(replace(requested, context=roomy_context), budget, learned)

        drivers = {device.name: device.driver for device in hardware.devices}

        def bytes_of(plan: Plan) -> dict[str, int]:
            sizes = {name: size + drivers.get(name, 0) for name, size in footprints(plan.memory).items()}
            return with_host_share(sizes, budget.devices)

        room = {device.name: device.bytes + drivers[device.name] if device.bytes else 0 for device in budget.devices}
        room[HOST] = budget.host
        return Claim(self.spec.id, bytes_of(modest), bytes_of(alone), self.spec.load == "start", room)

    def _check_names_in(self, limits: Limits) -> None:
        """A limit under a mistyped name would leave the card that was meant without one."""
        if problem := limits.misnamed(list(self._gpus_seen), self._policy.nodes):
            raise NoFitError(problem)

    async def dry_run(self, settings: Settings) -> Memory:
        """Raises `RefusedError` for settings that the engine will not take."""
        return (await self.call(m.DryRun(settings), m.Measured)).memory

    async def speedometer(self, plan: Plan) -> Speedometer:
        """One that knows the bandwidths of this plan's devices, and of earlier plans'."""
        await self.speeds.prepare(plan, self.facts, lambda call: self.call(call, m.Timed))
        return self.speeds.meter(self.facts)
