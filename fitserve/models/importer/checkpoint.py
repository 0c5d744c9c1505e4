"""Read a checkpoint's JSON files, check its config.json, and turn that into GGUF metadata."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import gguf
import msgspec
import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")

Files = Callable[[str], Path | None]  # fetches a file by name; None if the repository has none


class Unsupported(Exception):
    """Why a checkpoint cannot be imported."""


def require(files: Files, name: str) -> Path:
    if not (path := files(name)):
        raise Unsupported(f"it has no {name}")
    return path


def read_json(files: Files, name: str, shape: type[T], *, optional: bool = False) -> T:
    path = files(name) if optional else require(files, name)
    try:
        text = path.read_text(encoding="utf-8") if path else "{}"
        return msgspec.convert(json.loads(text), shape)  # json also takes the Infinity that Python tools write
    except (ValueError, msgspec.ValidationError) as error:
        raise Unsupported(f"its {name} is not as expected ({error})") from error


ARCHITECTURES = {"LlamaForCausalLM", "LLaMAForCausalLM", "MistralForCausalLM"}

Count = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
TokenIds = int | list[int] | None


class Rope(msgspec.Struct):
    rope_type: str | None = None
    type: str | None = None  # the older name
    rope_theta: Positive | None = None
    partial_rotary_factor: float = 1
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_position_embeddings: Count | None = None

    @property
    def kind(self) -> str:
        return self.rope_type or self.type or "default"

    @property
    def is_supported(self) -> bool:
        """Whether the importer knows this kind, and all of its parameters are given."""
        if self.kind == "llama3":
            return all(
                (self.factor, self.low_freq_factor, self.high_freq_factor, self.original_max_position_embeddings)
            )
        if self.kind == "linear":
            return self.factor is not None
        return self.kind == "default"


class Config(msgspec.Struct):
    """config.json, with the defaults of `transformers`."""

    vocab_size: Annotated[int, msgspec.Meta(gt=0, le=2**22)]
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Annotated[int, msgspec.Meta(gt=0, le=512)]
    num_attention_heads: Count
    max_position_embeddings: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    rms_norm_eps: float = 1e-6
    rope_theta: Positive = 10000
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    rope_interleaved: bool = False
    partial_rotary_factor: float = 1
    sliding_window: int | None = None
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    bos_token_id: int | None = None
    eos_token_id: TokenIds = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> Rope:
        return self.rope_scaling or self.rope_parameters or Rope()

    @property
    def rope_base(self) -> float:
        return self.rope.rope_theta or self.rope_theta


def read_config(files: Files) -> Config:
    raw = read_json(files, "config.json", dict[str, Any])
    named = raw.get("architectures")
    architecture = str(named[0]) if isinstance(named, list) and named else "not named"
    if architecture not in ARCHITECTURES:
        raise Unsupported(f"its architecture is {architecture}, and only Llama's can be imported")
    if raw.get("quantization_config") or raw.get("quantization"):
        raise Unsupported("its weights are already quantized for another engine")

    config = read_json(files, "config.json", Config)
    if feature := _unsupported_feature(config):
        raise Unsupported(f"it uses {feature}, which the importer does not handle")
    return config


def _unsupported_feature(config: Config) -> str | None:
    rope = config.rope
    if config.hidden_act not in ("silu", "swish"):
        return f"the activation {config.hidden_act}"
    if not rope.is_supported:
        return f"RoPE scaling of type {rope.kind} with these parameters"
    if config.partial_rotary_factor != 1 or rope.partial_rotary_factor != 1:
        return "partial RoPE"
    if config.rope_interleaved:
        return "interleaved RoPE"
    if config.head_size % 2 or not config.head_size:
        return f"heads of size {config.head_size}"
    if config.sliding_window and config.sliding_window < config.max_position_embeddings:
        return "a sliding window"
    return None


def add_config(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(config.rope_base)
    if config.rope.kind == "linear" and config.rope.factor:
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope.factor)


def rope_divisors(config: Config) -> NDArray[np.float32] | None:
    """The tensor `rope_freqs`. Llama 3 slows the long waves by `factor`, keeps the short, and blends those between."""
    rope = config.rope
    if rope.kind != "llama3":
        return None
    assert rope.factor and rope.low_freq_factor and rope.high_freq_factor and rope.original_max_position_embeddings
    frequencies = config.rope_base ** -(np.arange(0, config.head_size, 2) / config.head_size)
    turns = rope.original_max_position_embeddings * frequencies / (2 * np.pi)
    speeds = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [1 / rope.factor, 1])
    return np.asarray(1 / speeds, np.float32)
