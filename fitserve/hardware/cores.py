"""How many threads can compute at once. The engine's threads spin, so one too many slows all of them."""

import os
from pathlib import Path

import psutil

from fitserve.hardware import cgroups

CPUS = Path("/sys/devices/system/cpu")


def usable_cores() -> int:
    quotas = [quota for group in cgroups.enclosing("cpu") if (quota := _quota(group)) is not None]
    return max(1, min([_physical_cores(), *quotas]))


def _physical_cores() -> int:
    """Among those that this process may run on."""
    machine = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if not hasattr(os, "sched_getaffinity"):
        return machine
    allowed = os.sched_getaffinity(0)
    cores = {cgroups.read(CPUS / f"cpu{cpu}/topology/thread_siblings_list") for cpu in allowed}
    return min(len(allowed), machine) if "" in cores else len(cores)


def _quota(group: Path) -> int | None:
    """In whole cores, rounded down."""
    words = cgroups.read(group / "cpu.max") or " ".join(
        cgroups.read(group / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    )
    match words.split():
        case [quota, period] if quota.isdecimal() and period.isdecimal() and int(period):
            return int(quota) // int(period)
    return None
