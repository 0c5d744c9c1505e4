"""`fitserve serve`.

The time until it is ready counts, so this module imports only what it takes to start a worker.
"""

import asyncio
import logging
import os
import socket
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import click
import uvloop

from fitserve.api.http.certificate import Certificate
from fitserve.cli.flags import PastingCommand, complete_model, config_flags, configure
from fitserve.cli.listening import address_of, first_of, is_loopback, listen, on_stop_signal
from fitserve.client.records import recorded, url_of
from fitserve.config.load import Flags, load_config
from fitserve.config.options import OPTIONS, Config
from fitserve.config.parsers import ConfigError
from fitserve.models.errors import ModelError
from fitserve.planning.discovery import Discovery
from fitserve.planning.locator import in_background
from fitserve.planning.spec import Policy
from fitserve.supervisor.fleet import Fleet
from fitserve.supervisor.ledger import Ledger
from fitserve.supervisor.reload import Reloader

logger = logging.getLogger("fitserve")

UNREADY_BEFORE_EXIT_SECONDS = 2  # long enough for a probe to see it
TERMINATION_LOG_BYTES = 4000  # Kubernetes keeps 4 KiB


@click.command(
    cls=PastingCommand, epilog="--no-mtp turns --mtp off, and likewise for each switch. llama-server's flags work too."
)
@click.argument("models", nargs=-1, metavar="[MODEL]...", shell_complete=complete_model)
@config_flags(OPTIONS.values())
def serve_command(models: tuple[str, ...], flags: Flags) -> int:
    """Serve models, with the best settings that the memory holds.

    MODEL is a GGUF path, org/repo[:QUANT], or a name from `fitserve list`. The default is a small chat model.
    With --library, every name in that list is served on demand.
    """
    try:
        config = configure(flags, *models)
    except ConfigError as error:
        named = flags.get("termination_log") or os.environ.get(OPTIONS["termination_log"].variable)
        _write_termination_log(Path(str(named)) if named else None, str(error))
        raise

    policy = Policy.of(config)
    try:
        certificate = Certificate.of(config)
        discovery = Discovery(policy)
        specs = discovery.initial_models()
        listener = listen(config.host, config.port)
    except (click.ClickException, ConfigError, ModelError) as error:
        logger.error("%s", error, extra={"fields": {"event": "failed"}})
        _write_termination_log(config.termination_log, str(error))
        return 1
    if not is_loopback(listener) and not config.api_keys:
        logger.warning("anyone who can reach %s can use this server; set --api-key", address_of(listener))

    read_again = discovery.read if config.discovers_models else None
    host, port, *_ = listener.getsockname()
    url = url_of(host, port, tls=certificate is not None)
    with listener, recorded(config.state_dir, url, certificate.cert_file if certificate else None) as note_files:
        fleet = Fleet(specs, replace(policy, note_files=note_files), Ledger(config.state_dir), read_again)
        reloader = Reloader(fleet, discovery, lambda: load_config(flags, os.environ, models))
        return uvloop.run(_serve(fleet, config, listener, reloader, certificate))


async def _serve(
    fleet: Fleet, config: Config, listener: socket.socket, reloader: Reloader, certificate: Certificate | None
) -> int:
    """Serve until a signal comes or every model has failed. A second signal cuts the draining short."""
    signals: asyncio.Queue[None] = asyncio.Queue()
    on_stop_signal(lambda: signals.put_nowait(None))
    fleet.start()
    # The HTTP stack takes about as long to import as a worker takes to start, so the two overlap.
    http_server = await in_background(lambda: import_module("fitserve.cli.http_server"))
    http = http_server.HttpServer(fleet, config, listener, reloader, certificate)
    serving = asyncio.create_task(http.serve([listener.dup()]))
    scheme = "https" if certificate else "http"
    announcing = asyncio.create_task(_announce_when_ready(fleet, f"{scheme}://{address_of(listener)}"))
    try:
        await first_of(signals.get(), fleet.all_failed.wait(), fleet.until_broken())
        if fleet.all_failed.is_set():
            models = fleet.status()
            _write_termination_log(config.termination_log, "\n".join(f"{model.id}: {model.error}" for model in models))
            has_served = any(model.effective for model in models)
            if has_served:
                await first_of(signals.get(), asyncio.sleep(UNREADY_BEFORE_EXIT_SECONDS))
            return 1
        logger.info("stopping", extra={"fields": {"event": "stopping"}})
        _notify_systemd("STOPPING=1")
        await first_of(fleet.drain(config.drain_seconds), signals.get())
        return 0
    finally:
        announcing.cancel()
        await fleet.stop()
        http.should_exit = True
        await serving


async def _announce_when_ready(fleet: Fleet, url: str) -> None:
    await fleet.started.wait()
    while not fleet.ready:  # a download that failed is tried again
        await asyncio.sleep(1)
    logger.info("ready at %s", url, extra={"fields": {"event": "ready"}})
    _notify_systemd("READY=1")


def _notify_systemd(state: str) -> None:
    """Tell systemd how the service is doing, as sd_notify does."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):  # an abstract socket
        address = f"\0{address[1:]}"
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
        link.setblocking(False)
        link.sendto(state.encode(), address)


def _write_termination_log(path: Path | None, reason: str) -> None:
    if path:
        with suppress(OSError):
            path.write_bytes(reason.encode(errors="replace")[:TERMINATION_LOG_BYTES])
