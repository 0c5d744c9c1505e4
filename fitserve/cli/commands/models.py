"""`fitserve pull`, `list` and `rm`: the models on this machine."""

import asyncio
import os
import sys
from pathlib import Path

import click

from fitserve.cli.flags import (
    Command,
    ModelCommand,
    complete_model,
    config_flag,
    config_flags,
    configure,
    json_flag,
    model_argument,
    named_model,
)
from fitserve.cli.output import print_json, printable, show, table
from fitserve.client.records import running_servers
from fitserve.config.load import Flags, load_config
from fitserve.config.options import WITHOUT_A_SERVER
from fitserve.fit.sizes import mib
from fitserve.models.hub.downloaded import IMPORTED, Downloaded, downloaded, find_downloaded, remove, safetensors_bytes
from fitserve.models.local import stores
from fitserve.models.names import hub_name
from fitserve.planning.locator import Locator
from fitserve.planning.spec import Policy

SHOWN_FOR_PULL = ("revision", "projector", "draft", "context", "devices", "prefer", "max_vram", "max_ram")


@click.command(cls=ModelCommand, epilog="The other settings of `fitserve plan` count for :auto too.")
@model_argument
@config_flags(WITHOUT_A_SERVER, SHOWN_FOR_PULL)
def pull_command(model: str | None, flags: Flags) -> None:
    """Download, import or update a model, and print its path.

    MODEL is org/repo[:QUANT], or org/repo:auto for the quantization that fits the settings and limits best.
    """
    config = configure(flags, model)
    locator = Locator(named_model(config), Policy.of(config), hub_use="update")
    print(asyncio.run(locator.locate()).files.model)


@click.command(cls=Command)
@json_flag
def list_command(as_json: bool) -> None:
    """List the models on this machine, with Ollama's and LM Studio's."""
    models: list[stores.Found | Downloaded] = [*stores.installed(), *downloaded()]
    if as_json:
        fields = ("name", "source", "size", "problem")
        print_json([{name: getattr(model, name) for name in fields} | {"path": str(model.path)} for model in models])
    elif models:
        rows = [[model.name, model.source, mib(model.size), model.problem or ""] for model in models]
        show(*table(["name", "from", "size", ""], rows))
    else:
        show("Found no models. `fitserve pull org/repo:auto` gets one. If Ollama's are elsewhere, set OLLAMA_MODELS.")


@click.command(cls=Command)
@click.argument("name", metavar="MODEL", shell_complete=complete_model)
@click.option("-y", "--yes", is_flag=True, help="do not ask first")
@click.option("--force", is_flag=True, help="remove it even if a running server uses it")
@config_flag("state_dir", "where running servers are on record")
def rm_command(name: str, yes: bool, force: bool, flags: Flags) -> int:
    """Remove a model that was downloaded or imported. MODEL is a name from `fitserve list`."""
    model = _find_removable(name)
    name = printable(model.name)
    if not force:
        _refuse_if_served(model, load_config(flags, os.environ).state_dir)
    if model.may_be_shared:
        show(f"Another program may have downloaded {name}, and would lose it too.", err=True)
    if not yes and not _confirm(f"Remove {name} ({mib(model.size)})?"):
        show("Nothing was removed.", err=True)
        return 1

    remove(model)
    show(f"Removed {name}.")
    if model.source == IMPORTED and (size := safetensors_bytes(model.repository)):
        show(f"Its safetensors ({mib(size)}) stay, as other programs may use them: hf cache rm model/{name}")
    return 0


def _find_removable(name: str) -> Downloaded:
    if (hub := hub_name(name)) and (found := find_downloaded(hub)):
        return found
    if theirs := stores.find(name):
        how = f"run `ollama rm {theirs.name}`" if theirs.source == stores.OLLAMA else f"remove it in {theirs.source}"
        raise click.ClickException(
            f"{theirs.name} belongs to {theirs.source}, whose files fitserve never changes; {how}"
        )
    repository = name.partition(":")[0].lower()
    similar = [model.name for model in downloaded() if name and repository in model.name.lower()]
    advice = f"did you mean {' or '.join(similar[:4])}?" if similar else "see `fitserve list`"
    raise click.ClickException(f"{name!r} is not a model that was downloaded or imported; {advice}")


def _refuse_if_served(model: Downloaded, state_dir: Path) -> None:
    """Refuse to remove what a server uses, since it could not load that again after a refit or a crash."""
    files = [*model.loose, *(file.blob_path for file in model.cached)]
    paths = {os.path.realpath(file) for file in files}
    for server in running_servers(state_dir):
        if not paths.isdisjoint(server.files):
            where = server.url if server.is_local else f"{server.url} on {server.hostname}"
            raise click.ClickException(f"the server at {where} serves {model.name}; stop it first, or add --force")


def _confirm(question: str) -> bool:
    """Ask on stderr. Unlike `click.confirm`, this tells a script without input to add --yes."""
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.buffer.readline(100) if sys.stdin else b""
    if not answer:
        print(file=sys.stderr)
        raise click.ClickException("there is nobody to ask, so nothing was removed; add --yes")
    return answer.strip().lower() in (b"y", b"yes")
