"""`fitserve history`: show the ledger, or forget a model."""

import argparse
from datetime import datetime

from fitserve.cli.errors import CommandError
from fitserve.cli.tables import print_json, table
from fitserve.cli.wiring import configure
from fitserve.fit.reasons import in_words, shown, transition
from fitserve.models.resolve import model_id
from fitserve.supervisor.ledger import Entry, Ledger

SHOWN = ("context", "ubatch", "gpu_layers", "kv_type")


def run(arguments: argparse.Namespace) -> int:
    ledger = Ledger(configure(arguments).state_dir)
    entries = ledger.history()
    if entries is None:
        raise CommandError(f"cannot read {ledger.file.path}; check --state-dir and its permissions")
    if name := arguments.forget or arguments.model:
        known = sorted({entry.model for entry in entries})
        name = name if name in known else model_id(name)
        if name not in known:
            raise CommandError(f"the ledger has nothing on {name!r}; it knows: {', '.join(known) or 'no model'}")
        entries = [entry for entry in entries if entry.model == name]
    if arguments.forget:
        if ledger.forget(name) is None:
            raise CommandError(f"cannot change {ledger.file.path}; check its permissions")
        print(f"Forgot {len(entries)} attempts of {name}.")
    elif arguments.json:
        print_json([entry._asdict() for entry in entries])
    elif entries:
        print(table([["time", "model", "engine", "outcome", *SHOWN, "why"], *map(_row, entries)]))
    else:
        print(f"No attempts are recorded in {ledger.file.path}.")
    return 0


def _row(entry: Entry) -> list[str]:
    attempt = entry.attempt
    why = [f"{transition(each.setting, each.before, each.after)} ({each.cause})" for each in attempt.fallbacks]
    why += [f"{attempt.failure.cause}: {in_words(attempt.failure)}"] if attempt.failure else []
    time = f"{datetime.fromtimestamp(attempt.started):%Y-%m-%d %H:%M:%S}"
    settings = (shown(name, getattr(attempt.settings, name)) for name in SHOWN)
    return [time, entry.model, entry.engine, attempt.outcome, *settings, "; ".join(why)]
