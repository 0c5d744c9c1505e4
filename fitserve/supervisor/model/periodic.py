"""What a model's task checks about twice a second while the model serves: files and free memory."""

import asyncio
import time
from contextlib import suppress

from fitserve.hardware.devices import nvml_free
from fitserve.hardware.host import read_host
from fitserve.planning.spec import Policy
from fitserve.protocol.errors import CannotServeError
from fitserve.supervisor.model.worker import ModelWorker
from fitserve.supervisor.record.journal import Journal
from fitserve.worker.process import WorkerFailedError

CHECK_SECONDS = 0.5
SURVEY_SECONDS = 2


class PeriodicChecks:
    def __init__(self, worker: ModelWorker, journal: Journal, policy: Policy) -> None:
        self.interval = min(CHECK_SECONDS, max(0.01, policy.comeback_seconds))
        self._worker = worker
        self._journal = journal
        self._uses_nodes = bool(policy.nodes)
        self._next_check = 0.0
        self.note_load()

    @property
    def are_due(self) -> bool:
        return time.monotonic() >= self._next_check

    def note_load(self) -> None:
        self.loaded_at = self._surveyed_at = time.monotonic()
        self._said_file_changed = False

    async def run(self) -> None:
        self._next_check = time.monotonic() + self.interval
        self._journal.note_host_memory(read_host())
        if not self._said_file_changed and (paths := await self._worker.changed_files()):
            self._said_file_changed = True
            self._journal.log.file_changed(paths[0], loading=False)
            await self._worker.fail_if_overwritten()
        await self._read_free_memory()

    async def _read_free_memory(self) -> None:
        """Without NVML only the worker can tell what is free. A survey would also occupy nodes that it does not use."""
        if self._uses_nodes or time.monotonic() - self._surveyed_at < SURVEY_SECONDS:
            return
        self._surveyed_at = time.monotonic()
        in_use = [device for device in self._worker.hardware.devices if not device.untouched]
        if None in nvml_free(in_use):
            with suppress(WorkerFailedError, CannotServeError, TimeoutError):
                async with asyncio.timeout(CHECK_SECONDS):  # it answers between steps, which can be long
                    await self._worker.survey()
                self._journal.update()
