"""The geometry of the rig's models: each is an architecture, a vocabulary, metadata and a layer's tensors."""

from collections.abc import Iterator

Tensors = Iterator[tuple[str, tuple[int, ...]]]  # shapes in ggml's order: the row length first


def attention(embd: int, heads: int, kv_heads: int, dim: int, *, qk_norm: bool, gated: bool = False) -> Tensors:
    yield "attn_q.weight", (embd, heads * dim * (2 if gated else 1))
    yield "attn_k.weight", (embd, kv_heads * dim)
    yield "attn_v.weight", (embd, kv_heads * dim)
    yield "attn_output.weight", (heads * dim, embd)
    if qk_norm:
        yield from norms(dim, "attn_q_norm", "attn_k_norm")


def feed_forward(embd: int, width: int, experts: int = 0) -> Tensors:
    suffix, stack = ("_exps", (experts,)) if experts else ("", ())
    yield f"ffn_gate{suffix}.weight", (embd, width, *stack)
    yield f"ffn_up{suffix}.weight", (embd, width, *stack)
    yield f"ffn_down{suffix}.weight", (width, embd, *stack)
    if experts:
        yield "ffn_gate_inp.weight", (embd, experts)


def norms(size: int, *names: str) -> Tensors:
    return ((f"{name}.weight", (size,)) for name in names)


def geometry(layers, context, embd, width, heads, kv_heads, dim) -> dict:
    return {
        "block_count": layers,
        "context_length": context,
        "embedding_length": embd,
        "feed_forward_length": width,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": dim,
        "attention.value_length": dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }


def llama(layers: int, embd: int, width: int, heads: int, dim: int = 128):
    def layer(_: int) -> Tensors:
        yield from norms(embd, "attn_norm", "ffn_norm")
        yield from attention(embd, heads, 8, dim, qk_norm=False)
        yield from feed_forward(embd, width)

    return "llama", "llama-bpe", geometry(layers, 131072, embd, width, heads, 8, dim), layer


def qwen3_moe(layers: int, embd: int, expert_width: int, heads: int):
    def layer(_: int) -> Tensors:
        yield from norms(embd, "attn_norm", "ffn_norm")
        yield from attention(embd, heads, 4, 128, qk_norm=True)
        yield from feed_forward(embd, expert_width, experts=128)

    keys = {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": expert_width}
    return "qwen3moe", "qwen2", geometry(layers, 262144, embd, 3 * embd, heads, 4, 128) | keys, layer


def qwen35(layers: int, context: int, embd: int, width: int, heads: int, value_heads: int):
    inner, conv = value_heads * 128, (2 * 16 + value_heads) * 128

    def layer(index: int) -> Tensors:
        yield from norms(embd, "attn_norm", "post_attention_norm")
        yield from feed_forward(embd, width)
        if index % 4 == 3:
            yield from attention(embd, heads, 4, 256, qk_norm=True, gated=True)
            return
        yield from {
            "attn_qkv.weight": (embd, conv),
            "attn_gate.weight": (embd, inner),
            "ssm_conv1d.weight": (4, conv),
            "ssm_dt.bias": (value_heads,),
            "ssm_a": (value_heads,),
            "ssm_beta.weight": (embd, value_heads),
            "ssm_alpha.weight": (embd, value_heads),
            "ssm_norm.weight": (128,),
            "ssm_out.weight": (inner, embd),
        }.items()

    keys = {
        "rope.dimension_sections": [11, 11, 10, 0],
        "rope.dimension_count": 64,
        "ssm.conv_kernel": 4,
        "ssm.inner_size": inner,
        "ssm.state_size": 128,
        "ssm.time_step_rank": value_heads,
        "ssm.group_count": 16,
    }
    return "qwen35", "qwen35", geometry(layers, context, embd, width, heads, 4, 256) | keys, layer


def gemma4(layers: int, embd: int, width: int, heads: int, kv_local: int, kv_global: int, window: int = 1024):
    sliding = [index % 6 != 5 for index in range(layers)]
    kv_heads = [kv_local if local else kv_global for local in sliding]

    def layer(index: int) -> Tensors:
        yield from norms(embd, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
        yield from attention(embd, heads, kv_heads[index], 256 if sliding[index] else 512, qk_norm=True)
        yield from feed_forward(embd, width)

    keys = {
        "attention.sliding_window": window,
        "attention.sliding_window_pattern": sliding,
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "rope.dimension_count": 512,
        "rope.dimension_count_swa": 256,
        "embedding_length_per_layer_input": 0,
    }
    return "gemma4", "gemma-4", geometry(layers, 262144, embd, width, heads, kv_heads, 512) | keys, layer


def with_keys(shape, arch: str, **more):
    _, vocab, keys, layer = shape
    return arch, vocab, keys | more, layer


def gemma4_with_table(per_layer: int):
    """Each layer has an input of its own, from one table that can be larger than all the other weights."""
    embd, shape = 256, gemma4(12, 256, 512, 2, 1, 1)

    def layer(index: int) -> Tensors:
        yield from shape[3](index)
        yield "inp_gate.weight", (embd, per_layer)
        yield "proj.weight", (per_layer, embd)
        yield from norms(embd, "post_norm")

    return *with_keys(shape, "gemma4", embedding_length_per_layer_input=per_layer)[:3], layer


def with_head(shape, *, alone: bool = False):
    """A Qwen 3.5 with one more block, which predicts the token after the next; or only that, for an `mtp-` file."""
    arch, vocab, keys, layer = shape
    blocks, embd = keys["block_count"], keys["embedding_length"]

    def any_layer(index: int) -> Tensors:
        if index == blocks:
            yield from (*layer(3), ("nextn.eh_proj.weight", (2 * embd, embd)))
            yield from norms(embd, "nextn.enorm", "nextn.hnorm")
        elif not alone:
            yield from layer(index)

    return arch, vocab, keys | {"block_count": blocks + 1, "nextn_predict_layers": 1}, any_layer


def gemma4_head(shape):
    """Two narrow layers that attend to the model's own cache."""
    _, vocab, keys, _ = shape
    outer, embd, sliding = keys["embedding_length"], 32, [True, False]

    def layer(index: int) -> Tensors:
        dim = 256 if sliding[index] else 512
        heads = keys["attention.head_count"]
        yield from norms(embd, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
        yield from (("attn_q.weight", (embd, heads * dim)), ("attn_output.weight", (heads * dim, embd)))
        yield from (*norms(dim, "attn_q_norm"), *norms(1, "layer_output_scale"), *feed_forward(embd, 64))

    own = {"block_count": 2, "nextn_predict_layers": 2, "embedding_length": embd, "embedding_length_out": outer}
    own |= {"feed_forward_length": 64, "attention.sliding_window_pattern": sliding}
    return (
        "gemma4-assistant",
        vocab,
        keys | own | {"attention.head_count_kv": keys["attention.head_count_kv"][-2:]},
        layer,
    )


HOLLOW = {
    "gemma4-12b": gemma4(48, 3840, 15360, 16, 8, 1),
    "llama3-8b": llama(32, 4096, 14336, 32),
    "qwen3-30b-a3b": qwen3_moe(48, 2048, 768, 32),
    "qwen35-9b-1m": qwen35(32, 1048576, 4096, 12288, 16, 32),
    "qwen35-9b-head": with_head(qwen35(32, 262144, 4096, 12288, 16, 32)),
    "thin": llama(16, 64, 64, 8),  # 64 KiB of cache a token, and next to nothing to compute
    "looped": with_keys(llama(4, 1024, 2048, 8), "nanbeige", num_loops=2),
    "wide-heads": llama(16, 1280, 2048, 8, dim=160),  # a size for which CUDA has no attention kernel
    "large-table": gemma4_with_table(4096),
}

TINY = {
    "tiny-dense": llama(2, 64, 128, 8, dim=16),
    "tiny-sliding": gemma4(6, 64, 128, 2, 1, 1, window=32),
    "tiny-recurrent": qwen35(4, 8192, 64, 128, 4, 16),
}
TINY["mtp-tiny-sliding"] = gemma4_head(TINY["tiny-sliding"])

# The next token follows mostly from the last, which a head can see, and a little from the context, which it cannot.
GUESSABLE = {
    "guessable-hybrid": with_head(("qwen35", "llama-spm", *qwen35(16, 32768, 1024, 3584, 8, 16)[2:])),
    "tiny-guessable": with_head(("qwen35", None, *TINY["tiny-recurrent"][2:])),
    "tiny-headless": ("qwen35", None, *TINY["tiny-recurrent"][2:]),
    "mtp-tiny-headless": with_head(("qwen35", None, *TINY["tiny-recurrent"][2:]), alone=True),
}


def all_tensors(arch: str, keys: dict, layer, n_vocab: int) -> Tensors:
    embd = keys["embedding_length"]
    yield "token_embd.weight", (embd, n_vocab)
    yield "output_norm.weight", (embd,)
    yield ("rope_freqs.weight", (256,)) if arch.startswith("gemma4") else ("output.weight", (embd, n_vocab))
    if outer := keys.get("embedding_length_out"):
        yield "nextn.pre_projection.weight", (2 * outer, embd)
        yield "nextn.post_projection.weight", (embd, outer)
    if per_layer := keys.get("embedding_length_per_layer_input"):
        yield "per_layer_token_embd.weight", (per_layer * keys["block_count"], n_vocab)
        yield "per_layer_model_proj.weight", (embd, per_layer * keys["block_count"])
        yield from norms(per_layer, "per_layer_proj_norm")
    for index in range(keys["block_count"]):
        yield from ((f"blk.{index}.{name}", shape) for name, shape in layer(index))
