"""How many threads can compute at once. The engine's threads spin, so one too many slows all of them."""

import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import psutil

from fitserve.hardware import cgroups

CPUS = Path("/sys/devices/system/cpu")
PERFORMANCE_CPUS = Path("/sys/devices/cpu_core/cpus")  # only Intel's hybrid CPUs have it


def usable_cores() -> int:
    quotas = [quota for group in cgroups.enclosing("cpu") if (quota := _quota(group)) is not None]
    return max(1, min([_physical_cores(), *quotas]))


def _physical_cores() -> int:
    """Among those that this process may run on. Efficiency cores would hold the others back."""
    if sys.platform == "darwin" and (fast := _apple_performance_cores()):
        return fast
    machine = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if not hasattr(os, "sched_getaffinity"):
        return machine
    allowed = os.sched_getaffinity(0)
    allowed = allowed & _listed(cgroups.read(PERFORMANCE_CPUS)) or allowed
    cores = {cgroups.read(CPUS / f"cpu{cpu}/topology/thread_siblings_list") for cpu in allowed}
    return min(len(allowed), machine) if "" in cores else len(cores)


def _listed(text: str) -> set[int]:
    """The numbers of a list such as `0-7,16`."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {number for first, last in spans for number in range(int(first), int(last or first) + 1)}


@cache
def _apple_performance_cores() -> int:
    count = subprocess.getoutput("sysctl -n hw.perflevel0.physicalcpu")
    return int(count) if count.isdecimal() else 0


def _quota(group: Path) -> int | None:
    """In whole cores, rounded down."""
    words = cgroups.read(group / "cpu.max") or " ".join(
        cgroups.read(group / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    )
    match words.split():
        case [quota, period] if quota.isdecimal() and period.isdecimal() and int(period):
            return int(quota) // int(period)
    return None
