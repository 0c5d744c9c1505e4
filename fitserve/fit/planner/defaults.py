"""Where planning starts: the wish with its automatic settings filled in, and then what ceilings leave of it."""

import re
from typing import Any

from msgspec.structs import replace

from fitserve.fit.budget import Budget
from fitserve.fit.ladder import MODEST_CONTEXT, ROOMY_CONTEXT
from fitserve.fit.learned_limits import Ceilings
from fitserve.fit.memory import ModelShape
from fitserve.fit.plan import NoFitError
from fitserve.fit.settings import RequestedSettings, Settings, is_quantized
from fitserve.fit.sizes import GiB

DEFAULT_SPECULATION = 63
DEFAULT_ROLLBACK, MOST_ROLLBACK = 3, 16
PIPELINE_BATCH = 2048  # several GPUs overlap their work only within one batch
FAILURE = "an earlier attempt failed"
BROKEN_HEAD = "the head cannot be used"


def longest_context(requested: RequestedSettings, shape: ModelShape) -> int:
    return int(shape.trained_context * (requested.rope_scale or 1))


def automatic_context(requested: RequestedSettings, shape: ModelShape, budget: Budget, settings: Settings) -> int:
    unified = {device.name for device in budget.devices if device.unified and not device.reserved}
    in_ram = settings.gpu_layers < shape.layers or bool(unified & set(settings.devices))
    most = longest_context(requested, shape)
    usual = MODEST_CONTEXT if shape.embedding else ROOMY_CONTEXT if in_ram and not budget.host_limited else most
    return min(most, max(usual, requested.min_context or 0))


def devices_to_use(requested: RequestedSettings, budget: Budget, *, remote: bool) -> tuple[str, ...]:
    known = [device.name for device in budget.devices]
    if requested.devices is not None:
        if unknown := [name for name in requested.devices if name not in known]:
            raise NoFitError(f"there is no device {unknown[0]!r}; --devices takes: {', '.join([*known, 'none'])}")
        return tuple(requested.devices)
    local = [device for device in budget.devices if not device.remote]
    # As llama.cpp does: an integrated GPU would only slow a discrete one down, and the output layer stays local.
    local = [device for device in local if not device.unified] or local
    return tuple(device.name for device in [*(each for each in budget.devices if remote and each.remote), *local])


def wanted_settings(
    requested: RequestedSettings, shape: ModelShape, budget: Budget, devices: tuple[str, ...]
) -> Settings:
    generates = not shape.embedding
    avoids_mmap = any(device.avoids_mmap for device in budget.devices if device.name in devices)
    automatic: dict[str, Any] = {  # any other setting is its row's default
        "context": 0,
        "ubatch": min(512, requested.batch or 512),
        "gpu_layers": shape.layers if devices else 0,
        "parallel": 4 if generates else 32,
        "speculation": usual_speculation(shape),
        "mtp": shape.has_head,
        "prompt_cache": _usual_prompt_cache(budget) if generates else 0,
        "load_mode": "none" if avoids_mmap else "mmap",
        "draft": shape.has_draft,
        "projector_on_gpu": shape.has_projector and bool(devices),
    }
    settings = replace(Settings(**automatic | requested.named), devices=devices)
    layers = shape.layers if settings.gpu_layers < 0 else min(settings.gpu_layers, shape.layers)
    experts = (
        min(max(settings.cpu_moe_layers, _layers_overridden(requested, shape)), shape.blocks) if shape.experts else 0
    )
    settings = replace(settings, gpu_layers=layers, cpu_moe_layers=experts)
    context = requested.context or automatic_context(requested, shape, budget, settings)
    if shape.embedding:
        context = min(context, requested.ubatch or context)
    wanted = with_derived(replace(settings, context=context), requested, shape)
    # Where these cannot be had, they are losses to report.
    mtp = wanted.mtp or bool(requested.mtp)
    return replace(wanted, gpu_layers=layers, moe_cache=settings.moe_cache, speculation=settings.speculation, mtp=mtp)


def allowed_settings(
    wanted: Settings, requested: RequestedSettings, shape: ModelShape, budget: Budget, ceilings: Ceilings
) -> tuple[Settings, dict[str, str]]:
    """What is left of `wanted` whatever the memory, and the reason for each difference."""
    settings, reasons = wanted, {}

    def force(setting: str, value: Any, reason: str) -> None:
        nonlocal settings
        if getattr(settings, setting) == value:
            return
        if requested.pins(setting):
            raise NoFitError(f"{setting} is pinned, but {reason}; drop --pin or --strict, or name another value")
        settings, reasons[setting] = replace(settings, **{setting: value}), reason

    most = longest_context(requested, shape)
    beyond = f"the model holds {most:,} tokens; more needs --rope-scaling and --rope-scale"
    if (requested.min_context or 0) > most:
        raise NoFitError(f"--min-context is {requested.min_context:,}, but {beyond}")
    force("context", min(settings.context, most), beyond)
    if ceilings.ubatch:
        capped = "context" if shape.embedding else "ubatch"
        force(capped, min(getattr(settings, capped), ceilings.ubatch), FAILURE)
    force("ubatch", max(settings.ubatch, shape.min_ubatch), "an image must fit in one ubatch")
    force("parallel", min(settings.parallel, ceilings.parallel or settings.parallel), FAILURE)
    if ceilings.speculation is not None:
        force("speculation", min(settings.speculation, ceilings.speculation), FAILURE)

    dropped = set(ceilings.dropped_devices)
    if ceilings.no_risky_options:
        dropped |= {device.name for device in budget.devices if device.remote}
        if not requested.pins("no_host"):
            force("no_host", False, FAILURE)
        if is_quantized(settings.kv_type) and not requested.pins("kv_type"):
            force("kv_type", "f16", FAILURE)
    force("devices", tuple(name for name in settings.devices if name not in dropped), FAILURE)
    if not settings.devices:
        force("gpu_layers", 0, FAILURE if wanted.devices else "the engine has no GPU to use")
    elif ceilings.no_partial_offload and settings.gpu_layers:
        force("gpu_layers", shape.layers, FAILURE)
        force("cpu_moe_layers", 0, FAILURE)
    if ceilings.projector_on_host or not settings.devices:
        force("projector_on_gpu", False, FAILURE)
    if not (settings.devices and shape.experts):
        force("moe_cache", 0, "an expert cache needs a GPU and a model with experts")
    if not usual_speculation(shape):
        force("speculation", 0, "this model's cache cannot be rolled back")
    elif shape.takes_rollback:
        force("speculation", min(settings.speculation, MOST_ROLLBACK), "each guess takes a copy of the model's state")
    if not settings.speculation:
        for guesser in ("draft", "mtp"):
            force(guesser, False, reasons.get("speculation", "speculation is off"))
    if not shape.has_head:
        force("mtp", False, "the model has no head, and none lies beside it; name one with --draft")
    elif shape.head_problem or ceilings.no_head:
        force("mtp", False, f"{BROKEN_HEAD}: {shape.head_problem}" if shape.head_problem else FAILURE)
    return with_derived(settings, requested, shape), reasons


def with_derived(settings: Settings, requested: RequestedSettings, shape: ModelShape) -> Settings:
    """Bring the settings that follow from others into line."""
    if not settings.devices:
        settings = replace(settings, gpu_layers=0, cpu_moe_layers=0, moe_cache=0, projector_on_gpu=False)
    if shape.embedding:
        return replace(settings, ubatch=settings.context, batch=settings.context)
    if shape.takes_rollback:  # the engine needs a ubatch longer than a token and its guesses
        depth = max(0, min(settings.speculation, settings.ubatch - 2, settings.context - 2))
        settings = replace(settings, speculation=depth, rollback=depth)
    settings = replace(settings, mtp=settings.mtp and settings.speculation > 0)
    batch = requested.batch or (PIPELINE_BATCH if len(settings.devices) > 1 else 0)
    if shape.sliding:  # the engine loses cells of a window between the ubatches of one batch
        batch = 0
    return replace(settings, batch=max(batch, settings.ubatch, settings.parallel))


def _layers_overridden(requested: RequestedSettings, shape: ModelShape) -> int:
    """As many layers' experts as the patterns match. Which layers they are makes no difference to memory or speed."""
    names = (f"blk.{block}.ffn_{part}_exps.weight" for block in range(shape.blocks) for part in ("up", "gate", "down"))
    patterns = requested.override_tensor or ()
    return -(-sum(any(re.search(each, name) for each in patterns) for name in names) // 3) if patterns else 0


def usual_speculation(shape: ModelShape) -> int:
    if shape.takes_rollback:
        return DEFAULT_ROLLBACK
    return 0 if shape.recurrent or shape.embedding else DEFAULT_SPECULATION


def _usual_prompt_cache(budget: Budget) -> int:
    """About a quarter of the host's budget; a power of two, so that it does not vary from start to start."""
    return min(4 * GiB, (1 << (budget.host // 4).bit_length()) // 2)
