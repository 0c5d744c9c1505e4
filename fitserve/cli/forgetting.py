"""Carry `history --forget` to running servers, which hold their lessons in memory too."""

import argparse
from typing import NamedTuple

from msgspec import Struct

from fitserve.cli.running_server import RunningServer, url_in_flags
from fitserve.client.errors import LaunchError, NoServerError, NoSuchModelError
from fitserve.client.records import running_servers
from fitserve.config import Config


class Sharer(NamedTuple):
    server: RunningServer
    elsewhere: str | None = None  # the name of its machine or container, unless that is this one


class Reply(Struct):
    url: str
    error: str | None = None
    models: tuple[str, ...] = ()


class _Forgotten(Struct):
    models: tuple[str, ...]


def servers_to_tell(arguments: argparse.Namespace, config: Config) -> list[Sharer]:
    """The one that a flag names, or else all that share the ledger."""
    if url := url_in_flags(arguments, config):
        return [Sharer(RunningServer(url, config))]
    records = running_servers(config.state_dir)
    return [Sharer(RunningServer(each.url, config), None if each.is_local else each.hostname) for each in records]


def tell_to_forget(sharer: Sharer, model: str) -> Reply | None:
    """None if it does not serve that model."""
    server = sharer.server
    if sharer.elsewhere is not None:
        fix = "run this command there, or name it with --url"
        return Reply(server.url, f"it is on another machine or in another container, {sharer.elsewhere}; {fix}")
    try:
        server.identify()
        forgotten = server.steer("/models/forget", _Forgotten, {"model": model})
    except NoSuchModelError:
        return None
    except NoServerError as error:
        return Reply(server.url, f"{error}; run this command again when it answers")
    except LaunchError as error:
        return Reply(server.url, str(error) if server.url in str(error) else f"{server.url} says: {error}")
    return Reply(server.url, models=forgotten.models)
