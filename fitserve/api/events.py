"""Server-sent events."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec

from fitserve.api.errors import ApiError

KEEP_ALIVE_SECONDS = 2.0
KEEP_ALIVE = b": keep-alive\n\n"
DONE = b"data: [DONE]\n\n"
HEADERS = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache", "x-accel-buffering": "no"}

_encode = msgspec.json.Encoder().encode


def event(data: object) -> bytes:
    return b"data: %b\n\n" % _encode(data)


def named_event(name: str, data: object) -> bytes:
    return b"event: %b\n%b" % (name.encode(), event(data))


class Framing:
    """What a stream says of itself. These are OpenAI's ways for chat and completions."""

    def keep_alive(self) -> bytes:
        return KEEP_ALIVE

    def failure(self, error: ApiError) -> bytes:
        """No `[DONE]` follows it, so that a failure never looks like an end."""
        return event(error.body)


class EventStream:
    def __init__(self, write: Callable[[bytes], Awaitable[None]], framing: Framing) -> None:
        self._write = write
        self.framing = framing
        self._quiet = True
        self._writing = asyncio.Lock()  # events are numbered as they are made, and must leave in that order
        self._keeper = asyncio.create_task(self._keep_alive())

    async def write(self, events: bytes) -> None:
        self._quiet = False
        async with self._writing:
            await self._write(events)

    def stop_keep_alives(self) -> None:
        self._keeper.cancel()

    async def _keep_alive(self) -> None:
        """Looks at a flag now and then, so that a token costs no timer."""
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._quiet and not self._writing.locked():
                with suppress(ApiError):  # no memory is left for it, which the next event will tell
                    await self.write(self.framing.keep_alive())
            self._quiet = True
