"""Stream from eight clients while the worker is killed, frozen and squeezed, and clients hang up."""

import json
import random
import signal
import statistics
import string
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import psutil

from benchmarks.servers import heading, row
from tests import rig
from tests.rig.server import Server, serve, wait_until

CLIENTS = 8
GPU_MIB = 2048
HANG_SECONDS = 2
LETTERS = "".join(f" {letter}" for letter in string.ascii_lowercase) * 8  # one token a letter; the model carries on
FAULTS = ("kill", "freeze", "squeeze")


@dataclass
class Result:
    requests: Counter = field(default_factory=Counter)  # by how they ended
    recoveries: dict = field(default_factory=lambda: defaultdict(list))  # seconds from each fault to ready
    front_mib: list = field(default_factory=list)
    problems: list = field(default_factory=list)
    leaked_slots: float = 0
    replays: float = 0


class Soak:
    def __init__(self, server: Server, folder: Path, seed: int) -> None:
        self.result = Result()
        self._server, self._folder, self._seed = server, folder, seed
        self._open, self._over = threading.Event(), threading.Event()
        self._open.set()

    def run(self, seconds: float, least_faults: int) -> Result:
        rng, deadline, faults = random.Random(self._seed), time.monotonic() + seconds, []
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(self._client, random.Random(f"{self._seed}-{index}")) for index in range(CLIENTS)]
            try:
                while time.monotonic() < deadline or len(self.result.front_mib) < least_faults:
                    faults = faults or rng.sample(FAULTS, len(FAULTS))
                    self._harm(faults.pop(), pause=rng.uniform(0, max(1, seconds / least_faults)))
            finally:
                self._over.set()
                self._open.set()
            for client in clients:
                client.result()
        try:
            wait_until(lambda: not self._busy(), 20)
        except TimeoutError:
            self.result.leaked_slots = self._busy()
        self.result.replays = self._server.metric("replays_total")
        return self.result

    def _harm(self, fault: str, pause: float) -> None:
        server = self._server
        wait_until(lambda: server.metric("requests_running") > 1, 60)
        time.sleep(pause)  # so that faults fall at any point of a request
        loads, started = server.metric("load_attempts_total", outcome="loaded"), time.monotonic()
        if fault == "squeeze":
            rig.set_hidden(self._folder, GPU_MIB - 100)
        else:
            server.workers()[0].send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        wait_until(lambda: time.sleep(0.05) or server.metric("load_attempts_total", outcome="loaded") > loads, 120)
        self.result.recoveries[fault].append(time.monotonic() - started)
        self.result.front_mib.append(psutil.Process(server.process.pid).memory_info().rss / 2**20)
        if fault == "squeeze":  # a lull lets the model return to the GPU, or the next squeeze would miss it
            rig.set_hidden(self._folder, 0)
            self._open.clear()
            wait_until(lambda: time.sleep(0.1) or not server.metric("degraded"), 240)
            self._open.set()

    def _client(self, rng: random.Random) -> None:
        with httpx.Client(base_url=self._server.url, timeout=300, trust_env=False) as http:
            while self._open.wait() and not self._over.is_set():
                start, tokens = 2 * rng.randrange(52, 78), rng.randrange(10, 60)
                leaves_after = rng.randrange(tokens) if rng.random() < 0.2 else None
                text, ending = ask(http, LETTERS[:start], tokens, leaves_after)
                expected = LETTERS[start : start + 2 * tokens]
                if (ending == "length" and text == expected) or (ending == "hung up" and expected.startswith(text)):
                    self.result.requests["whole" if ending == "length" else ending] += 1
                else:
                    self.result.problems.append(f"{ending}: {text!r} instead of {expected!r}")

    def _busy(self) -> float:
        return sum(map(self._server.metric, ("requests_running", "requests_waiting", "kv_cache_usage_ratio")))


def ask(http: httpx.Client, prompt: str, tokens: int, leaves_after: int | None) -> tuple[str, str]:
    body, text = {"model": "any", "prompt": prompt, "max_tokens": tokens, "temperature": 0, "stream": True}, ""
    with http.stream("POST", "/v1/completions", json=body) as response:
        for line in response.iter_lines():
            if leaves_after is not None and len(text) >= 2 * leaves_after:
                return text, "hung up"
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                if "error" in event:
                    return text, event["error"]["message"]
                text += event["choices"][0]["text"]
                if finish := event["choices"][0]["finish_reason"]:
                    return text, finish
    return text, f"broke off with status {response.status_code}"


def run_soak(folder: Path, seconds: float, least_faults: int, seed: int) -> Result:
    # The wait between comebacks doubles each time, so it starts very short.
    flags = "-c=2048", "-ub=64", f"-np={CLIENTS}", f"--hang-seconds={HANG_SECONDS}", "--comeback-seconds=0.00001"
    env = rig.gpu_environment(str(GPU_MIB), folder, hollow=False)
    with serve(rig.model("smollm2-135m"), "--threads=1", *flags, folder=folder, env=env) as server:
        return Soak(server, folder, seed).run(seconds, least_faults)


def soak() -> None:
    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic()
        result = run_soak(Path(folder), seconds=600, least_faults=50, seed=0)
    heading("Fault", "Times", "Median time to recover", "Longest")
    for fault, times in sorted(result.recoveries.items()):
        row(fault, len(times), f"{statistics.median(times):.1f} s", f"{max(times):.1f} s")
    sizes = result.front_mib
    print(f"\n{time.monotonic() - started:.0f} s; requests {dict(result.requests)}; {result.replays:.0f} replays")
    thirds = ", ".join(f"{sizes[index]:.1f}" for index in (0, len(sizes) // 2, -1))
    print(f"the front's MiB after the first fault, half way and at the end: {thirds}")
    print(
        f"lost, repeated or garbled: {len(result.problems)}; leaked slots: {result.leaked_slots:g}",
        *result.problems,
        sep="\n",
    )
    if result.problems or result.leaked_slots:
        raise SystemExit(1)
