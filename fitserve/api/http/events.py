"""Streams of events, with keep-alives while an answer is silent."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec

from fitserve.api.errors import ApiError

KEEP_ALIVE_SECONDS = 2.0
KEEP_ALIVE = b": keep-alive\n\n"
DONE = b"data: [DONE]\n\n"
SERVER_SENT_EVENTS = "text/event-stream"
JSON_LINES = "application/x-ndjson"
HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}

_encode = msgspec.json.Encoder().encode


def event(data: object) -> bytes:
    return b"data: %b\n\n" % _encode(data)


def named_event(name: str, data: object) -> bytes:
    return b"event: %b\n%b" % (name.encode(), event(data))


class StreamFormat:
    """The two events that any stream may need. These are OpenAI's, and a dialect may override them."""

    content_type = f"{SERVER_SENT_EVENTS}; charset=utf-8"

    def keep_alive(self) -> bytes:
        return KEEP_ALIVE

    def error_event(self, error: ApiError) -> bytes:
        """The last event of a stream that failed. No `[DONE]` follows, so that a failure never looks like an end."""
        return event(error.body)


class EventStream:
    def __init__(self, send: Callable[[bytes], Awaitable[None]], stream_format: StreamFormat) -> None:
        self.format = stream_format
        self._send = send
        self._is_silent = True
        self._lock = asyncio.Lock()  # some dialects number their events, which must leave in that order
        self._keep_alive_task = asyncio.create_task(self._send_keep_alives())

    async def send(self, events: bytes) -> None:
        self._is_silent = False
        async with self._lock:
            await self._send(events)

    def stop_keep_alives(self) -> None:
        self._keep_alive_task.cancel()

    async def _send_keep_alives(self) -> None:
        """Poll a flag, so that sending a token does not have to reset a timer."""
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._is_silent and not self._lock.locked():
                with suppress(ApiError):  # no memory is left for it, which the next event will report
                    await self.send(self.format.keep_alive())
            self._is_silent = True
