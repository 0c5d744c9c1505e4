"""Run the API under uvicorn, which leaves signals to us: on its own it would close the port at once."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from fitserve.api.app import create_app
from fitserve.api.options import ApiOptions
from fitserve.cli.listening import is_loopback
from fitserve.config import Config
from fitserve.supervisor.serving import Models

KEEP_ALIVE_SECONDS = 75  # longer than most proxies', so that they close first
LAST_WRITES_SECONDS = 2


class HttpServer(uvicorn.Server):
    def __init__(self, models: Models, config: Config, listener: socket.socket) -> None:
        options = ApiOptions(
            api_keys=config.api_keys,
            cors_origins=config.cors_origins,
            allowed_hosts=config.allowed_hosts,
            loopback=is_loopback(listener),
        )
        settings = uvicorn.Config(
            create_app(models, options),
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
