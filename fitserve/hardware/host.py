"""How much host memory and how many cores there are for us, within any container's limits."""

import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import psutil

from fitserve.fit.memory import Host
from fitserve.fit.sizes import MiB
from fitserve.hardware import cgroups

CPUS = Path("/sys/devices/system/cpu")
PERFORMANCE_CPUS = Path("/sys/devices/cpu_core/cpus")  # only Intel's hybrid CPUs have it

# Memory


def read_host(own: int = 0, held: int = 0) -> Host:
    """The host's memory now. `own` and `held` are passed on to `Host`, which explains them."""
    system = psutil.virtual_memory()
    total, free = system.total, system.available
    if sys.platform == "darwin":  # it compresses other programs' pages on demand, to about half
        free += system.active // 2
    for group in cgroups.enclosing("memory"):
        limit = _memory_limit(group)
        # Version 1 writes "no limit" as a huge number.
        if limit is not None and limit < system.total:
            total = min(total, limit)
            free = min(free, limit - _unreclaimable_bytes(group))
    return Host(total=total, free=max(free, 0), limited=total < system.total, own=own, held=held)


def under_pressure(host: Host) -> bool:
    """Whether less is free than any plan leaves."""
    return host.free < min(host.total // 20, 400 * MiB)


def oom_kills() -> int | None:
    """How many processes the kernel has killed for memory: in our group, or else in the whole system."""
    files = []
    for group in cgroups.enclosing("memory"):
        files += [group / "memory.events", group / "memory.oom_control"]
    for file in (*files, cgroups.PROC / "vmstat"):
        counters = cgroups.read_counters(file)
        if "oom_kill" in counters:
            return counters["oom_kill"]
    return None


def anonymous_bytes(pid: int) -> int:
    """The memory of one process that the system cannot take back; 0 if the process is gone."""
    status = cgroups.read(cgroups.PROC / f"{pid}/status")
    if match := re.search(r"^RssAnon:\s*(\d+) kB", status, re.MULTILINE):
        return int(match[1]) * 1024
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    if private := getattr(memory, "private", None):  # only Windows counts it
        return int(private)
    # macOS does not tell mapped files apart, so there they are included.
    return int(memory.rss - getattr(memory, "shared", 0))


def _memory_limit(group: Path) -> int | None:
    limits = [
        cgroups.read_number(group / "memory.max"),
        cgroups.read_number(group / "memory.high"),  # past it nothing is killed, but the group slows to a crawl
        cgroups.read_number(group / "memory.limit_in_bytes"),
        # Version 1 also tells of limits on groups that a container cannot see.
        cgroups.read_counters(group / "memory.stat").get("hierarchical_memory_limit"),
    ]
    return min((limit for limit in limits if limit is not None), default=None)


def _unreclaimable_bytes(group: Path) -> int:
    used = cgroups.read_number(group / "memory.current") or cgroups.read_number(group / "memory.usage_in_bytes") or 0
    stat = cgroups.read_counters(group / "memory.stat")
    reclaimable = stat.get("slab_reclaimable", 0)
    # Shared memory and locked pages count as page cache too, but are on neither of these lists.
    for pages in ("active_file", "inactive_file"):
        reclaimable += stat.get(f"total_{pages}", stat.get(pages, 0))
    return max(used - reclaimable, 0)


# Cores


def usable_cores() -> int:
    """How many threads can compute at once. The engine's threads spin, so one too many slows all of them."""
    cores = _physical_cores()
    for group in cgroups.enclosing("cpu"):
        quota = _cpu_quota(group)
        if quota is not None:
            cores = min(cores, quota)
    return max(1, cores)


def _physical_cores() -> int:
    """Count the cores that this process may run on. Efficiency cores are left out: they would hold the others back."""
    if sys.platform == "darwin" and _apple_performance_cores():
        return _apple_performance_cores()
    on_machine = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if not hasattr(os, "sched_getaffinity"):
        return on_machine
    allowed = os.sched_getaffinity(0)
    fast = allowed & _parse_cpu_list(cgroups.read(PERFORMANCE_CPUS))
    cpus = fast or allowed
    # The threads of one core all list the same siblings.
    cores = {cgroups.read(CPUS / f"cpu{cpu}/topology/thread_siblings_list") for cpu in cpus}
    topology_is_hidden = "" in cores
    return min(len(cpus), on_machine) if topology_is_hidden else len(cores)


def _parse_cpu_list(text: str) -> set[int]:
    """The numbers of a list such as `0-7,16`."""
    cpus: set[int] = set()
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", text):
        cpus.update(range(int(first), int(last or first) + 1))
    return cpus


@cache
def _apple_performance_cores() -> int:
    count = subprocess.getoutput("sysctl -n hw.perflevel0.physicalcpu")
    return int(count) if count.isdecimal() else 0


def _cpu_quota(group: Path) -> int | None:
    """A group's quota in whole cores, rounded down."""
    words = cgroups.read(group / "cpu.max").split()
    if not words:  # version 1 has a file for each
        words = [cgroups.read(group / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
    match words:
        case [quota, period] if quota.isdecimal() and period.isdecimal() and int(period):
            return int(quota) // int(period)
    return None
