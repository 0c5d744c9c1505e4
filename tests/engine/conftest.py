"""The engine in the tests' own process, below the worker's loop."""

import math

import pytest

from fitserve.engine.binding.devices import Devices, start_backends
from fitserve.engine.binding.log import engine_log
from fitserve.engine.decode import scheduler, speculator
from fitserve.engine.prefix_cache import slots
from tests.engine.driver import Clock, Driver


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


@pytest.fixture(scope="session")
def opened_drivers():
    return {}


@pytest.fixture
def drivers(devices, opened_drivers):
    """Gives the driver of a model by name. Each model is opened once, and unloaded after every test."""

    def driver_of(name):
        if name not in opened_drivers:
            opened_drivers[name] = Driver(name, devices)
        return opened_drivers[name]

    yield driver_of
    for driver in opened_drivers.values():
        driver.model.unload()
