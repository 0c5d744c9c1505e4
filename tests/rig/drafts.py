"""Models that count, with EAGLE3 and block drafts whose made-up weights really predict them.

A token's embedding is a set of clock hands, so the next token's is a fixed rotation of it. A block draft attends to the
model's layer inputs of one block earlier, and rotates them. So it drafts well only if it gets the right rows at the
right positions. Noise makes a share of the draft tokens wrong.
"""

from pathlib import Path

import numpy as np

from tests.rig import shapes
from tests.rig.shapes import Tensors, attention, feed_forward, geometry, norms

KINDS = ("dflash", "dflash2", "dspark", "eagle3")
BLOCK = 8
MASK_TOKEN = 3
EAGLE3_TOKENS = 8000  # a quarter of the vocabulary, as in published ones
RANK, TOP_K, KERNEL, GROUP = 8, 4, 2, 16
ROPE_BASE = 100.0  # low, so that a narrow head tells neighbouring positions apart

COUNTING = {
    "counting": ("llama", "llama-spm", *shapes.llama(12, 512, 2048, 8, dim=64)[2:]),
    "tiny-counting": ("llama", None, *shapes.llama(4, 64, 128, 8, dim=8)[2:]),
    "tiny-counting-hybrid": ("qwen35", None, *shapes.TINY["tiny-recurrent"][2:]),
}
DRAFTED = COUNTING | {name: shapes.HOLLOW[name] for name in ("llama3-8b", "qwen35-9b-1m")}
DRAFTED["tiny-dense"] = ("llama", None, *shapes.TINY["tiny-dense"][2:])  # whose drafts are all but always wrong
DRAFTS = {f"{kind}-{name}": (kind, name) for kind in KINDS for name in DRAFTED}


def write_counting(path: Path, engine_source: Path, name: str) -> None:
    """After token n it says n + 1. Its layers add a little that depends on the context."""
    arch, vocab, keys, layer = COUNTING[name]
    writer, n_vocab = _begin(path, engine_source, arch, vocab, keys)
    embedding = Clocks(keys["embedding_length"], n_vocab).embedding()
    chosen = {"token_embd.weight": embedding, "output.weight": _output(embedding)}
    _finish(writer, shapes.all_tensors(arch, keys, layer, n_vocab), chosen, quantized=bool(vocab))


def write_draft(path: Path, engine_source: Path, kind: str, target: str, **other_keys: object) -> None:
    """For a hollow model it is hollow too, and as large as published ones are."""
    from tests.rig.writer import finish_hollow  # gguf is slow to import

    _, vocab, target_keys, _ = DRAFTED[target]
    is_hollow = target in shapes.HOLLOW
    keys = _keys(kind, target_keys, is_hollow=is_hollow) | other_keys
    writer, n_vocab = _begin(path, engine_source, "eagle3" if kind == "eagle3" else "dflash", vocab, keys)
    writer.add_mask_token_id(MASK_TOKEN)
    if is_hollow:
        finish_hollow(writer, path, _tensors(kind, keys, n_vocab, n_draft_vocab=32000))
        return
    clocks = Clocks(keys["embedding_length"], n_vocab)
    chosen = _eagle3_weights(keys, clocks) if kind == "eagle3" else _block_weights(kind, keys, clocks)
    _finish(writer, _tensors(kind, keys, n_vocab, len(chosen.get("d2t", ()))), chosen, quantized=bool(vocab))


class Clocks:
    """Each pair of coordinates is a hand that turns at its own speed. The first stands still."""

    def __init__(self, width: int, n_vocab: int) -> None:
        turns = np.random.default_rng(0).permutation(np.arange(1, n_vocab // 2))[: width // 2 - 1]
        self.speeds = 2 * np.pi * np.array([0, *turns]) / n_vocab
        self.width, self.n_vocab = width, n_vocab

    def embedding(self) -> np.ndarray:
        angles = np.arange(self.n_vocab)[:, None] * self.speeds
        return np.sqrt(2) * np.stack([np.cos(angles), np.sin(angles)], axis=2).reshape(self.n_vocab, self.width)

    def forward(self, tokens: int) -> np.ndarray:
        """The matrix that turns a token's embedding into that of a later one."""
        cos, sin = np.diag(np.cos(tokens * self.speeds)), np.diag(np.sin(tokens * self.speeds))
        return np.kron(cos, np.eye(2)) + np.kron(sin, [[0, -1], [1, 0]])

    def noise(self) -> np.ndarray:
        """As strong as lets the right token win about four times in five."""
        needed_deviations = np.sqrt(2 * np.log(self.n_vocab)) + 0.45
        return np.sqrt(self.width / needed_deviations**2 - 1) * _random("noise", (self.width, self.width))


def _output(embedding: np.ndarray) -> np.ndarray:
    return np.roll(embedding, 1, axis=0) * 16 / embedding.shape[1]


def _fusion(width: int) -> np.ndarray:
    """Pass the first layer's input on, with a mix of what the next two differ by, so that their order matters."""
    mix = _random("mix", (width, width))
    return np.hstack([np.eye(width), mix, -mix])


def _block_weights(kind: str, keys: dict, clocks: Clocks) -> dict[str, np.ndarray]:
    width, heads, dim = clocks.width, keys["attention.head_count"], keys["attention.key_length"]
    angles = BLOCK * ROPE_BASE ** (-np.arange(0, dim, 2) / dim)
    query, key = np.zeros((width, width)), np.zeros((width, width))
    query[:, 0] = np.tile(np.concatenate([np.cos(angles), -np.sin(angles)]), heads)
    key[:, 0] = np.tile(np.repeat([1, 0], dim // 2), heads)
    rows_predict_the_next_token = kind == "dspark" and keys.get("sample_from_anchor", True)
    ahead = BLOCK if rows_predict_the_next_token else BLOCK - 1
    convolution = np.zeros((2, KERNEL, width))
    convolution[:, 0] = 1
    return {
        "fc.weight": _fusion(width),
        "blk.0.attn_q.weight": query,
        "blk.0.attn_k.weight": key,
        "blk.0.attn_q_norm.weight": np.full(dim, 20.0),
        "blk.0.attn_v.weight": np.eye(width),
        "blk.0.attn_output.weight": 10 * (clocks.forward(ahead) + clocks.noise()),
        "blk.0.attn_conv_base": convolution,
        "blk.0.ffn_conv_base": convolution,
    }


def _eagle3_weights(keys: dict, clocks: Clocks) -> dict[str, np.ndarray]:
    """Each row attends to itself, and takes the mean of its token and the rotated state of the token before."""
    width = clocks.width
    constant = np.zeros((width, 2 * width))
    constant[::2, 0] = 4
    known_tokens = np.arange(8, min(clocks.n_vocab, EAGLE3_TOKENS))[::-1]  # a smaller vocabulary, in another order
    return {
        "fc.weight": _fusion(width),
        "blk.0.attn_q.weight": constant,
        "blk.0.attn_k.weight": constant,
        "blk.0.attn_v.weight": np.hstack([np.eye(width), clocks.forward(1)]),
        "blk.0.attn_output.weight": 10 * np.eye(width),
        "output.weight": _output(clocks.embedding())[known_tokens] @ (np.eye(width) + clocks.noise()),
        "d2t": known_tokens,
    }


def _keys(kind: str, target: dict, *, is_hollow: bool) -> dict:
    width, blocks = target["embedding_length"], target["block_count"]
    is_large = is_hollow and kind != "eagle3"
    heads, kv_heads = (32, 8) if is_hollow else (width // 64, width // 64)
    keys = geometry(5 if is_large else 1, target["context_length"], width, 3 * width, heads, kv_heads, width // heads)
    keys["rope.freq_base"] = ROPE_BASE
    keys["target_layers"] = [2, 10, 18, 26, 30] if is_large else [1, blocks // 2, blocks - 1]
    if kind == "eagle3":
        return keys | {"target_hidden_size": width, "norm_before_residual": True}
    keys["block_size"] = 16 if is_large else BLOCK
    if "rope.dimension_sections" in target:
        keys["rope.dimension_sections"] = [width // heads // 2, 0, 0, 0]
    if kind == "dflash2":
        keys |= {"conv_kernel_size": KERNEL, "conv_group_size": GROUP, "selector_rank": RANK, "selector_top_k": TOP_K}
    return keys


def _tensors(kind: str, keys: dict, n_vocab: int, n_draft_vocab: int) -> Tensors:
    width = keys["embedding_length"]
    yield "fc.weight", (len(keys["target_layers"]) * width, width)
    yield from norms(width, "output_norm")
    if kind == "eagle3":
        yield from (("output.weight", (width, n_draft_vocab)), ("d2t", (n_draft_vocab,)))
    else:
        yield from norms(width, "enc.output_norm")
    if kind == "dspark":
        yield from (("markov_w1.weight", (RANK, n_vocab)), ("markov_w2.weight", (RANK, n_vocab)))
    if kind == "dflash2":
        yield from (("selector_predecessor.weight", (RANK, n_vocab)), ("selector_successor.weight", (RANK, n_vocab)))
        yield "selector_hidden.weight", (width, RANK)
    for block in range(keys["block_count"]):
        yield from ((f"blk.{block}.{name}", shape) for name, shape in _layer(kind, keys))


def _layer(kind: str, keys: dict) -> Tensors:
    width = keys["embedding_length"]
    heads = keys["attention.head_count"], keys["attention.head_count_kv"], keys["attention.key_length"]
    yield from norms(width, "attn_norm", "ffn_norm")
    yield from feed_forward(width, keys["feed_forward_length"])
    if kind == "eagle3":  # it takes a token's embedding and a hidden state side by side
        yield from norms(width, "attn_norm_2")
        yield from (dict(attention(2 * width, *heads, qk_norm=False)) | {"attn_output.weight": (width, width)}).items()
    else:
        yield from attention(width, *heads, qk_norm=True)
    if kind == "dflash2":
        for part in ("attn", "ffn"):
            yield f"{part}_conv_base", (width, KERNEL, 2)
            yield f"{part}_conv_proj.weight", (width, 2 * KERNEL * width // GROUP)


def _random(name: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(list(name.encode())).standard_normal(shape, np.float32) * shape[-1] ** -0.5


def _usual_weights(name: str, shape: tuple[int, ...]) -> np.ndarray:
    if "norm" in name or name.endswith("ssm_a"):
        return np.full(shape, 1 if "norm" in name else -0.02)
    adds_little = any(part in name for part in ("ffn_down", "attn_output", "ssm_out", "conv_proj"))
    return _random(name, shape) * (0.05 if adds_little else 1)


def _begin(path: Path, engine_source: Path, arch: str, vocab: str | None, keys: dict):
    from tests.rig.writer import begin

    return begin(path, arch, keys, vocab and engine_source / "models" / f"ggml-vocab-{vocab}.gguf")


def _finish(writer, tensors: Tensors, chosen: dict[str, np.ndarray], *, quantized: bool) -> None:
    import gguf

    from tests.rig.writer import Type, finish

    for name, shape in tensors:
        data = chosen[name] if name in chosen else _usual_weights(name, shape[::-1])
        if name == "d2t":
            writer.add_tensor(name, data.astype(np.int64))
            continue
        kind = Type.Q8_0 if quantized and data.ndim == 2 and shape[0] % 32 == 0 else Type.F32
        writer.add_tensor(name, gguf.quantize(data.astype(np.float32), kind), raw_dtype=kind)
    finish(writer)
