"""The engine in the tests' own process, below the worker's loop."""

import math

import pytest

from fitserve.engine import scheduler
from fitserve.engine.backends import start_backends
from fitserve.engine.binding.library import llama
from fitserve.engine.devices import Devices
from fitserve.engine.guessing import guesser
from fitserve.engine.log import engine_log
from fitserve.engine.reuse import shared_cache
from tests.engine.driver import Clock


@pytest.fixture(autouse=True)
def made_up_times(monkeypatch):
    """So that the paths taken do not depend on this machine's speed."""
    monkeypatch.setattr(shared_cache, "SAVED_BYTES_A_SECOND", math.inf)
    for module in (scheduler, guesser):
        monkeypatch.setattr(module, "time", Clock)


@pytest.fixture(scope="session")
def devices():
    llama.llama_log_set(engine_log.callback, None)
    start_backends()
    return Devices()
