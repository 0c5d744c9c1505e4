"""Other plans near the chosen one."""

from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from fitserve.fit.budget import Budget
from fitserve.fit.learned_limits import LearnedLimits
from fitserve.fit.plan import NoFitError, Plan
from fitserve.fit.planner.defaults import longest_context
from fitserve.fit.planner.reasons import differences, losses, shown, transition
from fitserve.fit.planner.speed import rate, with_cost
from fitserve.fit.settings import CONTEXT_STEP, NAMEABLE, PINNABLE, RequestedSettings, Settings
from fitserve.planning.session import PlanningSession

CACHE_TYPES = ("f16", "q8_0", "q4_0")
TRADED_UBATCHES = (512, 2048, 4096, 8192)
HELD = tuple(name for name in PINNABLE if name not in ("context", "devices", "draft", "prompt_cache"))


def wish_for(settings: Settings, **changes: Any) -> RequestedSettings:
    """Exactly these settings, but for the context and what `changes` names."""
    named = {name: getattr(settings, name) for name in NAMEABLE}
    held = replace(RequestedSettings(**named), pin=HELD, min_context=CONTEXT_STEP, prompt_cache=0)
    return replace(held, **changes)


async def largest_context(model: PlanningSession, budget: Budget, settings: Settings, **changes: Any) -> int:
    """0 if none fits."""
    requested = wish_for(settings, **changes)
    shape = model.shape
    requested = replace(
        requested, context=longest_context(requested, shape), ubatch=None if shape.embedding else requested.ubatch
    )
    with suppress(NoFitError):
        plan = await model.plan(requested, budget, LearnedLimits())
        slower = plan.attention_on_cpu and plan.settings.kv_type != settings.kv_type
        if bool(plan.settings.devices) == bool(settings.devices) and not slower:
            return plan.settings.context
    return 0


async def alternatives(model: PlanningSession, plan: Plan) -> list[str]:
    requested, settings, meter = model.spec.requested, plan.settings, await model.speedometer(plan)
    if model.shape.embedding or plan.pages_from_disk:
        return await _kept_context(model, plan)
    contexts = {kind: await largest_context(model, plan.budget, settings, kv_type=kind) for kind in CACHE_TYPES}
    found = ", ".join(f"{kind} {f'{size:,}' if size else 'none'}" for kind, size in contexts.items())
    speeds = [meter.of(replace(settings, kv_type=kind, context=size)) for kind, size in contexts.items() if size]
    when_full = ", ".join(rate(each.full_context) for each in speeds if each)
    lines = [
        with_cost(
            f"largest context with this placement: {found}", when_full and f"{when_full} tokens a second when full"
        )
    ]
    lines += await _kept_context(model, plan)
    for goal in (each for each in (None, "speed", "context") if each != requested.prefer):
        other = await model.plan(replace(requested, prefer=goal), plan.budget, LearnedLimits())
        changes = ", ".join(transition(*each) for each in differences(settings, other.settings))
        line = f"{f'--prefer {goal}' if goal else 'without --prefer'} gives {changes or 'the same'}"
        lines.append(await _with_cost(model, line, plan, other))
    if settings.cpu_moe_layers and settings.devices:
        lines += await _expert_trade(model, plan)
    return lines


async def _kept_context(model: PlanningSession, plan: Plan) -> list[str]:
    requested = model.spec.requested
    if not requested.context or plan.settings.context >= requested.context:
        return []
    try:
        kept = await model.plan(replace(requested, pin=(*requested.pin, "context")), plan.budget, LearnedLimits())
    except NoFitError as error:
        return [f"context {requested.context:,} cannot be kept: {error}"]
    line = f"keeping context {requested.context:,} (--pin context) costs: {losses(plan.settings, kept.settings)}"
    return [await _with_cost(model, line, plan, kept)]


async def _with_cost(model: PlanningSession, line: str, plan: Plan, other: Plan) -> str:
    meter = await model.speedometer(other)
    return with_cost(line, "" if other.pages_from_disk else meter.cost_between(plan.settings, other.settings))


async def _expert_trade(model: PlanningSession, plan: Plan) -> list[str]:
    """With every expert on the host, what is left goes to a larger ubatch or to the expert cache."""
    blocks, trades = model.shape.blocks, []
    for ubatch in TRADED_UBATCHES:
        pin = ("context", "ubatch", "gpu_layers", "cpu_moe_layers", "kv_type")
        requested = wish_for(plan.settings, ubatch=ubatch, batch=None, cpu_moe_layers=blocks, moe_cache=None, pin=pin)
        with suppress(NoFitError):
            other = await model.plan(requested, plan.budget, LearnedLimits())
            line = f"  --ubatch {ubatch} leaves an expert cache of {shown('moe_cache', other.settings.moe_cache)}"
            speed = (await model.speedometer(other)).of(other.settings)
            trades.append(
                with_cost(line, f"{rate(speed.generation)} tokens a second if it never hits" if speed else "")
            )
    heading = f"with --cpu-moe-layers {blocks}, ubatch (faster prompts) trades against expert cache (faster answers):"
    return [heading, *trades] if trades else []
