"""Dry-run another build's plan under this engine, to see what an upgrade would make grow."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from fitserve.fit.attempt import BUFFERS, NOISE_BYTES
from fitserve.fit.budget import Budget
from fitserve.fit.learned_limits import LearnedLimits
from fitserve.fit.memory import Memory, usage_on
from fitserve.fit.sizes import Amount
from fitserve.planning.alternatives import largest_context
from fitserve.planning.document import PlanDocument
from fitserve.planning.session import PlanningSession
from fitserve.protocol.errors import CannotServeError

MOST_CHANGE_OF_WEIGHTS = 0.05  # between two engines, which only pad them differently


class BufferSizes(Struct):
    device: str
    buffer: Literal["weights", "cache", "compute"]
    before: int
    after: int


class EngineComparison(Struct, kw_only=True):
    """What `compare --json` prints."""

    engine_before: str
    engine: str
    memory: list[BufferSizes]
    largest_context: int  # that fits now with the saved settings; 0 if none does
    lower_ubatch: int | None  # what a new plan would lower ubatch to
    grew: list[str]  # the devices whose total grew by more than the threshold


async def compare_engines(
    session: PlanningSession, saved: PlanDocument, threshold: Amount, *, other_backend: bool
) -> EngineComparison:
    """Measure the saved settings again. With `other_backend`, the same cards may have other names."""
    budget = session.budget(await session.survey(), LearnedLimits())
    if other_backend:
        saved = _with_our_device_names(saved, budget)
    settings = saved.settings
    _check_devices(session, settings.devices, budget)

    before = tuple(memory.usage for memory in saved.memory)
    after = await session.dry_run(settings)
    _check_model(saved, session.spec.id, after)
    buffers = []
    grew = []
    for device in dict.fromkeys(usage.device for usage in (*before, *after)):
        old, new = usage_on(before, device), usage_on(after, device)
        buffers += [BufferSizes(device, name, getattr(old, name), getattr(new, name)) for name in BUFFERS]
        if new.total - old.total > _allowed_growth(threshold, old.total):
            grew.append(device)

    largest = await largest_context(session, budget, settings)
    lower_ubatch = None
    if largest < settings.context:
        new_plan = await session.plan(session.spec.requested, budget, LearnedLimits())
        if new_plan.settings.ubatch < settings.ubatch:
            lower_ubatch = new_plan.settings.ubatch

    return EngineComparison(
        engine_before=saved.engine,
        engine=session.facts.engine,
        memory=buffers,
        largest_context=largest,
        lower_ubatch=lower_ubatch,
        grew=grew,
    )


def _check_model(saved: PlanDocument, model: str, memory: Memory) -> None:
    """A file may have been renamed, so its weights must differ too."""
    old, new = sum(row.weights for row in saved.memory), sum(usage.weights for usage in memory)
    if saved.model and saved.model != model and abs(new - old) > MOST_CHANGE_OF_WEIGHTS * old:
        raise CannotServeError(f"that plan is for {saved.model}; name that model, or save a plan for {model}")


def _allowed_growth(threshold: Amount, before: int) -> int:
    if threshold.share:
        return max(threshold.of(before), NOISE_BYTES)  # a share of a tiny total would trip on rounding
    return threshold.of(before)


def _with_our_device_names(saved: PlanDocument, budget: Budget) -> PlanDocument:
    """Pair another backend's names for the cards with ours in order, as Vulkan0 with CUDA0."""
    theirs = saved.settings.devices
    ours = tuple(device.name for device in budget.devices)
    if set(theirs) & set(ours) or len(theirs) != len(ours):
        return saved
    our_name = dict(zip(theirs, ours, strict=True))
    memory = [replace(row, device=our_name.get(row.device, row.device)) for row in saved.memory]
    return replace(saved, settings=replace(saved.settings, devices=ours), memory=memory)


def _check_devices(session: PlanningSession, devices: tuple[str, ...], budget: Budget) -> None:
    present = [device.name for device in budget.devices]
    for name in devices:
        if name not in present:
            raise CannotServeError(
                f"the saved plan uses {name}, but this engine sees {', '.join(present) or 'no GPU'}; "
                "compare on the same devices, or with the same --assume-gpu"
            )
    if unusable := session.stand_ins(devices):
        raise CannotServeError(f"{unusable[0]} is full or not named, so the engine cannot size the plan there; free it")
