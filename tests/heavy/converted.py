"""Models converted by the engine's own converter, which lives with torch in an environment of its own."""

import json
import sys
from pathlib import Path

from gguf import GGUFReader
from huggingface_hub import hf_hub_download, model_info

from tests.rig import engine_source
from tests.rig.files import built, run

PACKAGES = ("torch==2.13.0", "transformers==4.57.6", "sentence-transformers>=5,<6", "sentencepiece", "protobuf")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TILE_PIXELS = 512
REFERENCE = """
import json, sys
from sentence_transformers import SentenceTransformer

folder, texts, target = sys.argv[1:]
with open(target, "w") as file:
    json.dump(SentenceTransformer(folder, device="cpu").encode(json.loads(texts)).tolist(), file)
"""
LOG_LIKELIHOODS = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer

folder, pairs, target = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
sums = []
for context, continuation in json.loads(pairs):
    start, ids = len(tokenizer(context).input_ids), torch.tensor(tokenizer(context + continuation).input_ids)
    with torch.no_grad():
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1)
    sums.append(logprobs.gather(1, ids[1:, None])[start - 1 :].sum().item())
with open(target, "w") as file:
    json.dump(sums, file)
"""


def embedding_model() -> Path:
    return built("minilm.gguf", lambda path: _convert(_download(MINILM), path), MINILM)


def reranking_model() -> Path:
    return built("reranker.gguf", lambda path: _convert(_download(RERANKER), path), RERANKER)


def reference_embeddings(texts: list[str]) -> list[list[float]]:
    """What sentence-transformers makes of them."""
    listed = json.dumps(texts)
    path = built("vectors.json", lambda path: run(_python(), "-c", REFERENCE, _download(MINILM), listed, path), listed)
    return json.loads(path.read_text())


def text_model() -> tuple[Path, Path]:
    """SmolLM2 in f16, and the folder with its tokenizer."""
    folder = _download(SMOLLM)
    return built("smollm2-f16.gguf", lambda path: _convert(folder, path), SMOLLM), folder


def reference_log_likelihoods(pairs: list[tuple[str, str]]) -> list[float]:
    """What transformers gives each continuation after its context, with SmolLM2 in float32."""
    listed = json.dumps(pairs)

    def compute(path: Path) -> None:
        run(_python(), "-c", LOG_LIKELIHOODS, _download(SMOLLM), listed, path)

    return json.loads(built("log-likelihoods.json", compute, listed).read_text())


def vision_model() -> Path:
    """With its projector beside it, set to cut a picture into 2 tiles and not 17: each takes a CPU seconds."""

    def build(folder: Path) -> None:
        folder.mkdir()
        source = _download(SMOLVLM)
        _convert(source, folder / "smolvlm.gguf")
        _convert(source, folder / "mmproj-smolvlm.gguf", "--mmproj")
        longest_edge = GGUFReader(folder / "mmproj-smolvlm.gguf", "r+").fields["clip.vision.preproc_image_size"]
        longest_edge.parts[-1][0] = TILE_PIXELS

    return built("smolvlm", build, SMOLVLM, str(TILE_PIXELS)) / "smolvlm.gguf"


def _python() -> Path:
    return python_with("converter", PACKAGES)


def python_with(name: str, packages: tuple[str, ...]) -> Path:
    def install(folder: Path) -> None:
        run(sys.executable, "-m", "venv", folder)
        run(folder / "bin" / "python", "-m", "pip", "install", "--quiet", "--no-compile", *packages)

    return built(name, install, *packages) / "bin" / "python"


def _download(repository: str) -> Path:
    """File by file, as fitserve does: some mirrors lack the listing that `snapshot_download` asks for."""
    info = model_info(repository)
    for name in (file.rfilename for file in info.siblings):
        if name.endswith((".json", ".txt")) and not name.startswith(("onnx/", "openvino/")):
            hf_hub_download(repository, name, revision=info.sha)
    return Path(hf_hub_download(repository, "model.safetensors", revision=info.sha)).parent


def _convert(source: Path, target: Path, *options: str) -> None:
    converter = engine_source() / "convert_hf_to_gguf.py"
    run(_python(), converter, source, "--outtype=f16", f"--outfile={target}", *options)
