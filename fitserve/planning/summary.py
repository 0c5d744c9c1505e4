"""The sentence with which `plan` answers: whether the model fits, what the user gets, and what would be better."""

from collections.abc import Sequence

from fitserve.fit.ladder import MODEST_CONTEXT
from fitserve.fit.memory import HOST, ModelShape, usage_on
from fitserve.fit.plan import Plan
from fitserve.fit.planner.reasons import idle_under_split
from fitserve.fit.planner.speed import Speed, rate
from fitserve.fit.settings import RequestedSettings
from fitserve.fit.sizes import GiB

SMALLER_FILE = "a smaller model or quantization"


def summary(model: str, requested: RequestedSettings, plan: Plan, shape: ModelShape, speed: Speed | None) -> str:
    if plan.pages_from_disk:
        return f"{model} does not fit in memory, so it would be read from disk, very slowly; take {SMALLER_FILE}."
    sentence = f"{model} {_where_it_runs(plan, shape)}, and {_what_it_gives(plan, shape, speed)}"
    if advice := _advice(requested, plan, shape):
        sentence += f"; {advice}"
    return f"{sentence}."


def _where_it_runs(plan: Plan, shape: ModelShape) -> str:
    settings = plan.settings
    gpus = "the GPU" if len(settings.devices) < 2 else f"{len(settings.devices)} GPUs"
    if settings.all_on_gpus(shape.layers):
        return f"fits on {gpus}"
    if not settings.gpu_layers:
        return "has no room on the GPU, so it runs on the CPU" if _was_spilled(plan, shape) else "runs on the CPU"
    if _was_spilled(plan, shape):
        return f"does not fit on {gpus} alone, so part of it runs on the CPU"
    return f"runs partly on {gpus} and partly on the CPU"


def _what_it_gives(plan: Plan, shape: ModelShape, speed: Speed | None) -> str:
    length = f"up to {plan.settings.context:,} tokens"
    if plan.promised_context > plan.settings.context:
        length += f", and more slowly up to {plan.promised_context:,}"
    if shape.embedding:
        return f"takes inputs of {length}"
    if not speed or speed.disturbed:
        return f"holds conversations of {length}"
    return f"answers at about {rate(speed.generation)} tokens a second in conversations of {length}"


def _advice(requested: RequestedSettings, plan: Plan, shape: ModelShape) -> str:
    if not _was_spilled(plan, shape):
        return ""
    if idle_under_split(requested, plan.settings, plan.memory, plan.budget):
        return "for more speed, leave out --tensor-split"
    if plan.budget.binding_limit(plan.wanted.devices) == "max_vram":
        return "for more speed, raise --max-vram"
    if not any(device.bytes for device in plan.budget.devices):
        return "for more speed, free the GPU's memory"
    weights_on_gpus = sum(usage.weights for usage in plan.memory if usage.device != HOST)
    weights_that_fit = weights_on_gpus - usage_on(plan.memory, HOST).cache
    advice = f"for more speed, take {SMALLER_FILE}"
    if weights_that_fit >= GiB:
        advice += f" (a file of under {weights_that_fit / 1e9:.1f} GB)"
    if plan.settings.context >= 2 * MODEST_CONTEXT:
        advice += f", or a shorter context (-c {MODEST_CONTEXT})"
    return advice


def _was_spilled(plan: Plan, shape: ModelShape) -> bool:
    """Whether weights are on the host for lack of memory, and not because the user put them there."""
    return plan.wanted.all_on_gpus(shape.layers) and not plan.settings.all_on_gpus(shape.layers)


def summary_of_several(
    models: Sequence[str], *, fit_together: bool, on_demand: Sequence[str], context_that_fits: int | None
) -> str:
    """`context_that_fits` is a shorter one with which they would fit together."""
    names = _listed(models)
    if fit_together:
        return f"{names} fit in memory together."
    if context_that_fits:
        sentence = f"{names} fit in memory together only with a shorter context (-c {context_that_fits})"
    elif on_demand:
        sentence = f"{names} do not fit in memory together"
    else:
        sentence = f"{names} fit in memory together only with lower settings than each would get alone"
    if on_demand:
        loads = "loads" if len(on_demand) == 1 else "load"
        sentence += f"; as it is, {_listed(on_demand)} {loads} on demand, at the cost of what is loaded then"
    return f"{sentence}." if context_that_fits else f"{sentence}; to make them fit, take {SMALLER_FILE}."


def _listed(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]
