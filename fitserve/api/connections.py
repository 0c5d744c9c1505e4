"""Bound what a connection may cost before, between and after its requests. Uvicorn leaves all of that open."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fitserve.api import limits
from fitserve.api.errors import ApiError

PROGRESS_BYTES = 2**15  # less than this does not renew a sender's time, or a byte now and then would hold it for ever


class Connection(HttpToolsProtocol):
    def __init__(self, *arguments: Any, most_connections: Callable[[], int], **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._most_connections = most_connections
        self._sending_since: float | None = time.monotonic()  # set while a request is due or under way
        self._idle_since: float | None = None  # set between requests, where uvicorn has a timer of its own
        self._unread_since: float | None = None
        self._received = self._head_bytes = self._unsent = 0

    @property
    def waits_since(self) -> float | None:
        """When it began to wait for its client. None while the server is the one at work."""
        return self._unread_since or self._sending_since or self._idle_since

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > self._most_connections():
            waiting = {
                each: each.waits_since for each in self.connections if isinstance(each, Connection) and each.waits_since
            }
            longest = min(waiting, key=waiting.__getitem__)
            self.connections.discard(longest)
            longest.transport.abort()

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        self._head_bytes += len(data)
        if self._idle_since or (self._sending_since and self._received >= PROGRESS_BYTES):
            self._sending_since, self._idle_since, self._received = time.monotonic(), None, 0
        super().data_received(data)
        if self._head_bytes > limits.HEADER_BYTES and not self.transport.is_closing():
            self._refuse(431, f"The headers are over the limit of {limits.HEADER_BYTES // 1024} KiB. Send fewer.")

    def on_message_begin(self) -> None:
        self._sending_since, self._received = time.monotonic(), 0
        if len(self.pipeline) >= limits.PIPELINED:
            raise ValueError("too many pipelined requests")  # the parser makes a 400 of it
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= limits.HEADERS:  # a tiny one takes thirty times its size
            raise ValueError("too many headers")
        super().on_header(name, value)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._sending_since, self._head_bytes = None, 0
        if self.cycle.response_complete:  # it was refused before all of it had come
            self._sending_since = time.monotonic()
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._idle_since = None if self.pipeline else time.monotonic()
        super().on_response_complete()

    def close_if_overdue(self, now: float) -> None:
        before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        self._unread_since = (self._unread_since or now) if self._unsent >= before > 0 else None
        if self._sending_since and self.flow.read_paused:  # we are the ones who are not reading
            self._sending_since = now
        unread = self._unread_since and now - self._unread_since > limits.UNREAD_SECONDS
        if unread or (self._sending_since and now - self._sending_since > limits.SENDING_SECONDS):
            self.transport.abort()

    def _refuse(self, status: int, message: str) -> None:
        body = msgspec.json.encode(ApiError(message, status=status, code="request_too_large").body)
        head = b"HTTP/1.1 %d Too Large\r\ncontent-type: application/json\r\nconnection: close\r\n" % status
        self.transport.write(b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body))
        self.transport.close()
