"""How much host memory there is for us, within any container's limit."""

import re
import sys
from pathlib import Path

import psutil

from fitserve.fit.memory import Host
from fitserve.fit.sizes import MiB
from fitserve.hardware import cgroups


def read_host(own: int = 0, held: int = 0) -> Host:
    system = psutil.virtual_memory()
    total, free = system.total, system.available
    if sys.platform == "darwin":  # it compresses other programs' pages on demand, to about half
        free += system.active // 2
    for group in cgroups.enclosing("memory"):
        limit = _limit(group)
        # Version 1 writes "no limit" as a huge number.
        if limit is not None and limit < system.total:
            total, free = min(total, limit), min(free, limit - _unreclaimable(group))
    return Host(total=total, free=max(free, 0), limited=total < system.total, own=own, held=held)


def under_pressure(host: Host) -> bool:
    """Less is free than any plan leaves."""
    return host.free < min(host.total // 20, 400 * MiB)


def _limit(group: Path) -> int | None:
    # Past memory.high nothing is killed, but the kernel throttles the group to a crawl.
    limits = [cgroups.number(group / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
    # Version 1 also tells of limits on groups that a container cannot see.
    limits.append(cgroups.counters(group / "memory.stat").get("hierarchical_memory_limit"))
    return min((limit for limit in limits if limit is not None), default=None)


def _unreclaimable(group: Path) -> int:
    used = cgroups.number(group / "memory.current") or cgroups.number(group / "memory.usage_in_bytes") or 0
    stat = cgroups.counters(group / "memory.stat")
    # Shared memory and locked pages count as page cache too, but are on neither of these lists.
    cache = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
    return max(used - cache - stat.get("slab_reclaimable", 0), 0)


def oom_kills() -> int | None:
    """How many processes the kernel has killed for memory: in our group, or else in the whole system."""
    files = [group / name for group in cgroups.enclosing("memory") for name in ("memory.events", "memory.oom_control")]
    counts = (cgroups.counters(file).get("oom_kill") for file in (*files, cgroups.PROC / "vmstat"))
    return next((count for count in counts if count is not None), None)


def anonymous_bytes(pid: int) -> int:
    """The memory of one process that the system cannot take back; 0 if the process is gone."""
    if match := re.search(r"^RssAnon:\s*(\d+) kB", cgroups.read(cgroups.PROC / f"{pid}/status"), re.MULTILINE):
        return int(match[1]) * 1024
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    # Windows counts private bytes. macOS does not tell mapped files apart, so there they are included.
    return int(getattr(memory, "private", memory.rss - getattr(memory, "shared", 0)))
