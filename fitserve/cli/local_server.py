"""Find a running server that has the model, or start one that lasts as long as a command does."""

import argparse
import asyncio
import logging
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from fitserve.cli.errors import CommandError
from fitserve.cli.listening import listen
from fitserve.cli.locator import Locator
from fitserve.cli.wiring import models_of, policy_of
from fitserve.client.client import Client, ModelFacts, url_of
from fitserve.client.own_server import own_server
from fitserve.config import Config
from fitserve.config.flags import flags_given, secrets_given
from fitserve.protocol.errors import CannotServeError

logger = logging.getLogger("fitserve")


class OwnServer(NamedTuple):
    client: Client
    model: ModelFacts
    log: Path
    quiet: threading.Event  # set it when the terminal is needed for something else than the log


def client_of(config: Config, port: int | None = None) -> Client:
    return Client(url_of(config.host, port or config.port), config.api_keys[0] if config.api_keys else None)


def running_model(client: Client, config: Config) -> ModelFacts | None:
    if not client.is_fitserve():
        return None
    if not config.models or config.models[0].model == "any":
        return client.loaded(client.default_model())
    if found := _served_as(client, config):
        return client.loaded(found)
    logger.info("the server at %s does not have %s", client.url, config.models[0].model)
    return None


@contextmanager
def started(arguments: argparse.Namespace, config: Config, name: str, flags: Sequence[str] = ()) -> Iterator[OwnServer]:
    _download_first(config)
    client, log = client_of(config, port := _free_port(config)), config.state_dir / f"{name}.log"
    flags = [*flags, *flags_given(arguments), f"--port={port}", *(f"--model={each}" for each in arguments.models)]
    with own_server(flags, secrets_given(arguments), client, log) as quiet:
        model = client.models()[0].id if config.models else client.default_model()
        yield OwnServer(client, client.loaded(model), log, quiet)


def _download_first(config: Config) -> None:
    """Here it has the terminal for a progress bar."""
    if len(specs := models_of(config)[0]) == 1 and specs[0].downloads:

        async def locate() -> None:
            await specs[0].locate(None)

        try:
            asyncio.run(locate())
        except CannotServeError as error:
            raise CommandError(str(error)) from error


def _served_as(client: Client, config: Config) -> str | None:
    """The server's id for the model that is named. Files decide, since many models share a name."""
    wanted, names = config.models[0], client.names()
    is_plain_name = not (os.path.lexists(wanted.model) or wanted.lora or wanted.revision)
    if is_plain_name and (called := [name.root for name in names if name.id == wanted.model]):
        return called[0]
    try:
        located = asyncio.run(Locator(wanted, policy_of(config), hub_use="never").locate())
    except CannotServeError:
        return None
    same_files = [name for name in names if name.files_id == located.files_id]
    same_id = [name for name in same_files if name.id == wanted.id]
    return (same_id or same_files)[0].root if same_files else None


def _free_port(config: Config) -> int:
    """Not the usual one, where another command would find this server and lose it when this one ends."""
    if config.port != Config().port:
        with suppress(CommandError), listen(config.host, config.port) as probe:
            return int(probe.getsockname()[1])
    with listen(config.host, 0) as probe:
        return int(probe.getsockname()[1])
