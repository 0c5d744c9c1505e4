"""The one record of each try at loading. Logs, metrics, status and the ledger are views of it."""

from typing import Literal

from msgspec import Struct

from fitserve.fit.causes import Cause, Failure
from fitserve.fit.memory import Memory
from fitserve.fit.settings import Settings

Value = int | float | str | bool | tuple[str, ...] | None


class Change(Struct, frozen=True):
    setting: str
    requested: Value
    effective: Value
    reason: str


class Fallback(Struct, frozen=True):
    """One setting that one cause changed."""

    cause: Cause
    setting: str
    before: Value
    after: Value
    time: float


class Attempt(Struct, frozen=True, kw_only=True):
    started: float  # Unix time
    seconds: float = 0.0
    # "crashed" follows a "loaded" attempt whose worker failed later; it is not another load.
    outcome: Literal["loading", "loaded", "failed", "crashed"]
    settings: Settings
    predicted: Memory
    actual: Memory = ()
    pages_from_disk: bool = False
    failure: Failure | None = None
    fallbacks: tuple[Fallback, ...] = ()  # how these settings differ from those before, and why


class Regression(Struct, frozen=True):
    """A buffer that dry-runs larger than the ledger recorded for the same model, settings and devices."""

    device: str
    buffer: Literal["weights", "cache", "compute"]
    before: int
    after: int
    engine_before: str
