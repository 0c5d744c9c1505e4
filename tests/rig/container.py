"""A memory-limited container, simulated with plain files in cgroup v2's format. No real cgroup is touched."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

from tests.rig.files import replace


class Container:
    """With `limit_known` off the files hide the limit, as when it is set on a parent that cannot be seen."""

    def __init__(self, folder: Path, limit_mib: int, *, limit_known: bool = True) -> None:
        self.folder = folder
        self.limit = limit_mib * 2**20
        self.kills = self.peak = 0
        self.environment = {"FITSERVE_CGROUP_DIR": str(folder)}
        folder.mkdir(parents=True, exist_ok=True)
        replace(folder / "memory.max", self.limit if limit_known else "max")
        self._publish(0)

    @contextlib.contextmanager
    def holding(self, process: subprocess.Popen) -> Iterator[None]:
        """Kill the group that `process` leads when its anonymous memory passes the limit, as Kubernetes does."""
        done = threading.Event()
        watchdog = threading.Thread(target=self._watch, args=(process, done), daemon=True)
        watchdog.start()
        try:
            yield
        finally:
            done.set()
            watchdog.join()
            self._publish(0)

    def _watch(self, process: subprocess.Popen, done: threading.Event) -> None:
        while not done.wait(0.02) and process.poll() is None:
            used = anonymous_bytes(process.pid)
            self.peak = max(self.peak, used)
            self._publish(used)
            if used > self.limit:
                self.kills += 1
                os.killpg(process.pid, signal.SIGKILL)
                return

    def _publish(self, used: int) -> None:
        replace(self.folder / "memory.current", used)
        replace(self.folder / "memory.stat", f"anon {used}\nfile 0\nactive_file 0\ninactive_file 0")


def anonymous_bytes(pid: int) -> int:
    """Of a process and all below it. As in a cgroup, pages that forks share count once, and so do files in RAM."""
    total = 0
    with contextlib.suppress(psutil.Error):
        leader = psutil.Process(pid)
        total += files_in_ram(pid)
        for process in (leader, *leader.children(recursive=True)):
            with contextlib.suppress(OSError, IndexError):
                rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
                total += 1024 * int(rollup.split("Pss_Anon:")[1].split()[0])
    return total


def files_in_ram(pid: int) -> int:
    total = 0
    with contextlib.suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if str(descriptor.readlink()).startswith("/memfd:"):
                    total += 512 * descriptor.stat().st_blocks
    return total
