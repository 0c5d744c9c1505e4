"""Run the API under uvicorn, with a bound on connections."""

import resource
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import uvicorn

from fitserve.api import limits
from fitserve.api.app import create_app
from fitserve.api.http.certificate import Certificate
from fitserve.api.http.connections import Connection, TlsConnection
from fitserve.api.state import ApiOptions
from fitserve.api.tracing.start import start_tracing
from fitserve.cli.listening import is_loopback
from fitserve.config.options import Config
from fitserve.supervisor.interface import Models
from fitserve.supervisor.reload import Reloader
from fitserve.worker import os_setup

KEEP_ALIVE_SECONDS = 75  # longer than most proxies', so that they close first
LAST_WRITES_SECONDS = 2
CONNECTIONS_FOR_PROBES = 16
FILES_FOR_THE_SERVER = 64
FILES_FOR_A_MODEL = 16
MODELS_OF_A_LIBRARY = 8  # that may be loaded at once, however many it has
TICKS_A_SECOND = 10


class HttpServer(uvicorn.Server):
    def __init__(
        self,
        models: Models,
        config: Config,
        listener: socket.socket,
        reloader: Reloader,
        certificate: Certificate | None = None,
    ) -> None:
        os_setup.map_blocks_over(limits.MIB)
        loaded_at_once = MODELS_OF_A_LIBRARY if config.discovers_models else 0
        allowed_by_files = most_connections(len(config.models) + loaded_at_once or 1, models.traffic_bounds.connections)

        def connection_limit() -> int:
            return min(allowed_by_files, models.traffic_bounds.connections)  # the second follows the limits on memory

        def request_limit() -> int:
            connections = connection_limit()
            return connections - min(CONNECTIONS_FOR_PROBES, connections // 2)

        self._tracing = start_tracing(models)
        options = ApiOptions(
            api_keys=config.api_keys,
            admin_key=config.admin_key,
            cors_origins=config.cors_origins,
            allowed_hosts=config.allowed_hosts,
            loopback=is_loopback(listener),
            reload=reloader.reload,
            most_requests=request_limit,
            trace=self._tracing.export if self._tracing else None,
        )
        protocol = partial(TlsConnection, certificate=certificate) if certificate else partial(Connection)
        settings = uvicorn.Config(
            create_app(models, options),
            http=partial(protocol, most_connections=connection_limit),  # type: ignore[arg-type]
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=LAST_WRITES_SECONDS,
        )
        super().__init__(settings)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave the signals to `serve`, which drains first. uvicorn would close the port at once."""
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        if self._tracing:
            self._tracing.close()

    async def on_tick(self, counter: int) -> bool:
        """Once a second, close the connections that are overdue."""
        if counter % TICKS_A_SECOND == 0:
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                if isinstance(connection, Connection):
                    connection.close_if_overdue(now)
        return await super().on_tick(counter)


def most_connections(models: int, wanted: int) -> int:
    """Return how many connections leave enough open files to restart workers. Raise the limit on those if need be."""
    reserved = FILES_FOR_THE_SERVER + FILES_FOR_A_MODEL * models
    needed = 2 * wanted + reserved  # twice, since a crowd is accepted before any of it is turned away
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit == resource.RLIM_INFINITY:
        return wanted
    if soft_limit < needed:
        raised = needed if hard_limit == resource.RLIM_INFINITY else min(needed, hard_limit)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard_limit))
            soft_limit = raised
    return max(CONNECTIONS_FOR_PROBES, min(wanted, soft_limit - reserved))
