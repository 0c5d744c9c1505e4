"""Start fitserve or a peer on the same engine build, and send it completions."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from fitserve.hardware.host import usable_cores
from tests import rig
from tests.rig.server import free_port, wait_until

END_TOKENS = {"smollm2-135m": (0, 2), "smollm2-360m": (0, 2), "llama3-8b": (128001, 128008, 128009)}
END_TOKENS |= {"guessable-hybrid": (2,), "counting": (2,), "noisy-llama3-8b": END_TOKENS["llama3-8b"]}
PLUGIN_THEN_SERVER = (
    "import os, runpy, llama_cpp; path = os.environ.get('GGML_BACKEND_PATH');"
    "path and llama_cpp.llama_cpp._lib.ggml_backend_load(path.encode());"
    "runpy.run_module('llama_cpp.server', run_name='__main__')"
)


@dataclass(frozen=True)
class Setup:
    model: str
    gpu_mib: int = 0  # of a simulated GPU, by default a hollow one that takes no time
    context: int = 0
    parallel: int = 0
    gbps: int = 0  # with this, the GPU takes the time to read what a step needs
    computes: bool = False

    @property
    def flags(self) -> list[str]:
        named = {"-c": self.context, "-np": self.parallel}
        return [word for flag, value in named.items() if value for word in (flag, str(value))]


def command(server: str, setup: Setup, port: int) -> tuple[list[str], str]:
    """Build a server's command, and name the path that answers once it is ready. Words after its name are flags."""
    name, *extra = server.split()
    model = str(rig.model(setup.model))
    threads = str(usable_cores())
    if name == "fitserve":
        return [sys.executable, "-m", "fitserve", "serve", model, f"--port={port}", *setup.flags, *extra], "/readyz"
    if name in ("llama-server", "tuned"):
        flags = ["-m", model, "--port", str(port), "--kv-unified", "-t", threads]
        if name == "tuned":  # the speculation that someone who knows the model would turn on
            flags += ["--spec-type", "draft-mtp" if "guessable" in setup.model else "ngram-simple"]
        return [str(rig.llama_server()), *flags, *setup.flags, *extra], "/health"
    options = {"model": model, "host": "127.0.0.1", "port": port, "n_ctx": setup.context, "n_gpu_layers": -1}
    options |= {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True}
    options |= {"logits_all": False, "use_mlock": False, "interrupt_requests": False}
    return [sys.executable, "-c", PLUGIN_THEN_SERVER, *(f"--{k}={v}" for k, v in options.items())], "/v1/models"


@dataclass(frozen=True)
class Running:
    url: str
    setup: Setup
    pid: int
    log: Path
    ready_seconds: float

    def get(self, path: str) -> dict:
        with urllib.request.urlopen(self.url + path, timeout=10) as response:
            return json.load(response)

    def open(self, prompt: str | list[int], tokens: int, temperature: float = 0.8):
        body = {"model": self.setup.model, "prompt": prompt, "max_tokens": tokens, "stream": True, "seed": 1}
        body |= {"temperature": temperature, "top_k": 40, "top_p": 0.95}
        body["logit_bias"] = dict.fromkeys(END_TOKENS.get(self.setup.model, ()), -100)
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/v1/completions", json.dumps(body).encode(), headers)
        return urllib.request.urlopen(request, timeout=900)

    def complete(self, prompt: str | list[int], tokens: int, temperature: float = 0.8) -> None:
        with self.open(prompt, tokens, temperature) as response:
            if b'"length"' not in response.read():
                raise ConnectionError("the answer broke off")

    def together(self, prompts: list[str], tokens: int) -> None:
        with ThreadPoolExecutor(len(prompts)) as pool:
            list(pool.map(lambda prompt: self.complete(prompt, tokens), prompts))


@contextlib.contextmanager
def running(server: str, setup: Setup) -> Iterator[Running]:
    port = free_port()
    words, ready_path = command(server, setup, port)
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as scratch, (Path(scratch) / "log").open("w") as log:
        env = os.environ | {"FITSERVE_STATE_DIR": scratch}
        if setup.gpu_mib:  # llama-server loads a plugin only when a device is named
            env |= rig.gpu_environment(str(setup.gpu_mib), Path(scratch), hollow=not setup.computes, gbps=setup.gbps)
            env["LLAMA_ARG_DEVICE"] = "SIM0"
        started = time.perf_counter()
        process = subprocess.Popen(words, env=env, stdout=log, stderr=log)
        try:
            wait_until(lambda: process.poll() is not None or answers(url + ready_path), 300)
            if process.returncode is not None:
                raise ConnectionError(f"{server} exited:\n{Path(log.name).read_text(errors='replace')[-2000:]}")
            yield Running(url, setup, process.pid, Path(log.name), time.perf_counter() - started)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            process.kill()
            process.wait()


def answers(url: str) -> bool:
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=10):
        return True
    return False


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells: object) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))
