"""A LoRA adapter, a reranker and a code model, each tiny and really computing."""

from pathlib import Path

import gguf
import numpy as np

from tests.rig.engine import engine_source
from tests.rig.shapes import llama
from tests.rig.writer import begin, finish

RANK = 8


def write_adapter(path: Path, model: Path, seed: int = 0, merged: Path | None = None, scale: float = 1) -> Path:
    """For each attention query and feed-forward output. `merged`, a copy of the model, gets it added at `scale`."""
    reader, rng = gguf.GGUFReader(merged or model, "r+" if merged else "r"), np.random.default_rng(seed)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", RANK)
    for tensor in (each for each in reader.tensors if each.name.endswith(("attn_q.weight", "ffn_down.weight"))):
        columns, rows = map(int, tensor.shape)
        first = rng.normal(0, columns**-0.5, (RANK, columns)).astype(np.float32)
        second = rng.normal(0, 0.3, (rows, RANK)).astype(np.float32)
        writer.add_tensor(f"{tensor.name}.lora_a", first)
        writer.add_tensor(f"{tensor.name}.lora_b", second)
        if merged:
            tensor.data[:] += scale * second @ first
    finish(writer)
    return path


def write_coder(path: Path) -> Path:
    """With StarCoder's vocabulary, which has the tokens for filling in the middle."""
    arch, _, keys, layer = llama(1, 64, 64, 8, dim=8)
    writer, n_vocab = begin(path, arch, keys, engine_source() / "models" / "ggml-vocab-starcoder.gguf")
    shapes = {"token_embd.weight": (64, n_vocab), "output_norm.weight": (64,)}
    _fill(writer, shapes | {f"blk.0.{name}": shape for name, shape in layer(0)})
    return path


def write_reranker(path: Path, segments: int = 1) -> Path:
    """A BERT of one layer. With one segment it is as XLM-RoBERTa, which the engine ranks rightly."""
    keys = {"block_count": 1, "context_length": 512, "embedding_length": 32, "feed_forward_length": 32}
    keys |= {"attention.head_count": 2, "attention.layer_norm_epsilon": 1e-6, "attention.causal": False}
    writer, n_vocab = begin(path, "bert", keys, engine_source() / "models" / "ggml-vocab-bert-bge.gguf")
    writer.add_token_type_count(segments)
    shapes = {
        "token_embd.weight": (32, n_vocab),
        "token_types.weight": (32, segments),
        "position_embd.weight": (32, 512),
    }
    for name in ("token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm"):
        shapes |= {f"{name}.weight": (32,), f"{name}.bias": (32,)}
    for name in (
        "cls",
        *(f"blk.0.{each}" for each in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")),
    ):
        shapes |= {f"{name}.weight": (32, 32), f"{name}.bias": (32,)}
    _fill(writer, shapes | {"cls.output.weight": (32, 1), "cls.output.bias": (1,)})
    return path


def _fill(writer: gguf.GGUFWriter, shapes: dict[str, tuple[int, ...]]) -> None:
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        data = np.ones(shape) if name.endswith("norm.weight") else rng.normal(0, shape[0] ** -0.5, shape[::-1])
        writer.add_tensor(name, data.astype(np.float32))
    finish(writer)
