"""Find the plans near a chosen one, and say in a line each what they would gain and cost."""

from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from fitserve.fit.budget import Budget
from fitserve.fit.ladder import longest_context
from fitserve.fit.learned_limits import LearnedLimits
from fitserve.fit.plan import NoFitError, Plan
from fitserve.fit.planner.reasons import differences, idle_under_split, losses, shown, transition
from fitserve.fit.planner.speed import rate, with_cost
from fitserve.fit.settings import CONTEXT_STEP, NAMEABLE, PINNABLE, RequestedSettings, Settings
from fitserve.planning.session import PlanningSession

CACHE_TYPES = ("f16", "q8_0", "q4_0")
TRADED_UBATCHES = (512, 2048, 4096, 8192)
PINNED = tuple(name for name in PINNABLE if name not in ("context", "devices", "draft", "prompt_cache"))


async def alternatives(session: PlanningSession, plan: Plan) -> list[str]:
    if session.shape.embedding or plan.pages_from_disk:
        return await _cost_of_named_context(session, plan)
    lines = [await _context_by_cache_type(session, plan)]
    lines += await _cost_of_named_context(session, plan)
    lines += await _cost_of_named_split(session, plan)
    lines += await _other_preferences(session, plan)
    if plan.settings.cpu_moe_layers and plan.settings.devices:
        lines += await _ubatch_against_expert_cache(session, plan)
    return lines


async def largest_context(session: PlanningSession, budget: Budget, settings: Settings, **changes: Any) -> int:
    """Find the largest context that fits with these settings, after `changes`. It is 0 if none fits."""
    requested = _request_exactly(session, settings, **changes)
    requested = replace(requested, context=longest_context(requested, session.shape))
    if session.shape.embedding:
        requested = replace(requested, ubatch=None)  # it follows the context
    try:
        plan = await session.plan(requested, budget, LearnedLimits())
    except NoFitError:
        return 0
    left_the_gpus = bool(plan.settings.devices) != bool(settings.devices)
    moved_attention = plan.attention_on_cpu and plan.settings.kv_type != settings.kv_type
    return 0 if left_the_gpus or moved_attention else plan.settings.context


def _request_exactly(session: PlanningSession, settings: Settings, **changes: Any) -> RequestedSettings:
    """Ask for these very settings, after `changes`, and let only the context give way."""
    named = {name: getattr(settings, name) for name in NAMEABLE}
    pinned = replace(RequestedSettings(**named), pin=PINNED, min_context=CONTEXT_STEP, prompt_cache=0)
    if session.spec.requested.tensor_split:  # otherwise layers may move between the GPUs
        pinned = replace(pinned, tensor_split=settings.layer_split)
    return replace(pinned, **changes)


async def _context_by_cache_type(session: PlanningSession, plan: Plan) -> str:
    speedometer = await session.speedometer(plan)
    contexts = []
    rates = []
    for kv_type in CACHE_TYPES:
        context = await largest_context(session, plan.budget, plan.settings, kv_type=kv_type)
        contexts.append(f"{kv_type} {context:,}" if context else f"{kv_type} none")
        if context and (speed := speedometer.of(replace(plan.settings, kv_type=kv_type, context=context))):
            rates.append(rate(speed.full_context))
    cost = f"{', '.join(rates)} tokens a second when full" if rates else ""
    return with_cost(f"largest context with this placement: {', '.join(contexts)}", cost)


async def _cost_of_named_context(session: PlanningSession, plan: Plan) -> list[str]:
    requested = session.spec.requested
    if not requested.context or plan.settings.context >= requested.context:
        return []
    if requested.context > longest_context(requested, session.shape):  # no memory would help, as the plan has said
        return []
    try:
        kept = await session.plan(replace(requested, pin=(*requested.pin, "context")), plan.budget, LearnedLimits())
    except NoFitError as error:
        return [f"context {requested.context:,} cannot be kept: {error}"]
    line = f"keeping context {requested.context:,} (--pin context) costs: {losses(plan.settings, kept.settings)}"
    return [await _with_change_of_speed(session, line, plan, kept)]


async def _cost_of_named_split(session: PlanningSession, plan: Plan) -> list[str]:
    requested = session.spec.requested
    if not plan.changes or not idle_under_split(requested, plan.settings, plan.memory, plan.budget):
        return []
    other = await session.plan(replace(requested, tensor_split=None), plan.budget, LearnedLimits())
    return [await _what_it_gives(session, "without --tensor-split", plan, other)]


async def _other_preferences(session: PlanningSession, plan: Plan) -> list[str]:
    requested = session.spec.requested
    lines = []
    for goal in (None, "speed", "context"):
        if goal == requested.prefer:
            continue
        other = await session.plan(replace(requested, prefer=goal), plan.budget, LearnedLimits())
        lines.append(await _what_it_gives(session, f"--prefer {goal}" if goal else "without --prefer", plan, other))
    return lines


async def _what_it_gives(session: PlanningSession, flag: str, plan: Plan, other: Plan) -> str:
    changes = ", ".join(transition(*difference) for difference in differences(plan.settings, other.settings))
    return await _with_change_of_speed(session, f"{flag} gives {changes or 'the same'}", plan, other)


async def _with_change_of_speed(session: PlanningSession, line: str, plan: Plan, other: Plan) -> str:
    if other.pages_from_disk:
        return line
    speedometer = await session.speedometer(other)
    return with_cost(line, speedometer.cost_between(plan.settings, other.settings))


async def _ubatch_against_expert_cache(session: PlanningSession, plan: Plan) -> list[str]:
    """With every expert on the host, the GPU's spare memory goes either to a larger ubatch or to the expert cache."""
    blocks = session.shape.blocks
    pin = ("context", "ubatch", "gpu_layers", "cpu_moe_layers", "kv_type")
    lines = []
    for ubatch in TRADED_UBATCHES:
        requested = _request_exactly(
            session, plan.settings, ubatch=ubatch, batch=None, cpu_moe_layers=blocks, moe_cache=None, pin=pin
        )
        with suppress(NoFitError):
            other = await session.plan(requested, plan.budget, LearnedLimits())
            speedometer = await session.speedometer(other)
            speed = speedometer.of(other.settings)
            line = f"  --ubatch {ubatch} leaves an expert cache of {shown('moe_cache', other.settings.moe_cache)}"
            cost = f"{rate(speed.generation)} tokens a second if it never hits" if speed else ""
            lines.append(with_cost(line, cost))
    heading = f"with --cpu-moe-layers {blocks}, ubatch (faster prompts) trades against expert cache (faster answers):"
    return [heading, *lines] if lines else []
