"""Where planning starts: the requested settings with the automatic ones filled in, less what is ruled out."""

import math
import re
from typing import Any

from msgspec.structs import replace

from fitserve.fit.budget import Budget
from fitserve.fit.causes import Cause
from fitserve.fit.ladder import MODEST_CONTEXT, ROOMY_CONTEXT, longest_context
from fitserve.fit.learned_limits import Ceilings
from fitserve.fit.memory import ModelShape
from fitserve.fit.plan import NoFitError
from fitserve.fit.planner.reasons import Reason
from fitserve.fit.settings import RequestedSettings, Settings, is_quantized
from fitserve.fit.sizes import GiB

DEFAULT_UBATCH = 512
DEFAULT_SPECULATION = 63
# On a recurrent model each draft token takes a copy of the state, to roll back to.
DEFAULT_ROLLBACK = 3
MOST_ROLLBACK = 16
PIPELINE_BATCH = 2048  # several GPUs overlap their work only within one batch
EXPERT_TENSORS = ("up", "gate", "down")

EARLIER_FAILURE = "an earlier attempt failed"
UBATCH_OVER_CONTEXT = "a ubatch cannot be longer than the context"

# What is wanted


def wanted_settings(
    requested: RequestedSettings, shape: ModelShape, budget: Budget, devices: tuple[str, ...]
) -> Settings:
    """The settings that a machine with no lack of memory would get. A plan's changes are counted from these."""
    avoids_mmap = any(device.avoids_mmap for device in budget.devices if device.name in devices)
    automatic: dict[str, Any] = {  # any other setting has the default of its field
        "context": 0,  # it depends on the others, and is set below
        "ubatch": min(DEFAULT_UBATCH, requested.batch or DEFAULT_UBATCH),
        "gpu_layers": shape.layers if devices else 0,
        "parallel": 32 if shape.embedding else 4,
        "speculation": usual_speculation(shape),
        "mtp": shape.has_head,
        "prompt_cache": 0 if shape.embedding else _usual_prompt_cache(budget),
        "load_mode": "none" if avoids_mmap else "mmap",
        "pipeline": not requested.override_tensor or bool(_expert_layers_on_host(requested, shape)),
        "draft": shape.has_draft,
        "projector_on_gpu": shape.has_projector and bool(devices),
    }
    settings = Settings(**automatic | requested.named)
    settings = replace(
        settings,
        devices=devices,
        gpu_layers=shape.layers if settings.gpu_layers < 0 else min(settings.gpu_layers, shape.layers),
        cpu_moe_layers=_expert_layers_on_host(requested, shape),
        cpu_ffn_layers=min(settings.cpu_ffn_layers, _blocks_with_ffn(shape)),
    )
    context = requested.context or automatic_context(requested, shape, budget, settings)
    if shape.embedding and requested.ubatch:  # it takes an input in one ubatch
        context = min(context, requested.ubatch)
    derived = with_derived(replace(settings, context=context), requested, shape)
    # These stay as they were asked for, so that a plan that cannot have them reports the loss.
    return replace(
        derived,
        gpu_layers=settings.gpu_layers,
        moe_cache=settings.moe_cache,
        speculation=settings.speculation,
        mtp=derived.mtp or bool(requested.mtp),
    )


def devices_to_use(requested: RequestedSettings, budget: Budget, *, remote: bool) -> tuple[str, ...]:
    """The named devices, or else this machine's GPUs and, with `remote`, those of its nodes."""
    if requested.devices is not None:
        known = [device.name for device in budget.devices]
        for name in requested.devices:
            if name not in known:
                raise NoFitError(f"there is no device {name!r}; --devices takes: {', '.join([*known, 'none'])}")
        return tuple(requested.devices)
    on_nodes = [device for device in budget.devices if device.remote] if remote else []
    local = [device for device in budget.devices if not device.remote]
    discrete = [device for device in local if not device.unified]
    # As in llama.cpp: an integrated GPU would only slow a discrete one down, and the output layer stays local.
    return tuple(device.name for device in on_nodes + (discrete or local))


def automatic_context(requested: RequestedSettings, shape: ModelShape, budget: Budget, settings: Settings) -> int:
    """The longest context, but less where the cache would take RAM that other programs may need."""
    longest = longest_context(requested, shape)
    gpu_shares_ram = any(
        device.unified and not device.reserved for device in budget.devices if device.name in settings.devices
    )
    cache_is_in_ram = settings.gpu_layers < shape.layers or gpu_shares_ram
    if shape.embedding:
        usual = MODEST_CONTEXT
    elif cache_is_in_ram and not budget.host_limited:
        usual = ROOMY_CONTEXT
    else:
        usual = longest
    pinned_ubatch = requested.ubatch if requested.pins("ubatch") else None
    return min(longest, max(usual, requested.min_context or 0, pinned_ubatch or 0))


def usual_speculation(shape: ModelShape) -> int:
    """How many draft tokens a step may verify. 0 where the model cannot take a wrong one back."""
    if shape.takes_rollback:
        return DEFAULT_ROLLBACK
    if shape.recurrent or shape.embedding:
        return 0
    return DEFAULT_SPECULATION


def _usual_prompt_cache(budget: Budget) -> int:
    """About a quarter of the host's budget, rounded down to a power of two so that every start gets the same."""
    quarter = budget.host // 4
    power_of_two = (1 << quarter.bit_length()) // 2
    return min(4 * GiB, power_of_two)


def _expert_layers_on_host(requested: RequestedSettings, shape: ModelShape) -> int:
    """Count what --override-tensor matches as whole layers. Which layers they are changes neither memory nor speed."""
    if not shape.experts:
        return 0
    matched = 0
    for block in range(shape.blocks):
        for part in EXPERT_TENSORS:
            tensor = f"blk.{block}.ffn_{part}_exps.weight"
            if any(re.search(pattern, tensor) for pattern in requested.override_tensor or ()):
                matched += 1
    overridden = math.ceil(matched / len(EXPERT_TENSORS))
    named: int = requested.cpu_moe_layers or 0
    return min(max(named, overridden), shape.blocks)


def _blocks_with_ffn(shape: ModelShape) -> int:
    """The blocks up to the last that has dense feed-forward weights. Beside experts, only the first few may."""
    if not shape.reads:
        return shape.blocks
    return max((block + 1 for block, size in enumerate(shape.reads.ffn) if size), default=0)


def with_derived(settings: Settings, requested: RequestedSettings, shape: ModelShape) -> Settings:
    """Bring the settings that follow from others into line."""
    if not settings.devices:
        settings = replace(
            settings, gpu_layers=0, cpu_moe_layers=0, cpu_ffn_layers=0, moe_cache=0, projector_on_gpu=False
        )
    if shape.embedding:
        return replace(settings, ubatch=settings.context, batch=settings.context)
    if shape.takes_rollback:
        draft_tokens = min(settings.speculation, _longest_rollback(settings))
        settings = replace(settings, speculation=draft_tokens, rollback=draft_tokens)
    if not settings.speculation:
        settings = replace(settings, mtp=False)

    if shape.sliding:  # the engine loses cells of a window between the ubatches of one batch
        batch = settings.ubatch
    elif requested.batch:
        batch = requested.batch
    elif len(settings.devices) > 1:
        batch = PIPELINE_BATCH
    else:
        batch = settings.ubatch
    return replace(settings, batch=max(batch, settings.ubatch, settings.parallel))


def _longest_rollback(settings: Settings) -> int:
    """The engine needs a ubatch that is longer than a token and its draft."""
    return max(0, min(settings.ubatch, settings.context) - 2)


# What is allowed


def allowed_settings(
    wanted: Settings, requested: RequestedSettings, shape: ModelShape, budget: Budget, ceilings: Ceilings
) -> tuple[Settings, dict[str, Reason]]:
    """What the model and earlier failures leave of `wanted` whatever the memory, and the reason for each change.

    Raises `NoFitError` where a pinned setting would have to change.
    """
    rules = _Rules(wanted, requested, shape, ceilings)
    rules.limit_lengths()
    rules.limit_slots()
    rules.drop_risky_options()
    rules.limit_placement(budget)
    rules.limit_speculation()
    return with_derived(rules.settings, requested, shape), rules.reasons


class _Rules:
    def __init__(self, wanted: Settings, requested: RequestedSettings, shape: ModelShape, ceilings: Ceilings) -> None:
        self.settings = wanted
        self.reasons: dict[str, Reason] = {}
        self._requested, self._shape, self._ceilings = requested, shape, ceilings

    def limit_lengths(self) -> None:
        requested, shape = self._requested, self._shape
        longest = longest_context(requested, shape)
        too_long = f"the model holds {longest:,} tokens; more needs --rope-scaling and --rope-scale"
        if (requested.min_context or 0) > longest:
            raise NoFitError(f"--min-context is {requested.min_context:,}, but {too_long}")
        if (requested.context or 0) > self.settings.context:
            self._refuse_if_pinned("context", "an embedding model's context cannot be longer than its ubatch")
        self._cap("context", longest, too_long)
        # An embedding model's ubatch is its context.
        self._cap("context" if shape.embedding else "ubatch", self._ceilings.ubatch, EARLIER_FAILURE)
        self._force("ubatch", max(self.settings.ubatch, shape.min_ubatch), "an image must fit in one ubatch")
        if max(self.settings.ubatch, requested.ubatch or 0) > self.settings.context:
            self._refuse_if_pinned("ubatch", UBATCH_OVER_CONTEXT)

    def limit_slots(self) -> None:
        self._cap("parallel", self._ceilings.parallel, EARLIER_FAILURE)

    def drop_risky_options(self) -> None:
        """These are only suspects, so a pinned one stays."""
        if not self._ceilings.no_risky_options:
            return
        if not self._requested.pins("no_host"):
            self._force("no_host", False, EARLIER_FAILURE)
        if is_quantized(self.settings.kv_type) and not self._requested.pins("kv_type"):
            self._force("kv_type", "f16", EARLIER_FAILURE)

    def limit_placement(self, budget: Budget) -> None:
        ceilings, wanted_devices = self._ceilings, self.settings.devices
        dropped = set(ceilings.dropped_devices)
        if ceilings.no_risky_options:
            dropped |= {device.name for device in budget.devices if device.remote}
        devices = tuple(name for name in wanted_devices if name not in dropped)
        self._force("devices", devices, EARLIER_FAILURE)

        if not devices:
            self._force("gpu_layers", 0, EARLIER_FAILURE if wanted_devices else "the engine has no GPU to use")
        elif ceilings.no_partial_offload and self.settings.gpu_layers:
            self._force("gpu_layers", self._shape.layers, EARLIER_FAILURE)
            self._force("cpu_moe_layers", 0, EARLIER_FAILURE)
            self._force("cpu_ffn_layers", 0, EARLIER_FAILURE)
        if ceilings.projector_on_host or not devices:
            self._force("projector_on_gpu", False, EARLIER_FAILURE)
        if not devices or not self._shape.experts:
            self._force("moe_cache", 0, "an expert cache needs a GPU and a model with experts")

    def limit_speculation(self) -> None:
        shape = self._shape
        self._cap("speculation", self._ceilings.speculation, EARLIER_FAILURE)
        if not usual_speculation(shape):
            self._force("speculation", 0, "this model's cache cannot be rolled back")
        elif shape.takes_rollback:
            self._cap("speculation", MOST_ROLLBACK, "each draft token takes a copy of the model's state")
            self._cap("speculation", _longest_rollback(self.settings), "a ubatch must hold a token and its draft")

        if not self.settings.speculation:
            reason = self.reasons.get("speculation", Reason("speculation is off"))
            self._force("draft", False, reason.words)
            self._force("mtp", False, reason.words)
        if self._ceilings.no_draft_model:
            self._force("draft", False, EARLIER_FAILURE)
        if not shape.has_head:
            self._force("mtp", False, "the model has no head, and none lies beside it; name one with --draft")
        elif shape.head_problem:
            self._force("mtp", False, f"the head cannot be used: {shape.head_problem}", Cause.HEAD)
        elif self._ceilings.no_head:
            self._force("mtp", False, EARLIER_FAILURE)

    def _cap(self, setting: str, most: int | None, reason: str) -> None:
        if most is not None and getattr(self.settings, setting) > most:
            self._force(setting, most, reason)

    def _force(self, setting: str, value: Any, reason: str, cause: Cause | None = None) -> None:
        if getattr(self.settings, setting) == value:
            return
        self._refuse_if_pinned(setting, reason)
        self.settings = replace(self.settings, **{setting: value})
        self.reasons[setting] = Reason(reason, cause)

    def _refuse_if_pinned(self, setting: str, reason: str) -> None:
        if self._requested.pins(setting):
            raise NoFitError(f"{setting} is pinned, but {reason}; drop --pin or --strict, or name another value")
