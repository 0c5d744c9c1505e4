"""The engine in the tests' own process, below the worker's loop."""

import math

import pytest
from fitserve.engine.prefix_cache import slots

from fitserve.engine.binding.devices import Devices, start_backends
from fitserve.engine.binding.log import engine_log
from fitserve.engine.decode import scheduler
from fitserve.engine.decode import speculator
from tests.engine.driver import Clock


@pytest.fixture(autouse=True)
def made_up_times(monkeypatch):
    """So that the paths taken do not depend on this machine's speed."""
    monkeypatch.setattr(slots, "SAVED_BYTES_A_SECOND", math.inf)
    for module in (scheduler, speculator):
        monkeypatch.setattr(module, "time", Clock)


@pytest.fixture(scope="session")
def devices():
    engine_log.install()
    start_backends()
    return Devices()
