"""How other tasks reach a model's own."""

import asyncio
from collections import deque
from contextlib import suppress

from fitserve.supervisor.states import Posted


class Inbox:
    def __init__(self) -> None:
        self._events: deque[Posted] = deque()
        self._bell = asyncio.Event()
        self._closed = False

    async def ask(self, event: Posted) -> None:
        """Returns once the event has been dealt with, or the model has stopped."""
        if not self._closed:
            self._events.append(event)
            self.ring()
            await event.done

    def ring(self) -> None:
        """Have the task look at its worker and its requests again."""
        self._bell.set()

    def take(self) -> Posted | None:
        """The oldest event for which someone still waits."""
        while self._events:
            if not (event := self._events.popleft()).done.cancelled():
                return event
        return None

    async def wait(self, seconds: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._bell.wait()
        self._bell.clear()

    def close(self) -> None:
        self._closed = True
        while event := self.take():
            event.done.set_result(None)
