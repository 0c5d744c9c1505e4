"""Memory trouble without a GPU: the real engine, models of real size and a simulated device.

Everything is built on first use into `$FITSERVE_RIG`, or the user's cache folder `fitserve-tests`.
"""

from tests.rig.container import Container
from tests.rig.engine import engine_source, llama_server
from tests.rig.gpu import (
    fail_a_step_late,
    gpu_environment,
    held_mib,
    set_hidden,
    set_tenant,
    simulated_gpu,
    was_touched,
)
from tests.rig.models import model

__all__ = [
    "Container",
    "engine_source",
    "fail_a_step_late",
    "gpu_environment",
    "held_mib",
    "llama_server",
    "model",
    "set_hidden",
    "set_tenant",
    "simulated_gpu",
    "was_touched",
]
