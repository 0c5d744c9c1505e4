"""What all requests share: the options, the models, the metrics, and the memory that requests may hold."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from typing import Any, TypeAlias

from litestar import Request
from msgspec import Struct
from msgspec.structs import replace

from fitserve.api import limits
from fitserve.api.errors import ApiError, log
from fitserve.api.finished import FinishedRequest
from fitserve.api.metrics import Metrics
from fitserve.api.tracing.notes import TraceNotes
from fitserve.config.options import Config
from fitserve.config.parsers import ApiKey
from fitserve.fit.budget import TrafficBounds
from fitserve.protocol.reloaded import Reloaded
from fitserve.supervisor.interface import Models
from fitserve.worker import os_setup

HttpRequest: TypeAlias = Request[Any, Any, Any]

MAX_NOTICES = 100


class ApiOptions(Struct, frozen=True, kw_only=True):
    """The first four are the fields of `Config` with the same names."""

    api_keys: tuple[ApiKey, ...] = ()
    admin_key: str | None = None
    cors_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    loopback: bool = True
    reload: Callable[[Callable[[Config], None]], Awaitable[Reloaded]] | None = None  # as `Reloader.reload`
    most_requests: Callable[[], int] | None = None  # to models at once, so that connections are left for probes
    trace: Callable[[FinishedRequest, TraceNotes], None] | None = None  # as `Tracing.export`

    def __repr__(self) -> str:
        return f"ApiOptions({len(self.api_keys)} keys, loopback={self.loopback})"  # keys stay out of tracebacks


class MemoryPool:
    """Counts the memory that all requests together hold, in the front and in workers."""

    def __init__(self, bounds: Callable[[], TrafficBounds]) -> None:
        self.bounds = bounds
        self.used = 0
        self._freed_since_trim = 0

    def note_freed(self, size: int) -> None:
        """Return freed heap memory to the system, once there is enough of it."""
        self._freed_since_trim += size
        if size and self._freed_since_trim > self.bounds().requests // 4:
            self._freed_since_trim = 0
            asyncio.get_running_loop().call_soon(os_setup.give_back)  # once the request's own frames are gone


class Reservation:
    """One request's share of the pool. A request reserves memory before it allocates it.

    Its first bytes are not counted, so that small requests pass even when the pool is full.
    """

    def __init__(self, pool: MemoryPool) -> None:
        self._pool = pool
        self._bounds = pool.bounds()
        self._held = 0
        self._counted = 0

    def reserve(self, size: int) -> None:
        held = self._held + size
        counted = held - self._bounds.uncounted
        if counted > self._counted:
            self._check_room(counted)
        self._set_held(held)

    def release(self, size: int) -> None:
        self._set_held(max(0, self._held - size))

    @contextmanager
    def released_afterwards(self) -> Iterator[None]:
        """Give back what the block reserves."""
        before = self._held
        try:
            yield
        finally:
            self._set_held(min(before, self._held))

    def release_all(self) -> None:
        self._pool.note_freed(self._counted)
        self._set_held(0)

    def _check_room(self, counted: int) -> None:
        if counted > self._bounds.one_request:
            message = (
                f"This request and its answer would take over {self._bounds.one_request // limits.MIB} MiB of the "
                "server's memory. Send less, stream the answer, ask for fewer choices, tokens or logprobs, or give "
                "the server more memory."
            )
            raise ApiError(message, status=413, code="request_too_large")
        # The more it holds, the more it must leave, so that large requests cannot shut smaller ones out.
        left = self._bounds.requests - self._pool.used - (counted - self._counted)
        if left < counted // 4:
            message = "Other requests hold the memory for this one. Try again shortly."
            raise ApiError(message, status=503, code="server_busy")

    def _set_held(self, held: int) -> None:
        counted = max(0, held - self._bounds.uncounted)
        self._pool.used += counted - self._counted
        self._held = held
        self._counted = counted


class ServerState:
    def __init__(self, models: Models, options: ApiOptions) -> None:
        self.models = models
        self.options = options
        self.metrics = Metrics(models)
        self.started = int(time.time())
        self.memory = MemoryPool(lambda: models.traffic_bounds)
        self.executor = ThreadPoolExecutor(1)  # large bodies go one at a time, since each is copied on the way
        self._active_requests = 0
        self._logged_notices: set[str] = set()

    def use_keys(self, config: Config) -> None:
        """Let in whom this configuration does, from the next request on."""
        self.options = replace(
            self.options, api_keys=config.api_keys, admin_key=config.admin_key, allowed_hosts=config.allowed_hosts
        )

    def log_once(self, notice: str) -> None:
        """Log a notice that an agent would otherwise cause with every request."""
        if notice not in self._logged_notices and len(self._logged_notices) < MAX_NOTICES:
            self._logged_notices.add(notice)
            log.info("%s", notice, extra={"fields": {"event": "left_out"}})

    @contextmanager
    def admit_request(self) -> Iterator[None]:
        """Count a request to a model while it runs, or refuse it if it would take a connection kept for probes."""
        if self.options.most_requests and self._active_requests >= self.options.most_requests():
            raise ApiError("The server has no connection to spare. Try again shortly.", status=503, code="server_busy")
        self._active_requests += 1
        try:
            yield
        finally:
            self._active_requests -= 1

    def model_label(self, name: str | None) -> str:
        """The configured id that a request's `model` leads to, or "". A label is never a client's own text."""
        ids = self.models.ids
        if len(ids) == 1:
            return ids[0]
        if name and name in ids:
            return name
        return self.models.aliases().get(name or "", "")


def server_of(request: HttpRequest) -> ServerState:
    server: ServerState = request.app.state.server
    return server


@cache
def fitserve_version() -> str:
    return version("fitserve")
