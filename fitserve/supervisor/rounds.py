"""What a model's task looks after while the model serves: its idle time, its files and the readings of its GPUs."""

import asyncio
import time
from contextlib import suppress

from fitserve.hardware.devices import nvml_free
from fitserve.hardware.host import read_host
from fitserve.planning.session import PlanningSession
from fitserve.planning.spec import Policy
from fitserve.protocol.errors import CannotServeError
from fitserve.supervisor.journal import Journal
from fitserve.supervisor.neighbours import Neighbours
from fitserve.supervisor.states import Evict
from fitserve.worker.process import WorkerFailedError

ROUND_SECONDS = 0.5
READING_SECONDS = 2
IDLE_UNLOAD_ON_DEMAND = 300


class Rounds:
    def __init__(self, model: PlanningSession, journal: Journal, neighbours: Neighbours, policy: Policy) -> None:
        self.seconds = min(ROUND_SECONDS, max(0.01, policy.comeback_seconds))
        self._model, self._journal, self._neighbours = model, journal, neighbours
        self._uses_nodes = bool(policy.nodes)
        self._next_round = 0.0
        self.loaded()

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_round

    def loaded(self) -> None:
        self.loaded_at = self._asked_at = time.monotonic()
        self._said_changed = False

    async def make(self) -> Evict | None:
        self._next_round = time.monotonic() + self.seconds
        self._journal.note_memory(read_host())
        spec, snapshot = self._model.spec, self._journal.snapshot
        if (limit := spec.idle_unload) is None:
            limit = 0 if self._neighbours.is_resident(spec.id) else IDLE_UNLOAD_ON_DEMAND
        if limit and not snapshot.in_use and time.monotonic() - max(snapshot.last_used, self.loaded_at) >= limit:
            return Evict(f"unloaded after {limit:g} s without a request")
        if not self._said_changed and (paths := await self._model.changed_files()):
            self._said_changed = True
            self._journal.log.file_changed(paths[0], loading=False)
            await self._model.fail_if_overwritten()
        await self._read_devices()
        return None

    async def _read_devices(self) -> None:
        """Without NVML only the worker can tell what is free. A survey would also occupy nodes that it does not use."""
        hardware = self._model.facts.hardware
        if self._uses_nodes or not hardware or time.monotonic() - self._asked_at < READING_SECONDS:
            return
        self._asked_at = time.monotonic()
        if None in nvml_free([each for each in hardware.devices if not each.untouched]):
            with suppress(WorkerFailedError, CannotServeError, TimeoutError):
                async with asyncio.timeout(ROUND_SECONDS):  # it answers between steps, which can be long
                    await self._model.survey()
                self._journal.update()
