"""Tell a hung worker from a slow one, and a kill for memory from any other."""

from collections import deque

import psutil

from fitserve.fit.memory import Host
from fitserve.fit.sizes import MiB
from fitserve.hardware.host import oom_kills, read_host

# A GPU driver that never returns spins on a core, so computing without a word is allowed only so many hang times.
SILENT_ON_A_GPU = 20
SILENT_ON_A_CPU = 240
WAITING_FOR_NODES = 10
RECENT_CHECKS = 40


def under_pressure(host: Host) -> bool:
    """Less is free than any plan leaves."""
    return host.free < min(host.total // 20, 400 * MiB)


class Vitals:
    """Counts checks and not seconds, so that a laptop's sleep is no hang."""

    def __init__(self, pid: int, hang_seconds: float) -> None:
        self.interval = min(0.5, hang_seconds / 4)
        self.only_gpus = False
        self.uses_nodes = False
        self._pid = pid
        self._hang_checks = hang_seconds / self.interval
        self._idle_checks = self._silent_checks = 0
        self._cpu_seconds = 0.0
        self._oom_kills = deque([oom_kills() or 0], maxlen=RECENT_CHECKS)  # an old kill was some other program's
        self._pressure = False

    def heard(self) -> None:
        self._idle_checks = self._silent_checks = 0

    def check(self, *, owes_work: bool) -> bool:
        """Whether it has hung."""
        self._pressure = under_pressure(read_host())
        self._oom_kills.append(oom_kills() or 0)
        works = self._is_working()
        if not owes_work:
            self.heard()
            return False
        self._idle_checks = 0 if works else self._idle_checks + 1
        self._silent_checks += 1
        most_idle = self._hang_checks * (WAITING_FOR_NODES if self.uses_nodes else 1)
        most_silent = self._hang_checks * (SILENT_ON_A_GPU if self.only_gpus else SILENT_ON_A_CPU)
        return self._idle_checks > most_idle or self._silent_checks > most_silent

    def killed_for_memory(self) -> bool:
        return (oom_kills() or 0) > self._oom_kills[0] or self._pressure or under_pressure(read_host())

    def _is_working(self) -> bool:
        try:
            process = psutil.Process(self._pid)
            times, status = process.cpu_times(), process.status()
        except psutil.Error:
            return True  # it is exiting, which the pipes will tell
        before, self._cpu_seconds = self._cpu_seconds, times.user + times.system
        return self._cpu_seconds > before or status == psutil.STATUS_DISK_SLEEP
