"""`fitserve pull`: fetch a model ahead of serving it, or update it."""

import argparse
import asyncio

from fitserve.cli.errors import CommandError
from fitserve.cli.locator import Locator
from fitserve.cli.wiring import configure, named_model, policy_of
from fitserve.protocol.errors import CannotServeError


def run(arguments: argparse.Namespace) -> int:
    config = configure(arguments)
    try:
        locator = Locator(named_model(config), policy_of(config), hub_use="update")
        print(asyncio.run(locator.locate()).files.model)
    except CannotServeError as error:
        raise CommandError(str(error)) from error
    return 0
