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
    def __init__(self, incoming: BinaryIO, outgoing: BinaryIO) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._lock = threading.Lock()

    def messages(self) -> Iterator[ToWorker]:
        """Ends when the front closes the link or dies."""
        decode = decoder(ToWorker).decode
        while len(header := self._incoming.read(LENGTH_BYTES)) == LENGTH_BYTES:
            length = int.from_bytes(header, "little")
            if len(body := self._incoming.read(length)) < length:
                return
            yield decode(body)

    def refuse_all(self, reason: str) -> NoReturn:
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
            except OSError:
                os._exit(0)


class Report:
    """Progress that has not been sent yet. If the worker dies with it, a replay makes it again."""

    def __init__(self) -> None:
        self._progress: dict[int, Progress] = {}
        self._sent = self._stepped = time.monotonic()

    def add(self, progress: list[Progress]) -> None:
        for latest in progress:
            if earlier := self._progress.get(latest.request):
                earlier.tokens += latest.tokens
                latest.tokens = earlier.tokens
            self._progress[latest.request] = latest

    def can_wait(self) -> bool:
        """Whether it will still be fresh after another step like the last."""
        now = time.monotonic()
        step, self._stepped = now - self._stepped, now
        return now + step - self._sent < REPORT_SECONDS and not any(each.finish for each in self._progress.values())

    def take(self) -> list[Progress]:
        progress, self._progress, self._sent = list(self._progress.values()), {}, time.monotonic()
        return progress
