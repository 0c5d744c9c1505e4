"""What to learn from each failure. A remedy only corrects the budget and sets ceilings; the planner does the rest."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from fitserve.fit.attempt import Attempt
from fitserve.fit.budget import Corrections
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.ladder import LEAST_UBATCH
from fitserve.fit.memory import HOST, Device, Hardware, usage_on
from fitserve.fit.plan import Ceilings
from fitserve.fit.settings import ModelShape, Wish, is_quantized

SHRINK = 0.75
ASSUMED_NOISE = 0.05  # of a device's size: less than this is not "memory is free again"


class Lessons(Struct, frozen=True, kw_only=True, omit_defaults=True):
    corrections: Corrections = field(default_factory=Corrections)
    ceilings: Ceilings = field(default_factory=Ceilings)
    available: dict[str, int] = {}  # what each device that ran out could give at the time
    tried: tuple[Cause, ...] = ()  # causes whose single extra try is spent
    lost_devices: tuple[str, ...] = ()  # among the dropped ones, those that may well come back


@dataclass
class Case:
    """One failure being remedied. `hardware` was measured after it, with trial allocations."""

    attempt: Attempt
    failure: Failure
    wish: Wish
    shape: ModelShape
    hardware: Hardware
    lessons: Lessons

    def limit(self, **ceilings: Any) -> None:
        self.lessons = replace(self.lessons, ceilings=replace(self.lessons.ceilings, **ceilings))

    def correct(self, kind: str, device: str, value: int) -> None:
        corrections = self.lessons.corrections
        corrections = replace(corrections, **{kind: getattr(corrections, kind) | {device: value}})
        available = self.lessons.available | {device: available_on(self.hardware, device)}
        self.lessons = replace(self.lessons, corrections=corrections, available=available)

    def suspects(self) -> list[str]:
        return devices_at_fault(self.failure, self.attempt, self.hardware)

    def short(self) -> list[str]:
        """The suspects that were measured, and give less than was planned."""
        measured = [
            name for name in self.suspects() if (d := _device(self.hardware, name)) and d.allocatable is not None
        ]
        return [name for name in measured if available_on(self.hardware, name) < _predicted_use(self.attempt, name)]


def devices_at_fault(failure: Failure, attempt: Attempt, hardware: Hardware) -> list[str]:
    """The device that the log names, else those that give less than was planned, else all in use."""
    used, named = attempt.settings.devices, failure.device or ""
    if failure.cause in (Cause.OOM_KILLED, Cause.PINNED_HOST) or not used or re.search("^CPU|_Host$", named):
        return [HOST]
    if named in used:
        return [named]
    devices = [device for device in hardware.devices if device.name in used]
    if at_endpoint := [device.name for device in devices if device.endpoint and device.endpoint in named]:
        return at_endpoint
    index = re.search(r"\d+$", named)
    if index and (numbered := [d.name for d in devices if not d.endpoint and re.search(rf"\D{index[0]}$", d.name)]):
        return numbered[:1]
    short = [name for name in used if available_on(hardware, name) < usage_on(attempt.predicted, name).total]
    return short or list(used)


def available_on(hardware: Hardware, name: str) -> int:
    if name == HOST:
        return hardware.host.free + hardware.host.held
    device = _device(hardware, name)
    return (device.free if device.allocatable is None else device.allocatable) + device.held if device else 0


def _device(hardware: Hardware, name: str) -> Device | None:
    return next((device for device in hardware.devices if device.name == name), None)


def _predicted_use(attempt: Attempt, name: str) -> int:
    usage = usage_on(attempt.predicted, name)
    if name != HOST:
        return usage.total
    filled_since = attempt.settings.prompt_cache if attempt.outcome == "crashed" else 0
    return (usage.anonymous if attempt.pages_from_disk else usage.total) + filled_since


# Each remedy returns whether the next plan is sure to differ, or is worth trying unchanged.


def measure_again(case: Case) -> bool:
    """Note what each device withholds."""
    for device in case.hardware.devices:
        if device.allocatable is not None and device.allocatable < device.free:
            case.correct("withheld", device.name, device.free - device.allocatable)
    for name in case.short():
        case.correct("withheld", name, case.lessons.corrections.withheld.get(name, 0))
    return bool(case.short())


def shrink_budget(case: Case) -> bool:
    for name in case.suspects():
        case.correct("caps", name, int(_predicted_use(case.attempt, name) * SHRINK))
    return True


def correct_budget(case: Case) -> bool:
    return measure_again(case) or shrink_budget(case)


def double_margin(case: Case) -> bool:
    """Scratch memory that one GPU lacked for no measured reason, the others will lack too."""
    only_suspects = case.short() or case.suspects() == [HOST]
    for name in case.suspects() if only_suspects else case.attempt.settings.devices:
        case.correct("margin_doublings", name, case.lessons.corrections.margin_doublings.get(name, 0) + 1)
    return False  # a roomy device may still hold the same settings


def halve_ubatch(case: Case, floor: int = LEAST_UBATCH, times: int = 1) -> bool:
    ubatch = case.attempt.settings.ubatch
    if case.shape.embedding:  # its ubatch is its context
        floor = ubatch if case.wish.pins("context") else max(floor, case.wish.min_context or 0)
    lower = max(ubatch >> times, floor, case.shape.min_ubatch)
    if lower >= ubatch or case.wish.pins("ubatch"):
        return False
    case.limit(ubatch=lower)
    return True


def cap_ubatch(case: Case) -> bool:
    return halve_ubatch(case, floor=256)


def shrink_scratch(case: Case) -> bool:
    """Scratch memory grows with ubatch. Where one halving was not enough, each further one would cost a restart."""
    again = not case.short() and max(case.lessons.corrections.margin_doublings.values(), default=0) > 1
    return (again and halve_ubatch(case, floor=256, times=2)) or halve_ubatch(case)


def one_slot(case: Case) -> bool:
    if case.attempt.settings.parallel == 1 or case.wish.pins("parallel"):
        return False
    case.limit(parallel=1)
    return True


def projector_to_host(case: Case) -> bool:
    if not case.attempt.settings.projector_on_gpu:
        return correct_budget(case)
    measure_again(case)
    case.limit(projector_on_host=True)
    return True


def cap_buffer(case: Case) -> bool:
    """Cap whichever buffer is nearest in size to the one refused. The engine splits weights by itself."""
    usages = [usage_on(case.attempt.predicted, name) for name in case.suspects() if name != HOST]
    if not usages:
        return False
    sizes: dict[str, int] = {buffer: max(getattr(usage, buffer) for usage in usages) for buffer in ("compute", "cache")}
    buffer = min(sizes, key=lambda name: abs(sizes[name] - (case.failure.bytes or sizes["compute"])))
    case.limit(largest_buffer=case.lessons.ceilings.largest_buffer | {buffer: sizes[buffer] // 2})
    return sizes[buffer] > 0


def all_layers_or_none(case: Case) -> bool:
    settings = case.attempt.settings
    if settings.gpu_layers and not case.lessons.ceilings.no_partial_offload:
        case.limit(no_partial_offload=True)
        if not settings.all_on_gpus(case.shape.layers):
            return True
    return drop_device(case)


def drop_risky_options(case: Case) -> bool:
    settings, wish = case.attempt.settings, case.wish
    remote = any(device.endpoint for device in case.hardware.devices if device.name in settings.devices)
    quantized = is_quantized(settings.kv_type) and not wish.pins("kv_type")
    if not (remote or quantized or (settings.no_host and not wish.pins("no_host"))):
        return False
    case.limit(no_risky_options=True)
    return True


def drop_device(case: Case) -> bool:
    dropped = [name for name in case.suspects() if name != HOST][-1:]  # one at a time, as the others may be sound
    case.limit(dropped_devices=(*case.lessons.ceilings.dropped_devices, *dropped))
    if case.failure.cause in (Cause.DEVICE_LOST, Cause.RPC):
        case.lessons = replace(case.lessons, lost_devices=(*case.lessons.lost_devices, *dropped), tried=())
    return bool(dropped)


def once_more(case: Case) -> bool:
    if case.failure.cause in case.lessons.tried:
        return False
    case.lessons = replace(case.lessons, tried=(*case.lessons.tried, case.failure.cause))
    return True


def device_is_gone(case: Case) -> bool:
    """The next plan cannot use it anyway."""
    return any(_device(case.hardware, name) is None for name in case.attempt.settings.devices)


def once_smaller(case: Case) -> bool:
    if not once_more(case):
        return False
    halve_ubatch(case)
    shrink_budget(case)
    if case.attempt.outcome == "crashed":  # one request may have caused it, so a comeback need not wait for memory
        case.lessons = replace(case.lessons, available=case.lessons.available | dict.fromkeys(case.suspects(), 0))
    return True


Remedy = Callable[[Case], bool]

# Every remedy of a group is applied. A later group is used only if no earlier one promised a change.
REMEDIES: dict[Cause, tuple[tuple[Remedy, ...], ...]] = {
    Cause.COMPUTE: ((correct_budget, cap_ubatch),),
    Cause.KV_CACHE: ((correct_budget,),),
    Cause.RECURRENT_STATE: ((correct_budget,),),
    Cause.WEIGHTS: ((correct_budget,),),
    Cause.OUTPUT: ((correct_budget,),),
    Cause.PINNED_HOST: ((correct_budget,),),
    Cause.PROJECTOR: ((projector_to_host,),),
    Cause.BUFFER_LIMIT: ((cap_buffer,), (shrink_budget,)),
    Cause.RUNTIME_OOM: ((measure_again, double_margin, shrink_scratch), (shrink_budget,)),
    Cause.OOM_KILLED: ((shrink_budget,),),
    Cause.GRAPH_SPLIT: ((all_layers_or_none,),),
    Cause.GRAPH_REALLOC: ((cap_ubatch,), (one_slot,)),
    Cause.BAD_OUTPUT: ((drop_risky_options,), (drop_device,)),
    Cause.DEVICE_LOST: ((device_is_gone,), (once_more,), (drop_device,)),
    Cause.RPC: ((device_is_gone,), (once_more,), (drop_device,)),
    Cause.UNKNOWN: ((once_smaller,),),
    Cause.NOT_MEMORY: (),
    Cause.ESTIMATE: (),
    Cause.NONE: (),
}

OUT_OF_MEMORY = frozenset(
    {Cause.COMPUTE, Cause.KV_CACHE, Cause.RECURRENT_STATE, Cause.WEIGHTS, Cause.OUTPUT, Cause.PINNED_HOST}
    | {Cause.PROJECTOR, Cause.BUFFER_LIMIT, Cause.RUNTIME_OOM, Cause.OOM_KILLED}
)


def learn(attempt: Attempt, wish: Wish, shape: ModelShape, hardware: Hardware, lessons: Lessons) -> Lessons | None:
    """None if no other plan can help."""
    if attempt.failure is None:
        return lessons
    case = Case(attempt, attempt.failure, wish, shape, hardware, lessons)
    for group in REMEDIES[attempt.failure.cause]:
        outcomes = [remedy(case) for remedy in group]
        if any(outcomes):
            return case.lessons
    return None


def relaxed(lessons: Lessons, hardware: Hardware) -> Lessons:
    """Forget what a lack of memory taught, once a device that ran out gives clearly more than it did then."""
    totals = {device.name: device.total for device in hardware.devices} | {HOST: hardware.host.total}
    freed = any(
        available_on(hardware, name) > then + ASSUMED_NOISE * totals.get(name, 0)
        for name, then in lessons.available.items()
    )
    if not freed:
        return lessons
    withheld = {
        d.name: d.free - d.allocatable for d in hardware.devices if d.allocatable is not None and d.allocatable < d.free
    }
    return replace(
        lessons,
        corrections=Corrections(withheld=withheld),
        ceilings=replace(lessons.ceilings, ubatch=None, projector_on_host=False),
        available={name: available_on(hardware, name) for name in withheld},
    )


def with_lost_devices_back(lessons: Lessons) -> Lessons:
    kept = tuple(name for name in lessons.ceilings.dropped_devices if name not in lessons.lost_devices)
    return replace(lessons, ceilings=replace(lessons.ceilings, dropped_devices=kept), lost_devices=(), tried=())
