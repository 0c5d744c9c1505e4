"""What the planner must stay under, and what it returns."""

from msgspec import Struct

from fitserve.fit.attempt import Change
from fitserve.fit.budget import Budget
from fitserve.fit.memory import Memory
from fitserve.fit.settings import Settings


class Ceilings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Left by failures. No plan crosses one."""

    ubatch: int | None = None
    parallel: int | None = None
    largest_buffer: dict[str, int] = {}  # "cache" or "compute", on any one device
    no_partial_offload: bool = False
    no_risky_options: bool = False  # a quantized cache, no_host, remote devices
    projector_on_host: bool = False
    dropped_devices: tuple[str, ...] = ()


class Plan(Struct, frozen=True, kw_only=True):
    settings: Settings
    memory: Memory  # without the prompt cache, which fills later
    budget: Budget
    wanted: Settings  # where the planner started
    changes: tuple[Change, ...] = ()
    pages_from_disk: bool = False


class NoFitError(Exception):
    """Says what is missing and what would help."""


class EngineRefusesError(Exception):
    """Raised by a dry run of settings that the engine will not take at any size."""
