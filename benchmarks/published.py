"""Put predicted speeds beside those that the owners of real cards have published. Nothing is run.

The rows marked as fitted gave the constants by least squares: each kind's own, and four for all kinds. They are every
second card of each kind, the M2 Ultra at F16, and the Qwen models at two depths.
"""

import csv
import statistics
from pathlib import Path
from typing import NamedTuple

from fitserve.fit.cards import find_card
from fitserve.fit.memory import ModelShape, Reads
from fitserve.fit.planner.speed import Speedometer
from fitserve.fit.settings import Settings

BITS = {"F16": 16, "Q8_0": 8.5, "Q6_K": 6.5625, "Q4_K_M": 4.8, "Q4_0": 4.5, "MXFP4": 4.25}


class Geometry(NamedTuple):
    """A model as its config.json describes it."""

    blocks: int
    width: int
    ffn_width: int  # of one expert, if it has experts
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    experts: int = 0
    active_experts: int = 0
    window: int = 0
    window_blocks: int = 0

    def shape(self, weights: str, output: str, experts: str = "") -> ModelShape:
        attention = 2 * self.width * self.head_size * (self.heads + self.kv_heads)
        ffn = 3 * self.width * self.ffn_width
        dense = attention if self.experts else attention + ffn
        active = ffn * self.active_experts
        cache = 4 * self.kv_heads * self.head_size
        reads = Reads(
            layers=(_bytes(dense, weights),) * self.blocks + (_bytes(self.width * self.vocab_size, output),),
            experts=(_bytes(active, experts or weights),) * self.blocks + (0,),
            cache_a_token=cache * (self.blocks - self.window_blocks),
            window=cache * self.window * self.window_blocks,
            matrix=(0, 0, 0),
            parameters=dense * self.blocks,
            expert_parameters=active * self.blocks,
            active_share=self.active_experts / self.experts if self.experts else 1,
            queries_a_key=self.heads / self.kv_heads,
            queries_a_window_key=self.heads / self.kv_heads,
        )
        return ModelShape(
            blocks=self.blocks, trained_context=0, vocab_size=self.vocab_size, experts=self.experts, reads=reads
        )


def _bytes(parameters: int, kind: str) -> int:
    return int(parameters * BITS[kind] / 8)


LLAMA2 = Geometry(32, 4096, 11008, 32, 32, 128, 32000)
QWEN3 = Geometry(48, 2048, 768, 32, 4, 128, 151936, experts=128, active_experts=8)
GPT_OSS = Geometry(24, 2880, 2880, 64, 8, 64, 201088, experts=32, active_experts=4, window=128, window_blocks=12)
MODELS = {
    "Llama 2 7B Q4_0": LLAMA2.shape("Q4_0", "Q6_K"),
    "Llama 2 7B F16": LLAMA2.shape("F16", "F16"),
    "Llama 3 8B Q4_K_M": Geometry(32, 4096, 14336, 32, 8, 128, 128256).shape("Q4_K_M", "Q6_K"),
    "Qwen2.5 7B Q8_0": Geometry(28, 3584, 18944, 28, 4, 128, 152064).shape("Q8_0", "Q8_0"),
    "Gemma 3 4B Q4_0": Geometry(34, 2560, 10240, 8, 4, 256, 262144, window=1024, window_blocks=29).shape(
        "Q4_0", "Q8_0"
    ),
    "Qwen3 30B-A3B Q8_0": QWEN3.shape("Q8_0", "Q8_0"),
    "Qwen3 30B-A3B Q4_0": QWEN3.shape("Q4_0", "Q6_K"),
    "gpt-oss 20B": GPT_OSS.shape("Q8_0", "Q8_0", "MXFP4"),
}


class Comparison(NamedTuple):
    """Tokens a second, as published and as predicted."""

    card: str
    model: str
    depth: int
    fitted: bool  # the constants were fitted to this row
    source: str
    decode: float
    predicted_decode: float
    prefill: float | None
    predicted_prefill: float

    @property
    def decode_error(self) -> float:
        return self.predicted_decode / self.decode - 1

    @property
    def prefill_error(self) -> float | None:
        return self.predicted_prefill / self.prefill - 1 if self.prefill else None


def comparisons() -> list[Comparison]:
    with Path(__file__).with_suffix(".csv").open(encoding="utf-8") as file:
        return [_compare(row) for row in csv.DictReader(file)]


def _compare(row: dict[str, str]) -> Comparison:
    card, _ = find_card(row["card"])
    shape = MODELS[row["model"]]
    depth, prompt, answer = int(row["depth"]), int(row["prompt"]), int(row["answer"])
    settings = Settings(
        context=0, ubatch=int(row["ubatch"]), gpu_layers=shape.layers, devices=("GPU",), layer_split=(shape.layers,)
    )
    meter = Speedometer(shape, {"GPU": card.throughput})
    decode = meter.decode_rate(settings, depth + answer // 2)
    prefill_seconds = meter.prefill_seconds(settings, prompt, depth)
    assert decode and prefill_seconds
    return Comparison(
        card=row["card"],
        model=row["model"],
        depth=depth,
        fitted=row["fitted"] == "yes",
        source=row["source"],
        decode=float(row["decode"]),
        predicted_decode=decode,
        prefill=float(row["prefill"]) if row["prefill"] else None,
        predicted_prefill=prompt / prefill_seconds,
    )


def median_and_worst(errors: list[float | None]) -> tuple[float, float]:
    """The median size of the errors that are known, and the largest with its sign."""
    known = [error for error in errors if error is not None]
    return statistics.median(map(abs, known)), max(known, key=abs)
