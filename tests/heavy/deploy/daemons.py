"""Run a program for as long as a test needs it."""

import contextlib
import json
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx

from tests.rig.server import free_port, wait_until


@contextlib.contextmanager
def running(*command: object, log: Path, ready: Callable[[], object], **options) -> Iterator[subprocess.Popen]:
    def is_ready() -> object:
        assert process.poll() is None, log.read_text()[-4000:]
        with contextlib.suppress(httpx.TransportError, ConnectionRefusedError):
            return ready()

    with log.open("w") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **options)
    try:
        wait_until(is_ready, 90)
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(3)
        process.kill()
        process.wait()


def get(port: int, path: str, scheme: str = "http", **options) -> httpx.Response:
    """Like the kubelet, it checks no certificate."""
    return httpx.get(f"{scheme}://127.0.0.1:{port}{path}", trust_env=False, verify=False, timeout=30, **options)


@contextlib.contextmanager
def prometheus(folder: Path, config: dict) -> Iterator[Callable[[str], list[dict]]]:
    """Gives a function that evaluates a query, once a server has been scraped."""
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    port = free_port()

    def query(expression: str) -> list[dict]:
        answer = get(port, "/api/v1/query", params={"query": expression}).json()
        assert answer["status"] == "success", (expression, answer)
        return [sample for sample in answer["data"]["result"] if sample["value"][1] != "NaN"]

    with running(
        "prometheus",
        f"--config.file={folder / 'prometheus.yaml'}",
        f"--storage.tsdb.path={folder / 'samples'}",
        f"--web.listen-address=127.0.0.1:{port}",
        log=folder / "prometheus.log",
        ready=lambda: get(port, "/-/ready").is_success and query("fitserve_model_up"),
    ):
        yield query
