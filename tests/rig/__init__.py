"""Memory trouble without a GPU: the real engine, models of real size and a simulated device.

Everything is built on first use into `$FITSERVE_RIG`, or the user's cache folder `fitserve-tests`.
"""

from tests.rig.container import Container
from tests.rig.engine import engine_source, llama_server
from tests.rig.gpu import gpu_environment, set_hidden, set_tenant, simulated_gpu
from tests.rig.models import model

__all__ = [
    "Container",
    "engine_source",
    "gpu_environment",
    "llama_server",
    "model",
    "set_hidden",
    "set_tenant",
    "simulated_gpu",
]
