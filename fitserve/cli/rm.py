"""`fitserve rm`: remove one downloaded or imported model."""

import argparse
import os
import sys
from pathlib import Path

from fitserve.cli.errors import CommandError
from fitserve.cli.tables import printable
from fitserve.client.records import running_servers
from fitserve.config import load
from fitserve.fit.sizes import mib
from fitserve.models.hub.downloaded import IMPORTED, Downloaded, downloaded, find_downloaded, remove, safetensors_bytes
from fitserve.models.local import stores
from fitserve.models.names import hub_name


def run(arguments: argparse.Namespace) -> int:
    model = _named(arguments.model)
    name = printable(model.name)
    if not arguments.force:
        _refuse_if_served(model, load(arguments, os.environ).state_dir)
    if model.may_be_shared:
        print(f"Another program may have downloaded {name}, and would lose it too.", file=sys.stderr)
    if not (arguments.yes or _confirmed(f"Remove {name} ({mib(model.size)})?")):
        print("Nothing was removed.", file=sys.stderr)
        return 1
    remove(model)
    print(f"Removed {name}.")
    if model.source == IMPORTED and (size := safetensors_bytes(model.repository)):
        print(f"Its safetensors ({mib(size)}) stay, as other programs may use them: hf cache rm model/{name}")
    return 0


def _refuse_if_served(model: Downloaded, state_dir: Path) -> None:
    """The server could not load it again after a refit or a crash."""
    paths = {os.path.realpath(path) for path in (*model.loose, *(file.blob_path for file in model.cached))}
    for server in running_servers(state_dir):
        if not paths.isdisjoint(server.files):
            where = server.url if server.is_local else f"{server.url} on {server.hostname}"
            raise CommandError(f"the server at {where} serves {model.name}; stop it first, or add --force")


def _named(name: str) -> Downloaded:
    if (hub := hub_name(name)) and (found := find_downloaded(hub)):
        return found
    if theirs := stores.find(name):
        how = f"run `ollama rm {theirs.name}`" if theirs.source == stores.OLLAMA else f"remove it in {theirs.source}"
        raise CommandError(f"{theirs.name} belongs to {theirs.source}, whose files fitserve never changes; {how}")
    similar = [each.name for each in downloaded() if name and name.partition(":")[0].lower() in each.name.lower()]
    advice = f"did you mean {' or '.join(similar[:4])}?" if similar else "see `fitserve list`"
    raise CommandError(f"{name!r} is not a model that was downloaded or imported; {advice}")


def _confirmed(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if not (answer := sys.stdin.buffer.readline(100) if sys.stdin else b""):
        print(file=sys.stderr)
        raise CommandError("there is nobody to ask, so nothing was removed; add --yes")
    return answer.strip().lower() in (b"y", b"yes")
