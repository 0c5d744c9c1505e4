"""Predict the speed of decode and prefill from each device's work, and say what a change of settings costs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from fitserve.fit.attempt import Change
from fitserve.fit.ladder import HEAD_DRAFT_TOKENS
from fitserve.fit.memory import HOST, ModelShape
from fitserve.fit.planner.reasons import differences
from fitserve.fit.planner.throughput import Throughput
from fitserve.fit.planner.work import Work, devices_at_work, homes, work_of
from fitserve.fit.settings import Settings, is_lower

# Fitted to published speeds, in benchmarks/published.csv:
EXPERT_BLOCK_COST = 1.84  # of a dense block's fixed cost, for the router's kernels
EXPERT_FLOPS_SHARE = 0.6  # of a prefill's FLOPS, since each expert gets only a few of its tokens
ATTENTION_FLOPS_SHARE = 0.85  # of a prefill's FLOPS

LOGIT_SECONDS = 4e-9  # to fetch one and sample from it
HOST_EFFICIENCY = 0.78  # of a CPU's fastest measured run, which a whole step does not keep up
VISIT_SECONDS = 50e-6  # to hand a block's activations to the host and back
UPLOAD_BANDWIDTH = 12e9  # of the host's weights to a GPU, over PCIe
LEAST_OFFLOADED_BATCH = 32  # a smaller one is computed where its weights are
USUAL_HEAD_ODDS = 0.7  # that a draft token is accepted, given that those before it were
USUAL_PROMPT_TOKENS = 2048
NOTABLE_CHANGE = 0.02

# What lowering these settings costs, which the bytes read do not show.
OTHER_COSTS = {
    "ubatch": "prompts may be slower",
    "op_offload": "prompts are slower",
    "repack": "what the CPU computes may be slower",
    "prompt_cache": "less of a prompt is reused",
    "swa_full": "less of a prompt is reused",
    "parallel": "more requests wait",
    "speculation": "repeated text is slower",
    "draft": "answers lose the draft model's tokens",
    "moe_cache": "answers lose the cached experts",
    "projector_on_gpu": "pictures and audio are slower",
}


class Speed(Struct, frozen=True):
    """Tokens a second of one stream."""

    generation: Annotated[float, Meta(description="At an empty context.")]
    full_context: Annotated[float, Meta(description="At a full context.")]
    without_guesses: Annotated[float, Meta(description="At an empty context, without speculative decoding.")]
    prefill: Annotated[float, Meta(description="Of a prompt of 2,048 tokens, at an empty context.")] = 0.0
    disturbed: Annotated[bool, Meta(description="The machine was busy while it was measured, so these are rough.")] = (
        False
    )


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
    """Predicts the speed of one model on one machine. A figure is None unless every device in use is known."""

    shape: ModelShape
    throughputs: Mapping[str, Throughput]  # by device
    corrections: Mapping[str, Correction] = field(default_factory=dict)  # by `places`

    def of(self, settings: Settings) -> Speed | None:
        when_empty = self.decode_rate(settings, depth=0)
        when_full = self.decode_rate(settings, depth=settings.context)
        without_head = self.decode_rate(replace(settings, mtp=False), depth=0)
        if not (when_empty and when_full and without_head):
            return None
        prefill_seconds = self.prefill_seconds(settings, USUAL_PROMPT_TOKENS)
        return Speed(
            generation=_three_digits(when_empty),
            full_context=_three_digits(when_full),
            without_guesses=_three_digits(without_head),
            prefill=_three_digits(USUAL_PROMPT_TOKENS / prefill_seconds) if prefill_seconds else 0.0,
            disturbed=self.is_disturbed(settings),
        )

    def decode_rate(self, settings: Settings, depth: int) -> float | None:
        """Tokens a second of one answer that follows `depth` tokens, with its MTP head and as answers corrected it."""
        seconds = self.step_seconds(settings, depth)
        if not seconds:
            return None
        correction = self.corrections.get(places(self.shape, settings), Correction())
        gain = 1.0
        if settings.mtp:
            gain = correction.head_gain or self._expected_head_gain(settings)
        return gain / seconds / correction.step_factor

    def step_seconds(self, settings: Settings, depth: int) -> float | None:
        """The uncorrected time of one decode step, after `depth` tokens."""
        work = self._work(settings, depth)
        if not work:
            return None
        seconds = sum(_decode_seconds(part, self.throughputs[name], name) for name, part in work.items())
        return seconds + LOGIT_SECONDS * self.shape.vocab_size

    def prefill_seconds(self, settings: Settings, tokens: int, depth: int = 0) -> float | None:
        """The time to compute `tokens` of a prompt, after `depth` that are in the cache already."""
        work = self._work(settings, depth + tokens / 2)
        if not work or not self.shape.reads:
            return None
        if tokens <= 0:
            return 0.0
        batches = math.ceil(tokens / settings.ubatch)
        batch = tokens / batches
        # A batch reads every expert that any of its tokens picks.
        active_share = self.shape.reads.active_share
        expert_factor = (1 - (1 - active_share) ** batch) / active_share
        offloads = settings.devices and settings.op_offload and batch >= LEAST_OFFLOADED_BATCH
        computes_for_host = self.throughputs.get(settings.devices[0]) if offloads else None

        seconds = 0.0
        for name, part in work.items():
            device = self.throughputs[name]
            bandwidth = device.bandwidth
            if name == HOST and computes_for_host:
                device, bandwidth = computes_for_host, UPLOAD_BANDWIDTH
            reading = (part.weights + part.experts * expert_factor + part.cache) / bandwidth
            flop = part.weight_flop + part.expert_flop / EXPERT_FLOPS_SHARE
            flop += part.attention_flop / ATTENTION_FLOPS_SHARE
            seconds += batches * (reading + _fixed_seconds(part, device)) + tokens * flop / device.flops
        return seconds

    def is_disturbed(self, settings: Settings) -> bool:
        """Whether the figures for these settings rest on a measurement that other programs got in the way of."""
        return any(self.throughputs[name].disturbed for name in self._work(settings, 0))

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
        if old_speed.disturbed or new_speed.disturbed:
            costs[0] += ", roughly"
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
            gpus = tuple(name for name in self.throughputs if name != HOST)
            if not gpus:
                return ""
            undone = replace(chosen, devices=gpus, gpu_layers=self.shape.layers)
        return self.cost_between(undone, chosen)

    def _work(self, settings: Settings, depth: float) -> dict[str, Work]:
        work = work_of(self.shape, settings, depth)
        return work if work.keys() <= self.throughputs.keys() else {}

    def _expected_head_gain(self, settings: Settings) -> float:
        """A GPU verifies a draft for the price of one token. What a CPU takes, only real answers show."""
        reads = self.shape.reads
        step_seconds = self.step_seconds(settings, 0)
        in_use = devices_at_work(self.shape, settings)
        if not reads or not step_seconds or HOST in in_use:
            return 1
        device = self.throughputs[homes(self.shape, settings)[-1]]
        pass_seconds = reads.head / device.bandwidth + 2 * device.layer_seconds

        def gain_with(draft_tokens: int) -> float:
            tokens_a_step = sum(USUAL_HEAD_ODDS**accepted for accepted in range(draft_tokens + 1))
            passes = min(draft_tokens, 1) if reads.head_block else draft_tokens
            relative_time = 1 + passes * pass_seconds / step_seconds
            return tokens_a_step / relative_time

        longest_draft = min(settings.speculation, reads.head_block or HEAD_DRAFT_TOKENS)
        return max(gain_with(length) for length in range(longest_draft + 1))


def _decode_seconds(work: Work, device: Throughput, name: str) -> float:
    weights = (work.weights + work.experts) / device.bandwidth
    # A GPU's attention mostly waits for the cache, and a CPU's for the arithmetic.
    reading_cache = work.cache / device.bandwidth
    attention = max(reading_cache, work.attention_flop / device.attention_flops)
    efficiency = HOST_EFFICIENCY if name == HOST else 1
    return (weights + attention) / efficiency + _fixed_seconds(work, device)


def _fixed_seconds(work: Work, device: Throughput) -> float:
    blocks = work.dense_blocks + EXPERT_BLOCK_COST * work.expert_blocks
    return blocks * device.layer_seconds + work.visits * VISIT_SECONDS


def places(shape: ModelShape, settings: Settings) -> str:
    """The devices that a step reads on, as the key under which a `Correction` is stored."""
    return ",".join(devices_at_work(shape, settings))


def rate(tokens_a_second: float) -> str:
    return f"{tokens_a_second:,.0f}" if tokens_a_second >= 10 else f"{tokens_a_second:.2g}"


def with_cost(line: str, cost: str) -> str:
    return f"{line} [{cost}]" if cost else line


def _three_digits(number: float) -> float:
    return float(f"{number:.3g}")
