"""`fitserve serve`."""

import argparse
import asyncio
import dataclasses
import logging
import os
import socket
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from fitserve.cli.background import in_background
from fitserve.cli.errors import CommandError
from fitserve.cli.listening import address_of, first_of, is_loopback, listen, on_stop_signal, run_loop
from fitserve.cli.systemd import notify
from fitserve.cli.wiring import configure, models_of, policy_of
from fitserve.client.client import url_of
from fitserve.client.records import recorded
from fitserve.config import Config, ConfigError
from fitserve.models.errors import ModelError
from fitserve.supervisor.fleet import Fleet
from fitserve.supervisor.ledger import Ledger

logger = logging.getLogger("fitserve")

UNREADY_BEFORE_EXIT_SECONDS = 2  # long enough for a probe to see it
TERMINATION_LOG_BYTES = 4000  # Kubernetes keeps 4 KiB


def run(arguments: argparse.Namespace) -> int:
    try:
        config = configure(arguments)
    except ConfigError as error:
        named = getattr(arguments, "key_termination_log", None) or os.environ.get("FITSERVE_TERMINATION_LOG")
        _leave_last_words(Path(named) if named else None, str(error))
        raise
    try:
        specs, read_folder = models_of(config)
        listener = listen(config.host, config.port)
    except (CommandError, ModelError) as error:
        logger.error("%s", error, extra={"fields": {"event": "failed"}})
        _leave_last_words(config.termination_log, str(error))
        return 1
    if not is_loopback(listener) and not config.api_keys:
        logger.warning("anyone who can reach %s can use this server; set --api-key", address_of(listener))
    with listener, recorded(config.state_dir, url_of(*listener.getsockname()[:2])) as note_files:
        policy = dataclasses.replace(policy_of(config), note_files=note_files)
        return run_loop(_serve(Fleet(specs, policy, Ledger(config.state_dir), read_folder), config, listener))


async def _serve(fleet: Fleet, config: Config, listener: socket.socket) -> int:
    signals: asyncio.Queue[None] = asyncio.Queue()
    on_stop_signal(lambda: signals.put_nowait(None))
    fleet.start()
    # The HTTP stack takes about as long to import as a worker takes to start, so the two overlap.
    http = (await in_background(lambda: import_module("fitserve.cli.http_server"))).HttpServer(fleet, config, listener)
    serving = asyncio.create_task(http.serve([listener.dup()]))
    announcing = asyncio.create_task(_announce(fleet, listener))
    try:
        await first_of(signals.get(), fleet.all_failed.wait(), fleet.until_broken())
        if fleet.all_failed.is_set():
            _leave_last_words(config.termination_log, "\n".join(f"{s.id}: {s.error}" for s in fleet.status()))
            if any(status.effective for status in fleet.status()):
                await first_of(signals.get(), asyncio.sleep(UNREADY_BEFORE_EXIT_SECONDS))
            return 1
        logger.info("stopping", extra={"fields": {"event": "stopping"}})
        notify("STOPPING=1")
        await first_of(fleet.drain(config.drain_seconds), signals.get())
        return 0
    finally:
        announcing.cancel()
        await fleet.stop()
        http.should_exit = True
        await serving


async def _announce(fleet: Fleet, listener: socket.socket) -> None:
    await fleet.started.wait()
    if fleet.ready:
        logger.info("ready at http://%s", address_of(listener), extra={"fields": {"event": "ready"}})
        notify("READY=1")


def _leave_last_words(path: Path | None, reason: str) -> None:
    if path:
        with suppress(OSError):
            path.write_bytes(reason.encode(errors="replace")[:TERMINATION_LOG_BYTES])
