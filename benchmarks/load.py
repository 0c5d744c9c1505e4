"""Start-up, fairness, and ten times the usual load."""

import random
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import psutil

from benchmarks.servers import Running, Setup, heading, row, running
from benchmarks.workloads import INSTANT, REAL, story, words

PEERS = ("fitserve", "llama-server")
ROUNDS = 7


def resident_mib(server: Running) -> tuple[int, int]:
    """The front's peak resident memory, and the anonymous memory of its workers."""
    front = psutil.Process(server.pid)
    workers = (child.memory_info() for child in front.children())
    peak_kib = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]
    return int(peak_kib) >> 10, sum(memory.rss - memory.shared for memory in workers) >> 20


def startup() -> None:
    def ready(server: str, model: str) -> float:
        with running(server, Setup(model, gpu_mib=24564)) as started:
            return started.ready_seconds

    heading("Ready after", *PEERS, "Multiple")
    for model in ("llama3-8b", "gemma4-12b", "qwen3-30b-a3b", "qwen35-9b-1m"):
        rounds = [[ready(server, model) for server in PEERS] for _ in range(ROUNDS)]
        ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
        row(model, f"{ours:.2f} s", f"{theirs:.2f} s", f"{ours / theirs:.2f}x")


def fairness() -> None:
    def worst_gap(server: Running, rng: random.Random) -> tuple[float, float]:
        arrivals = []
        with server.open(story(rng), 4000) as answer, ThreadPoolExecutor(1) as pool:
            answer.readline()
            started = time.perf_counter()
            prompt = pool.submit(server.complete, words(rng, 2000), 1)
            while not prompt.done():
                if answer.readline().startswith(b"data:"):
                    arrivals.append(time.perf_counter())
        return max(after - before for before, after in pairwise([started, *arrivals])), arrivals[-1] - started

    heading("While a 2,000-word prompt is prefilled", "Worst gap in another stream", "The prompt took")
    for name in PEERS:
        with running(name, REAL) as server:
            rounds = [worst_gap(server, random.Random(turn)) for turn in range(3)]
        row(name, *(f"{statistics.median(times):.2f} s" for times in zip(*rounds, strict=True)))


def scale() -> None:
    def measure(label: str, name: str, setup: Setup, prompts: list[str], tokens: int) -> None:
        with running(name, setup) as server:
            started = time.perf_counter()
            server.together(prompts, tokens)
            row(label, f"{time.perf_counter() - started:.2f} s", *(f"{size} MiB" for size in resident_mib(server)))

    rng = random.Random(0)
    heading("Load", "Time", "Front, at its peak", "Worker, anonymous")
    for clients in (8, 80):
        measure(f"{clients} clients, 250 tokens each", "fitserve", INSTANT, [story(rng) for _ in range(clients)], 250)
    roomy = Setup("llama3-8b", gpu_mib=163840, context=1048576)
    stretched = "fitserve --rope-scaling=yarn --rope-scale=8"
    for length in (30_000, 300_000, 1_000_000):
        measure(f"a prompt of {length:,} tokens", stretched, roomy, [" river" * length], 4)
