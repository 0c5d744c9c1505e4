"""`fitserve list`: the models on this machine."""

import argparse

from fitserve.cli.tables import print_json, table
from fitserve.fit.sizes import mib
from fitserve.models.hub.downloaded import Downloaded, downloaded
from fitserve.models.local.stores import Found, installed


def run(arguments: argparse.Namespace) -> int:
    found: list[Found | Downloaded] = [*installed(), *downloaded()]
    if arguments.json:
        fields = ("name", "source", "size", "problem")
        print_json([{name: getattr(each, name) for name in fields} | {"path": str(each.path)} for each in found])
    elif found:
        rows = [[each.name, each.source, mib(each.size), each.problem or ""] for each in found]
        print(table([["name", "from", "size", ""], *rows]))
    else:
        print("Found no models. `fitserve pull org/repo:auto` gets one. If Ollama's are elsewhere, set OLLAMA_MODELS.")
    return 0
