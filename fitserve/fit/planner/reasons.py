"""Put a plan's losses, and a failure, into words."""

import re
from collections.abc import Collection, Mapping

from fitserve.fit.attempt import Change, Value
from fitserve.fit.budget import Budget
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.memory import HOST, ModelShape
from fitserve.fit.planner.estimates import GPUS, Estimate
from fitserve.fit.settings import REPORTED, ROWS, SHORT_OF_RAM, RequestedSettings, Settings, Unit, is_lower
from fitserve.fit.sizes import mib

BUILD_FOLDER = re.compile(r"(?<!\S)/\S*/(?=[\w-]+\.\w+:\d+:)")  # an abort names its source file in full


def in_words(failure: Failure) -> str:
    where = f" on {failure.device}" if failure.device else ""
    if what := failure.cause.row.buffer:
        return f"could not allocate {f'{mib(failure.bytes)} for ' if failure.bytes else ''}{what}{where}"
    if failure.cause is Cause.RUNTIME_OOM:
        return f"ran out of memory{where} while computing"
    if failure.cause is Cause.GUESSES:
        return f"ran out of memory{where} in a step with many guessed tokens"
    return " ".join(BUILD_FOLDER.sub("", failure.words).split())


def changes_between(
    wanted: Settings,
    chosen: Settings,
    requested: RequestedSettings,
    shape: ModelShape,
    budget: Budget,
    reasons: Mapping[str, str],
) -> tuple[Change, ...]:
    spilled = chosen.gpu_layers < wanted.gpu_layers or chosen.cpu_moe_layers > wanted.cpu_moe_layers
    if spilled:
        for_memory = "to move as little of the model to the host as will do"
    elif chosen.all_on_gpus(shape.layers):
        for_memory = "to keep the whole model on the GPU"
    else:
        for_memory = "to keep the model where it was put" if chosen.devices else "to fit in RAM"
    if limit := budget.binding_limit(wanted.devices):
        for_memory = f"to stay within {limit}"

    def reason(setting: str) -> str:
        if setting in reasons:
            return reasons[setting]
        if ROWS[setting].lowered_because == SHORT_OF_RAM:
            return "to stay within max_ram" if HOST in budget.capped else SHORT_OF_RAM
        if ROWS[setting].lowered_because:
            return for_memory if limit else ROWS[setting].lowered_because
        if setting == "context" and requested.context and chosen.devices:
            return f"{for_memory}; --pin context or --min-context moves layers instead"
        return for_memory

    return tuple(
        Change(setting, before, after, reason(setting))
        for setting in REPORTED
        if (before := getattr(wanted, setting)) != (after := getattr(chosen, setting))
        and (setting in reasons or is_lower(setting, after, before))
    )


def shown(setting: str, value: Value) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, int):
        return mib(value) if ROWS[setting].unit is Unit.BYTES else f"{value:,}"
    return ",".join(value) or "none" if isinstance(value, tuple) else str(value)


def transition(setting: str, before: Value, after: Value) -> str:
    return f"{setting} {shown(setting, before)} -> {shown(setting, after)}"


def differences(before: Settings, after: Settings, lowered: Collection[str] = ()) -> list[tuple[str, Value, Value]]:
    """The prompt cache follows free RAM, so its growth is no news, unless it is among those that were `lowered`."""
    pairs = ((name, getattr(before, name), getattr(after, name)) for name in REPORTED)
    changed = ((name, old, new) for name, old, new in pairs if old != new)
    return [(name, old, new) for name, old, new in changed if name != "prompt_cache" or new < old or name in lowered]


def losses(before: Settings, after: Settings) -> str:
    return ", ".join(
        transition(name, old, new) for name, old, new in differences(before, after) if is_lower(name, new, old)
    )


def shortage(least: Estimate, requested: RequestedSettings, budget: Budget) -> str:
    """What even the smallest allowed settings lack, and what would help."""
    rooms = least.device_room | {limit: left for limit, left in least.room.items() if limit != GPUS}
    lacks = []
    for limit, left in rooms.items():
        if left < 0 and (limit == HOST or limit in least.device_room):
            where = "of RAM" if limit == HOST else f"on {limit}"
            lacks.append(f"{mib(-left)} more {where} (the budget is {mib(budget.of(limit))})")
        elif left < 0:
            lacks.append(f"{mib(-left)} more than {limit} that the backend allows")
    pinned = [setting for setting in REPORTED if requested.pins(setting) and setting != "draft"]
    helps = [
        *([f"unpin {', '.join(pinned)} (--pin, --strict)"] if pinned else []),
        *([] if requested.pins("context") else ["lower --min-context"]),
        "free some memory",
        "raise --max-vram, --max-ram or the container's limit if one is set",
        "lower --margin",
        "or use a smaller model or quantization",
    ]
    settings = least.settings
    return (
        f"nothing fits: even context {settings.context:,}, ubatch {settings.ubatch:,} and {settings.gpu_layers} GPU "
        f"layers need {' and '.join(lacks)}. What would help: {'; '.join(helps)}"
    )
