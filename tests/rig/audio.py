"""Made-up sounds in real file formats, and projectors with random weights that hear them."""

import base64
import io
from pathlib import Path

import av
import gguf
import numpy as np

from tests.rig.writer import finish

RATE = 16_000
MELS = 128
FORMATS = {  # FFmpeg's container and codec
    "wav": ("wav", "pcm_s16le"),
    "wav24": ("wav", "pcm_s24le"),
    "wav-float": ("wav", "pcm_f32le"),
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "ogg": ("ogg", "libopus"),
    "webm": ("webm", "libopus"),
    "m4a": ("ipod", "aac"),
}
TINY = {"layers": 1, "width": 32, "feed_forward": 32, "heads": 2, "channels": (4, 2), "output": 64}
# The published geometry of Gemma 4 E2B's encoder, and of Whisper large's.
REAL_SIZES = {
    "gemma4a": {"layers": 12, "width": 1024, "feed_forward": 4096, "heads": 8, "channels": (128, 32)},
    "qwen2a": {"layers": 32, "width": 1280, "feed_forward": 5120, "heads": 20},
}


def sound(seconds: float, rate: int = RATE, pitch: float = 220) -> np.ndarray:
    """A wavering tone with overtones, the same at every rate. It fades in and out."""
    time = np.arange(round(seconds * rate)) / rate
    phase = 2 * np.pi * pitch * (time + 0.02 * np.sin(5 * time))
    fade = np.minimum(1, 20 * np.minimum(time, seconds - time))
    return 0.2 * fade * sum(np.sin(overtone * phase) / overtone for overtone in range(1, 9))


class _Pipe(io.BytesIO):
    def seekable(self):
        return False


def audio_file(samples, rate=RATE, format="wav", channels=1, *, piped=False, title="") -> bytes:
    """`samples` has a column for each channel, or is one for all. A piped file's header does not know its length."""
    columns = samples if samples.ndim == 2 else np.tile(samples[:, None], channels)
    container_name, codec = FORMATS[format]
    file, layout = _Pipe() if piped else io.BytesIO(), f"{columns.shape[1]}c"
    with av.open(file, "w", container_name) as container:
        container.metadata["title"] = title
        stream = container.add_stream(codec, rate, layout=layout)
        if len(samples):
            frame = av.AudioFrame.from_ndarray(columns.astype(np.float32).reshape(1, -1), "flt", layout)
            frame.sample_rate, frame.pts = rate, 0
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def about(*files: bytes, question: str = "What is said?") -> list[dict]:
    """The messages of a chat about these files."""
    clips = [{"data": base64.b64encode(file).decode(), "format": "wav"} for file in files]
    parts = [{"type": "input_audio", "input_audio": clip} for clip in clips]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]


EXACT = "-t", "1", "-c", "2048", "-fa", "off", "-ctk", "f32", "-ctv", "f32"
CLIP = audio_file(sound(2))
GREEDY = {"temperature": 0, "max_tokens": 16, "logprobs": True, "top_logprobs": 1, "cache_prompt": False}


def ask(http, *files, **fields):
    return http.post("/v1/chat/completions", json={"messages": about(*files), **GREEDY, **fields})


def heard(http, *files):
    """The prompt's length, the bytes of the greedy tokens, and the first one's logprob."""
    answer = ask(http, *files).raise_for_status().json()
    tokens = answer["choices"][0]["logprobs"]["content"]
    text = b"".join(bytes(token["bytes"]) for token in tokens)  # llama-server joins those that split a character
    return answer["usage"]["prompt_tokens"], text, tokens[0]["logprob"]


def write_audio_projector(
    path: Path, kind: str = "gemma4a", *, hollow: bool = False, sees: bool = False, **sizes
) -> Path:
    """Gemma 4's conformer, its 12B model's plain projection (gemma4ua), or Qwen2-Audio's Whisper (qwen2a).

    One that `sees` also has an encoder for pictures, of the size of Gemma 4 E2B's.
    """
    sizes = TINY | sizes
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_bool("clip.has_audio_encoder", True)
    writer.add_string("clip.audio.projector_type", kind)
    keys = {"embedding_length": sizes["width"], "feed_forward_length": sizes["feed_forward"], "num_mel_bins": MELS}
    keys |= {"attention.head_count": sizes["heads"], "projection_dim": sizes["output"]}
    keys["block_count"] = 0 if kind == "gemma4ua" else sizes["layers"]
    for key, value in keys.items():
        writer.add_uint32(f"clip.audio.{key}", value)
    writer.add_float32("clip.audio.attention.layer_norm_epsilon", 1e-6)

    shapes = {"gemma4a": _conformer, "gemma4ua": _projection, "qwen2a": _whisper}[kind](**sizes)
    if sees:
        shapes |= _add_vision(writer, sizes["output"])
    if hollow:
        _finish_hollow(writer, path, shapes)
        return path
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        is_norm = len(shape) == 1 and name.endswith("weight")
        data = np.ones(shape) if is_norm else rng.normal(0, np.prod(shape[:-1] or 1000) ** -0.5, shape[::-1])
        writer.add_tensor(name, data.astype(_type_of(name, shape)))
    finish(writer)
    return path


def _type_of(name: str, shape: tuple) -> type:
    is_matrix = name.endswith("weight") and len(shape) in (2, 3) and "conv_dw" not in name and "position" not in name
    return np.float16 if is_matrix else np.float32


def _finish_hollow(writer: gguf.GGUFWriter, path: Path, shapes: dict) -> None:
    total = 0
    for name, shape in shapes.items():
        kind = np.dtype(_type_of(name, shape))
        size = int(np.prod(shape)) * kind.itemsize
        writer.add_tensor_info(name, shape[::-1], kind, size)
        total += writer.ggml_pad(size, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(writer.ggml_pad(path.stat().st_size, writer.data_alignment) + total)


def _add_vision(writer: gguf.GGUFWriter, output: int, layers: int = 16, width: int = 768) -> dict:
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_string("clip.vision.projector_type", "gemma4v")
    keys = {"embedding_length": width, "feed_forward_length": 4 * width, "attention.head_count": width // 64}
    for key, value in (keys | {"block_count": layers, "projection_dim": output, "image_size": 224}).items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_vision_patch_size(16)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    layer = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_out"), (width, width))
    layer |= dict.fromkeys(("ln1", "ln2", "attn_post_norm", "ffn_post_norm"), (width,))
    layer |= dict.fromkeys(("ffn_up", "ffn_gate"), (width, 4 * width)) | {"ffn_down": (4 * width, width)}
    shapes = {"v.patch_embd": (16, 16, 3, width), "v.position_embd": (width, 10240, 2)}
    shapes |= {f"v.blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in (shapes | {"mm.input_projection": (width, output)}).items()}


def _projection(output, **_) -> dict:
    return {"mm.a.input_projection.weight": (640, output)}


def _conformer(layers, width, feed_forward, heads, channels, output) -> dict:
    first, second = channels
    shapes = {"a.conv1d.0": (3, 3, 1, first), "a.conv1d.0.norm": (first,)}
    shapes |= {"a.conv1d.1": (3, 3, first, second), "a.conv1d.1.norm": (second,)}
    shapes |= {"a.input_projection": (second * MELS // 4, width), "a.pre_encode.out": (width, output)}
    shapes |= {"mm.a.input_projection": (output, output)}
    layer = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_out", "attn_k_rel", "conv_pw2"), (width, width))
    layer |= dict.fromkeys(("ffn_norm", "ffn_norm_1", "ffn_post_norm", "ffn_post_norm_1", "ln2"), (width,))
    layer |= dict.fromkeys(("attn_pre_norm", "attn_post_norm", "conv_norm", "norm_conv"), (width,))
    layer |= dict.fromkeys(("ffn_up", "ffn_up_1"), (width, feed_forward))
    layer |= dict.fromkeys(("ffn_down", "ffn_down_1"), (feed_forward, width))
    layer |= {"conv_pw1": (width, 2 * width), "conv_dw": (5, width), "per_dim_scale": (width // heads,)}
    shapes |= {f"a.blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _whisper(layers, width, feed_forward, output, **_) -> dict:
    layer = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_out"), (width, width))
    layer |= {"ln1": (width,), "ln2": (width,), "ffn_up": (width, feed_forward), "ffn_down": (feed_forward, width)}
    parts = {f"a.blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    parts |= {"a.post_ln": (width,), "mm.a.fc": (width, output)}
    shapes = {f"{name}.weight": shape for name, shape in parts.items()}
    shapes |= {f"{name}.bias": shape[-1:] for name, shape in parts.items() if not name.endswith("attn_k")}
    shapes |= {"a.conv1d.1.weight": (3, MELS, width), "a.conv1d.2.weight": (3, width, width)}
    shapes |= {"a.conv1d.1.bias": (1, width), "a.conv1d.2.bias": (1, width), "a.position_embd.weight": (width, 1500)}
    return shapes
