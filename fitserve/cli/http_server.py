"""Run the API under uvicorn, which leaves signals to us: on its own it would close the port at once."""

import resource
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import uvicorn

from fitserve.api import limits
from fitserve.api.app import create_app
from fitserve.api.http.connections import Connection
from fitserve.api.state import ApiOptions
from fitserve.cli.listening import is_loopback
from fitserve.config.options import Config
from fitserve.supervisor.interface import Models
from fitserve.worker import os_setup

KEEP_ALIVE_SECONDS = 75  # longer than most proxies', so that they close first
LAST_WRITES_SECONDS = 2
FOR_PROBES = 16  # connections
FILES_FOR_THE_SERVER, FILES_FOR_A_MODEL = 64, 16
TICKS_A_SECOND = 10


class HttpServer(uvicorn.Server):
    def __init__(self, models: Models, config: Config, listener: socket.socket) -> None:
        os_setup.map_blocks_over(limits.MIB)
        by_files = most_connections(len(models.status()), models.traffic_bounds.connections)

        def most() -> int:
            return min(by_files, models.traffic_bounds.connections)

        options = ApiOptions(
            api_keys=config.api_keys,
            admin_key=config.admin_key,
            cors_origins=config.cors_origins,
            allowed_hosts=config.allowed_hosts,
            loopback=is_loopback(listener),
            most_requests=lambda: most() - min(FOR_PROBES, most() // 2),
        )
        settings = uvicorn.Config(
            create_app(models, options),
            http=partial(Connection, most_connections=most),  # type: ignore[arg-type]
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
        yield

    async def on_tick(self, counter: int) -> bool:
        if counter % TICKS_A_SECOND == 0:
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                if isinstance(connection, Connection):
                    connection.close_if_overdue(now)
        return await super().on_tick(counter)


def most_connections(models: int, wanted: int) -> int:
    """Within the limit on open files, which is raised if it can be, and short of those that a restart needs."""
    reserved = FILES_FOR_THE_SERVER + FILES_FOR_A_MODEL * models
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= allowed < 2 * wanted + reserved:  # twice, since a crowd is accepted before any of it is turned away
        with suppress(ValueError, OSError):
            raised = 2 * wanted + reserved if most < 0 else min(most, 2 * wanted + reserved)
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, most))
            allowed = raised
    return wanted if allowed < 0 else max(FOR_PROBES, min(wanted, allowed - reserved))
