"""A LoRA adapter, a BERT, a projector and a code model, each tiny and really computing."""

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
    for tensor in (tensor for tensor in reader.tensors if tensor.name.endswith(("attn_q.weight", "ffn_down.weight"))):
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
    """With one segment it is as XLM-RoBERTa, which the engine ranks rightly."""
    head = {"cls.weight": (32, 32), "cls.bias": (32,), "cls.output.weight": (32, 1), "cls.output.bias": (1,)}
    return write_bert(path, segments, head)


def write_bert(path: Path, segments: int = 2, head: dict | None = None) -> Path:
    """Of one layer. It states no pooling."""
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
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down"):
        shapes |= {f"blk.0.{name}.weight": (32, 32), f"blk.0.{name}.bias": (32,)}
    _fill(writer, shapes | (head or {}))
    return path


def _fill(writer: gguf.GGUFWriter, shapes: dict[str, tuple[int, ...]]) -> None:
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        data = np.ones(shape) if name.endswith("norm.weight") else rng.normal(0, shape[0] ** -0.5, shape[::-1])
        writer.add_tensor(name, data.astype(np.float32))
    finish(writer)


def write_projector(
    path: Path, kind: str = "gemma3", width: int = 32, feed_forward: int = 32, output: int = 64
) -> Path:
    """Of one layer. Gemma 3's scales every picture to one size, and Qwen2-VL's makes more tokens of a larger one."""
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_string("clip.projector_type", kind)
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    keys = {"embedding_length": width, "attention.head_count": 1, "feed_forward_length": feed_forward, "block_count": 1}
    for key, value in (keys | {"projection_dim": output, "image_size": 224, "patch_size": 14}).items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for name in ("mean", "std"):
        writer.add_array(f"clip.vision.image_{name}", [0.5] * 3)

    shapes = {"v.patch_embd.weight": (14, 14, 3, width)}
    matrices = {f"v.blk.0.attn_{name}": (width, width) for name in ("q", "k", "v", "out")}
    matrices |= {"v.blk.0.ffn_up": (width, feed_forward), "v.blk.0.ffn_down": (feed_forward, width)}
    if kind == "gemma3":
        shapes |= {"v.patch_embd.bias": (width,), "v.position_embd.weight": (width, 256)}
        shapes |= {"mm.input_projection.weight": (output, width), "mm.soft_emb_norm.weight": (width,)}
    else:
        shapes |= {"v.patch_embd.weight.1": (14, 14, 3, width)}
        matrices |= {"mm.0": (4 * width, 4 * width), "mm.2": (4 * width, output)}
    for name, shape in matrices.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[1:]}
    for name in ("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"):
        shapes |= {f"{name}.weight": (width,), f"{name}.bias": (width,)}
    _fill(writer, shapes)
    return path
