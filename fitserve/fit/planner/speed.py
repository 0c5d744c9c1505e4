"""Predict decode speed from the bytes that one step reads on each device, and say what a change of settings costs."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from fitserve.fit.attempt import Change
from fitserve.fit.ladder import HEAD_DRAFT_TOKENS
from fitserve.fit.memory import HOST, ModelShape, Reads
from fitserve.fit.planner.reasons import differences
from fitserve.fit.settings import Settings, is_lower, kv_bits

LAYER_SECONDS = 15e-6  # to set up and launch a layer's kernels, however little they read
LOGIT_SECONDS = 4e-9  # to fetch one and sample from it
HOST_EFFICIENCY = 0.85  # a CPU spends the rest of a step between its matrices
USUAL_HEAD_ODDS = 0.7  # that a draft token is accepted, given that those before it were
USUAL_WINDOW_TOKENS = 1024
NOTABLE_CHANGE = 0.02

# What lowering these settings costs, which the bytes read do not show.
OTHER_COSTS = {
    "ubatch": "prompts may be slower",
    "op_offload": "prompts are slower",
    "repack": "what the CPU computes may be slower",
    "prompt_cache": "prompts are read again more often",
    "swa_full": "prompts are read again more often",
    "parallel": "more requests wait",
    "speculation": "repeated text is slower",
    "draft": "answers lose the draft model's tokens",
    "moe_cache": "answers lose the cached experts",
    "projector_on_gpu": "pictures are slower",
}


class Speed(Struct, frozen=True):
    """Tokens a second of one stream."""

    generation: Annotated[float, Meta(description="At an empty context.")]
    full_context: Annotated[float, Meta(description="At a full context.")]
    without_guesses: Annotated[float, Meta(description="At an empty context, without speculative decoding.")]


class Correction(Struct, frozen=True, kw_only=True):
    """How real answers of one model have differed from the prediction."""

    step_factor: Annotated[float, Meta(gt=0)] = 1.0  # a step's time, over the time predicted for it
    head_gain: Annotated[float, Meta(ge=1)] | None = None  # the speed with its MTP head, over the speed without

    def towards(self, step_factor: float, head_gain: float | None, *, share: float) -> "Correction":
        """Move by `share` of the way to a new measurement."""
        step_factor = self.step_factor + share * (step_factor - self.step_factor)
        if head_gain and self.head_gain:
            head_gain = self.head_gain + share * (head_gain - self.head_gain)
        return Correction(step_factor=step_factor, head_gain=head_gain or self.head_gain)

    def differs_from(self, other: "Correction", share: float) -> bool:
        """Whether either figure is off by more than `share` of the other's."""
        pairs = (self.step_factor, other.step_factor), (self.head_gain or 0, other.head_gain or 0)
        return any(abs(ours - theirs) > share * theirs for ours, theirs in pairs)


@dataclass(frozen=True)
class Speedometer:
    """Predicts the speed of one model on one machine."""

    shape: ModelShape
    bandwidths: Mapping[str, float]  # bytes a second, by device
    corrections: Mapping[str, Correction] = field(default_factory=dict)  # by `places`

    def of(self, settings: Settings) -> Speed | None:
        """The speed with these settings, or None unless the bandwidth of every device in use is known."""
        step_when_empty = self.reading_seconds(settings, depth=0)
        step_when_full = self.reading_seconds(settings, depth=settings.context)
        if not step_when_empty or not step_when_full:
            return None
        correction = self.corrections.get(places(self.shape, settings), Correction())
        gain = 1.0
        if settings.mtp:
            gain = correction.head_gain or self._expected_head_gain(settings, step_when_empty)
        return Speed(
            generation=_three_digits(gain / step_when_empty / correction.step_factor),
            full_context=_three_digits(gain / step_when_full / correction.step_factor),
            without_guesses=_three_digits(1 / step_when_empty / correction.step_factor),
        )

    def reading_seconds(self, settings: Settings, depth: int) -> float | None:
        """The uncorrected time of one decode step, after `depth` tokens."""
        sizes = bytes_read(self.shape, settings, depth)
        if not sizes or any(device not in self.bandwidths for device in sizes):
            return None
        seconds = 0.0
        for device, size in sizes.items():
            efficiency = HOST_EFFICIENCY if device == HOST else 1
            seconds += size / self.bandwidths[device] / efficiency
        return seconds + LAYER_SECONDS * self.shape.layers + LOGIT_SECONDS * self.shape.vocab_size

    def cost_between(self, before: Settings, after: Settings) -> str:
        """What going from one to the other costs, in words. It is empty where there is no figure."""
        old_speed, new_speed = self.of(before), self.of(after)
        if not old_speed or not new_speed:
            return ""
        old_rate, new_rate = old_speed.generation, new_speed.generation
        if abs(new_rate / old_rate - 1) >= NOTABLE_CHANGE:
            costs = [f"{rate(old_rate)} -> {rate(new_rate)} tokens a second"]
        else:
            costs = [f"still {rate(new_rate)} tokens a second"]
        for setting, old, new in differences(before, after):
            cost = OTHER_COSTS.get(setting)
            if cost and cost not in costs and is_lower(setting, new, old):
                costs.append(cost)
        return ", ".join(costs)

    def cost_of(self, change: Change, chosen: Settings) -> str:
        """What one change costs: the chosen settings, against the same with only that change undone."""
        undone = replace(chosen, **{change.setting: change.requested})
        if change.setting == "mtp":
            undone = replace(undone, speculation=chosen.speculation or HEAD_DRAFT_TOKENS)
        if not chosen.devices and change.setting in ("gpu_layers", "devices"):  # neither means much without the other
            gpus = tuple(name for name in self.bandwidths if name != HOST)
            if not gpus:
                return ""
            undone = replace(chosen, devices=gpus, gpu_layers=self.shape.layers)
        return self.cost_between(undone, chosen)

    def _expected_head_gain(self, settings: Settings, step_seconds: float) -> float:
        """A GPU verifies a draft for the price of one token. What a CPU takes, only real answers show."""
        reads = self.shape.reads
        if not reads or HOST in bytes_read(self.shape, settings, 0):
            return 1
        draft_token_seconds = reads.head / self.bandwidths[settings.devices[-1]] + 2 * LAYER_SECONDS

        def gain_with(draft_tokens: int) -> float:
            tokens_a_step = sum(USUAL_HEAD_ODDS**accepted for accepted in range(draft_tokens + 1))
            relative_time = 1 + draft_tokens * draft_token_seconds / step_seconds
            return tokens_a_step / relative_time

        longest_draft = min(settings.speculation, HEAD_DRAFT_TOKENS)
        return max(gain_with(length) for length in range(longest_draft + 1))


def bytes_read(shape: ModelShape, settings: Settings, depth: int) -> Counter[str]:
    """The bytes that each device reads to decode one token after `depth` others."""
    sizes: Counter[str] = Counter()
    reads = shape.reads
    if not reads:
        return sizes
    blocks_in_use = sum(1 for size in reads.layers[:-1] if size)
    cache_per_block = _cache_bytes_read(reads, settings, depth) // max(1, blocks_in_use)
    for layer, device in enumerate(homes(shape, settings)):
        if reads.layers[layer]:
            ffn_on_host = reads.ffn[layer] if layer < settings.cpu_ffn_layers else 0
            sizes[device] += reads.layers[layer] - ffn_on_host
            if ffn_on_host:
                sizes[HOST] += ffn_on_host
            if layer < shape.blocks:  # the output layer has no cache
                sizes[device] += cache_per_block
        if reads.experts[layer]:
            sizes[HOST if layer < settings.cpu_moe_layers else device] += reads.experts[layer]
    return sizes


def _cache_bytes_read(reads: Reads, settings: Settings, depth: int) -> int:
    at_16_bits = reads.cache_a_token * depth + reads.window * min(1, depth / USUAL_WINDOW_TOKENS)
    recurrent_state = 2 * reads.state  # it is written back too
    return int(at_16_bits * kv_bits(settings.kv_type) / 16) + recurrent_state


def homes(shape: ModelShape, settings: Settings) -> list[str]:
    """The device of each layer. The GPUs hold the last ones, and any that the split leaves out go to the first GPU."""
    on_gpus: list[str] = []
    for device, count in zip(settings.devices, settings.layer_split, strict=False):
        on_gpus += [device] * count
    left_out = settings.gpu_layers - len(on_gpus)
    if left_out < 0:
        on_gpus = on_gpus[-left_out:]
    elif settings.devices:
        on_gpus = [settings.devices[0]] * left_out + on_gpus
    return [HOST] * (shape.layers - len(on_gpus)) + on_gpus


def places(shape: ModelShape, settings: Settings) -> str:
    """The devices that a step reads on, as the key under which a `Correction` is stored."""
    return ",".join(sorted(bytes_read(shape, settings, 0)))


def rate(tokens_a_second: float) -> str:
    return f"{tokens_a_second:,.0f}" if tokens_a_second >= 10 else f"{tokens_a_second:.2g}"


def with_cost(line: str, cost: str) -> str:
    return f"{line} [{cost}]" if cost else line


def _three_digits(number: float) -> float:
    return float(f"{number:.3g}")
