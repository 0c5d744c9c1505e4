"""Stream from eight clients, on two models that swap, through every kind of fault and steering. Some hang up."""

import json
import random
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
from benchmarks.soak_faults import COUNTER, FAULTS, GPU_MIB, MODELS, PATIENCE, Faults
from tests import rig
from tests.rig import hostile
from tests.rig.server import Server, serve, wait_until

CLIENTS = 8
HANG_SECONDS = 2
LETTERS = "".join(f" {letter}" for letter in string.ascii_lowercase) * 8  # one token a letter; the model carries on


@dataclass
class Result:
    requests: Counter = field(default_factory=Counter)  # by how they ended
    recoveries: dict = field(default_factory=lambda: defaultdict(list))  # seconds that each fault took
    front_mib: list = field(default_factory=list)
    problems: list = field(default_factory=list)
    leaked_slots: float = 0
    replays: float = 0
    settings: list = field(default_factory=list)  # of each model: at first, and at the end


class Soak:
    def __init__(self, server: Server, folder: Path, seed: int) -> None:
        self.result = Result()
        self._server, self._seed, self._rng = server, seed, random.Random(seed)
        self._faults, self._over = Faults(server, folder, self._rng), threading.Event()

    def run(self, count: int) -> Result:
        first, due = self._settings_of_each(), []
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(self._client, random.Random(f"{self._seed}-{index}")) for index in range(CLIENTS)]
            try:
                for _ in range(count):
                    due = due or self._rng.sample(FAULTS, len(FAULTS))
                    self._harm(due.pop())
            finally:
                self._over.set()
                self._faults.open.set()
            for client in clients:
                client.result()
        self.result.settings = list(zip(first, self._settings_of_each(), strict=True))
        try:
            wait_until(lambda: not self._busy(), 20)
        except TimeoutError:
            self.result.leaked_slots = self._busy()
        self.result.replays = self._server.metric("replays_total")
        return self.result

    def _settings_of_each(self) -> list[dict]:
        settings = []
        for index, model in enumerate(MODELS):
            self._faults.model = model
            ask(self._server.http, model, LETTERS[:104], 1, None)
            self._faults.until_on_first_settings()
            settings.append(self._server.status()["models"][index]["effective"])
        return settings

    def _harm(self, fault: str) -> None:
        whole = self.result.requests["whole"]
        wait_until(lambda: self.result.requests["whole"] > whole, PATIENCE)
        time.sleep(self._rng.random())  # so that faults fall at any point of a request
        started = time.monotonic()
        getattr(self._faults, fault)()
        self.result.recoveries[fault].append(time.monotonic() - started)
        self.result.front_mib.append(psutil.Process(self._server.process.pid).memory_info().rss / 2**20)

    def _client(self, rng: random.Random) -> None:
        with httpx.Client(base_url=self._server.url, timeout=300, trust_env=False) as http:
            while self._faults.open.wait() and not self._over.is_set():
                start, tokens = 2 * rng.randrange(52, 78), rng.randrange(10, 60)
                leaves_after = rng.randrange(tokens) if rng.random() < 0.2 else None
                text, ending = ask(http, self._faults.model, LETTERS[:start], tokens, leaves_after)
                expected = LETTERS[start : start + 2 * tokens]
                if (ending == "length" and text == expected) or (ending == "hung up" and expected.startswith(text)):
                    self.result.requests["whole" if ending == "length" else ending] += 1
                else:
                    self.result.problems.append(f"{ending}: {text!r} instead of {expected!r}")

    def _busy(self) -> float:
        return sum(map(self._server.metric, ("requests_running", "requests_waiting", "kv_cache_usage_ratio")))


def ask(http: httpx.Client, model: str, prompt: str, tokens: int, leaves_after: int | None) -> tuple[str, str]:
    body, text = {"model": model, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "stream": True}, ""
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


def run_soak(folder: Path, faults: int, seed: int) -> Result:
    files = [hostile.with_recursing_tokenizer(folder / f"{name}.gguf") for name in MODELS] + [rig.model(COUNTER)]
    flags = [f"-np={CLIENTS}", f"--hang-seconds={HANG_SECONDS}", "--comeback-seconds=0.1", "--threads=1", "-ub=64"]
    flags += ["--rope-scaling=yarn", "--rope-scale=4"]  # so that there is a longer context to grow into
    flags += ["--load=demand", "--max-ram=3GiB", f"--chat-template-file={hostile.quadratic_template()}"]
    with serve(*files, *flags, folder=folder, env=rig.gpu_environment(str(GPU_MIB), folder, hollow=False)) as server:
        return Soak(server, folder, seed).run(faults)


def soak() -> None:
    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic()
        result = run_soak(Path(folder), faults=12 * len(FAULTS), seed=0)
    heading("Fault", "Times", "Median time", "Longest")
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
    same = all(first == last for first, last in result.settings)
    print(f"ends on its first settings: {same}")
    if result.problems or result.leaked_slots or not same:
        raise SystemExit(1)
