"""The worker's end of its link to the front."""

import os
import threading
import time
from collections.abc import Iterator
from typing import BinaryIO, NoReturn

from fitserve.protocol.messages import (
    LENGTH_BYTES,
    Call,
    Notice,
    Progress,
    Refused,
    Reply,
    Step,
    ToWorker,
    decoder,
    frame,
)

# Tokens that come faster than this share a message. Waking the front for each would take a core from decoding.
REPORT_SECONDS = 0.075


class Channel:
    """Framed messages over two pipes. Any thread may send."""

    def __init__(self, incoming: BinaryIO, outgoing: BinaryIO) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._lock = threading.Lock()

    def messages(self) -> Iterator[ToWorker]:
        """Yield the front's messages, until it closes the link or dies."""
        decode = decoder(ToWorker).decode
        while len(header := self._incoming.read(LENGTH_BYTES)) == LENGTH_BYTES:
            length = int.from_bytes(header, "little")
            body = self._incoming.read(length)
            if len(body) < length:
                return
            yield decode(body)

    def refuse_all(self, reason: str) -> NoReturn:
        """Answer every call with this reason, in a worker whose engine did not load."""
        for message in self.messages():
            if isinstance(message, Call):
                self.send(Refused(id=message.id, reason=reason))
        os._exit(0)

    def send(self, message: Reply | Step | Notice) -> None:
        data = frame(message)
        with self._lock:
            try:
                self._outgoing.write(data)
                self._outgoing.flush()
            except OSError:  # the front is gone
                os._exit(0)


class PendingProgress:
    """Progress that has not been sent yet. If the worker dies with it, a replay makes it again."""

    def __init__(self) -> None:
        self._progress: dict[int, Progress] = {}
        self._sent = self._stepped = time.monotonic()

    def add(self, progress: list[Progress]) -> None:
        """Merge a step's progress into what is pending for each request."""
        for latest in progress:
            if earlier := self._progress.get(latest.request):
                earlier.tokens += latest.tokens
                latest.tokens = earlier.tokens
            self._progress[latest.request] = latest

    def can_wait(self) -> bool:
        """Whether the progress will still be fresh after another step like the last. Call it once after each step."""
        now = time.monotonic()
        step_seconds = now - self._stepped
        self._stepped = now
        stays_fresh = now + step_seconds - self._sent < REPORT_SECONDS
        return stays_fresh and not any(update.finish for update in self._progress.values())

    def take(self) -> list[Progress]:
        progress = list(self._progress.values())
        self._progress = {}
        self._sent = time.monotonic()
        return progress
