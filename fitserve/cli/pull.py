"""`fitserve pull`: fetch a model ahead of serving it."""

import argparse

from fitserve.cli.wiring import configure
from fitserve.models.resolve import resolve


def run(arguments: argparse.Namespace) -> int:
    model = configure(arguments).models[0]
    print(resolve(model.model, revision=model.revision, projector=model.projector, with_head=model.wants_head).path)
    return 0
