"""The engine in the tests' own process, below the worker's loop."""

import pytest

from fitserve.engine.backends import start_backends
from fitserve.engine.devices import Devices
from fitserve.engine.library import llama
from fitserve.engine.log import engine_log


@pytest.fixture(scope="session")
def devices():
    llama.llama_log_set(engine_log.callback, None)
    start_backends()
    return Devices()
