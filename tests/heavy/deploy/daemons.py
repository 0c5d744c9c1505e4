"""Run a program for as long as a test needs it."""

import contextlib
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx

from tests.rig.server import wait_until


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


def get(port: int, path: str, **options) -> httpx.Response:
    # With no TLS to verify, this saves loading the certificates for each call.
    return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False, verify=False, timeout=30, **options)
