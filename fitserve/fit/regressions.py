"""Tell whether the engine has come to need more memory for the same model and settings."""

from typing import Literal

from fitserve.fit.attempt import Regression
from fitserve.fit.memory import Memory, usage_on
from fitserve.fit.sizes import MiB, mib

BUFFERS: dict[Literal["weights", "cache", "compute"], str] = {
    "weights": "weights",
    "cache": "cache",
    "compute": "workspace",
}
NOISE_BYTES = 8 * MiB
NOISE_SHARE = 0.01


def regressions(before: Memory, after: Memory, engine_before: str) -> tuple[Regression, ...]:
    return tuple(
        Regression(usage.device, buffer, old, new, engine_before)
        for usage in after
        for buffer in BUFFERS
        if (new := getattr(usage, buffer)) - (old := getattr(usage_on(before, usage.device), buffer))
        > max(NOISE_BYTES, NOISE_SHARE * old)
    )


def describe(regression: Regression) -> str:
    growth = f"{mib(regression.before)} -> {mib(regression.after)}"
    return f"{BUFFERS[regression.buffer]} on {regression.device} {growth}"
