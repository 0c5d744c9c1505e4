"""Put into words what a plan gave up, why nothing fits, and what failed."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from fitserve.fit.attempt import Change, Value
from fitserve.fit.budget import Budget
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.ladder import longest_context
from fitserve.fit.memory import HOST, Memory, ModelShape, usage_on
from fitserve.fit.planner.estimates import GPUS, Estimate
from fitserve.fit.settings import REPORTED, ROWS, SHORT_OF_RAM, RequestedSettings, Settings, Unit, is_lower
from fitserve.fit.sizes import GiB, mib

BUILD_FOLDER = re.compile(r"(?<!\S)/\S*/(?=[\w-]+\.\w+:\d+:)")  # an abort names its source file in full
NOTABLY_IDLE = GiB
BEFORE_ADVICE = ". What would help: "


class Reason(NamedTuple):
    """Why a rule, and not a lack of memory, changed a setting."""

    words: str
    cause: Cause | None = None  # set if the change counts as a fallback even where the setting is automatic


def changes_between(
    wanted: Settings,
    estimate: Estimate,
    requested: RequestedSettings,
    shape: ModelShape,
    budget: Budget,
    reasons: Mapping[str, Reason],
) -> tuple[Change, ...]:
    """List what the plan lowered or a rule changed. A setting without an entry in `reasons` gave way to memory."""
    chosen = estimate.settings
    idle = idle_under_split(requested, chosen, estimate.memory, budget)
    limit = budget.binding_limit(wanted.devices)
    aim = f"to stay within {limit}" if limit else _aim_of_saving(wanted, chosen, shape)

    def for_memory(setting: str) -> str:
        usual_reason = ROWS[setting].lowered_because
        if usual_reason == SHORT_OF_RAM:
            return "to stay within max_ram" if HOST in budget.capped else SHORT_OF_RAM
        if idle:
            return f"the named split (--tensor-split) fills one GPU and leaves {idle}"
        if usual_reason and not limit:
            return usual_reason
        longest = longest_context(requested, shape)
        if setting == "context" and (requested.context or 0) > longest:
            return f"{aim}; the model holds {longest:,} tokens at most"
        if setting == "context" and requested.context and chosen.devices:
            return f"{aim}; --pin context allocates it all at once"
        return aim

    changes = []
    for setting in REPORTED:
        before, after = getattr(wanted, setting), getattr(chosen, setting)
        if before == after:
            continue
        if setting in reasons:
            changes.append(Change(setting, before, after, reasons[setting].words))
        elif is_lower(setting, after, before):
            changes.append(Change(setting, before, after, for_memory(setting)))
    return tuple(changes)


def idle_under_split(requested: RequestedSettings, settings: Settings, memory: Memory, budget: Budget) -> str:
    """The memory that a named split wastes, as in `4,096 MiB of GPU0 unused`. It is empty if that is little."""
    if not requested.tensor_split or len(settings.devices) < 2:
        return ""
    room = {name: budget.of(name) - usage_on(memory, name).footprint for name in settings.devices}
    emptiest = max(room, key=room.__getitem__)
    if room[emptiest] - min(room.values()) < NOTABLY_IDLE:
        return ""
    return f"{mib(room[emptiest])} of {emptiest} unused"


def _aim_of_saving(wanted: Settings, chosen: Settings, shape: ModelShape) -> str:
    placing = ("gpu_layers", "cpu_moe_layers", "cpu_ffn_layers")
    if any(is_lower(setting, getattr(chosen, setting), getattr(wanted, setting)) for setting in placing):
        return "to move as little of the model to the host as will do"
    if chosen.all_on_gpus(shape.layers):
        return "to keep the whole model on the GPU"
    if chosen.devices:
        return "to keep the model where it was put"
    return "to fit in RAM"


def shortage(lowest: Estimate, requested: RequestedSettings, budget: Budget) -> str:
    """Say what even the lowest allowed settings lack, and what would help."""
    missing = []
    for device, left in lowest.device_room.items():
        if left < 0:
            missing.append(f"{mib(-left)} more on {device} (the budget is {mib(budget.of(device))})")
    for limit, left in lowest.room.items():
        if left >= 0 or limit == GPUS:
            continue
        if limit == HOST:
            missing.append(f"{mib(-left)} more of RAM (the budget is {mib(budget.host)})")
        else:
            missing.append(f"{mib(-left)} more than {limit} that the backend allows")

    advice = []
    if pinned := [setting for setting in REPORTED if requested.pins(setting) and setting != "draft"]:
        advice.append(f"unpin {', '.join(pinned)} (--pin, --strict)")
    if idle_under_split(requested, lowest.settings, lowest.memory, budget):
        advice.append("leave out --tensor-split")
    if not requested.pins("context"):
        advice.append("lower --min-context")
    advice += [
        "free some memory",
        "raise --max-vram, --max-ram or the container's limit if one is set",
        "lower --margin",
        "or use a smaller model or quantization",
    ]
    settings = lowest.settings
    return (
        f"nothing fits: even context {settings.context:,}, ubatch {settings.ubatch:,} and {settings.gpu_layers} GPU "
        f"layers need {' and '.join(missing)}{BEFORE_ADVICE}{'; '.join(advice)}"
    )


def in_words(failure: Failure) -> str:
    """A failure in one line: ours for a lack of memory, and else the engine's."""
    where = f" on {failure.device}" if failure.device else ""
    if buffer := failure.cause.row.buffer:
        size = f"{mib(failure.bytes)} for " if failure.bytes else ""
        return f"could not allocate {size}{buffer}{where}"
    if failure.cause is Cause.RUNTIME_OOM:
        return f"ran out of memory{where} while computing"
    if failure.cause is Cause.GUESSES:
        return f"ran out of memory{where} in a step with many draft tokens"
    return " ".join(BUILD_FOLDER.sub("", failure.words).split())


def differences(before: Settings, after: Settings, lowered: Collection[str] = ()) -> list[tuple[str, Value, Value]]:
    """Each setting that differs, with its old and its new value.

    The prompt cache follows free RAM, so its growth is left out, unless a failure had `lowered` it.
    """
    found: list[tuple[str, Value, Value]] = []
    for setting in REPORTED:
        old, new = getattr(before, setting), getattr(after, setting)
        only_follows_ram = setting == "prompt_cache" and new > old and setting not in lowered
        if old != new and not only_follows_ram:
            found.append((setting, old, new))
    return found


def losses(before: Settings, after: Settings) -> str:
    """The transitions of the settings that became lower."""
    return ", ".join(
        transition(setting, old, new) for setting, old, new in differences(before, after) if is_lower(setting, new, old)
    )


def transition(setting: str, before: Value, after: Value) -> str:
    """As in `context 65,536 -> 4,096`."""
    return f"{setting} {shown(setting, before)} -> {shown(setting, after)}"


def shown(setting: str, value: Value) -> str:
    """A setting's value as people read it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, int):
        return mib(value) if ROWS[setting].unit is Unit.BYTES else f"{value:,}"
    if isinstance(value, tuple):
        return ",".join(value) or "none"
    return str(value)
