"""Runs one request to a model, from its body to its log line.

The request is cancelled when its client leaves. Litestar's own handlers carry on, so this speaks ASGI itself.
"""

import asyncio
import hashlib
import secrets
import string
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec
from litestar import Request
from litestar.handlers import HTTPRouteHandler
from litestar.types import ASGIApp, Receive, Scope, Send

from fitserve.api import limits
from fitserve.api.errors import ApiError, ErrorBody, ErrorShape, as_api_error
from fitserve.api.finished import FinishedRequest
from fitserve.api.http import events
from fitserve.api.http.access import KEY_DIGEST, KEY_NAME, admin_access
from fitserve.api.http.body import Unsupported, convert_fields, decode_body, decoded_size, read_body
from fitserve.api.http.form import form_fields
from fitserve.api.http.routes import RouteSpec
from fitserve.api.state import HttpRequest, Reservation, server_of
from fitserve.api.tracing.notes import TraceNotes
from fitserve.protocol.errors import UnknownModelError
from fitserve.protocol.tokens import Task
from fitserve.supervisor.interface import Model

T = TypeVar("T")
# Gets the decoded body. Returns the JSON or the plain text to send, or None once it has streamed its answer.
Endpoint = Callable[[T, "RequestContext"], Awaitable[object]]

CLIENT_LEFT = 499  # nginx's status for it; it is logged and counted, never sent
LARGE_BYTES = 2**16
HEADERS_WAIT_SECONDS = 120  # agents give up on a silent request after three to five minutes


def model_route(
    path: str,
    body_type: type[T],
    response: type,
    *,
    uploads: Sequence[str] = (),
    events: type | None = None,
    media_type: str = events.SERVER_SENT_EVENTS,
    unsupported: Mapping[str, Unsupported] | None = None,
    error: type[ErrorShape] = ErrorBody,
    also: Sequence[str] = (),
) -> Callable[[Endpoint[T]], HTTPRouteHandler]:
    """Declare a POST that uses a model. The function's docstring describes the route."""

    def declare(endpoint: Endpoint[T]) -> HTTPRouteHandler:
        spec = RouteSpec(
            path=path,
            other_paths=also,
            name=endpoint.__name__,
            summary=endpoint.__doc__ or "",
            request=body_type,
            uploads=uploads,
            response=response,
            events=events,
            media_type=media_type,
            unsupported=unsupported or {},
            error=error,
        )

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            await RequestContext(Request(scope, receive), send, spec).run(body_type, endpoint)

        async def handler() -> ASGIApp:
            return respond

        return spec.handled_by(handler)

    return declare


def _new_id() -> str:
    return secrets.token_hex(12)


def request_id_of(request: HttpRequest, default: str = "") -> str:
    """The caller's X-Request-Id, if it sent one. All but printable ASCII is percent-encoded, so that it stays text."""
    given = dict(request.scope["headers"]).get(b"x-request-id", b"")[: limits.REQUEST_ID_BYTES].strip()
    return quote(given, safe=string.punctuation + " ") or default or _new_id()


class RequestContext:
    """What an endpoint gets beside the body: the request's id and memory, a way to a model, and its stream."""

    def __init__(self, request: HttpRequest, send: Send, spec: RouteSpec) -> None:
        self.id = _new_id()  # for the ids in its answer, which must be unique
        self.request_id = request_id_of(request, self.id)
        self.created = int(time.time())
        self.started = time.monotonic()
        self.server = server_of(request)
        self.memory = Reservation(self.server.memory)
        self.key_digest: str = request.scope["state"].get(KEY_DIGEST, "")  # empty on a server without API keys
        self.key_name: str = request.scope["state"].get(KEY_NAME, "")
        self.trace = (
            TraceNotes(headers=dict(request.headers), started=self.started) if self.server.options.trace else None
        )
        # For the log line:
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.completion_tokens = 0

        self._request = request
        self._send = send
        self._spec = spec
        self._headers = {"x-request-id": self.request_id}
        self._requested_model: str | None = None
        self._leased_model: str | None = None
        self._leased_name: str | None = None
        self._stream: events.EventStream | None = None
        self._delayed_open: asyncio.Task[None] | None = None
        self._has_large_body = False

    async def run(self, body_type: type[T], endpoint: Endpoint[T]) -> None:
        """Read the body, call the endpoint, and send its result or its error."""
        status = CLIENT_LEFT
        error: ApiError | None = None
        try:
            raw_body = await read_body(self._request, limits.BODY_BYTES, self.memory)
            if raw_body is None:
                return
            with self.server.admit_request():
                async with self._cancel_on_disconnect():
                    result = await endpoint(await self._decode(raw_body, body_type), self)
                    await self._send_result(200, result)
                    status = 200
        except Exception as cause:
            if isinstance(cause, UnknownModelError):
                self._leased_model = ""
            error = as_api_error(cause, self.request_id)
            status = error.status
            await self._send_error(error)
        finally:
            self._stop_keep_alives()
            self.memory.release_all()
            self._record(status, error)

    # For endpoints

    @property
    def model_id(self) -> str:
        """The id that an answer gives as its model. That of a preset differs from its loaded model's."""
        return self._leased_name or self._model_label

    @property
    def _model_label(self) -> str:
        """For the log and the metrics. Before the lease it is a guess, since the lease may find a new model."""
        if self._leased_model is None:
            return self.server.model_label(self._requested_model)
        return self._leased_model

    @property
    def may_steer(self) -> bool:
        """Whether its sender could use the admin routes without a key."""
        return admin_access(self.server.options, dict(self._request.scope["headers"])) == "open"

    @asynccontextmanager
    async def lease(self, name: str | None, task: Task = "text") -> AsyncIterator[Model]:
        """Wait until the model is loaded, and keep it so for the block."""
        self._requested_model = name
        async with self.server.models.lease(name, self.request_id, task) as model:
            self._leased_model, self._leased_name = model.id, model.name
            if self.trace:
                self.trace.attributes |= {"gen_ai.request.model": model.name, "gen_ai.response.model": model.name}
            try:
                yield model
            finally:
                self._set_model_headers(model)
                if self.trace:
                    self.trace.attributes["fitserve.degraded"] = model.degraded

    def cache_scope(self, salt: str) -> str:
        """The scope within which cached prefixes are shared. It is empty for a request with neither key nor salt."""
        if not self.key_digest and not salt:
            return ""
        return hashlib.sha256(f"{self.key_digest}:{salt}".encode()).hexdigest()[:32]

    async def compute(self, work: Callable[[], T], *, large: bool = False) -> T:
        """Call `work`, in a thread if it or the request is large enough to hold up the event loop."""
        if large or self._has_large_body:
            return await asyncio.get_running_loop().run_in_executor(self.server.executor, work)
        return work()

    async def open_stream(self, model: Model, stream_format: events.StreamFormat) -> events.EventStream:
        """Send the 200 and the headers of a stream. Any later error is sent as an event."""
        self._set_model_headers(model)
        return await self._open_stream(stream_format)

    def open_stream_if_kept_waiting(self, stream_format: events.StreamFormat) -> None:
        """Open the stream early if a load or a refit would outlast the client's timeout."""

        async def open_after_delay() -> None:
            await asyncio.sleep(HEADERS_WAIT_SECONDS)
            await self._open_stream(stream_format)

        self._delayed_open = self._delayed_open or asyncio.create_task(open_after_delay())

    # Receiving

    async def _decode(self, raw_body: bytearray, body_type: type[T]) -> T:
        self._has_large_body = len(raw_body) > LARGE_BYTES
        if self._spec.uploads:
            return await self._decode_form(raw_body, body_type)
        copies = 2 * len(raw_body)  # which measuring it makes
        self.memory.reserve(copies)
        size = await self.compute(lambda: decoded_size(raw_body))
        self.memory.reserve(size - copies)
        body = await self.compute(lambda: decode_body(raw_body, body_type, self._spec.unsupported))
        raw_body.clear()
        return body

    async def _decode_form(self, raw_body: bytearray, body_type: type[T]) -> T:
        content_type = self._request.headers.get("content-type", "")
        with self.memory.released_afterwards():  # its fields then take the place of the body
            self.memory.reserve(len(raw_body))
            fields = await self.compute(lambda: form_fields(raw_body, content_type, self._spec.uploads))
            raw_body.clear()
        return convert_fields(fields, body_type, self._spec.unsupported, from_texts=True)

    @asynccontextmanager
    async def _cancel_on_disconnect(self) -> AsyncIterator[None]:
        """End the block when the client leaves. A timeout is asyncio's one way to cancel a block and not its task."""

        async def wait_for_disconnect() -> None:
            while (await self._request.receive())["type"] != "http.disconnect":
                pass
            timeout.reschedule(0)

        try:
            async with asyncio.timeout(None) as timeout:
                watcher = asyncio.create_task(wait_for_disconnect())
                try:
                    yield
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not timeout.expired():
                raise

    # Sending

    def _set_model_headers(self, model: Model) -> None:
        self._headers["x-fitserve-context"] = str(model.context)
        self._headers["x-fitserve-degraded"] = "true" if model.degraded else "false"

    async def _open_stream(self, stream_format: events.StreamFormat) -> events.EventStream:
        if not self._stream:
            self._stream = events.EventStream(self._send_events, stream_format)
            await self._send_headers(200, {"content-type": stream_format.content_type, **events.HEADERS})
        return self._stream

    def _stop_keep_alives(self) -> None:
        if self._delayed_open:
            self._delayed_open.cancel()
        if self._stream:
            self._stream.stop_keep_alives()

    async def _send_headers(self, status: int, headers: dict[str, str]) -> None:
        pairs = [(name.encode(), value.encode()) for name, value in (self._headers | headers).items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def _send_body(self, data: bytes, *, last: bool) -> None:
        if len(data) > LARGE_BYTES:  # uvicorn waits for a full buffer before a write, not after it
            for start in range(0, len(data), LARGE_BYTES):  # TLS shows that the buffer is full only to a later write
                piece = data[start : start + LARGE_BYTES]
                await self._send({"type": "http.response.body", "body": piece, "more_body": True})
            data = b""
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _send_events(self, data: bytes) -> None:
        """The data counts as the request's memory until the socket has taken it."""
        self.memory.reserve(len(data))
        await self._send_body(data, last=False)
        self.memory.release(len(data))

    async def _send_result(self, status: int, result: Any) -> None:
        """End the stream, or send the result as JSON or text. The endpoint has reserved the memory for that."""
        self._stop_keep_alives()
        if self._stream:
            await self._send_body(b"", last=True)
            return
        if isinstance(result, str):
            body, content_type = result.encode(), "text/plain; charset=utf-8"
        else:
            body, content_type = msgspec.json.encode(result), "application/json"
        await self._send_headers(status, {"content-type": content_type, "content-length": str(len(body))})
        await self._send_body(body, last=True)

    async def _send_error(self, error: ApiError) -> None:
        self._stop_keep_alives()
        if self._stream:
            await self._send_body(self._stream.format.error_event(error), last=False)
        self._headers |= error.headers
        await self._send_result(error.status, self._spec.error.of(error))

    def _record(self, status: int, error: ApiError | None) -> None:
        finished = FinishedRequest(
            request_id=self.request_id,
            route=self._spec.path,
            model=self._model_label,
            status=status,
            error=error.code if error else None,
            reason=error.reason if error else None,
            key_name=self.key_name or None,
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            completion_tokens=self.completion_tokens,
            seconds=round(time.monotonic() - self.started, 3),
        )
        metrics = self.server.metrics.requests
        metrics.request_time.labels(finished.model, finished.route).observe(finished.seconds)
        finished.record(metrics)
        if self.trace and self.server.options.trace:
            self.server.options.trace(finished, self.trace)
