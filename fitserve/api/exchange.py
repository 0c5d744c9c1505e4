"""One request to a model, from its body to its log line."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import msgspec
from litestar import Request
from litestar.types import Send

from fitserve.api import events
from fitserve.api.body import decode_body, read_body
from fitserve.api.errors import ApiError, as_api_error, log
from fitserve.api.service import service_of
from fitserve.api.wire.unsupported import Unsupported
from fitserve.supervisor.serving import ServedModel

T = TypeVar("T")

CLIENT_LEFT = 499  # nginx's code for it; it is logged and counted, never sent
LARGE_BODY_BYTES = 2**16


def new_request_id() -> str:
    return secrets.token_hex(12)


class Exchange:
    def __init__(self, request: Request[Any, Any, Any], route: str, send: Send) -> None:
        self.id = new_request_id()
        self.created = int(time.time())
        self.started = time.monotonic()
        self.service = service_of(request)
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = 0
        self._request = request
        self._route = route
        self._send = send
        self._headers = {"x-request-id": self.id}
        self._model_name: str | None = None
        self._stream: events.EventStream | None = None

    async def run(
        self,
        kind: type[T],
        unsupported: Mapping[str, Unsupported],
        answer: Callable[[T, "Exchange"], Awaitable[object]],
    ) -> None:
        """`answer` returns the JSON to send, or writes to `open_stream`. It is cancelled if the client leaves."""
        status, code = CLIENT_LEFT, None
        try:
            if (request := await self._read(kind, unsupported)) is not None:
                async with self._while_client_waits():
                    await self._finish(200, await answer(request, self))
                    status = 200
        except Exception as cause:
            error = as_api_error(cause, self.id)
            status, code = error.status, error.body.error.code
            await self._fail(error)
        finally:
            if self._stream:
                self._stream.stop_keep_alives()
            self._record(status, code)

    @asynccontextmanager
    async def lease(self, name: str | None) -> AsyncIterator[ServedModel]:
        self._model_name = name
        async with self.service.models.lease(name) as model:
            self._model_name = model.id
            try:
                yield model
            finally:
                self._describe(model)

    async def open_stream(
        self, model: ServedModel, describe_failure: Callable[[ApiError], bytes] = events.error_event
    ) -> events.EventStream:
        self._describe(model)
        await self._start(200, events.HEADERS)
        self._stream = events.EventStream(self._send, describe_failure)
        return self._stream

    async def _read(self, kind: type[T], unsupported: Mapping[str, Unsupported]) -> T | None:
        body = await read_body(self._request)
        if body is None:
            return None
        if len(body) > LARGE_BODY_BYTES:
            return await asyncio.to_thread(decode_body, body, kind, unsupported)
        return decode_body(body, kind, unsupported)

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

    def _describe(self, model: ServedModel) -> None:
        self._headers["x-fitserve-context"] = str(model.context)
        self._headers["x-fitserve-degraded"] = "true" if model.degraded else "false"

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        pairs = [(name.encode(), value.encode()) for name, value in (self._headers | dict(headers)).items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def _finish(self, status: int, result: object) -> None:
        if self._stream:
            self._stream.stop_keep_alives()
            body = b""
        else:
            body = msgspec.json.encode(result)
            await self._start(status, {"content-type": "application/json", "content-length": str(len(body))})
        await self._send({"type": "http.response.body", "body": body, "more_body": False})

    async def _fail(self, error: ApiError) -> None:
        if self._stream:
            await self._stream.write(self._stream.describe_failure(error))
        self._headers |= error.headers
        await self._finish(error.status, error.body)

    def _record(self, status: int, code: str | None) -> None:
        model = self.service.model_label(self._model_name)
        self.service.metrics.traffic.count_request(model, self._route, status)
        fields = {
            "event": "request",
            "request_id": self.id,
            "route": self._route,
            "model": model,
            "status": status,
            "error": code,  # never the message, which may quote the request
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "completion_tokens": self.completion_tokens,
            "seconds": round(time.monotonic() - self.started, 3),
        }
        line = (
            "%(route)s %(status)d %(model)s: %(prompt_tokens)d tokens in (%(cached_tokens)d cached), "
            "%(completion_tokens)d out, %(seconds).2f s, request %(request_id)s"
        )
        log.info(line, fields, extra={"fields": fields})
