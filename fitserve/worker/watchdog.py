"""Tell a hung worker from a slow one, and a kill for memory from any other."""

import sys
from collections import deque
from enum import Enum, auto

import psutil

from fitserve.hardware.host import oom_kills, read_host, under_pressure

# A GPU driver that never returns spins on a core, so computing without a word is allowed only so many hang times.
SILENT_ON_A_GPU = 20
SILENT_ON_A_CPU = 240
WAITING_FOR_OTHERS = 10  # nodes, or at a first load the system's shader compiler
RECENT_CHECKS = 40


class Health(Enum):
    WELL = auto()
    STALLED = auto()  # half way to one of the next two
    FROZEN = auto()  # it owes work and computes nothing
    SPINNING = auto()  # it computes and gets nowhere


class Watchdog:
    """Watches one worker. It counts checks and not seconds, so that a laptop's sleep is no hang."""

    def __init__(self, pid: int, hang_seconds: float) -> None:
        self.interval = min(0.5, hang_seconds / 4)
        self._pid = pid
        self._hang_checks = hang_seconds / self.interval
        self._idle_checks = self._silent_checks = 0
        self._cpu_seconds = 0.0
        self._oom_kills = deque([oom_kills() or 0], maxlen=RECENT_CHECKS)  # an old kill was some other program's
        self._pressure = False
        self.expect(serving=False)

    def expect(self, *, serving: bool, only_gpus: bool = False, uses_nodes: bool = False) -> None:
        self._serving = serving
        self._most_idle = self._hang_checks * (WAITING_FOR_OTHERS if uses_nodes or not serving else 1)
        self._most_silent = self._hang_checks * (SILENT_ON_A_GPU if only_gpus and not uses_nodes else SILENT_ON_A_CPU)

    def progressed(self) -> None:
        self._idle_checks = self._silent_checks = 0

    def check(self, *, owes_work: bool) -> Health:
        self._pressure = under_pressure(read_host())
        self._oom_kills.append(oom_kills() or 0)
        works, suspended = self._activity()
        if not owes_work:
            self.progressed()
            return Health.WELL
        self._idle_checks = 0 if works else self._idle_checks + 1
        self._silent_checks += 1
        idle = self._idle_checks / (self._hang_checks if suspended else self._most_idle)
        silent = self._silent_checks / self._most_silent
        if idle > 1:
            return Health.FROZEN
        if silent > 1:
            return Health.SPINNING
        return Health.STALLED if max(idle, silent) > 0.5 else Health.WELL

    def killed_for_memory(self) -> bool:
        return (oom_kills() or 0) > self._oom_kills[0] or self._pressure or under_pressure(read_host())

    def _activity(self) -> tuple[bool, bool]:
        """Whether it works, and whether it is suspended."""
        try:
            process = psutil.Process(self._pid)
            seconds, status = self._engine_seconds(process), process.status()
        except psutil.Error:
            return True, False  # it is exiting, which the pipes will tell
        before, self._cpu_seconds = self._cpu_seconds, seconds
        return seconds != before or status == psutil.STATUS_DISK_SLEEP, status == psutil.STATUS_STOPPED

    def _engine_seconds(self, process: psutil.Process) -> float:
        """Only the first thread decodes. Traffic and a driver's own threads keep others busy while it is stuck."""
        if self._serving and sys.platform == "linux":
            return sum(thread.user_time + thread.system_time for thread in process.threads() if thread.id == self._pid)
        times = process.cpu_times()
        return times.user + times.system
