"""Tell the GGUF files that only Ollama reads rightly, because it patches them as it loads them.

The engine refuses most of them. Some it loads, and then computes with the wrong RoPE or the wrong tokenizer.
"""

from fitserve.models.header import Header

OWN_ARCHITECTURES = {
    *("gptoss", "mllama", "qwen25vl", "glmocr", "glm4moelite", "deepseekocr", "olmo3", "nemotron_h_omni"),
}
ENCODER_TENSORS = ("v.", "a.", "mm.", "model.vision_tower.")
# What only Ollama's converter writes, by architecture. A key that starts with a dot follows the architecture's name.
OWN_KEYS = {
    "gemma3": (
        *(".mm.tokens_per_image", ".rope.global.freq_base", ".rope.local.freq_base"),
        *("tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"),
    ),
    "mistral3": (".rope.scaling.beta_fast", ".rope.scaling.mscale_all_dim", ".rope.scaling_beta"),
}
OWN_TENSORS = {
    "gemma3": ("dense.0.weight",),
    "lfm2": ("output_norm.weight",),
    "nemotron_h_moe": ("blk.0.ffn_latent_in.weight", "blk.N.ffn_latent_in.weight"),
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), ("blk.0.ssm_dt", "blk.N.ssm_dt")),
}


def needs_ollama(header: Header, *, in_its_store: bool) -> str | None:
    """Why the engine cannot be trusted with the file. People copy such files out of the store too."""
    architecture = header.architecture
    if architecture in OWN_ARCHITECTURES:
        return f"its architecture '{architecture}' is Ollama's own, not llama.cpp's"
    if in_its_store and any(map(header.has_tensor, ENCODER_TENSORS)):
        return "Ollama packs its image encoder into the model's file, which llama.cpp refuses"

    keys = [architecture + key if key.startswith(".") else key for key in OWN_KEYS.get(architecture, ())]
    marks = [key for key in keys if key in header.metadata]
    if in_its_store:
        marks += [name for name in OWN_TENSORS.get(architecture, ()) if name in header.tensors]
    if architecture == "gemma4" and header.metadata.get("tokenizer.ggml.model") == "llama":
        marks.append("the wrong kind of tokenizer")
    if marks:
        return f"it is in a form that Ollama patches as it loads it, and llama.cpp would misread ({marks[0]})"
    return None
