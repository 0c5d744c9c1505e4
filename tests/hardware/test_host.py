"""Control groups here are plain files."""

import mmap
import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from fitserve.fit.memory import Host
from fitserve.fit.sizes import GiB, MiB
from fitserve.hardware import cgroups, host
from fitserve.hardware.host import anonymous_bytes, oom_kills, read_host, usable_cores

UNLIMITED_V1 = 2**63 - 4096


class System:
    """64 GiB of memory with 40 available, and 8 cores of two threads each."""

    def __init__(self, root):
        self.root = root

    def write(self, folder, files):
        (self.root / folder).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (self.root / folder / name).write_text(f"{content}\n")

    def join(self, membership, *mounts):
        """Each mount is the group that it shows, its folder, and its version 1 controllers if any."""
        lines = ["20 1 0:5 / /proc rw - proc proc rw"]
        for group, folder, controllers in mounts:
            kind = f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 cgroup2 rw"
            point = str(self.root / folder).replace(" ", "\\040")
            lines.append(f"30 20 0:9 {group} {point} rw shared:4 - {kind}")
        self.write("proc/self", {"cgroup": membership, "mountinfo": "\n".join(lines)})


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.delenv("FITSERVE_CGROUP_DIR", raising=False)
    monkeypatch.setattr(cgroups, "PROC", tmp_path / "proc")
    monkeypatch.setattr(host, "CPUS", tmp_path / "cpus")
    monkeypatch.setattr(host, "PERFORMANCE_CPUS", tmp_path / "cpus/fast")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GiB, available=40 * GiB))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16 if logical else 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    return System(tmp_path)


def stat(**gibibytes):
    return "\n".join(f"{name} {size * GiB}" for name, size in gibibytes.items())


def v2(limit, used, **counters):
    return {
        "memory.max": limit * GiB if limit else "max",
        "memory.current": used * GiB,
        "memory.stat": stat(**counters),
    }


def gibibytes():
    memory = read_host()
    return memory.total / GiB, memory.free / GiB, memory.limited


def test_without_control_groups_the_system_decides(system):
    assert read_host(own=1, held=2) == Host(total=64 * GiB, free=40 * GiB, own=1, held=2)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (v2(None, 5), (64, 40, False)),
        (v2(128, 5), (64, 40, False)),
        (v2(8, 7, file=5, shmem=1, active_file=3, inactive_file=1), (8, 5, True)),
        (v2(60, 1), (60, 40, True)),
        (v2(8, 9), (8, 0, True)),
        (v2(8, 1) | {"memory.high": 6 * GiB}, (6, 5, True)),
        ({"memory.max": "", "memory.current": "junk"}, (64, 40, False)),
    ],
)
def test_a_container_with_its_own_namespace(system, files, expected):
    system.join("0::/", ("/", "cg", ""))
    system.write("cg", files)
    assert gibibytes() == expected


def test_a_full_outer_group_leaves_less_room_than_our_own_limit(system):
    system.join("0::/pods/ours", ("/", "cgroup files", ""))
    system.write("cgroup files/pods", v2(16, 14))
    system.write("cgroup files/pods/ours", v2(8, 1))
    system.write("cgroup files/pods/other", v2(1, 1))
    assert gibibytes() == (8, 2, True)


@pytest.mark.parametrize("shown", ["/docker/abc", "/"])
def test_version_1_with_our_group_mounted_as_the_root(system, shown):
    system.join("4:memory:/docker/abc\n0::/", ("/", "unified", ""), (shown, "memory", "memory"))
    files = {"memory.limit_in_bytes": 8 * GiB, "memory.usage_in_bytes": 6 * GiB}
    system.write("memory", files | {"memory.stat": stat(inactive_file=1, total_inactive_file=4)})
    assert gibibytes() == (8, 6, True)


def test_version_1_tells_of_limits_out_of_sight(system):
    system.join("4:memory:/", ("/", "memory", "memory"))
    system.write("memory", {"memory.limit_in_bytes": UNLIMITED_V1, "memory.usage_in_bytes": GiB})
    assert gibibytes() == (64, 40, False)
    system.write("memory", {"memory.stat": stat(hierarchical_memory_limit=4)})
    assert gibibytes() == (4, 3, True)


def test_the_variable_replaces_our_group(system, monkeypatch):
    system.join("0::/", ("/", "cg", ""))
    system.write("cg", v2(2, 1))
    system.write("outer", v2(12, 9))
    system.write("outer/inner", v2(8, 1))
    monkeypatch.setenv("FITSERVE_CGROUP_DIR", str(system.root / "outer/inner"))
    assert gibibytes() == (8, 3, True)


def test_kills_are_counted_in_our_group_or_else_the_system(system):
    system.join("0::/", ("/", "cg", ""))
    assert oom_kills() is None
    system.write("proc", {"vmstat": "pgfault 90\noom_kill 7"})
    assert oom_kills() == 7
    system.write("cg", {"memory.oom_control": "oom_kill_disable 1\noom_kill 2"})
    assert oom_kills() == 2
    system.write("cg", {"memory.events": "oom 3\noom_kill 0\noom_group_kill 1"})
    assert oom_kills() == 0


@pytest.mark.parametrize("with_proc", [True, False])
def test_anonymous_memory_grows_with_an_allocation(with_proc, tmp_path, monkeypatch):
    if not with_proc:
        monkeypatch.setattr(cgroups, "PROC", tmp_path)
    before = anonymous_bytes(os.getpid())
    with mmap.mmap(-1, 32 * MiB, access=mmap.ACCESS_COPY) as pages:
        pages[:: mmap.PAGESIZE] = b"x" * (len(pages) // mmap.PAGESIZE)
        assert anonymous_bytes(os.getpid()) - before == pytest.approx(32 * MiB, abs=8 * MiB)


def test_a_process_that_is_gone_holds_nothing():
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as child:
        pass
    assert anonymous_bytes(child.pid) == 0


@pytest.mark.parametrize(
    ("outer", "inner", "expected"), [("max", "max", 8), (250, "max", 2), (900, 400, 4), (900, 10, 1)]
)
def test_cores_stay_within_every_quota(system, outer, inner, expected):
    system.join("0::/a", ("/", "cg", ""))
    system.write("cg", {"cpu.max": f"{outer} 100"})
    system.write("cg/a", {"cpu.max": f"{inner} 100"})
    assert usable_cores() == expected


@pytest.mark.parametrize(("quota", "expected"), [(-1, 8), (300_000, 3)])
def test_version_1_quota(system, quota, expected):
    system.join("2:cpu,cpuacct:/\n3:cpuset:/", ("/", "cpuset", "cpuset"), ("/", "cpu", "cpu,cpuacct"))
    system.write("cpu", {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100_000})
    assert usable_cores() == expected


def test_two_threads_of_one_core_count_once(system, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 8})
    assert usable_cores() == 3
    for cpu, siblings in {0: "0,8", 1: "1,9", 8: "0,8"}.items():
        system.write(f"cpus/cpu{cpu}/topology", {"thread_siblings_list": siblings})
    assert usable_cores() == 2


@pytest.mark.parametrize(("allowed", "expected"), [(range(16), 5), ({8, 9, 10}, 3)])
def test_efficiency_cores_are_left_out_unless_there_are_no_others(system, monkeypatch, allowed, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    system.write("cpus", {"fast": "0-3,6"})
    assert usable_cores() == expected


def test_a_mac_counts_what_it_would_compress_and_its_performance_cores(system, monkeypatch):
    memory = SimpleNamespace(total=16 * GiB, available=5 * GiB, active=6 * GiB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr("subprocess.getoutput", {"sysctl -n hw.perflevel0.physicalcpu": "4"}.get)
    assert (read_host().free, usable_cores()) == (8 * GiB, 4)
