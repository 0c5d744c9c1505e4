"""How fast a device works: as measured, as a datasheet suggests, or as the planner takes it to rank plans."""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct

from fitserve.fit.memory import HOST


class Throughput(Struct, frozen=True, kw_only=True):
    """What one device achieves, which is less than its datasheet says."""

    bandwidth: Annotated[float, Meta(gt=0)]  # bytes of weights a second
    layer_seconds: Annotated[float, Meta(ge=0)]  # to launch a layer's kernels, however little they read
    flops: Annotated[float, Meta(gt=0)]  # in the matrices of a prefill
    attention_flops: Annotated[float, Meta(gt=0)]  # in the attention of a decode step
    disturbed: bool = False  # other programs were in the way of the measurement


# Only to rank plans. Measured figures would make the plan differ from one start to the next.
NOMINAL_GPU = Throughput(bandwidth=500e9, layer_seconds=25e-6, flops=60e12, attention_flops=8e12)
NOMINAL_HOST = Throughput(bandwidth=50e9, layer_seconds=30e-6, flops=400e9, attention_flops=50e9)


def nominal_throughputs(gpus: Iterable[str]) -> dict[str, Throughput]:
    """A middling card under each of these names, and a desktop's CPU."""
    return dict.fromkeys(gpus, NOMINAL_GPU) | {HOST: NOMINAL_HOST}
