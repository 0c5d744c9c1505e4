"""Write GGUF files from a shape.

A hollow model has a published model's geometry and a real vocabulary, but its tensor data is a hole
in a sparse file. The engine sizes and allocates it like the real one, and it takes 15 MB of disk.
"""

import math
import struct
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from tests.rig.shapes import Tensors, all_tensors

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def read_metadata(path: Path) -> dict[str, tuple]:
    """Map each key to (value, type, item type). `gguf.GGUFReader` needs half a minute for one large vocabulary."""
    kinds = gguf.GGUFValueType
    scalars = {kinds.UINT32: "<I", kinds.INT32: "<i", kinds.FLOAT32: "<f", kinds.BOOL: "<?", kinds.UINT64: "<Q"}

    def read(kind):
        if kind == kinds.STRING:
            return file.read(read(kinds.UINT64)).decode()
        return struct.unpack(scalars[kind], file.read(struct.calcsize(scalars[kind])))[0]

    fields = {}
    with path.open("rb") as file:
        file.seek(16)
        for _ in range(read(kinds.UINT64)):
            key, kind = read(kinds.STRING), kinds(read(kinds.UINT32))
            item = kinds(read(kinds.UINT32)) if kind == kinds.ARRAY else None
            value = read(kind) if item is None else [read(item) for _ in range(read(kinds.UINT64))]
            fields[key] = (value, kind, item)
    return fields


def begin(path: Path, arch: str, keys: dict, vocabulary: Path | None) -> tuple[gguf.GGUFWriter, int]:
    """With the vocabulary's size. Without one, a model takes token ids below 256."""
    writer = gguf.GGUFWriter(path, arch)
    for key, value in (keys if vocabulary else keys | {"vocab_size": 256}).items():
        writer.add_key_value(f"{arch}.{key}", value, _value_type(value))
    if not vocabulary:
        writer.add_tokenizer_model("none")
        return writer, 256
    fields = read_metadata(vocabulary)
    for key, field in fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, *field)
    if "tokenizer.chat_template" not in fields:
        writer.add_chat_template(CHATML)
    return writer, len(fields["tokenizer.ggml.tokens"][0])


def write_guessable(path: Path, engine_source: Path, arch: str, vocab: str | None, keys: dict, layer) -> None:
    """Layers add little to a token's embedding, and the head passes it on. Tensors of one name are the same in all."""
    writer, n_vocab = begin(path, arch, keys, vocab and engine_source / "models" / f"ggml-vocab-{vocab}.gguf")
    for name, shape in all_tensors(arch, keys, layer, n_vocab):
        data = np.random.default_rng(list(name.encode())).standard_normal(shape[::-1], np.float32)
        if name.endswith("ssm_a") or "norm" in name:
            data[:] = 1 if "norm" in name else -0.02
        elif name != "token_embd.weight":
            adds = any(part in name for part in ("ffn_down", "attn_output", "ssm_out", "eh_proj"))
            data *= shape[0] ** -0.5 * ((0.025 if vocab else 0.1) if adds else 1)
        if "eh_proj" in name:
            data += np.eye(*data.shape, dtype=np.float32)
        kind = Type.Q8_0 if vocab and data.ndim == 2 and shape[0] % 32 == 0 else Type.F32
        writer.add_tensor(name, gguf.quantize(data, kind), raw_dtype=kind)
    finish(writer)


def write_tiny(path: Path, arch: str, _vocab: str, keys: dict, layer) -> None:
    """Random weights and no tokenizer: it really computes, so a wrongly reused cache shows in its logits."""
    (writer, n_vocab), rng = begin(path, arch, keys, None), np.random.default_rng(0)
    for name, shape in all_tensors(arch, keys, layer, n_vocab):
        if name.endswith("ssm_a"):
            data = np.full(shape, -0.02)  # a slow decay, so that the state remembers
        elif "norm" in name or "rope" in name:
            unscaled_attention = arch == "gemma4" and "q_norm" in name
            data = np.full(shape, 0.06 if unscaled_attention else 1.0)
        else:
            data = rng.normal(0, shape[0] ** -0.5, shape[::-1])
        writer.add_tensor(name, data.astype(np.float32))
    finish(writer)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_hollow(path: Path, engine_source: Path, arch: str, vocab: str, keys: dict, layer, quant=Type.Q4_0) -> None:
    writer, n_vocab = begin(path, arch, keys, vocab and engine_source / "models" / f"ggml-vocab-{vocab}.gguf")
    finish_hollow(writer, path, all_tensors(arch, keys, layer, n_vocab), quant)


def finish_hollow(writer: gguf.GGUFWriter, path: Path, tensors: Tensors, quant=Type.Q4_0) -> None:
    data_size = 0
    for name, shape in tensors:
        in_blocks = len(shape) > 1 and shape[0] % max(32, gguf.GGML_QUANT_SIZES[quant][0]) == 0
        kind = quant if in_blocks and not any(part in name for part in ("gate_inp", "conv_base")) else Type.F32
        if name == "d2t":  # a draft's token ids
            kind = Type.I64
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = math.prod(shape) // block * block_bytes
        writer.add_tensor_info(name, shape[::-1], np.dtype(np.float32), size, raw_dtype=kind)
        data_size += writer.ggml_pad(size, writer.data_alignment)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(writer.ggml_pad(path.stat().st_size, writer.data_alignment) + data_size)


def _value_type(value) -> gguf.GGUFValueType:
    return gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
