"""Send the costliest requests that the limits allow, while another client asks for short answers."""

import json
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from benchmarks.servers import heading, row
from fitserve.fit.sizes import MiB
from fitserve.hardware.host import anonymous_bytes
from tests import rig
from tests.rig.hostile import chain_of_references, schema_format
from tests.rig.server import Server, serve

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SAMPLE_SECONDS = 0.02


def cases() -> Iterator[tuple[str, int, str, dict]]:
    """Each with its label, how many go at once, and its route."""
    wide = "😀" + "a " * (31 * MiB)  # one such character makes Python keep four bytes for each
    hello = [{"role": "user", "content": "Hello"}]
    enum = schema_format({"enum": [f"word{index}" for index in range(100_000)]})
    yield "prompts of 62 MiB", 6, COMPLETIONS, {"prompt": wide}
    yield "system messages of 62 MiB", 4, CHAT, {"messages": [{"role": "system", "content": wide}, *hello]}
    yield "words of 1,000,000 letters", 8, COMPLETIONS, {"prompt": "é" * 1_000_000}
    yield "prompts of 3,900,000 ids", 8, COMPLETIONS, {"prompt": [1000] * 3_900_000}
    yield "chats of 240,000 messages", 4, CHAT, {"messages": hello * 240_000}
    yield "texts of 15 MiB to tokenize", 2, "/tokenize", {"content": "hello world, " * 1_200_000, "with_pieces": True}
    chain = {"prompt": "Hi", "max_tokens": 8, "response_format": schema_format(chain_of_references())}
    yield "chains of 4,000 `$ref`s", 3, COMPLETIONS, chain
    yield "enums of 100,000 words, `n` 16", 2, COMPLETIONS, chain | {"response_format": enum, "n": 16}
    bias = {"prompt": "Hi", "max_tokens": 1, "n": 128, "logit_bias": dict.fromkeys(range(128_000), 1)}
    yield "biases for every token, `n` 128", 2, COMPLETIONS, bias


def status_of(server: Server, path: str, body: bytes) -> int:
    return server.http.post(path, content=body, headers={"Content-Type": "application/json"}).status_code


def peak_mib(server: Server, during: list[Future]) -> int:
    front, peak = psutil.Process(server.process.pid), 0
    while wait(during, SAMPLE_SECONDS).not_done:
        with suppress(psutil.Error):
            peak = max(peak, sum(anonymous_bytes(each.pid) for each in (front, *front.children(recursive=True))))
    return peak // MiB


def slowest_answer(server: Server, during: list[Future]) -> float:
    slowest = 0.0
    with httpx.Client(base_url=server.url, timeout=300, trust_env=False) as http:
        while True:
            started = time.perf_counter()
            http.post(COMPLETIONS, json={"model": "any", "prompt": "Hi", "max_tokens": 4}).raise_for_status()
            slowest = max(slowest, time.perf_counter() - started)
            if not wait(during, 0.1).not_done:
                return slowest


def traffic() -> None:
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(16) as pool:
        env = rig.gpu_environment("16303", Path(scratch), hollow=True)
        with serve(rig.model("llama3-8b"), "--max-ram=3GiB", folder=Path(scratch), env=env) as server:
            heading("At once", "Statuses", "Peak memory", "Another client's slowest answer")
            for label, count, path, fields in cases():
                body = json.dumps({"model": "any"} | fields, ensure_ascii=False).encode()
                sent = [pool.submit(status_of, server, path, body) for _ in range(count)]
                slowest = pool.submit(slowest_answer, server, sent)
                peak, statuses = peak_mib(server, sent), sorted({each.result() for each in sent})
                row(f"{count} {label}", ", ".join(map(str, statuses)), f"{peak:,} MiB", f"{slowest.result():.1f} s")
            print(f"\nworker restarts: {server.status()['models'][0]['worker_restarts']}")
