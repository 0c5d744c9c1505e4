"""Let one conversation grow past what the card holds, and compare its decode speed with fixed plans at each depth."""

import json
import random
import urllib.request
from dataclasses import replace

from benchmarks.servers import END_TOKENS, Running, Setup, heading, row, running

PROMISED = 32768
DEPTHS = (64, 4000, 10000, 14000, 18000, 24000, 32000)
ANSWER_TOKENS = 24
CARD = Setup("llama3-8b", gpu_mib=5632, gbps=400)
# As beside a CUDA card, whose host buffers keep the weights unrepacked, so that it can prefill for them.
PEER = "llama-server --no-repack --no-warmup"
OURS = "fitserve --no-repack --speculation=0"
CONVERSATION = random.Random(0).choices(range(1000, 100000), k=PROMISED)


def turn(server: Running, depth: int, tokens: int = ANSWER_TOKENS) -> dict:
    """Answer after so many tokens of the conversation, and return llama-server's `timings`."""
    body = {"prompt": CONVERSATION[:depth], "n_predict": tokens, "temperature": 0}
    body["logit_bias"] = [[token, -100] for token in END_TOKENS[CARD.model]]
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{server.url}/completion", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=900) as response:
        timings = json.load(response)["timings"]
    assert timings["predicted_n"] == tokens, "the answer broke off"
    return timings


def speed(server: Running, depth: int) -> tuple[float, int]:
    """The best of three answers' tokens a second, and the prompt tokens that the first of them computed."""
    turns = [turn(server, depth) for _ in range(3)]
    return max(timings["predicted_per_second"] for timings in turns), turns[0]["prompt_n"]


def fixed_speeds(depth: int) -> tuple[float, float]:
    """Of the plan whose context just holds this depth: in fitserve, and with the same settings in llama-server."""
    setup = replace(CARD, context=max(2048, -(-(depth + ANSWER_TOKENS) // 256) * 256))
    with running(f"{OURS} --pin=context", setup) as server:
        ours, settings = speed(server, depth)[0], server.get("/status")["models"][0]["effective"]
    flags = "-ngl {gpu_layers} -ncffn {cpu_ffn_layers} -ub {ubatch} -ctk {kv_type} -ctv {kv_type}".format(**settings)
    with running(f"{PEER} --fit off {flags}", setup) as server:
        return ours, speed(server, depth)[0]


def growth() -> None:
    ours, contexts, computed = {}, {}, 0
    with running(OURS, replace(CARD, context=PROMISED)) as server:
        first = server.get("/status")["models"][0]["effective"]["context"]
        for depth in DEPTHS:
            if max(ours, default=0) < first < depth:  # the first step is taken in the middle of an answer
                computed += turn(server, first - 8)["prompt_n"]
            ours[depth], prompt_tokens = speed(server, depth)
            computed += prompt_tokens
            status = server.get("/status")["models"][0]
            contexts[depth] = status["effective"]["context"]
    with running(PEER, replace(CARD, context=PROMISED)) as server:
        whole = {depth: speed(server, depth)[0] for depth in DEPTHS if depth < first}

    heading(
        "Depth", "Allocated", "On demand", f"llama-server, `-c {PROMISED}`", "Fixed: fitserve", "Fixed: llama-server"
    )
    for depth in DEPTHS:
        fixed = [f"{rate:.1f}" for rate in fixed_speeds(depth)]
        at_once = f"{whole[depth]:.1f}" if depth in whole else ""
        row(f"{depth:,}", f"{contexts[depth]:,}", f"{ours[depth]:.1f}", at_once, *fixed)
    pauses = ", ".join(f"{pause['seconds']:.1f}" for pause in status["refit_pauses"])
    print(f"\ncomputed {(computed + status['recomputed_tokens']) / DEPTHS[-1]:.4f} times the new tokens")
    print(f"pauses in seconds: {pauses}")
