"""Other plans near the chosen one."""

from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from fitserve.fit.budget import Budget
from fitserve.fit.lessons import Lessons
from fitserve.fit.plan import NoFitError, Plan
from fitserve.fit.reasons import losses, shown
from fitserve.fit.settings import CONTEXT_STEP, NAMEABLE, PINNABLE, Settings
from fitserve.fit.start import longest_context
from fitserve.fit.wish import Wish
from fitserve.supervisor.model_worker import ModelWorker

CACHE_TYPES = ("f16", "q8_0", "q4_0")
TRADED_UBATCHES = (512, 2048, 4096, 8192)
HELD = tuple(name for name in PINNABLE if name not in ("context", "devices", "draft", "prompt_cache"))


def wish_for(settings: Settings, **changes: Any) -> Wish:
    """Exactly these settings, but for the context and what `changes` names."""
    named = {name: getattr(settings, name) for name in NAMEABLE}
    held = replace(Wish(**named), pin=HELD, min_context=CONTEXT_STEP, prompt_cache=0)
    return replace(held, **changes)


async def largest_context(model: ModelWorker, budget: Budget, settings: Settings, **changes: Any) -> int:
    """0 if none fits."""
    wish = wish_for(settings, **changes)
    shape = model.shape
    wish = replace(wish, context=longest_context(wish, shape), ubatch=None if shape.embedding else wish.ubatch)
    with suppress(NoFitError):
        plan = await model.plan(wish, budget, Lessons())
        slower = plan.attention_on_cpu and plan.settings.kv_type != settings.kv_type
        if bool(plan.settings.devices) == bool(settings.devices) and not slower:
            return plan.settings.context
    return 0


async def alternatives(model: ModelWorker, plan: Plan) -> list[str]:
    wish, settings = model.spec.wish, plan.settings
    lines = []
    if not model.shape.embedding and not plan.pages_from_disk:
        contexts = [await largest_context(model, plan.budget, settings, kv_type=kind) for kind in CACHE_TYPES]
        found = (f"{kind} {f'{size:,}' if size else 'none'}" for kind, size in zip(CACHE_TYPES, contexts, strict=True))
        lines.append(f"largest context with this placement: {', '.join(found)}")
    if wish.context and settings.context < wish.context:
        try:
            kept = await model.plan(replace(wish, pin=(*wish.pin, "context")), plan.budget, Lessons())
            costs = losses(settings, kept.settings)
            lines.append(f"keeping context {wish.context:,} (--pin context) costs: {costs}")
        except NoFitError as error:
            lines.append(f"context {wish.context:,} cannot be kept: {error}")
    if settings.cpu_moe_layers and settings.devices:
        lines += await _expert_trade(model, plan)
    return lines


async def _expert_trade(model: ModelWorker, plan: Plan) -> list[str]:
    """With every expert on the host, what is left goes to a larger ubatch or to the expert cache."""
    blocks, trades = model.shape.blocks, []
    for ubatch in TRADED_UBATCHES:
        pin = ("context", "ubatch", "gpu_layers", "cpu_moe_layers", "kv_type")
        wish = wish_for(plan.settings, ubatch=ubatch, batch=None, cpu_moe_layers=blocks, moe_cache=None, pin=pin)
        with suppress(NoFitError):
            cache = (await model.plan(wish, plan.budget, Lessons())).settings.moe_cache
            trades.append(f"  --ubatch {ubatch} leaves an expert cache of {shown('moe_cache', cache)}")
    heading = f"with --cpu-moe-layers {blocks}, ubatch (faster prompts) trades against expert cache (faster answers):"
    return [heading, *trades] if trades else []
