"""What failures have taught about a model on a machine, and the remedies that teach it.

A remedy only corrects the budget or sets a ceiling. The planner does the rest.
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
    """Left by failures. No plan crosses one."""

    ubatch: int | None = None
    parallel: int | None = None
    speculation: int | None = None
    largest_buffer: dict[str, int] = {}  # "weights", "cache" or "compute", on any one device
    no_partial_offload: bool = False
    no_risky_options: bool = False  # a quantized cache, no_host, remote devices
    projector_on_host: bool = False
    no_head: bool = False
    dropped_devices: tuple[str, ...] = ()


class Backoff(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How often something was tried lately, which decides how long the next try waits."""

    tries: int = 0
    since: float = 0.0  # Unix time of the latest
    kills: int = 0  # of the whole server, which make a try far dearer


class LearnedLimits(Struct, frozen=True, kw_only=True, omit_defaults=True):
    corrections: Corrections = field(default_factory=Corrections)
    ceilings: Ceilings = field(default_factory=Ceilings)
    tried: tuple[str, ...] = ()  # causes whose single extra try is spent
    lost_devices: tuple[str, ...] = ()  # among the dropped ones, those that may well come back
    retrials: Backoff = field(default_factory=Backoff)

    @property
    def is_restrictive(self) -> bool:
        return (self.corrections, self.ceilings) != (Corrections(), Ceilings())

    def forgotten(self) -> "LearnedLimits":
        """Only the back-off stays, or a lasting fault would be tried as often as a new one."""
        return LearnedLimits(retrials=self.retrials)

    def with_withheld(self, withheld: dict[str, int]) -> "LearnedLimits":
        return replace(self, corrections=replace(self.corrections, withheld=withheld))

    def with_lost_devices_back(self) -> "LearnedLimits":
        kept = tuple(name for name in self.ceilings.dropped_devices if name not in self.lost_devices)
        return replace(self, ceilings=replace(self.ceilings, dropped_devices=kept), lost_devices=(), tried=())


SHRINK = 0.75


@dataclass(kw_only=True)
class Case:
    """One failure being remedied. `hardware` was measured after it, with trial allocations."""

    cause: str
    refused_bytes: int | None
    refused_buffer: str | None
    suspects: list[str]
    settings: Settings
    predicted: Memory
    actual: Memory
    pages_from_disk: bool
    was_serving: bool
    requested: RequestedSettings
    shape: ModelShape
    hardware: Hardware
    learned: LearnedLimits

    def limit(self, **ceilings: Any) -> None:
        self.learned = replace(self.learned, ceilings=replace(self.learned.ceilings, **ceilings))

    def correct(self, kind: str, device: str, value: int) -> None:
        corrections = self.learned.corrections
        corrections = replace(corrections, **{kind: getattr(corrections, kind) | {device: value}})
        self.learned = replace(self.learned, corrections=corrections)

    def short(self) -> list[str]:
        """The suspects that were measured, and give less than was planned."""
        devices = filter(None, map(self.hardware.device, self.suspects))
        measured = [each.name for each in devices if each.allocatable is not None or each.untouched]
        return [name for name in measured if self.hardware.available_on(name) < self.predicted_use(name)]

    def predicted_use(self, name: str) -> int:
        usage = usage_on(self.predicted, name)
        if name != HOST:
            return usage.footprint
        filled_since = self.settings.prompt_cache if self.was_serving else 0
        return (usage.anonymous if self.pages_from_disk else usage.total) + filled_since


# Each returns whether the next plan is sure to differ, or is worth trying unchanged.
Remedy = Callable[[Case], bool]


def measure_again(case: Case) -> bool:
    """Note what each device withholds."""
    for device in case.hardware.devices:
        if device.allocatable is not None and device.allocatable < device.free:
            case.correct("withheld", device.name, device.free - device.allocatable)
    return bool(case.short())


def shrink_budget(case: Case) -> bool:
    for name in case.suspects:
        cap = int(case.predicted_use(name) * SHRINK)
        case.correct("caps", name, min(cap, case.learned.corrections.caps.get(name, cap)))
    return True


def correct_budget(case: Case) -> bool:
    return measure_again(case) or shrink_budget(case)


def double_margin(case: Case) -> bool:
    """Scratch memory that one GPU lacked for no measured reason, the others will lack too."""
    only_suspects = case.short() or case.suspects == [HOST]
    for name in case.suspects if only_suspects else case.settings.devices:
        case.correct("margin_doublings", name, case.learned.corrections.margin_doublings.get(name, 0) + 1)
    return False  # a roomy device may still hold the same settings


def stay_within_card(case: Case) -> bool:
    """What a neighbour has taken shows as soon as our own memory is freed. Otherwise we took more than was planned."""
    for name in case.suspects:
        held = case.predicted_use(name) + usage_on(case.actual, name).scratch
        if case.hardware.available_on(name) >= held:
            case.correct("margin_doublings", name, case.learned.corrections.margin_doublings.get(name, 0) + 1)
    return True


def guess_less(case: Case) -> bool:
    """Each try costs a restart, so after the first it quarters."""
    if not case.settings.speculation or case.requested.pins("speculation"):
        return False
    case.limit(speculation=case.settings.speculation // (2 if case.learned.ceilings.speculation is None else 4))
    return True


def drop_head(case: Case) -> bool:
    case.limit(no_head=True)
    return case.settings.mtp and not case.requested.pins("mtp")


def halve_ubatch(case: Case, floor: int = LEAST_UBATCH, times: int = 1) -> bool:
    ubatch = case.settings.ubatch
    if case.shape.embedding:  # its ubatch is its context
        floor = ubatch if case.requested.pins("context") else max(floor, case.requested.min_context or 0)
    lower = max(ubatch >> times, floor, case.shape.min_ubatch)
    if lower >= ubatch or case.requested.pins("ubatch"):
        return False
    case.limit(ubatch=lower)
    return True


def cap_ubatch(case: Case) -> bool:
    return halve_ubatch(case, floor=256)


def shrink_scratch(case: Case) -> bool:
    """Scratch memory grows with ubatch. Where one halving was not enough, each further one would cost a restart."""
    again = not case.short() and max(case.learned.corrections.margin_doublings.values(), default=0) > 1
    return (again and halve_ubatch(case, floor=256, times=2)) or halve_ubatch(case)


def one_slot(case: Case) -> bool:
    if case.settings.parallel == 1 or case.requested.pins("parallel"):
        return False
    case.limit(parallel=1)
    return True


def projector_to_host(case: Case) -> bool:
    if not case.settings.projector_on_gpu:
        return correct_budget(case)
    measure_again(case)
    case.limit(projector_on_host=True)
    return True


def cap_buffer(case: Case) -> bool:
    """Where the log does not say which was refused, take the nearest in size."""
    usages = [usage_on(case.predicted, name) for name in case.suspects if name != HOST]
    if not usages:
        return False
    buffers = (case.refused_buffer,) if case.refused_buffer else ("compute", "cache")
    sizes: dict[str, int] = {buffer: max(getattr(usage, buffer) for usage in usages) for buffer in buffers}
    buffer = min(sizes, key=lambda name: abs(sizes[name] - (case.refused_bytes or sizes[buffers[0]])))
    case.limit(largest_buffer=case.learned.ceilings.largest_buffer | {buffer: sizes[buffer] // 2})
    return sizes[buffer] > 0


def all_layers_or_none(case: Case) -> bool:
    settings = case.settings
    if settings.gpu_layers and not case.learned.ceilings.no_partial_offload:
        case.limit(no_partial_offload=True)
        if not settings.all_on_gpus(case.shape.layers):
            return True
    return drop_device(case)


def drop_risky_options(case: Case) -> bool:
    settings, requested = case.settings, case.requested
    remote = any(device.endpoint for device in case.hardware.devices if device.name in settings.devices)
    quantized = is_quantized(settings.kv_type) and not requested.pins("kv_type")
    if not (remote or quantized or (settings.no_host and not requested.pins("no_host"))):
        return False
    case.limit(no_risky_options=True)
    return True


def drop_device(case: Case) -> bool:
    dropped = [name for name in case.suspects if name != HOST][-1:]  # one at a time, as the others may be sound
    case.limit(dropped_devices=(*case.learned.ceilings.dropped_devices, *dropped))
    return bool(dropped)


def drop_lost_device(case: Case) -> bool:
    """The next start uses it again."""
    if not drop_device(case):
        return False
    lost = (*case.learned.lost_devices, case.learned.ceilings.dropped_devices[-1])
    case.learned = replace(case.learned, lost_devices=lost, tried=())
    return True


def once_more(case: Case) -> bool:
    if case.cause in case.learned.tried:
        return False
    case.learned = replace(case.learned, tried=(*case.learned.tried, case.cause))
    return True


def device_is_gone(case: Case) -> bool:
    """The next plan cannot use it anyway."""
    return any(case.hardware.device(name) is None for name in case.settings.devices)


def once_smaller(case: Case) -> bool:
    if not once_more(case):
        return False
    halve_ubatch(case)
    shrink_budget(case)
    return True
