"""Compare the speed that a first start predicts with that of a served answer."""

import random
import statistics
import time

from benchmarks.servers import Running, Setup, heading, row, running
from benchmarks.workloads import HYBRID, TIMED, story

HOLLOW = "llama3-8b", "gemma4-12b", "qwen3-30b-a3b", "qwen35-9b-1m"
SETUPS = [
    *(Setup(model, gpu_mib=24564, context=8192, gbps=gbps) for model in HOLLOW for gbps in (100, 1000)),
    TIMED,
    *(Setup(model, context=8192) for model in ("smollm2-135m", "smollm2-360m")),
    HYBRID,
]


def served_speed(server: Running, turn: int, tokens: int) -> float:
    """Measure tokens a second. Prefill is left out, by taking off the time of an answer of one token."""
    prompt, times = story(random.Random(turn)), []
    for count in (1, 1, 1 + tokens):
        started = time.perf_counter()
        server.complete(prompt, count, temperature=0 if server.setup.computes else 0.8)
        times.append(time.perf_counter() - started)
    return tokens / (times[2] - times[1])


def predictions() -> None:
    heading("Model", "On", "Predicted", "Served", "Error")
    for setup in SETUPS:
        # A hollow model repeats itself, so n-grams would draft what no real answer holds.
        with running("fitserve" if setup in (TIMED, HYBRID) else "fitserve --speculation=0", setup) as server:
            predicted = server.get("/status")["models"][0]["predicted_speed"]["generation"]
            served = statistics.median(served_speed(server, turn, max(24, int(predicted))) for turn in range(3))
        place = f"{setup.gbps:,} GB/s" if setup.gbps else "the CPU"
        row(setup.model, place, f"{predicted:.1f}", f"{served:.1f}", f"{predicted / served - 1:+.0%}")
