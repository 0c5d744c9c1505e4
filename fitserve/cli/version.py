"""`fitserve --version`."""

import argparse
from importlib.metadata import version


def run(_: argparse.Namespace) -> int:
    print(f"fitserve {version('fitserve')}, llama-cpp-python {version('llama-cpp-python')}")
    return 0
