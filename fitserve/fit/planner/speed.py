"""Predict tokens a second from the bytes that a step reads on each device, and say what a change costs."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from fitserve.fit.attempt import Change
from fitserve.fit.ladder import HEADS_GUESSES
from fitserve.fit.memory import HOST, ModelShape, Reads
from fitserve.fit.planner.reasons import differences
from fitserve.fit.settings import Settings, is_lower, kv_bits

LAYER_SECONDS = 15e-6  # to set up and launch a layer's kernels, however little they read
LOGIT_SECONDS = 4e-9  # to fetch one and sample from it
HOST_EFFICIENCY = 0.85  # a CPU spends the rest of a step between its matrices
USUAL_HEAD_ODDS = 0.7  # that a guess is right, given that those before it were
NOTABLE = 0.02
UNPREDICTED = {  # what lowering these costs, which reading alone does not show
    "ubatch": "prompts may be slower",
    "op_offload": "prompts are slower",
    "repack": "what the CPU computes may be slower",
    "prompt_cache": "prompts are read again more often",
    "swa_full": "prompts are read again more often",
    "parallel": "more requests wait",
    "speculation": "repeated text is slower",
    "draft": "answers lose the draft's guesses",
    "moe_cache": "answers lose the cached experts",
    "projector_on_gpu": "pictures are slower",
}


class Speed(Struct, frozen=True):
    """Tokens a second of one stream."""

    generation: Annotated[float, Meta(description="At an empty context.")]
    full_context: Annotated[float, Meta(description="At a full context.")]
    without_guesses: Annotated[float, Meta(description="At an empty context, with no guessing ahead.")]


class Correction(Struct, frozen=True, kw_only=True):
    """What real answers of one model have shown."""

    step_factor: Annotated[float, Meta(gt=0)] = 1.0  # by which a step takes longer than its reading
    head_gain: Annotated[float, Meta(ge=1)] | None = None

    def towards(self, step_factor: float, head_gain: float | None, *, share: float) -> "Correction":
        if head_gain and self.head_gain:
            head_gain = self.head_gain + share * (head_gain - self.head_gain)
        step_factor = self.step_factor + share * (step_factor - self.step_factor)
        return Correction(step_factor=step_factor, head_gain=head_gain or self.head_gain)

    def differs_from(self, other: "Correction", share: float) -> bool:
        pairs = (self.step_factor, other.step_factor), (self.head_gain or 0, other.head_gain or 0)
        return any(abs(one - another) > share * another for one, another in pairs)


@dataclass(frozen=True)
class Speedometer:
    shape: ModelShape
    bandwidths: Mapping[str, float]  # bytes a second, by device
    corrections: Mapping[str, Correction] = field(default_factory=dict)  # by `places`

    def of(self, settings: Settings) -> Speed | None:
        """None unless the bandwidth of every device that it reads on is known."""
        empty, full = (self.reading_seconds(settings, depth) for depth in (0, settings.context))
        if not empty or not full:
            return None
        known = self.corrections.get(places(self.shape, settings), Correction())
        gain = (known.head_gain or self._head_gain(settings, empty)) if settings.mtp else 1
        speeds = (each / known.step_factor for each in (gain / empty, gain / full, 1 / empty))
        return Speed(*(float(f"{each:.3g}") for each in speeds))

    def reading_seconds(self, settings: Settings, depth: int) -> float | None:
        sizes = bytes_read(self.shape, settings, depth)
        if not sizes or not sizes.keys() <= self.bandwidths.keys():
            return None
        seconds = (
            size / self.bandwidths[name] / (HOST_EFFICIENCY if name == HOST else 1) for name, size in sizes.items()
        )
        return sum(seconds) + LAYER_SECONDS * self.shape.layers + LOGIT_SECONDS * self.shape.vocab_size

    def cost_between(self, before: Settings, after: Settings) -> str:
        """In words; nothing where there is no figure."""
        old, new = self.of(before), self.of(after)
        if not old or not new:
            return ""
        is_notable = abs(new.generation / old.generation - 1) >= NOTABLE
        figures = f"{f'{rate(old.generation)} ->' if is_notable else 'still'} {rate(new.generation)} tokens a second"
        lowered = (name for name, was, now in differences(before, after) if is_lower(name, now, was))
        return ", ".join([figures, *dict.fromkeys(filter(None, map(UNPREDICTED.get, lowered)))])

    def cost_of(self, change: Change, chosen: Settings) -> str:
        """Against the chosen settings with only this one as it was wanted."""
        wanted = replace(chosen, **{change.setting: change.requested})
        if change.setting == "mtp":
            wanted = replace(wanted, speculation=chosen.speculation or HEADS_GUESSES)
        if not chosen.devices and change.setting in ("gpu_layers", "devices"):
            if not (gpus := tuple(name for name in self.bandwidths if name != HOST)):
                return ""
            wanted = replace(chosen, devices=gpus, gpu_layers=self.shape.layers)
        return self.cost_between(wanted, chosen)

    def _head_gain(self, settings: Settings, step_seconds: float) -> float:
        """A GPU checks guesses for the price of one token. What a CPU takes, only real answers show."""
        reads = self.shape.reads
        if not reads or HOST in bytes_read(self.shape, settings, 0):
            return 1
        guess_seconds = reads.head / self.bandwidths[settings.devices[-1]] + 2 * LAYER_SECONDS
        return max(
            sum(USUAL_HEAD_ODDS**right for right in range(count + 1)) / (1 + count * guess_seconds / step_seconds)
            for count in range(min(settings.speculation, HEADS_GUESSES) + 1)
        )


def bytes_read(shape: ModelShape, settings: Settings, depth: int) -> Counter[str]:
    """By device, for one token that follows `depth` others."""
    sizes: Counter[str] = Counter()
    if reads := shape.reads:
        cache = _cache_bytes(reads, settings, depth) // max(1, sum(map(bool, reads.layers[:-1])))
        for index, home in enumerate(homes(shape, settings)):
            if size := reads.layers[index]:
                sizes[home] += size + cache * (index < shape.blocks)
            if size := reads.experts[index]:
                sizes[HOST if index < settings.cpu_moe_layers else home] += size
    return sizes


def places(shape: ModelShape, settings: Settings) -> str:
    return ",".join(sorted(bytes_read(shape, settings, 0)))


def rate(tokens_a_second: float) -> str:
    return f"{tokens_a_second:,.0f}" if tokens_a_second >= 10 else f"{tokens_a_second:.2g}"


def with_cost(line: str, cost: str) -> str:
    return f"{line} [{cost}]" if cost else line


def _cache_bytes(reads: Reads, settings: Settings, depth: int) -> int:
    attended = reads.cache_a_token * depth + reads.window * min(1, depth / 1024)
    return int(attended * kv_bits(settings.kv_type) / 16) + 2 * reads.state  # which is written back too


def homes(shape: ModelShape, settings: Settings) -> list[str]:
    """The GPUs hold the last layers. Any that the split leaves out count to the first."""
    on_gpus = [name for name, count in zip(settings.devices, settings.layer_split, strict=False) for _ in range(count)]
    on_gpus = [*settings.devices[:1] * settings.gpu_layers, *on_gpus][::-1][: settings.gpu_layers][::-1]
    return [HOST] * (shape.layers - len(on_gpus)) + on_gpus
