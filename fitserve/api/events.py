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


def error_event(error: ApiError) -> bytes:
    """No `[DONE]` follows it, so that a failure never looks like an end."""
    return event(error.body)


class EventStream:
    def __init__(
        self, write: Callable[[bytes], Awaitable[None]], describe_failure: Callable[[ApiError], bytes]
    ) -> None:
        self._write = write
        self.describe_failure = describe_failure
        self._quiet = True
        self._keeper = asyncio.create_task(self._keep_alive())

    async def write(self, events: bytes) -> None:
        self._quiet = False
        await self._write(events)

    def stop_keep_alives(self) -> None:
        self._keeper.cancel()

    async def _keep_alive(self) -> None:
        """Looks at a flag now and then, so that a token costs no timer."""
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._quiet:
                with suppress(ApiError):  # no memory is left for it, which the next event will tell
                    await self.write(KEEP_ALIVE)
            self._quiet = True
