"""`fitserve limit`: show or change a running server's limits on memory."""

import argparse
import sys

from fitserve.cli.running_server import find_server
from fitserve.cli.tables import print_json, table
from fitserve.cli.wiring import configure
from fitserve.config.keys import LIMITS


def run(arguments: argparse.Namespace) -> int:
    given = {key.name: value for key in LIMITS if (value := getattr(arguments, key.name)) is not None}
    changes = {name: None if value.strip().lower() == "none" else value for name, value in given.items()}
    server, kind = find_server(arguments, configure(arguments)), dict[str, str | None]
    if changes and sys.stderr.isatty():
        print("Models refit first, after any answer that the new limits would cut short.", file=sys.stderr)
    limits = server.steer("/limits", kind, changes) if changes else server.read("/limits", kind)
    if arguments.json:
        print_json(limits)
    else:
        print(table([[key.name, limits.get(key.name) or f"not set ({key.default})"] for key in LIMITS]))
    return 0
