"""A checkpoint's tensors: which there must be, and their values in GGUF's layout, a few rows at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401 (teaches numpy, and so safetensors, bfloat16)
import msgspec
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from fitserve.models.importer.checkpoint import Config, Files, Unsupported, read_json, require

VALUES_AT_ONCE = 2**20
EMBEDDINGS, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"


class Index(msgspec.Struct):
    weight_map: dict[str, str] = {}


@dataclass(frozen=True)
class Tensor:
    name: str  # in GGUF
    source: str  # in the checkpoint
    file: Path
    shape: tuple[int, ...]
    head_size: int | None  # set where RoPE applies to the result

    @property
    def type(self) -> Type:
        if len(self.shape) == 1:
            return Type.F32
        block, _ = gguf.GGML_QUANT_SIZES[Type.Q8_0]
        return Type.Q8_0 if self.shape[1] % block == 0 else Type.F16

    @property
    def size(self) -> int:
        block, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block * block_bytes

    def pieces(self) -> Iterator[NDArray[Any]]:
        """The values, quantized, a few rows at a time. A head's rows stay together."""
        unit = self.head_size or 1
        row_length = math.prod(self.shape[1:])
        step = max(1, VALUES_AT_ONCE // row_length // unit) * unit
        for start in range(0, self.shape[0], step):
            # Opened anew for each piece, so that the pages read do not pile up in this process.
            with _open(self.file) as file:
                rows = file.get_slice(self.source)[start : min(start + step, self.shape[0])].astype(np.float32)
            if not np.isfinite(rows).all():
                raise Unsupported(f"its tensor {self.source} holds values that are not finite")
            if self.head_size:  # ggml rotates neighbours where the checkpoint rotates the halves of a head
                rows = rows.reshape(-1, 2, unit // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
            yield gguf.quantize(rows, self.type)


def read_tensors(files: Files, config: Config) -> list[Tensor]:
    """Check that the checkpoint has exactly the tensors that its config implies, and list them."""
    stored = _stored(files)
    sources = {name: name for name in _shapes(config)}
    if config.tie_word_embeddings and EMBEDDINGS not in stored and OUTPUT in stored:
        sources[EMBEDDINGS] = OUTPUT
    for name in stored.keys() - sources.values():
        if name != OUTPUT and not name.endswith("rotary_emb.inv_freq"):  # a tied copy, and a value that is computed
            raise Unsupported(f"it has a tensor {name}, which Llama does not")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    tensors = []
    for name, shape in _shapes(config).items():
        if sources[name] not in stored:
            raise Unsupported(f"it lacks the tensor {name}")
        file, stored_shape, dtype = stored[sources[name]]
        if dtype not in ("F32", "F16", "BF16"):
            raise Unsupported(f"its tensor {name} is of type {dtype}, not F32, F16 or BF16")
        if stored_shape != shape:
            raise Unsupported(f"its tensor {name} has the shape {stored_shape}, where config.json implies {shape}")
        new_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        assert new_name
        rotated = ".q_proj." in name or ".k_proj." in name
        tensors.append(Tensor(new_name, sources[name], file, shape, config.head_size if rotated else None))
    return tensors


def _stored(files: Files) -> dict[str, tuple[Path, tuple[int, ...], str]]:
    """The file, the shape and the type of every tensor in the checkpoint."""
    index = read_json(files, "model.safetensors.index.json", Index, optional=True)
    stored = {}
    for shard in sorted(set(index.weight_map.values())) or ["model.safetensors"]:
        path = require(files, shard)
        with _open(path) as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                tensor = file.get_slice(name)
                stored[name] = path, tuple(tensor.get_shape()), tensor.get_dtype()
    return stored


def _shapes(config: Config) -> dict[str, tuple[int, ...]]:
    width = config.hidden_size
    inner = config.intermediate_size
    queries = config.num_attention_heads * config.head_size
    keys = config.kv_heads * config.head_size
    matrices = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
    }
    for name, shape in matrices.items():
        layer[f"{name}.weight"] = shape
        has_bias = config.mlp_bias if name.startswith("mlp") else config.attention_bias
        if has_bias:
            layer[f"{name}.bias"] = shape[:1]

    shapes: dict[str, tuple[int, ...]] = {EMBEDDINGS: (config.vocab_size, width), "model.norm.weight": (width,)}
    if not config.tie_word_embeddings:
        shapes[OUTPUT] = (config.vocab_size, width)
    for index in range(config.num_hidden_layers):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "numpy")
    except SafetensorError as error:
        raise Unsupported(f"{path} is damaged ({error})") from error
