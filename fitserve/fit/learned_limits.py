"""The limits that failures have taught about a model on a machine, and the remedies that teach them.

A remedy never chooses settings. It corrects the budget or sets a ceiling, and the planner then plans within those.
causes.py says which remedies each cause gets.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from fitserve.fit.budget import Corrections
from fitserve.fit.ladder import LEAST_UBATCH
from fitserve.fit.memory import HOST, Hardware, Memory, ModelShape, usage_on
from fitserve.fit.settings import RequestedSettings, Settings, is_quantized


class Ceilings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What failures have ruled out. No plan crosses a ceiling."""

    ubatch: int | None = None
    parallel: int | None = None
    speculation: int | None = None
    largest_buffer: dict[str, int] = {}  # "weights", "cache" or "compute", on any one device
    no_partial_offload: bool = False
    no_risky_options: bool = False  # a quantized cache, no_host, remote devices
    projector_on_host: bool = False
    no_head: bool = False
    no_draft_model: bool = False
    no_pinned_experts: bool = False
    dropped_devices: tuple[str, ...] = ()


class Backoff(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How often something was tried lately, which decides how long the next try waits."""

    tries: int = 0
    since: float = 0.0  # Unix time of the latest
    kills: int = 0  # of the whole server, which make a try far dearer


class LearnedLimits(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that the next plan must respect. The ledger stores it, so its fields keep their names."""

    corrections: Corrections = field(default_factory=Corrections)
    ceilings: Ceilings = field(default_factory=Ceilings)
    tried: tuple[str, ...] = ()  # causes whose single extra try is spent
    lost_devices: tuple[str, ...] = ()  # among the dropped ones, those that may well come back
    retrials: Backoff = field(default_factory=Backoff)

    @property
    def is_restrictive(self) -> bool:
        return (self.corrections, self.ceilings) != (Corrections(), Ceilings())

    def forgotten(self) -> "LearnedLimits":
        """Drop every limit. The back-off stays, or a lasting fault would be tried as often as a new one."""
        return LearnedLimits(retrials=self.retrials)

    def with_withheld(self, withheld: dict[str, int]) -> "LearnedLimits":
        return replace(self, corrections=replace(self.corrections, withheld=withheld))

    def with_lost_devices_back(self) -> "LearnedLimits":
        kept = tuple(name for name in self.ceilings.dropped_devices if name not in self.lost_devices)
        return replace(self, ceilings=replace(self.ceilings, dropped_devices=kept), lost_devices=(), tried=())


@dataclass(kw_only=True)
class Case:
    """One failure that is being remedied. Remedies change its `learned`, and only read the rest."""

    cause: str
    refused_bytes: int | None
    refused_buffer: str | None
    suspects: list[str]  # the devices that may be at fault
    settings: Settings
    predicted: Memory
    actual: Memory
    pages_from_disk: bool
    was_serving: bool
    requested: RequestedSettings
    shape: ModelShape
    hardware: Hardware  # measured after the failure, with trial allocations
    learned: LearnedLimits

    def set_ceilings(self, **ceilings: Any) -> None:
        self.learned = replace(self.learned, ceilings=replace(self.learned.ceilings, **ceilings))

    def set_correction(self, kind: str, device: str, value: int) -> None:
        """`kind` is a field of `Corrections`."""
        corrections = self.learned.corrections
        by_device = getattr(corrections, kind) | {device: value}
        self.learned = replace(self.learned, corrections=replace(corrections, **{kind: by_device}))

    def double_margin_on(self, device: str) -> None:
        doublings = self.learned.corrections.margin_doublings.get(device, 0)
        self.set_correction("margin_doublings", device, doublings + 1)

    def measurement_explains_it(self) -> bool:
        """Whether a suspect was measured, and gives less than was planned."""
        for name in self.suspects:
            device = self.hardware.device(name)
            was_measured = device is not None and (device.allocatable is not None or device.untouched)
            if was_measured and self.hardware.available_on(name) < self.predicted_use(name):
                return True
        return False

    def predicted_use(self, name: str) -> int:
        usage = usage_on(self.predicted, name)
        if name != HOST:
            return usage.footprint
        loaded = usage.anonymous if self.pages_from_disk else usage.total
        filled_since = self.settings.prompt_cache if self.was_serving else 0
        return loaded + filled_since


# A remedy returns whether another try is worth it: the next plan is sure to differ, or the fault may have passed.
Remedy = Callable[[Case], bool]

# Remedies that correct the budget

SHRINK_TO = 0.75


def correct_budget(case: Case) -> bool:
    """Plan for what the devices really give, or for less if that does not explain the failure."""
    return measure_again(case) or shrink_budget(case)


def measure_again(case: Case) -> bool:
    """Note how much each device reports as free but does not give."""
    for device in case.hardware.devices:
        if device.allocatable is not None and device.allocatable < device.free:
            case.set_correction("withheld", device.name, device.free - device.allocatable)
    return case.measurement_explains_it()


def shrink_budget(case: Case) -> bool:
    """Cap each suspect at a share of what the failed plan was to use there."""
    for name in case.suspects:
        cap = int(case.predicted_use(name) * SHRINK_TO)
        earlier_cap = case.learned.corrections.caps.get(name, cap)
        case.set_correction("caps", name, min(cap, earlier_cap))
    return True


def double_margin(case: Case) -> bool:
    """Leave more room for scratch memory. What one GPU lacked for no measured reason, the others will lack too."""
    only_suspects = case.measurement_explains_it() or case.suspects == [HOST]
    devices = case.suspects if only_suspects else case.settings.devices
    for name in devices:
        case.double_margin_on(name)
    return False  # a roomy device may still hold the same settings


def stay_within_card(case: Case) -> bool:
    """After a spill, double the margin of a card that would still hold us: then we took more than was planned.

    If another program took the memory, that shows in what is free, and the next plan allows for it.
    """
    for name in case.suspects:
        held = case.predicted_use(name) + usage_on(case.actual, name).scratch
        if case.hardware.available_on(name) >= held:
            case.double_margin_on(name)
    return True


# Remedies that put a ceiling on a setting

USUAL_UBATCH_FLOOR = 256  # below it, prefill slows down a lot


def cap_ubatch(case: Case) -> bool:
    """Halve a ubatch that is still large."""
    return _halve_ubatch(case, floor=USUAL_UBATCH_FLOOR)


def shrink_scratch(case: Case) -> bool:
    """Halve the ubatch, with which scratch memory grows. A repeat quarters it, since each try costs a restart."""
    most_doublings = max(case.learned.corrections.margin_doublings.values(), default=0)
    is_repeat = most_doublings > 1 and not case.measurement_explains_it()
    if is_repeat and _halve_ubatch(case, floor=USUAL_UBATCH_FLOOR, times=2):
        return True
    return _halve_ubatch(case)


def _halve_ubatch(case: Case, floor: int = LEAST_UBATCH, times: int = 1) -> bool:
    requested, ubatch = case.requested, case.settings.ubatch
    if requested.pins("ubatch"):
        return False
    if case.shape.embedding:  # its ubatch is its context
        if requested.pins("context"):
            return False
        floor = max(floor, requested.min_context or 0)
    lower = max(ubatch >> times, floor, case.shape.min_ubatch)
    if lower >= ubatch:
        return False
    case.set_ceilings(ubatch=lower)
    return True


def draft_fewer_tokens(case: Case) -> bool:
    """Halve the draft tokens of a step. A repeat quarters them, since each try costs a restart."""
    if not case.settings.speculation or case.requested.pins("speculation"):
        return False
    is_repeat = case.learned.ceilings.speculation is not None
    case.set_ceilings(speculation=case.settings.speculation // (4 if is_repeat else 2))
    return True


def drop_head(case: Case) -> bool:
    case.set_ceilings(no_head=True)
    return case.settings.mtp and not case.requested.pins("mtp")


def unpin_experts(case: Case) -> bool:
    """Map the host's experts again, if it was the planner that chose to pin them."""
    settings = case.settings
    avoids_mmap = any(device.avoids_mmap for device in case.hardware.devices if device.name in settings.devices)
    if settings.load_mode == "mmap" or case.requested.names("load_mode") or avoids_mmap:
        return False
    case.set_ceilings(no_pinned_experts=True)
    return True


def drop_draft_model(case: Case) -> bool:
    case.set_ceilings(no_draft_model=True)
    return case.settings.draft and not case.requested.pins("draft")


def one_slot(case: Case) -> bool:
    if case.settings.parallel == 1 or case.requested.pins("parallel"):
        return False
    case.set_ceilings(parallel=1)
    return True


def cap_buffer(case: Case) -> bool:
    """Halve the buffer that was too large. If the log does not name it, take the one nearest to the refused size."""
    usages = [usage_on(case.predicted, name) for name in case.suspects if name != HOST]
    if not usages:
        return False

    def size_of(buffer: str) -> int:
        return max(int(getattr(usage, buffer)) for usage in usages)

    if case.refused_buffer:
        buffer = case.refused_buffer
    elif refused := case.refused_bytes:
        buffer = min(("compute", "cache"), key=lambda name: abs(size_of(name) - refused))
    else:
        buffer = "compute"
    case.set_ceilings(largest_buffer=case.learned.ceilings.largest_buffer | {buffer: size_of(buffer) // 2})
    return size_of(buffer) > 0


# Remedies that move work off a device


def projector_to_host(case: Case) -> bool:
    if not case.settings.projector_on_gpu:
        return correct_budget(case)
    measure_again(case)
    case.set_ceilings(projector_on_host=True)
    return True


def all_layers_or_none(case: Case) -> bool:
    """Stop splitting the model between the GPUs and the host. If it was not split, drop a device."""
    settings = case.settings
    if settings.gpu_layers and not case.learned.ceilings.no_partial_offload:
        case.set_ceilings(no_partial_offload=True)
        if not settings.all_on_gpus(case.shape.layers):
            return True
    return drop_device(case)


def drop_risky_options(case: Case) -> bool:
    """Do without the options that are known to compute garbage on some backends, if any is in use."""
    settings, requested = case.settings, case.requested
    remote = any(device.endpoint for device in case.hardware.devices if device.name in settings.devices)
    quantized = is_quantized(settings.kv_type) and not requested.pins("kv_type")
    no_host = settings.no_host and not requested.pins("no_host")
    if not (remote or quantized or no_host):
        return False
    case.set_ceilings(no_risky_options=True)
    return True


def drop_device(case: Case) -> bool:
    """Stop using the last suspect. Only one goes at a time, since the others may be sound."""
    gpus = [name for name in case.suspects if name != HOST]
    if not gpus:
        return False
    case.set_ceilings(dropped_devices=(*case.learned.ceilings.dropped_devices, gpus[-1]))
    return True


def drop_lost_device(case: Case) -> bool:
    """Drop a device only until the next start, by when it may be back."""
    if not drop_device(case):
        return False
    dropped = case.learned.ceilings.dropped_devices[-1]
    case.learned = replace(case.learned, lost_devices=(*case.learned.lost_devices, dropped), tried=())
    return True


# Remedies that only try again


def device_is_gone(case: Case) -> bool:
    """A device that has vanished needs no ceiling, since the next plan cannot use it anyway."""
    return any(case.hardware.device(name) is None for name in case.settings.devices)


def once_more(case: Case) -> bool:
    """Allow each cause one more try with the same settings."""
    if case.cause in case.learned.tried:
        return False
    case.learned = replace(case.learned, tried=(*case.learned.tried, case.cause))
    return True


def once_smaller(case: Case) -> bool:
    """Allow one more try with less memory, in case that was the trouble."""
    if not once_more(case):
        return False
    _halve_ubatch(case)
    shrink_budget(case)
    return True
