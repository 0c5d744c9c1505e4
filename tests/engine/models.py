"""The rig's tiny models with narrower layers. They have the same kinds of cache, and compute several times faster."""

from pathlib import Path

from tests import rig
from tests.rig import shapes
from tests.rig.files import built

SSM_HEADS = 2  # of 128 values each
WINDOW_DIM = 32  # of a head in a sliding layer


def path_of(name):
    shape = (shapes.TINY | shapes.GUESSABLE).get(name)
    if shape is None or shape[0] == "llama":
        return rig.model(name)
    sources = Path(__file__), Path(shapes.__file__), Path(shapes.__file__).with_name("writer.py")
    return built(f"narrow-{name}.gguf", lambda path: _write(path, name, shape), *sources)


def _write(path, name, shape):
    from tests.rig.writer import write_guessable, write_tiny  # gguf is slow to import

    arch, vocab, keys, layer = shape
    keys, layer = _narrow_recurrent(keys, layer) if arch == "qwen35" else _narrow_sliding(keys, layer)
    if name in shapes.TINY:
        write_tiny(path, arch, vocab, keys, layer)
    else:
        write_guessable(path, rig.engine_source(), arch, vocab, keys, layer)


def _narrow_recurrent(keys, layer):
    width, inner, dim = keys["embedding_length"], SSM_HEADS * 128, keys["attention.key_length"]
    narrower = {
        "attn_qkv.weight": (width, 3 * inner),
        "attn_gate.weight": (width, inner),
        "ssm_conv1d.weight": (4, 3 * inner),
        "ssm_dt.bias": (SSM_HEADS,),
        "ssm_a": (SSM_HEADS,),
        "ssm_beta.weight": (width, SSM_HEADS),
        "ssm_alpha.weight": (width, SSM_HEADS),
        "ssm_out.weight": (inner, width),
        **dict(shapes.attention(width, 1, 1, dim, qk_norm=True, gated=True)),
    }
    changed = {"ssm.inner_size": inner, "ssm.time_step_rank": SSM_HEADS, "ssm.group_count": SSM_HEADS}
    changed |= {"attention.head_count": 1, "attention.head_count_kv": 1}
    return keys | changed, lambda index: [(name, narrower.get(name, size)) for name, size in layer(index)]


def _narrow_sliding(keys, layer):
    heads = keys["attention.head_count"]
    narrower = dict(shapes.attention(keys["embedding_length"], heads, 1, WINDOW_DIM, qk_norm=True))

    def narrow_layer(index):
        is_sliding = keys["attention.sliding_window_pattern"][index]
        return [(name, narrower.get(name, size) if is_sliding else size) for name, size in layer(index)]

    changed = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
    return keys | dict.fromkeys(changed, WINDOW_DIM), narrow_layer
