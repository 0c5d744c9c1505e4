"""A model's worker in a server: a planning session that can also load its plans and take clients' input."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from fitserve.fit.causes import Blame, Cause, Failure
from fitserve.fit.learned_limits import LearnedLimits
from fitserve.fit.memory import Hardware, Memory
from fitserve.fit.plan import Plan
from fitserve.fit.settings import RequestedSettings, Settings
from fitserve.planning.session import Neighbourhood, PlanningSession
from fitserve.planning.source import Source
from fitserve.planning.spec import ModelSpec, Policy
from fitserve.protocol import messages as m
from fitserve.protocol.file_stamps import overwritten
from fitserve.supervisor.requests.lengths import RecentLengths
from fitserve.worker.intake.pool import Intake, Lanes
from fitserve.worker.process import RefusedError, Worker, WorkerFailedError
from fitserve.worker.visible_gpus import CardView

DISK_SECONDS = 10  # to write to the disk cache, before the KV cache is freed
TOKENS_WORTH_A_KV_TYPE = 1024  # a shorter conversation is soon read again
KV_TYPE_IS_KEPT_SECONDS = 3600


class Connection(NamedTuple):
    worker: Worker
    intake: Intake


class ModelWorker(PlanningSession):
    def __init__(
        self,
        spec: ModelSpec,
        policy: Policy,
        source: Source,
        neighbourhood: Neighbourhood,
        lanes: Lanes,
        on_failure: Callable[[], None],
        lengths: RecentLengths,
    ) -> None:
        super().__init__(spec, policy, source, neighbourhood)
        self._lanes = lanes
        self._on_failure = on_failure
        self._lengths = lengths
        self._kv_type: str | None = None  # of the latest load
        self._intake: Intake | None = None
        self._kept_for: m.ModelFiles | None = None  # what computed the conversations in `host_memory`

    @property
    def connection(self) -> Connection:
        assert self._worker and self._intake, "it is open"
        return Connection(self._worker, self._intake)

    @property
    def stalled(self) -> bool:
        return self._worker is not None and self._worker.stalled

    @property
    def kv_type_to_keep(self) -> str | None:
        is_worth_keeping = self._lengths.longest(KV_TYPE_IS_KEPT_SECONDS) >= TOKENS_WORTH_A_KV_TYPE
        return self._kv_type if is_worth_keeping else None

    async def load(self, plan: Plan) -> Memory:
        """Load the plan and prove that it computes. Returns the memory that it really took."""
        settings, worker = plan.settings, self.connection.worker
        await self._catch_up_on_disk()
        uses_nodes = any(device.remote and device.name in settings.devices for device in plan.budget.devices)
        worker.expect(serving=False, uses_nodes=uses_nodes)
        self._loaded = ()

        disk_cache = None
        if quota := self._policy.disk_cache:
            disk_cache = await asyncio.to_thread(quota.cache_for, self.facts.engine, self._located)
        grammar_bytes = plan.budget.traffic.bounds.grammars if plan.budget.traffic else 0
        try:
            actual = await _load_in_steps(worker, m.Load(settings, disk_cache, grammar_bytes))
        except RefusedError as error:
            raise WorkerFailedError(Failure(Cause.NOT_MEMORY, words=str(error))) from error
        if paths := await self.changed_files():
            raise WorkerFailedError(Failure(Cause.NONE, words=f"{paths[0]} changed while it was read"), outside=True)

        worker.expect(serving=True, only_gpus=settings.all_on_gpus(self.shape.layers), uses_nodes=uses_nodes)
        self._kv_type = settings.kv_type if settings.prompt_cache else None
        drivers = {device.name: device.driver for device in self.hardware.devices}
        self._loaded = tuple(replace(usage, driver=drivers.get(usage.device, 0)) for usage in actual)
        return self._loaded

    async def pause(self) -> None:
        """Stop the answers and save every conversation, before a reload or an unload by choice."""
        if self._loaded:
            with suppress(WorkerFailedError):  # then it is replaced, and only what the host had is kept
                await self.call(m.Pause(DISK_SECONDS), m.Done)

    async def free_context(self) -> None:
        """Free all but the weights, which the next load may be able to use."""
        await self._catch_up_on_disk()
        await self.call(m.Unload(), m.Done)
        self._loaded = ()

    async def close(self) -> None:
        await self._catch_up_on_disk()
        if self._intake:
            self._intake.close()
        await super().close()
        self._intake = None

    async def move_to_cards_of(self, settings: Settings) -> bool:
        """Touch just the cards that these settings use, in a new worker if need be.

        Returns False if the settings must be planned anew: a device is gone, or was only imitated until now.
        """
        if not all(self.hardware.device(name) for name in settings.devices):
            return False
        if self.stand_ins(settings.devices):
            await self._open_cards([*self._cards.touched, *settings.devices])
            return False
        if len(self._cards.touched) > len(self._cards.among(settings.devices)):
            await self._open_cards(settings.devices)
            await self.survey()
        return not self.stand_ins(settings.devices)

    async def look_at_unused_cards(self) -> None:
        await self._cards.look_again()
        self.facts = replace(self.facts, read_at=dict.fromkeys(self.facts.read_at, time.monotonic()))

    async def fail_if_overwritten(self) -> None:
        """A file that is written in place changes the weights that are mapped from it."""
        if self._worker and (paths := await asyncio.to_thread(overwritten, self.facts.stamps)):
            self._worker.fail(Failure(Cause.UNKNOWN, words=f"{paths[0]} was overwritten"), outside=True)

    def clamp_unusable_memory(self, hardware: Hardware, learned: LearnedLimits) -> LearnedLimits:
        return learned.with_withheld(self.machine(hardware, learned).credible_withheld())

    async def choose_victims(
        self, candidates: list[str], requested: RequestedSettings, hardware: Hardware, learned: LearnedLimits
    ) -> list[str]:
        """The fewest of these models whose eviction gives this one the best plan that it can have."""
        if not candidates:
            return []
        machine = self.machine(hardware, learned)
        requested = self._surveyor.without_lost_nodes(requested, machine.budget())
        return (await self.call(m.ChooseVictims(requested, machine, learned.ceilings, candidates), m.Chosen)).victims

    async def _start_process(self, view: CardView) -> tuple[Worker, int | None]:
        """The worker forks for its intake processes before it touches a card, so that no fork holds a GPU context."""
        self._intake = Intake(self._lanes)
        with self._intake.workers_end as workers_end:
            intake = workers_end.fileno()
            descriptors = [number for number in (intake, self._open_host_memory()) if number is not None]
            worker = await self._policy.start_worker(
                view, descriptors=descriptors, on_failure=self._on_failure, serves=True
            )
        return worker, intake

    def _open_host_memory(self) -> int | None:
        """Conversations pass only to a worker that has the same files."""
        if self._kept_for != self._located.files:
            self.host_memory.drop()
        self._kept_for = self._located.files
        self.host_memory.open()
        return self.host_memory.descriptor

    async def _catch_up_on_disk(self) -> None:
        """Write to the disk cache what it lacks, since the KV cache is about to be freed."""
        if self._loaded and self._policy.disk_cache and not self.failure:
            with suppress(WorkerFailedError, TimeoutError):
                async with asyncio.timeout(DISK_SECONDS + 1):
                    await self.call(m.CatchUp(DISK_SECONDS), m.Done)


async def _load_in_steps(worker: Worker, load: m.Load) -> Memory:
    """Load the model, its head and speculative decoding in separate calls, so that an abort shows which failed."""
    settings = load.settings
    measured = await worker.call(load, m.Measured)
    if settings.mtp:
        try:
            measured = await worker.call(m.StartHead(), m.Measured)
        except WorkerFailedError as error:
            if error.outside or error.failure.out_of_memory:
                raise
            raise WorkerFailedError(replace(error.failure, cause=Cause.HEAD)) from error
    if settings.speculation and settings.devices:
        try:
            measured = await worker.call(m.ProveDrafts(), m.Measured)
        except WorkerFailedError as error:
            if error.failure.out_of_memory and error.failure.can_blame(Blame.DEVICE):
                raise WorkerFailedError(replace(error.failure, cause=Cause.GUESSES)) from error
            raise
    return measured.memory
