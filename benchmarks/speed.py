"""Time the workloads on each server in turn."""

import contextlib
import random
import re
import statistics
import subprocess
import sys
import time
from importlib.util import find_spec

from benchmarks.servers import Setup, heading, row, running
from benchmarks.workloads import INSTANT, REAL, SUITES, story
from tests import rig

ROUNDS = 7


def medians(servers: list[str], setup: Setup, workloads: list):
    """Yield each workload's name, with each server's median seconds."""
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(running(server, setup)) for server in servers]
        for workload in workloads:
            rounds = [[seconds(workload, server, turn) for server in started] for turn in range(ROUNDS)]
            yield workload.__name__, [statistics.median(times) for times in zip(*rounds, strict=True)]


def seconds(workload, server, turn: int) -> float:
    timed = workload(server, random.Random(f"{workload.__name__}{turn}"))
    started = time.perf_counter()
    timed()
    return time.perf_counter() - started


def compare(servers: list[str], suites: dict) -> None:
    heading("Workload", *(re.sub(r"\S*/", "", server) for server in servers))
    ratios = []
    for setup, workloads in suites.items():
        for name, (ours, *others) in medians(servers, setup, workloads):
            ratios.append([other / ours for other in others])
            row(f"`{name}`", f"{ours:.3f} s", *(f"{other:.3f} s ({other / ours:.2f}x)" for other in others))
    if len(ratios) > 1:
        row(
            "Geometric mean", "", *(f"{statistics.geometric_mean(column):.2f}x" for column in zip(*ratios, strict=True))
        )


def speed() -> None:
    heading("Workload", "fitserve", "llama-server", "tuned", "Against the better")
    for setup, workloads in SUITES.items():
        for name, (ours, *others) in medians(["fitserve", "llama-server", "tuned"], setup, workloads):
            row(f"`{name}`", *(f"{median:.3f} s" for median in (ours, *others)), f"{min(others) / ours:.2f}x")


def binding() -> None:
    if not find_spec("sse_starlette"):
        print("Installing what llama-cpp-python's own server needs", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "llama-cpp-python[server]"], check=True)
    compare(["fitserve", "llama-cpp-python"], {setup: SUITES[setup] for setup in (REAL, INSTANT)})


def draft() -> None:
    def greedy_story(server, rng):
        return lambda: server.complete(story(rng), 96, temperature=0)

    servers = [f"fitserve --draft={rig.model('smollm2-135m')}", "fitserve", "fitserve --speculation=0"]
    compare(servers, {Setup("smollm2-360m", context=2048): [greedy_story]})
