"""Limits what a connection may cost before, between and after its requests. Uvicorn sets no such limits."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fitserve.api import limits
from fitserve.api.errors import ApiError
from fitserve.api.http.certificate import Certificate

# A sender's timeout restarts only after this much, or a byte now and then would hold the connection for ever.
PROGRESS_BYTES = 2**15
TLS_WRITE_BUFFER_BYTES = 2**16  # as without TLS; asyncio's default is eight times that


class Connection(HttpToolsProtocol):
    def __init__(self, *args: Any, most_connections: Callable[[], int], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._most_connections = most_connections
        self._sending_since: float | None = time.monotonic()  # set while a request is due or under way
        self._idle_since: float | None = None  # set between requests, where uvicorn has a timer of its own
        self._unread_since: float | None = None  # set while the client reads nothing of its answer
        self._bytes_since_progress = 0
        self._header_bytes = 0
        self._unsent_bytes = 0

    @property
    def waits_since(self) -> float | None:
        """When it began to wait for its client. None while the server is the one at work."""
        return self._unread_since or self._sending_since or self._idle_since

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._tcp = transport  # also once TLS lies over it
        if len(self.connections) > self._most_connections():
            self._close_longest_silent()

    def data_received(self, data: bytes) -> None:
        self._bytes_since_progress += len(data)
        self._header_bytes += len(data)
        has_progressed = self._sending_since and self._bytes_since_progress >= PROGRESS_BYTES
        if self._idle_since or has_progressed:
            self._idle_since = None
            self._restart_sending_timeout()
        super().data_received(data)
        if self._header_bytes > limits.HEADER_BYTES and not self.transport.is_closing():
            self._refuse_headers()

    def on_message_begin(self) -> None:
        self._restart_sending_timeout()
        if len(self.pipeline) >= limits.PIPELINED:
            raise ValueError("too many pipelined requests")  # the parser makes a 400 of it
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= limits.HEADERS:  # a tiny one takes thirty times its size
            raise ValueError("too many headers")
        super().on_header(name, value)

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        was_refused_early = self.cycle.response_complete  # so no later response will start the idle timer
        self._sending_since = time.monotonic() if was_refused_early else None
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._idle_since = None if self.pipeline else time.monotonic()
        super().on_response_complete()

    def close_if_overdue(self, now: float) -> None:
        """Close it if the client is too slow to send or to read. The server calls this once a second."""
        unsent_before = self._unsent_bytes
        self._unsent_bytes = self._tcp.get_write_buffer_size()
        if 0 < unsent_before <= self._unsent_bytes:
            self._unread_since = self._unread_since or now
        else:
            self._unread_since = None
        if self._sending_since and self.flow.read_paused:  # the server is the one that is not reading
            self._sending_since = now

        reads_too_slowly = self._unread_since and now - self._unread_since > limits.UNREAD_SECONDS
        sends_too_slowly = self._sending_since and now - self._sending_since > limits.SENDING_SECONDS
        if reads_too_slowly or sends_too_slowly:
            self._tcp.abort()

    def _restart_sending_timeout(self) -> None:
        self._sending_since = time.monotonic()
        self._bytes_since_progress = 0

    def _close_longest_silent(self) -> None:
        """Make room for a new connection. If the server is at work on all others, the new one is closed."""
        waiting = {
            connection: connection.waits_since
            for connection in self.connections
            if isinstance(connection, Connection) and connection.waits_since
        }
        longest = min(waiting, key=waiting.__getitem__)
        self.connections.discard(longest)
        longest._tcp.abort()

    def _refuse_headers(self) -> None:
        message = f"The headers are over the limit of {limits.HEADER_BYTES // 1024} KiB. Send fewer."
        body = msgspec.json.encode(ApiError(message, status=431, code="request_too_large").body)
        head = b"HTTP/1.1 431 Too Large\r\ncontent-type: application/json\r\nconnection: close\r\n"
        self.transport.write(b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body))
        self.transport.close()


class TlsConnection(Connection):
    """Does its own handshake, so that the limits hold from the first byte. Under uvicorn's TLS they would not."""

    def __init__(self, *args: Any, certificate: Certificate, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._certificate = certificate
        self._early_data = b""  # which came before the handshake began, or along with its end

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._handshake = self.loop.create_task(self._shake_hands())

    def data_received(self, data: bytes) -> None:
        if self.scheme == "https":
            super().data_received(data)
        else:
            self._early_data += data

    def shutdown(self) -> None:
        """TLS would wait for the client to confirm the close, which an idle one never does."""
        super().shutdown()
        if self.transport.is_closing() and not self._tcp.get_write_buffer_size():
            self._tcp.close()

    async def _shake_hands(self) -> None:
        secured = None
        if not self._tcp.is_closing():
            self.loop.call_soon(self._hand_to_tls, self._take_early_data())  # once `start_tls` has taken over
            with suppress(OSError):
                secured = await self.loop.start_tls(self._tcp, self, self._certificate.context(), server_side=True)
        if not secured or self._tcp.is_closing():
            self.connections.discard(self)
            self._tcp.abort()
            return
        secured.set_write_buffer_limits(TLS_WRITE_BUFFER_BYTES)
        self.transport, self.flow, self.scheme = secured, FlowControl(secured), "https"
        if request := self._take_early_data():
            self.data_received(request)

    def _take_early_data(self) -> bytes:
        data, self._early_data = self._early_data, b""
        return data

    def _hand_to_tls(self, hello: bytes) -> None:
        """uvloop starts to read before a task can run, so the client's hello may have come here."""
        tls: Any = self._tcp.get_protocol()
        while hello and not self._tcp.is_closing():
            buffer = tls.get_buffer(len(hello))
            size = min(len(buffer), len(hello))
            buffer[:size], hello = hello[:size], hello[size:]
            tls.buffer_updated(size)
