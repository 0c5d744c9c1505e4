"""`fitserve history`: show the ledger, or forget a model."""

import argparse
from datetime import datetime

from fitserve.cli.errors import CommandError
from fitserve.cli.forgetting import servers_to_tell, tell_to_forget
from fitserve.cli.tables import print_json, printable, table
from fitserve.cli.wiring import configure
from fitserve.config import Config
from fitserve.fit.planner.reasons import in_words, shown, transition
from fitserve.models.names import model_id
from fitserve.supervisor.ledger import Entry, Ledger

SHOWN = ("context", "ubatch", "gpu_layers", "kv_type")


def run(arguments: argparse.Namespace) -> int:
    config = configure(arguments)
    ledger = Ledger(config.state_dir)
    entries = ledger.history()
    if entries is None:
        raise CommandError(f"cannot read {ledger.file.path}; check --state-dir and its permissions")
    known = sorted({entry.model for entry in entries})
    if arguments.forget is not None:
        return _forget(_as_known(arguments.forget, known), known, ledger, arguments, config)
    if arguments.model:
        if (name := _as_known(arguments.model, known)) not in known:
            raise _nothing_on(name, known)
        entries = [entry for entry in entries if entry.model == name]
    if arguments.json:
        print_json([entry._asdict() for entry in entries])
    elif entries:
        print(table([["time", "model", "engine", "outcome", *SHOWN, "why"], *map(_row, entries)]))
    else:
        print(f"No attempts are recorded in {ledger.file.path}.")
    return 0


def _as_known(name: str, known: list[str]) -> str:
    return name if name in known else model_id(name)


def _nothing_on(name: str, known: list[str]) -> CommandError:
    return CommandError(f"the ledger has nothing on {name!r}; it knows: {', '.join(known) or 'no model'}")


def _forget(name: str, known: list[str], ledger: Ledger, arguments: argparse.Namespace, config: Config) -> int:
    """The ledger goes first, so that a server which loads again at once inherits nothing."""
    servers = servers_to_tell(arguments, config)
    if (attempts := ledger.forget(name) if name in known else 0) is None:
        raise CommandError(f"cannot change {ledger.file.path}; check its permissions")
    # Also with nothing in the ledger, as when the command is run again with the right key.
    replies = [reply for server in servers if (reply := tell_to_forget(server, name))]
    if name not in known and (ids := [each for reply in replies for each in reply.models if each in known]):
        return _forget(ids[0], known, ledger, arguments, config)  # the name was an alias
    if not (attempts or replies):
        raise _nothing_on(name, known)
    if arguments.json:
        print_json({"model": name, "attempts": attempts, "servers": replies})
    else:
        print(f"Forgot {attempts} attempt{'s' * (attempts != 1)} of {printable(name)}.")
        for reply in replies:
            if not reply.error:
                print(f"The server at {printable(reply.url)} forgot what it had learnt too.")
    if errors := [reply.error for reply in replies if reply.error]:
        raise CommandError("\n".join(f"a running server keeps what it has learnt: {error}" for error in errors))
    return 0


def _row(entry: Entry) -> list[str]:
    attempt = entry.attempt
    why = [f"{transition(each.setting, each.before, each.after)} ({each.cause})" for each in attempt.fallbacks]
    why += [f"{attempt.failure.cause}: {in_words(attempt.failure)}"] if attempt.failure else []
    time = f"{datetime.fromtimestamp(attempt.started):%Y-%m-%d %H:%M:%S}"
    settings = (shown(name, getattr(attempt.settings, name)) for name in SHOWN)
    return [time, entry.model, entry.engine, attempt.outcome, *settings, "; ".join(why)]
