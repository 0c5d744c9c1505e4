"""The record of each try at loading, from which the log, the metrics, the status and the ledger are all written."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from fitserve.fit.causes import Cause, Failure
from fitserve.fit.memory import Memory, usage_on
from fitserve.fit.settings import Settings
from fitserve.fit.sizes import MiB, mib

Value = int | float | str | bool | tuple[str, ...] | None


class Change(Struct, frozen=True):
    """One setting that is not what planning started from."""

    setting: Annotated[str, Meta(description="A field of Settings.")]
    requested: Annotated[Value, Meta(description="As named, or else what fitserve would have chosen.")]
    effective: Annotated[Value, Meta(description="What the plan has.")]
    reason: Annotated[str, Meta(description="Why, in plain words.")]


class Fallback(Struct, frozen=True):
    """One setting that one cause changed."""

    cause: Annotated[Cause, Meta(description="The kind of failure.")]
    setting: Annotated[str, Meta(description="A field of Settings.")]
    before: Annotated[Value, Meta(description="Its old value.")]
    after: Annotated[Value, Meta(description="Its new value.")]
    time: Annotated[float, Meta(description="Unix time.")]


class Attempt(Struct, frozen=True, kw_only=True):
    """One try at loading."""

    started: Annotated[float, Meta(description="Unix time.")]
    seconds: Annotated[float, Meta(description="How long it took to load or to fail.")] = 0.0
    outcome: Annotated[
        Literal["loading", "loaded", "failed", "crashed"],
        Meta(description="A crashed one is not another load: the loaded one before it failed later."),
    ]
    settings: Annotated[Settings, Meta(description="What it tried.")]
    predicted: Annotated[Memory, Meta(description="The memory that the plan expected.")]
    actual: Annotated[Memory, Meta(description="The memory that it took, if it loaded.")] = ()
    pages_from_disk: Annotated[bool, Meta(description="The weights do not fit in RAM.")] = False
    failure: Annotated[Failure | None, Meta(description="Why it failed or crashed.")] = None
    fallbacks: Annotated[
        tuple[Fallback, ...], Meta(description="How its settings differ from those before, and why.")
    ] = ()


class Regression(Struct, frozen=True):
    """A buffer that dry-runs larger than the ledger recorded for the same model, settings and devices."""

    device: Annotated[str, Meta(description="Where the buffer is.")]
    buffer: Annotated[Literal["weights", "cache", "compute"], Meta(description="A field of Usage.")]
    before: Annotated[int, Meta(description="Bytes under the earlier engine.")]
    after: Annotated[int, Meta(description="Bytes under this one.")]
    engine_before: Annotated[str, Meta(description="The earlier engine's version.")]


# What users call each field of `Usage`.
BUFFERS: dict[Literal["weights", "cache", "compute"], str] = {
    "weights": "weights",
    "cache": "cache",
    "compute": "workspace",
}
# Growth within either of these is no regression.
NOISE_BYTES = 8 * MiB
NOISE_SHARE = 0.01


def regressions(before: Memory, after: Memory, engine_before: str) -> tuple[Regression, ...]:
    """The buffers that have grown since a dry run under an earlier engine."""
    found = []
    for usage in after:
        for buffer in BUFFERS:
            old = getattr(usage_on(before, usage.device), buffer)
            new = getattr(usage, buffer)
            if new - old > max(NOISE_BYTES, NOISE_SHARE * old):
                found.append(Regression(usage.device, buffer, old, new, engine_before))
    return tuple(found)


def describe(regression: Regression) -> str:
    growth = f"{mib(regression.before)} -> {mib(regression.after)}"
    return f"{BUFFERS[regression.buffer]} on {regression.device} {growth}"
