"""One request to a model, from its body to its log line."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import msgspec
from litestar import Request
from litestar.types import Send

from fitserve.api import events, limits
from fitserve.api.access import KEY_DIGEST
from fitserve.api.body import decode_body, decoded_size, read_body
from fitserve.api.errors import ApiError, ErrorShape, as_api_error
from fitserve.api.request_log import Finished
from fitserve.api.service import service_of
from fitserve.api.traffic_memory import Allowance
from fitserve.api.wire.unsupported import Unsupported
from fitserve.protocol.errors import UnknownModelError
from fitserve.protocol.tokens import Task
from fitserve.supervisor.interface import Model

T = TypeVar("T")

CLIENT_LEFT = 499  # nginx's code for it; it is logged and counted, never sent
LARGE_BYTES = 2**16
HEADERS_WAIT_SECONDS = 120  # agents give up on a silent request after three to five minutes


def new_request_id() -> str:
    return secrets.token_hex(12)


class Exchange:
    def __init__(self, request: Request[Any, Any, Any], route: str, send: Send, error_shape: type[ErrorShape]) -> None:
        self.id = new_request_id()
        self.created = int(time.time())
        self.started = time.monotonic()
        self.service = service_of(request)
        self.allowance = Allowance(self.service.memory)
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = 0
        self._request = request
        self._route = route
        self._send = send
        self._error_shape = error_shape
        self._headers = {"x-request-id": self.id}
        self._model_name: str | None = None
        self._routed_to: str | None = None
        self._stream: events.EventStream | None = None
        self._opening: asyncio.Task[None] | None = None
        self._is_large = False

    @property
    def model_id(self) -> str:
        """Ask as late as possible, since the lease may find a model that was not known before it."""
        return self.service.model_label(self._model_name) if self._routed_to is None else self._routed_to

    @property
    def key_digest(self) -> str:
        return str(self._request.scope["state"].get(KEY_DIGEST, ""))

    def cache_scope(self, salt: str) -> str:
        """Prefixes are shared only within one. That of a request with neither a key nor a salt is empty."""
        key = self.key_digest
        return hashlib.sha256(f"{key}:{salt}".encode()).hexdigest()[:32] if key or salt else ""

    async def run(
        self,
        kind: type[T],
        unsupported: Mapping[str, Unsupported],
        answer: Callable[[T, "Exchange"], Awaitable[object]],
    ) -> None:
        """`answer` returns the JSON to send, or writes to `open_stream`. It is cancelled if the client leaves."""
        status = CLIENT_LEFT
        error: ApiError | None = None
        try:
            if (body := await read_body(self._request, self.allowance, limits.BODY_BYTES)) is not None:
                with self.service.answering():
                    async with self._while_client_waits():
                        await self._finish(200, await answer(await self._decode(body, kind, unsupported), self))
                        status = 200
        except Exception as cause:
            if isinstance(cause, UnknownModelError):
                self._routed_to = ""
            error = as_api_error(cause, self.id)
            status = error.status
            await self._fail(error)
        finally:
            self._stop_keep_alives()
            self.allowance.release()
            self._record(status, error)

    async def compute(self, work: Callable[[], T], *, large: bool = False) -> T:
        """Off the event loop if it or the request is large."""
        if large or self._is_large:
            return await asyncio.get_running_loop().run_in_executor(self.service.large_work, work)
        return work()

    @asynccontextmanager
    async def lease(self, name: str | None, task: Task = "text") -> AsyncIterator[Model]:
        self._model_name = name
        async with self.service.models.lease(name, self.id, task) as model:
            self._routed_to = model.id
            try:
                yield model
            finally:
                self._describe(model)

    async def open_stream(self, model: Model, framing: events.Framing | None = None) -> events.EventStream:
        self._describe(model)
        return await self._open(framing or events.Framing())

    def open_stream_if_kept_waiting(self, framing: events.Framing) -> None:
        """For a load or a refit that outlasts the client's patience. A refusal then comes as an event."""

        async def open_late() -> None:
            await asyncio.sleep(HEADERS_WAIT_SECONDS)
            await self._open(framing)

        self._opening = asyncio.create_task(open_late())

    async def _open(self, framing: events.Framing) -> events.EventStream:
        if not self._stream:
            self._stream = events.EventStream(self._write, framing)
            await self._start(200, events.HEADERS)
        return self._stream

    def _stop_keep_alives(self) -> None:
        if self._opening:
            self._opening.cancel()
        if self._stream:
            self._stream.stop_keep_alives()

    async def _decode(self, body: bytearray, kind: type[T], unsupported: Mapping[str, Unsupported]) -> T:
        self._is_large = len(body) > LARGE_BYTES
        self.allowance.take(copies := 2 * len(body))  # which measuring it makes
        self.allowance.take(await self.compute(lambda: decoded_size(body)) - copies)
        request = await self.compute(lambda: decode_body(body, kind, unsupported))
        body.clear()
        return request

    @asynccontextmanager
    async def _while_client_waits(self) -> AsyncIterator[None]:
        """A timeout that the client's leaving sets off: asyncio's one way to cancel a block and not its task."""

        async def watch() -> None:
            while (await self._request.receive())["type"] != "http.disconnect":
                pass
            patience.reschedule(0)

        try:
            async with asyncio.timeout(None) as patience:
                watcher = asyncio.create_task(watch())
                try:
                    yield
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not patience.expired():
                raise

    def _describe(self, model: Model) -> None:
        self._headers["x-fitserve-context"] = str(model.context)
        self._headers["x-fitserve-degraded"] = "true" if model.degraded else "false"

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        pairs = [(name.encode(), value.encode()) for name, value in (self._headers | dict(headers)).items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def _write(self, data: bytes) -> None:
        """The data counts until the socket has taken it."""
        self.allowance.take(len(data))
        await self._send_body(data, last=False)
        self.allowance.give_back(len(data))

    async def _send_body(self, data: bytes, *, last: bool) -> None:
        if len(data) > LARGE_BYTES:  # uvicorn waits for a full buffer before a write, not after it
            await self._send({"type": "http.response.body", "body": data, "more_body": True})
            data = b""
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _finish(self, status: int, result: object) -> None:
        """Whoever made the result has taken memory for it."""
        self._stop_keep_alives()
        if self._stream:
            body = b""
        else:
            body = msgspec.json.encode(result)
            await self._start(status, {"content-type": "application/json", "content-length": str(len(body))})
        await self._send_body(body, last=True)

    async def _fail(self, error: ApiError) -> None:
        self._stop_keep_alives()
        if self._stream:
            await self._send_body(self._stream.framing.failure(error), last=False)
        self._headers |= error.headers
        await self._finish(error.status, self._error_shape.of(error))

    def _record(self, status: int, error: ApiError | None) -> None:
        Finished(
            request_id=self.id,
            route=self._route,
            model=self.model_id,
            status=status,
            error=error.code if error else None,
            reason=error.reason if error else None,
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            completion_tokens=self.completion_tokens,
            seconds=round(time.monotonic() - self.started, 3),
        ).record(self.service.metrics.traffic)
