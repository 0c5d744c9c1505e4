"""Compare the speed that a first start predicts with that of a served answer."""

import random
import statistics
import time

from benchmarks.servers import Running, Setup, heading, row, running
from benchmarks.workloads import HYBRID, TIMED, story
from fitserve.fit.planner.speed import USUAL_PROMPT_TOKENS

HOLLOW = "llama3-8b", "gemma4-12b", "qwen3-30b-a3b", "qwen35-9b-1m"
REAL = "smollm2-135m", "smollm2-360m"
SETUPS = [
    *(Setup(model, gpu_mib=24564, context=8192, gbps=gbps) for model in HOLLOW for gbps in (100, 1000)),
    TIMED,
    *(Setup(model, context=8192) for model in REAL),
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


def served_at_depth(server: Running) -> tuple[float, float]:
    """Measure the tokens a second of a long prompt, and of an answer that follows it."""
    prompt = random.Random(0).choices(range(1000, 9000), k=USUAL_PROMPT_TOKENS)
    times = []
    for count in (1, 129):  # the second reuses the prompt
        started = time.perf_counter()
        server.complete(prompt, count, temperature=0)
        times.append(time.perf_counter() - started)
    return len(prompt) / times[0], 128 / times[1]


def predictions() -> None:
    heading("Model", "On", "Predicted", "Served", "Error")
    for setup in SETUPS:
        # A hollow model repeats itself, so n-grams would draft what no real answer holds.
        with running("fitserve" if setup in (TIMED, HYBRID) else "fitserve --speculation=0", setup) as server:
            predicted = server.get("/status")["models"][0]["predicted_speed"]["generation"]
            served = statistics.median(served_speed(server, turn, max(24, int(predicted))) for turn in range(3))
        place = f"{setup.gbps:,} GB/s" if setup.gbps else "the CPU"
        row(setup.model, place, f"{predicted:.1f}", f"{served:.1f}", f"{predicted / served - 1:+.0%}")
    print()
    heading("On the CPU", "Prefill, predicted", "Served", "Decode after it, predicted", "Served")
    for model in REAL:
        with running("fitserve --speculation=0", Setup(model, context=USUAL_PROMPT_TOKENS + 256)) as server:
            predicted = server.get("/status")["models"][0]["predicted_speed"]
            prefill, decode = served_at_depth(server)
        row(model, f"{predicted['prefill']:.0f}", f"{prefill:.0f}", f"{predicted['full_context']:.1f}", f"{decode:.1f}")
