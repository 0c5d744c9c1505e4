"""Imported files, run by the real engine, against references that do not pass through the importer."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
from llama_cpp import Llama, llama_model_default_params
from llama_cpp._internals import LlamaModel
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from fitserve.models.gguf import read_header
from fitserve.models.importer import weights as weights_module
from fitserve.models.importer.checkpoint import Unsupported, read_config
from fitserve.models.importer.convert import Conversion
from fitserve.models.importer.tokenizer import add_vocabulary
from tests.models.files import BYTE_LEVEL, write_checkpoint
from tests.rig import engine_source, model
from tests.rig.writer import finish, read_metadata

LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
LLAMA3_ROPE["original_max_position_embeddings"] = 64
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def files_of(folder: Path):
    return lambda name: folder / name if (folder / name).exists() else None


def imported(folder: Path) -> Path:
    Conversion(files_of(folder), folder / "out.gguf").write()
    return folder / "out.gguf"


def edit(path: Path, **changes) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reference_logits(config: dict, weights: dict, tokens: list[int]) -> np.ndarray:
    """Llama's forward pass in the checkpoint's own layout."""
    weights = {name.removeprefix("model."): values.astype(np.float64) for name, values in weights.items()}
    size, rope = config["head_dim"], config.get("rope_scaling") or config.get("rope_parameters") or {}
    speeds = rope.get("rope_theta", config["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    if rope.get("rope_type") == "llama3":
        kept = np.clip((64 * speeds / (2 * np.pi) - 1) / 3, 0, 1)
        speeds = kept * speeds + (1 - kept) * speeds / 8
    angles = np.tile(np.outer(np.arange(len(tokens)), speeds), 2) / (rope["factor"] if "type" in rope else 1)

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * weights[f"{name}.weight"]

    def rotate(x):
        return x * np.cos(angles) + np.concatenate([-x[..., size // 2 :], x[..., : size // 2]], -1) * np.sin(angles)

    x = weights["embed_tokens.weight"][tokens]
    for layer in ("layers.0", "layers.1"):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(h, f"{layer}.self_attn.{p}_proj").reshape(len(x), -1, size).swapaxes(0, 1) for p in "qkv")
        k, v = (np.repeat(part, len(q) // len(part), 0) for part in (k, v))
        attention = np.tril(np.exp(rotate(q) @ rotate(k).swapaxes(1, 2) / size**0.5))
        mixed = (attention / attention.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(len(x), -1)
        x = x + linear(mixed, f"{layer}.self_attn.o_proj")
        gate, up = (
            linear(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp.{p}_proj") for p in ("gate", "up")
        )
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return linear(norm(x, "norm"), "lm_head" if "lm_head.weight" in weights else "embed_tokens")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": bfloat16, "shards": 3, "tie_word_embeddings": True, "rope_scaling": LLAMA3_ROPE},
        {"dtype": np.float16, "attention_bias": True, "mlp_bias": True, "intermediate_size": 80},
        {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 9000}, "architectures": ["MistralForCausalLM"]},
        {"rope_scaling": {"type": "linear", "factor": 4}, "num_key_value_heads": 4},
    ],
)
def test_the_engines_logits_are_the_checkpoints(tmp_path, monkeypatch, options):
    monkeypatch.setattr(weights_module, "VALUES_AT_ONCE", 3000)  # so that tensors take several pieces
    config, weights = write_checkpoint(tmp_path, **options)
    tokens = np.random.default_rng(1).integers(0, 256, 100).tolist()
    engine = Llama(str(imported(tmp_path)), n_ctx=256, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
    engine.eval(tokens)
    expected = reference_logits(config, weights, tokens)
    assert np.linalg.norm(engine.scores[:100] - expected) / np.linalg.norm(expected) < 0.04


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architectures": None}, "not named"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantized"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "yarn"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "with these parameters"),
        ({"sliding_window": 16}, "sliding window"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"hidden_size": 128}, "has the shape"),
        ({"num_hidden_layers": 3}, "lacks the tensor"),
        ({"num_hidden_layers": 1}, "which Llama does not"),
        ({"vocab_size": 200}, "ids outside"),
        ({"eos_token_id": None}, "ends an answer"),
    ],
)
def test_a_config_that_does_not_match_is_refused(tmp_path, changes, words):
    write_checkpoint(tmp_path)
    edit(tmp_path / "config.json", **changes)
    with pytest.raises(Unsupported, match=words):
        imported(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {"pre_tokenizer": {"type": "Whitespace"}},
        {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}},
        {"normalizer": {"type": "Lowercase"}},
        {"model": {"type": "Unigram", "vocab": [["a", 0.0]]}},
    ],
)
def test_an_unknown_tokenizer_is_refused(tmp_path, changes):
    write_checkpoint(tmp_path)
    edit(tmp_path / "tokenizer.json", **changes)
    with pytest.raises(Unsupported, match="its tokenizer"):
        imported(tmp_path)


def test_a_failure_in_mid_write_leaves_no_file(tmp_path):
    _, weights = write_checkpoint(tmp_path)
    weights["model.layers.1.mlp.up_proj.weight"][3, 3] = np.nan
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(Unsupported, match="not finite"):
        imported(tmp_path)
    assert not list(tmp_path.glob("out*"))


def test_the_template_file_and_the_generation_config_count(tmp_path):
    write_checkpoint(tmp_path)
    assert read_header(imported(tmp_path)).chat_template == "from the options"
    (tmp_path / "chat_template.jinja").write_text("from the file")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [257, 256]}')
    header = read_header(imported(tmp_path))
    assert header.chat_template == "from the file"
    assert [header.metadata[f"tokenizer.ggml.{end}_token_id"] for end in ("eos", "eot")] == [257, 256]


def split_by(pattern: str) -> dict:
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, BYTE_LEVEL | {"use_regex": False}]}


@pytest.mark.parametrize(
    ("name", "pre_tokenizer"),
    [
        ("gpt-2", BYTE_LEVEL),
        ("llama-bpe", split_by(LLAMA3_SPLIT)),
        ("qwen2", split_by(LLAMA3_SPLIT.replace("{1,3}", ""))),
        ("llama-spm", {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}),
    ],
)
def test_real_vocabularies_give_the_ids_that_the_engines_test_data_expects(tmp_path, name, pre_tokenizer):
    vocabulary = engine_source() / "models" / f"ggml-vocab-{name}.gguf"
    fields = {key.removeprefix("tokenizer.ggml."): field[0] for key, field in read_metadata(vocabulary).items()}
    ids = {token: index for index, token in enumerate(fields["tokens"])}
    merges = fields.get("merges") or [
        [token[:cut], token[cut:]]
        for token in sorted(ids, key=lambda token: -fields["scores"][ids[token]])
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    write_checkpoint(tmp_path)
    edit(tmp_path / "config.json", vocab_size=len(ids), eos_token_id=fields["eos_token_id"])
    bpe = {"vocab": ids, "merges": merges, "byte_fallback": name == "llama-spm", "ignore_merges": name == "llama-bpe"}
    start = {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": fields["tokens"][1]}}, {"Sequence": {}}]}
    edit(tmp_path / "tokenizer.json", model=bpe, pre_tokenizer=pre_tokenizer, added_tokens=[], post_processor=start)

    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
    add_vocabulary(writer, files_of(tmp_path), read_config(files_of(tmp_path)))
    finish(writer)
    engine = LlamaModel(path_model=str(tmp_path / "vocabulary.gguf"), params=vocabulary_only(), verbose=False)
    texts = Path(f"{vocabulary}.inp").read_bytes().split(b"\n__ggml_vocab_test__\n")[:-1]
    expected = [[1, *map(int, line.split())] for line in Path(f"{vocabulary}.out").read_text().splitlines()]
    assert [engine.tokenize(text, add_bos=True, special=False) for text in texts] == expected


def vocabulary_only():
    parameters = llama_model_default_params()
    parameters.vocab_only = True
    return parameters


def test_the_default_model_talks():
    engine = Llama(str(model("smollm2-135m")), n_ctx=256, n_threads=1, n_threads_batch=1, verbose=False)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (choice,) = engine.create_chat_completion(question, temperature=0, max_tokens=100)["choices"]
    assert "Paris" in choice["message"]["content"] and choice["finish_reason"] == "stop"
