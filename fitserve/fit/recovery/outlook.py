"""Tell the user of a degraded model what fitserve will do next, and what they can do."""

from collections.abc import Sequence

from fitserve.fit.attempt import Fallback
from fitserve.fit.learned_limits import Ceilings, LearnedLimits
from fitserve.fit.memory import HOST, ModelShape
from fitserve.fit.plan import Plan
from fitserve.fit.planner.defaults import allowed_settings
from fitserve.fit.planner.reasons import idle_under_split
from fitserve.fit.recovery.fallbacks import named_losses
from fitserve.fit.settings import ROWS, SHORT_OF_RAM, RequestedSettings, is_lower
from fitserve.fit.sizes import mib


def outlook(
    plan: Plan,
    requested: RequestedSettings,
    shape: ModelShape,
    learned: LearnedLimits,
    fallbacks: Sequence[Fallback],
    comeback_seconds: float | None,
) -> tuple[str, str]:
    """What happens next, and what would help. `fallbacks` are those that failures caused and nothing has undone."""

    def comes_back(when: str) -> str:
        if comeback_seconds is None:
            return "It keeps these settings until it is loaded again, since --no-comeback is set."
        return f"It looks for better settings after {comeback_seconds:g} s of idling, and returns to them {when}."

    if fallbacks and learned.with_withheld({}).is_restrictive:
        lacked_memory = all(fallback.cause.row.out_of_memory for fallback in fallbacks)
        remedy = "Free some memory" if lacked_memory else "Run `fitserve explain` on the log for what to mend"
        return comes_back("if a new try succeeds"), f"{remedy}; `fitserve history --forget MODEL` then tries at once."

    if fallbacks and (withheld := learned.corrections.withheld):
        amounts = " and ".join(f"{mib(size)} of {name}" for name, size in withheld.items())
        remedy = f"Look for another program or container that holds {amounts}, which seemed free."
        return comes_back("once that memory can be had"), remedy

    short = _lowered_for_memory(plan, requested, shape)
    if not (short or fallbacks or plan.pages_from_disk):
        remedy = "Correct the setting as its reason says, or leave it out."
        return "It keeps these settings, since more memory would not change them.", remedy
    if idle_under_split(requested, plan.settings, plan.memory, plan.budget):
        return comes_back("once the full GPU has room"), "Leave out --tensor-split, so that every GPU can be filled."

    lacks_only_ram = short and all(ROWS[setting].lowered_because == SHORT_OF_RAM for setting in short)
    if plan.pages_from_disk or lacks_only_ram or not plan.wanted.devices:
        memory, flag = "RAM", "--max-ram"
        is_limited = HOST in plan.budget.capped
    else:
        memory, flag = "GPU memory", "--max-vram"
        is_limited = plan.budget.binding_limit(plan.wanted.devices) is not None
    if is_limited:
        return f"It keeps these settings while {flag} holds.", f"Raise that with `fitserve limit {flag} SIZE`."
    remedy = f"Free some {memory}, or take a smaller model or quantization; `fitserve plan` shows what fits."
    return comes_back(f"once more {memory} is free"), remedy


def growth_outlook(plan: Plan) -> tuple[str, ...]:
    """A sentence, if the context can grow."""
    allocated, promised = plan.settings.context, plan.promised_context
    if promised == allocated:
        return ()
    return (f"Past {allocated:,} tokens the context grows on demand, up to {promised:,}, and answers may get slower.",)


def _lowered_for_memory(plan: Plan, requested: RequestedSettings, shape: ModelShape) -> list[str]:
    """The named settings that are lower than the model itself allows."""
    allowed, _ = allowed_settings(plan.wanted, requested, shape, plan.budget, Ceilings())
    losses = named_losses(plan, requested, 0)
    return [loss.setting for loss in losses if is_lower(loss.setting, loss.after, getattr(allowed, loss.setting))]
