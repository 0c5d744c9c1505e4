"""Tell whether other programs kept a process from its cores, which spoils whatever it timed meanwhile."""

from contextlib import suppress
from pathlib import Path


def cpu_wait_seconds(pid: int | None = None) -> float:
    """How long the threads of a process, or of this one, have been ready without a core. Only Linux counts it."""
    nanoseconds = 0
    for file in Path(f"/proc/{pid or 'self'}/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has ended
            nanoseconds += int(file.read_text().split()[1])
    return nanoseconds / 1e9
