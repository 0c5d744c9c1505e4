"""The engine in the tests' own process, below the worker's loop."""

import math

import pytest

from fitserve.engine.backends import start_backends
from fitserve.engine.devices import Devices
from fitserve.engine.library import llama
from fitserve.engine.log import engine_log
from fitserve.engine.reuse import shared_cache


@pytest.fixture(autouse=True)
def saving_always_pays(monkeypatch):
    """So that the paths taken do not depend on this machine's speed."""
    monkeypatch.setattr(shared_cache, "SAVED_BYTES_A_SECOND", math.inf)


@pytest.fixture(scope="session")
def devices():
    llama.llama_log_set(engine_log.callback, None)
    start_backends()
    return Devices()
