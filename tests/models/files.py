"""Small GGUF files and safetensors checkpoints, written with their formats' own libraries."""

import hashlib
import json
from pathlib import Path

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode
from safetensors.numpy import save_file

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}


def write_gguf(path: Path, arch: str = "llama", keys: dict | None = None, tensors=("a", "b"), **options) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, arch, **options)
    writer.add_token_list(["one", "two"])
    for key, value in (keys or {}).items():
        (writer.add_string if isinstance(value, str) else writer.add_uint32)(key, value)
    for name in tensors:
        writer.add_tensor(name, np.ones((4, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_split(path: Path) -> list[Path]:
    write_gguf(path, tensors=("a", "b", "c"), split_max_tensors=1)
    return sorted(path.parent.glob(f"{path.stem}-0*"))


def write_projector(path: Path, width: int = 64) -> Path:
    return write_gguf(path, "clip", {"clip.projector_type": "gemma3", "clip.vision.projection_dim": width})


def put_in_ollama(store: Path, name: str, weights: Path, blob: str | None = None, **modelfile) -> None:
    """Link the weights into a store of Ollama's, with a blob for each of `system`, `params` and `messages`."""
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    digests = {"model": blob or hashlib.sha256(bytes(weights)).hexdigest()}
    if not (link := store / f"blobs/sha256-{digests['model']}").exists():
        link.symlink_to(weights)
    for kind, content in modelfile.items():
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        digests[kind] = hashlib.sha256(data).hexdigest()
        (store / f"blobs/sha256-{digests[kind]}").write_bytes(data)
    layers = [{"mediaType": f"application/vnd.ollama.image.{k}", "digest": f"sha256:{d}"} for k, d in digests.items()]
    manifest = store / "manifests/registry.ollama.ai/library" / name.replace(":", "/")
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"layers": layers}))


def write_checkpoint(folder: Path, dtype=np.float32, shards: int = 1, **changes) -> tuple[dict, dict]:
    """A two-layer Llama with random weights and a vocabulary of bytes. Returns its config and weights."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 264,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 256,
        "rope_theta": 500,
        "eos_token_id": 257,
    } | changes
    weights = {name: values.astype(dtype) for name, values in _random_weights(config).items()}
    vocabulary = {text: byte for byte, text in bytes_to_unicode().items()} | {"ab": 256}
    documents = {
        "config.json": config,
        "tokenizer_config.json": {"chat_template": "from the options"},
        "tokenizer.json": {
            "model": {"type": "BPE", "vocab": vocabulary, "merges": [["a", "b"]]},
            "added_tokens": [{"id": 257, "content": "<end>", "special": True}],
            "pre_tokenizer": BYTE_LEVEL,
        },
    }
    homes = {
        name: f"model-{i % shards}.safetensors" if shards > 1 else "model.safetensors" for i, name in enumerate(weights)
    }
    if shards > 1:
        documents["model.safetensors.index.json"] = {"weight_map": homes}
    folder.mkdir(parents=True, exist_ok=True)
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    for home in set(homes.values()):
        save_file({name: weights[name] for name in weights if homes[name] == home}, folder / home)
    return config, weights


def _random_weights(config: dict) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    width, inner, size = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    weights = {"model.embed_tokens.weight": rng.normal(0, 0.3, (size, width))}
    weights["model.norm.weight"] = rng.uniform(0.5, 1.5, width)
    if not config.get("tie_word_embeddings"):
        weights["lm_head.weight"] = rng.normal(0, 0.3, (size, width))
    for layer in range(config["num_hidden_layers"]):
        for name in ("input_layernorm", "post_attention_layernorm"):
            weights[f"model.layers.{layer}.{name}.weight"] = rng.uniform(0.5, 1.5, width)
        for name, shape in {
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, queries),
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
        }.items():
            weights[f"model.layers.{layer}.{name}.weight"] = rng.normal(0, shape[1] ** -0.5, shape)
            if config.get("mlp_bias" if "mlp" in name else "attention_bias"):
                weights[f"model.layers.{layer}.{name}.bias"] = rng.normal(0, 0.3, shape[0])
    return weights
