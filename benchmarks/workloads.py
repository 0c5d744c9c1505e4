"""Each workload does its untimed preparation and returns the part to time."""

import random

from benchmarks.servers import Running, Setup

WORDS = [
    *("river", "stone", "market", "winter", "garden", "letter", "engine", "harbor"),
    *("candle", "forest", "bridge", "silver", "meadow", "signal", "lantern"),
]
REAL = Setup("smollm2-135m", context=8192, parallel=8)
INSTANT = Setup("llama3-8b", gpu_mib=24564, context=8192, parallel=8)
HYBRID = Setup("guessable-hybrid", context=8192, parallel=4)
# So slow a GPU that reading the weights outweighs the CPU's arithmetic, as it does on a real one.
TIMED = Setup("guessable-hybrid", gpu_mib=4096, context=8192, parallel=4, gbps=4, computes=True)


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(WORDS, k=count))


def story(rng: random.Random) -> str:
    return f"{words(rng, 4)}. Write a long story that uses those words.\n\nOnce upon a time"


def one_stream(server: Running, rng: random.Random):
    return lambda: server.complete(story(rng), 128)


def eight_streams(server: Running, rng: random.Random):
    return lambda: server.together([story(rng) for _ in range(8)], 64)


def long_prompt(server: Running, rng: random.Random):
    return lambda: server.complete(words(rng, 1000), 1)


def next_turn(server: Running, rng: random.Random):
    history = words(rng, 600)
    server.complete(history, 1)
    server.complete(story(rng), 1)
    return lambda: server.complete(f"{history} {story(rng)}", 8)


def shared_prefix(server: Running, rng: random.Random):
    system = words(rng, 500)
    return lambda: server.together([f"{system} {story(rng)}" for _ in range(8)], 8)


def copy_code(server: Running, rng: random.Random):
    names = rng.sample(WORDS, 10)
    code = "".join(f"def {name}(x):\n    return x * {rng.randrange(100)} + len('{name}')\n\n" for name in names)
    prompt = f"# before\n{code}# the same code again\n{code[:60]}"
    server.complete(prompt, 1)
    return lambda: server.complete(prompt, 128, temperature=0)


def hybrid_stream(server: Running, rng: random.Random):
    return lambda: server.complete(f"{story(rng)} {words(rng, 1)}", 128, temperature=0)


def hybrid_prompt(server: Running, rng: random.Random):
    return lambda: server.complete(words(rng, 500), 1)


def hybrid_on_gpu(server: Running, rng: random.Random):
    return lambda: server.complete(words(rng, 4), 64, temperature=0)


def overhead_one(server: Running, rng: random.Random):
    return lambda: server.complete(story(rng), 1000)


def overhead_eight(server: Running, rng: random.Random):
    return lambda: server.together([story(rng) for _ in range(8)], 250)


SUITES = {
    REAL: [one_stream, eight_streams, long_prompt, next_turn, shared_prefix, copy_code],
    HYBRID: [hybrid_stream, hybrid_prompt],
    TIMED: [hybrid_on_gpu],
    INSTANT: [overhead_one, overhead_eight],
}
