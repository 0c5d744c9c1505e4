import hashlib
import json
from pathlib import Path

import pytest

from fitserve.models.errors import ModelError
from fitserve.models.local.stores import in_folder, installed
from fitserve.models.names import model_id
from fitserve.models.resolve import check_local, resolve
from tests.models.files import write_gguf, write_projector, write_split


@pytest.fixture
def ollama(tmp_path, home):
    def pull(manifest: str, **layers: Path) -> dict[str, Path]:
        root, blobs, listed = tmp_path / "ollama", {}, []
        (root / "blobs").mkdir(parents=True, exist_ok=True)
        for kind, file in layers.items():
            digest = hashlib.sha256(file.read_bytes()).hexdigest()
            blobs[kind] = file.rename(root / "blobs" / f"sha256-{digest}")
            listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
        (root / "manifests" / manifest).parent.mkdir(parents=True, exist_ok=True)
        (root / "manifests" / manifest).write_text(json.dumps({"layers": listed or None}))
        return blobs

    return pull


def test_ollamas_models_are_served_in_place_by_their_names(tmp_path, ollama):
    scratch = tmp_path / "m"
    eye = ollama(
        "registry.ollama.ai/library/eye/latest", model=write_gguf(scratch), projector=write_projector(tmp_path / "p")
    )
    tuned = ollama("registry.ollama.ai/ann/tuned/7b", model=write_gguf(scratch, "qwen3"))
    ollama("hf.co/org/repo/Q4_K_M", model=write_gguf(scratch, "phi3"))
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    listed = {
        found.name: (found.source, found.problem, found.size == found.path.stat().st_size) for found in installed()
    }
    assert listed == dict.fromkeys(["eye:latest", "ann/tuned:7b", "hf.co/org/repo:Q4_K_M"], ("Ollama", None, True))
    assert (resolve("eye").path, resolve("eye:latest").projector) == (eye["model"], eye["projector"])
    assert (resolve("ann/tuned:7b").path, model_id("ann/tuned:7b")) == (tuned["model"], "ann/tuned:7b")
    with pytest.raises(ModelError, match="did you mean eye:latest"):
        check_local("eye:latst")
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_what_the_engine_cannot_read_says_why(tmp_path, ollama):
    library, scratch = "registry.ollama.ai/library", tmp_path / "m"
    ollama(f"{library}/cloud/latest")
    ollama(f"{library}/own/latest", model=write_gguf(scratch, "gptoss"))
    ollama(f"{library}/packed/latest", model=write_gguf(scratch, "gemma3", tensors=("blk.0.x", "v.blk.0.x")))
    ollama(f"{library}/lora/latest", model=write_gguf(scratch), adapter=write_gguf(tmp_path / "a", "phi3"))
    ollama(f"{library}/gone/latest", model=write_gguf(scratch, "qwen3"))["model"].unlink()
    ollama(f"{library}/broken/latest")
    (tmp_path / "ollama/manifests" / library / "broken/latest").write_text("[1")
    reasons = {"cloud": "no GGUF weights", "own": "gptoss", "packed": "image encoder", "lora": "LoRA"}
    reasons |= {"gone": "does not exist", "broken": "ollama pull broken"}

    problems = {found.name: found.problem for found in installed()}
    for name, words in reasons.items():
        assert words in problems[f"{name}:latest"]
        with pytest.raises(ModelError, match=words):
            resolve(name)


def test_lm_studio_with_a_moved_folder(tmp_path, home):
    root = tmp_path / "disk"
    (home / ".lmstudio").mkdir(parents=True)
    (home / ".lmstudio/settings.json").write_text(json.dumps({"downloadsFolder": str(root)}))
    eye = write_gguf(root / "ann/Eye-GGUF/Eye-Q4_K_M.gguf")
    projector = write_projector(eye.with_name("mmproj-model-f16.gguf"))
    twins = [write_gguf(root / publisher / "Twin-GGUF/Twin-Q8_0.gguf") for publisher in ("ann", "bob")]
    write_gguf(root / "bob/Apple-4bit/model.safetensors")

    problems = {found.name: found.problem for found in installed()}
    assert "MLX" in problems.pop("Apple-4bit")
    assert problems == dict.fromkeys(["Eye-Q4_K_M", "ann/Twin-GGUF/Twin-Q8_0", "bob/Twin-GGUF/Twin-Q8_0"])
    assert (resolve("eye-q4_k_m").path, resolve("Eye-Q4_K_M").projector) == (eye, projector)
    assert resolve("bob/Twin-GGUF/Twin-Q8_0").path == twins[1]


def test_a_folder_gives_each_model_once(tmp_path, home):
    plain, shards = write_gguf(tmp_path / "a.gguf"), write_split(tmp_path / "big" / "big.gguf")
    for other in ("mmproj-a.gguf", "._a.gguf", "a.imatrix.gguf", "notes.txt", "too/deep/c.gguf"):
        write_gguf(tmp_path / other)
    assert in_folder(tmp_path) == [plain, shards[0]]
    assert resolve(str(tmp_path / "big")).path == shards[0]
    with pytest.raises(ModelError, match="holds 2 models"):
        resolve(str(tmp_path))


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("gemma3", {"gemma3.rope.global.freq_base": 1}),
        ("mistral3", {"mistral3.rope.scaling_beta": 1}),
        ("gemma4", {"tokenizer.ggml.model": "llama"}),
    ],
)
def test_a_file_that_ollama_patches_is_refused_even_outside_its_store(tmp_path, architecture, keys):
    with pytest.raises(ModelError, match="Ollama patches"):
        resolve(str(write_gguf(tmp_path / "copy.gguf", architecture, keys)))
    assert resolve(str(write_gguf(tmp_path / "plain.gguf", architecture))).path.name == "plain.gguf"
