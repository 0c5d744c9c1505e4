"""`fitserve list`: the models that Ollama and LM Studio have downloaded."""

import argparse

from fitserve.cli.tables import print_json, table
from fitserve.fit.sizes import mib
from fitserve.models.stores import installed


def run(arguments: argparse.Namespace) -> int:
    found = installed()
    if arguments.json:
        fields = ("name", "source", "size", "problem")
        print_json([{name: getattr(each, name) for name in fields} | {"path": str(each.path)} for each in found])
    elif found:
        rows = [[each.name, each.source, mib(each.size), each.problem or ""] for each in found]
        print(table([["name", "from", "size", ""], *rows]))
    else:
        print("Found no models of Ollama or LM Studio. If Ollama's are elsewhere, set OLLAMA_MODELS.")
    return 0
