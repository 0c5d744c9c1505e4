"""The server that `chat` and `launch` use: a running one that has the model, or one that lasts as long as they do."""

import asyncio
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

import click

from fitserve.api.http.certificate import Certificate
from fitserve.cli.listening import listen
from fitserve.client.finding import client_at, configured_url
from fitserve.client.http import Client
from fitserve.client.records import TEMPORARY_VARIABLE
from fitserve.config.load import Flags
from fitserve.config.options import OPTIONS, SECRETS, Config
from fitserve.models.names import is_path
from fitserve.planning.discovery import Discovery
from fitserve.planning.locator import Locator
from fitserve.planning.spec import Policy
from fitserve.protocol.errors import CannotServeError
from fitserve.protocol.status import ModelStatus
from fitserve.worker.os_setup import die_with_parent

logger = logging.getLogger("fitserve")

POLL_SECONDS = 0.1
STOP_SECONDS = 20  # which leaves time to write the disk cache


class OwnServer(NamedTuple):
    client: Client
    model: ModelStatus
    log: Path
    quiet: threading.Event  # its log is shown until this is set, when an agent or a chat takes the terminal


def running_model(client: Client, config: Config, *, quiet: bool = False) -> ModelStatus | None:
    """Load the configured model on the client's server. None means that there is no server with that model."""
    if not client.is_fitserve():
        return None
    if not config.models or config.models[0].model == "any":
        return client.ready_model(client.default_model())
    if id := _id_on_server(client, config):
        return client.ready_model(id)
    if not quiet:
        logger.info("the server at %s does not have %s", client.url, config.models[0].model)
    return None


def _id_on_server(client: Client, config: Config) -> str | None:
    """Find the server's id for the configured model. The files decide, since many models share a name."""
    wanted = config.models[0]
    is_plain_name = not (is_path(wanted.model) or wanted.lora or wanted.revision)
    if is_plain_name and not wanted.id and (named := client.listed_model(wanted.model)):
        return named.id
    listed = client.listed_models()
    for model in listed:
        if is_plain_name and model.id == wanted.model:
            return model.id

    try:
        located = asyncio.run(Locator(wanted, Policy.of(config), hub_use="never").locate())
    except CannotServeError:
        return None
    same_files = [model for model in listed if model.files_id == located.files_id]
    same_id = [model for model in same_files if model.id == wanted.id]
    matches = same_id or same_files
    return matches[0].id if matches else None


@contextmanager
def own_server(
    flags: Flags, model_name: str | None, config: Config, *, log_name: str, extra_flags: Sequence[str] = ()
) -> Iterator[OwnServer]:
    """Run `fitserve serve` with the command's flags until the block ends, and wait until its model is ready."""
    Certificate.of(config)  # a bad file is refused before the download
    fetch_model(config)
    port = _free_port(config)
    client = client_at(configured_url(config, port), config, config.client_key)
    words = ["--drain-seconds=0", *extra_flags, *flags_as_words(flags), f"--port={port}"]
    if model_name is not None:
        words.append(f"--model={model_name}")

    log = config.state_dir / f"{log_name}.log"
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        log_file = log.open("wb", buffering=0)
    except OSError as error:
        raise click.ClickException(f"cannot write {log}: {error.strerror}; choose another --state-dir") from None

    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "fitserve", "serve", *words],
        env={**os.environ, **_secrets_as_variables(flags), TEMPORARY_VARIABLE: "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,  # so that the Ctrl-C which stops an answer does not reach it
        preexec_fn=die_with_parent,
    )
    quiet = threading.Event()
    copier = threading.Thread(target=_copy_log, args=(process.stdout, log_file, quiet), daemon=True)
    copier.start()
    try:
        while not client.is_ready():
            with suppress(subprocess.TimeoutExpired):
                process.wait(POLL_SECONDS)
                copier.join(1)
                raise click.ClickException("the server could not start, for the reason above")
        id = client.listed_models()[0].root if config.models else client.default_model()
        yield OwnServer(client, client.ready_model(id), log, quiet)
    finally:
        process.terminate()
        try:
            process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()


def flags_as_words(flags: Flags) -> list[str]:
    """Spell the flags out again for `serve`, without the keys."""
    words = []
    for name, given in flags.items():
        if name not in SECRETS:
            values = given if isinstance(given, list) else [given]
            words += [f"--{name.replace('_', '-')}={value}" for value in values]
    return words


def _secrets_as_variables(flags: Flags) -> dict[str, str]:
    """Pass the keys as variables, since other users can read a process's flags."""
    variables = {}
    for name in SECRETS:
        if given := flags.get(name):
            variables[OPTIONS[name].variable] = ",".join(given) if isinstance(given, list) else given
    return variables


def fetch_model(config: Config) -> None:
    """Check the model's name, and download it in this process, which has the terminal for a progress bar."""
    specs = [spec for spec in Discovery(Policy.of(config)).initial_models() if not spec.discovered]

    async def download() -> None:
        await specs[0].locate(None)

    if len(specs) == 1 and specs[0].downloads:
        asyncio.run(download())


def _free_port(config: Config) -> int:
    """Choose a port, but not the usual one, where another command would find this server and then lose it."""
    if config.port != Config.port:
        with suppress(click.ClickException), listen(config.host, config.port) as probe:
            return int(probe.getsockname()[1])
    with listen(config.host, 0) as probe:
        return int(probe.getsockname()[1])


def _copy_log(lines: IO[bytes], log_file: IO[bytes], quiet: threading.Event) -> None:
    with log_file:
        for line in lines:
            with suppress(OSError):
                log_file.write(line)
                if not quiet.is_set():
                    sys.stderr.buffer.write(line)
                    sys.stderr.buffer.flush()
