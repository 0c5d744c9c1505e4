"""A server that lives as long as the command that started it."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from fitserve.client.client import Client
from fitserve.client.errors import LaunchError
from fitserve.worker.os_setup import die_with_parent

POLL_SECONDS = 0.1
STOPS_WITHIN = 20  # seconds, which leaves time for the disk cache


@contextmanager
def own_server(
    flags: Sequence[str], variables: Mapping[str, str], client: Client, log: Path
) -> Iterator[threading.Event]:
    """Its log is shown until the event is set, when an agent or a chat takes the terminal."""
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        file = log.open("wb", buffering=0)
    except OSError as error:
        raise LaunchError(f"cannot write {log}: {error.strerror}; choose another --state-dir") from None
    # In a session of its own, so that the Ctrl-C which stops an answer does not reach it.
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "fitserve", "serve", "--drain-seconds=0", *flags],
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        preexec_fn=die_with_parent,
    )
    quiet = threading.Event()
    copier = threading.Thread(target=_copy_log, args=(process.stdout, file, quiet), daemon=True)
    copier.start()
    try:
        while not client.is_ready():
            with suppress(subprocess.TimeoutExpired):
                process.wait(POLL_SECONDS)
                copier.join(1)
                raise LaunchError("the server could not start, for the reason above")
        yield quiet
    finally:
        process.terminate()
        try:
            process.wait(STOPS_WITHIN)
        except subprocess.TimeoutExpired:
            process.kill()


def _copy_log(lines: IO[bytes], file: IO[bytes], quiet: threading.Event) -> None:
    with file:
        for line in lines:
            with suppress(OSError):
                file.write(line)
                if not quiet.is_set():
                    sys.stderr.buffer.write(line)
                    sys.stderr.buffer.flush()
