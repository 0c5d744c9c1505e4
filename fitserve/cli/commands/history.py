"""`fitserve history`: show the ledger, or forget a model."""

from datetime import datetime

import click

from fitserve.cli.flags import Command, configure, json_flag, server_flags
from fitserve.cli.output import print_json, printable, show, table
from fitserve.client.finding import tell_servers_to_forget, url_in_flags
from fitserve.config.load import Flags
from fitserve.config.options import Config
from fitserve.fit.planner.reasons import in_words, shown, transition
from fitserve.models.names import model_id
from fitserve.supervisor.ledger import Entry, Ledger

SHOWN_SETTINGS = ("context", "ubatch", "gpu_layers", "kv_type")


@click.command(cls=Command)
@click.argument("model", required=False)
@click.option("--forget", metavar="MODEL", help="forget all that was learnt about a model, in running servers too")
@json_flag
@server_flags
def history_command(model: str | None, forget: str | None, as_json: bool, url: str | None, flags: Flags) -> None:
    """Show the load attempts that the ledger remembers, of every model or only of MODEL."""
    config = configure(flags)
    ledger = Ledger(config.state_dir)
    entries = ledger.history()
    if entries is None:
        raise click.ClickException(f"cannot read {ledger.file.path}; check --state-dir and its permissions")
    known = sorted({entry.model for entry in entries})

    if forget is not None:
        _forget(_as_id(forget, known), known, ledger, url_in_flags(url, flags, config), config, as_json=as_json)
        return
    if model:
        id = _as_id(model, known)
        if id not in known:
            raise _nothing_on(id, known)
        entries = [entry for entry in entries if entry.model == id]

    if as_json:
        print_json([entry._asdict() for entry in entries])
    elif entries:
        show(*table(["time", "model", "engine", "outcome", *SHOWN_SETTINGS, "why"], [_row(entry) for entry in entries]))
    else:
        show(f"No attempts are recorded in {ledger.file.path}.")


def _as_id(name: str, known: list[str]) -> str:
    return name if name in known else model_id(name)


def _nothing_on(name: str, known: list[str]) -> click.ClickException:
    return click.ClickException(f"the ledger has nothing on {name!r}; it knows: {', '.join(known) or 'no model'}")


def _forget(name: str, known: list[str], ledger: Ledger, url: str | None, config: Config, *, as_json: bool) -> None:
    """Clear the ledger first and then the servers, so that a server which loads again at once inherits nothing."""
    attempts = ledger.forget(name) if name in known else 0
    if attempts is None:
        raise click.ClickException(f"cannot change {ledger.file.path}; check its permissions")
    # The servers are told even with nothing in the ledger, as when the command is run again with the right key.
    replies = tell_servers_to_forget(name, url, config)

    ids_in_ledger = [id for reply in replies for id in reply.models if id in known]
    if name not in known and ids_in_ledger:  # the name was an alias
        _forget(ids_in_ledger[0], known, ledger, url, config, as_json=as_json)
        return
    if not attempts and not replies:
        raise _nothing_on(name, known)

    if as_json:
        print_json({"model": name, "attempts": attempts, "servers": replies})
    else:
        show(f"Forgot {attempts} {'attempt' if attempts == 1 else 'attempts'} of {printable(name)}.")
        for reply in replies:
            if not reply.error:
                show(f"The server at {printable(reply.url)} forgot what it had learnt too.")
    if errors := [f"a running server keeps what it has learnt: {reply.error}" for reply in replies if reply.error]:
        raise click.ClickException("\n".join(errors))


def _row(entry: Entry) -> list[str]:
    attempt = entry.attempt
    reasons = [f"{transition(step.setting, step.before, step.after)} ({step.cause})" for step in attempt.fallbacks]
    if attempt.failure:
        reasons.append(f"{attempt.failure.cause}: {in_words(attempt.failure)}")
    time = f"{datetime.fromtimestamp(attempt.started):%Y-%m-%d %H:%M:%S}"
    settings = [shown(name, getattr(attempt.settings, name)) for name in SHOWN_SETTINGS]
    return [time, entry.model, entry.engine, attempt.outcome, *settings, "; ".join(reasons)]
