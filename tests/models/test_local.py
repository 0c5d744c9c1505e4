import ctypes
import os
import random
import shutil
import struct
import subprocess
import sys
import time

import pytest

from fitserve.models.errors import ModelError
from fitserve.models.gguf import BLOCKS, read_header
from fitserve.models.names import model_id
from fitserve.models.resolve import check_local, resolve
from tests.models.files import write_gguf, write_projector, write_split
from tests.rig import model

pytestmark = pytest.mark.usefixtures("home")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("models/Qwen3-0.6B-Q8_0.gguf", "Qwen3-0.6B-Q8_0"),
        ("~/big-Q4_K_M-00001-of-00003.gguf", "big-Q4_K_M"),
        ("org/Llama-3.2-1B-GGUF:Q4_K_M", "Llama-3.2-1B-GGUF"),
        ("org/repo:file.gguf", "repo"),
        ("llama3.2:3b", "llama3.2:3b"),
    ],
)
def test_ids(name, expected):
    assert model_id(name) == expected


def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", keys={"general.name": "x"})
    first = resolve(str(path))
    assert (first.path, first.size, first.projector) == (path, path.stat().st_size, None)
    assert resolve(str(shutil.copy(path, tmp_path / "no-suffix"))).fingerprint == first.fingerprint
    other = resolve(str(write_gguf(tmp_path / "b.gguf", keys={"general.name": "y"})))
    assert other.size == first.size and other.fingerprint != first.fingerprint


def test_any_shard_names_the_whole_model_and_all_are_checked(tmp_path):
    shards = write_split(tmp_path / "big.gguf")
    found = resolve(str(shards[1]))
    assert (found.path, found.size) == (shards[0], sum(shard.stat().st_size for shard in shards))
    with pytest.raises(ModelError, match="one of 3 parts; keep their names"):
        check_local(str(shutil.copy(shards[0], tmp_path / "renamed.gguf")))
    os.truncate(shards[2], shards[2].stat().st_size - 1)
    with pytest.raises(ModelError, match=r"00003-of-00003\.gguf is truncated"):
        check_local(str(shards[0]))
    shards[1].unlink()
    with pytest.raises(ModelError, match=r"00002-of-00003\.gguf is missing"):
        check_local(str(shards[0]))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"hello", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "web page"),
        (b"GGUF", "truncated"),
        (b"GGUF" + struct.pack("<I", 1), "version 1"),
        (b"GGUF" + struct.pack(">I", 3), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**62), "damaged"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**64 - 1), "damaged"),
        (b"GGUF" + struct.pack("<IQQQsIIQ", 3, 0, 1, 1, b"k", 9, 8, 2**40), "damaged"),
    ],
)
def test_a_bad_file_is_one_line(tmp_path, content, words):
    (tmp_path / "bad.gguf").write_bytes(content)
    with pytest.raises(ModelError, match=words) as caught:
        check_local(str(tmp_path / "bad.gguf"))
    assert "bad.gguf" in str(caught.value) and "\n" not in str(caught.value)


def test_things_that_are_not_models(tmp_path):
    os.mkfifo(tmp_path / "pipe.gguf")
    (tmp_path / "empty").mkdir()
    write_projector(tmp_path / "mmproj.gguf")
    write_gguf(tmp_path / "lora.gguf", keys={"general.type": "adapter"})
    for name, words in {
        "pipe.gguf": "not a regular file",
        "mmproj.gguf": "is a projector",
        "lora.gguf": "is an adapter",
        "lura.gguf": "did you mean lora.gguf",
        "empty": "no GGUF model",
        "x" * 300: "does not exist",
    }.items():
        with pytest.raises(ModelError, match=words):
            check_local(str(tmp_path / name))
    with pytest.raises(ModelError, match="no revisions"):
        resolve(str(tmp_path / "lora.gguf"), revision="v1")


def test_every_truncation_is_caught_and_no_corruption_escapes(tmp_path):
    whole, rng = write_gguf(tmp_path / "good.gguf").read_bytes(), random.Random(0)
    for length in range(len(whole)):
        (path := tmp_path / f"cut-{length}.gguf").write_bytes(whole[:length])
        with pytest.raises(ModelError):
            read_header(path)
    refused = 0
    for case in range(1000):
        damaged = bytearray(whole)
        damaged[rng.randrange(220)] = rng.choice([0, 1, 9, 127, 255])
        (path := tmp_path / f"damaged-{case}.gguf").write_bytes(damaged)
        try:
            check_local(str(path))
        except ModelError:
            refused += 1
    assert refused > 300


def test_block_sizes_are_the_engines():
    from llama_cpp import llama_cpp

    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int)
    values, size = (prototype((name, llama_cpp._lib)) for name in ("ggml_blck_size", "ggml_type_size"))
    assert {kind: (values(kind), size(kind)) for kind in range(max(BLOCKS) + 1) if values(kind)} == BLOCKS


def test_a_large_vocabulary_is_quick_and_needs_no_heavy_import():
    path = model("gemma4-12b")
    code = "import sys; from fitserve.models.resolve import resolve; resolve(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, check=True).stdout
    assert not {"numpy", "gguf", "huggingface_hub"} & set(modules.split())
    started = time.thread_time()
    assert read_header(path).metadata["gemma4.block_count"] == 48
    assert time.thread_time() - started < 1


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("eye-4b-Q4_K_M eye-4b-Q8_0 mmproj-F32 mmproj-BF16 mmproj-F16", "mmproj-F16"),
        ("eye-4b-Q4_K_M other-7b mmproj-model-f16", None),
        ("eye-4b-it-UD-Q4_K_XL other-7b mmproj-eye-4b-f16 mmproj-eye-12b-f16", "mmproj-eye-4b-f16"),
        ("other-7b eye-4b mmproj-eye-4b-f16", None),
        ("Eye-4B.Q4_0 other Eye-4B.mmproj-Q8_0", "Eye-4B.mmproj-Q8_0"),
        ("eye-7b mmproj-eye-VL-7b", None),
    ],
)
def test_a_projector_beside_the_model_must_be_named_for_it(tmp_path, files, expected):
    paths = [(write_projector if "mmproj" in name else write_gguf)(tmp_path / f"{name}.gguf") for name in files.split()]
    assert resolve(str(paths[0])).projector == (expected and tmp_path / f"{expected}.gguf")


def test_a_found_projector_may_be_unfit_but_a_named_one_may_not(tmp_path, caplog):
    name = str(write_gguf(tmp_path / "eye.gguf", keys={"llama.embedding_length": 64}))
    write_projector(tmp_path / "mmproj-F16.gguf", width=128)
    (tmp_path / "mmproj-BF16.gguf").write_bytes(b"GGUF")
    fitting = write_projector(tmp_path / "mmproj-F32.gguf")
    assert resolve(name).projector == fitting
    assert "mmproj-F16" in caplog.text and "mmproj-BF16" in caplog.text
    assert resolve(name, projector="none").projector is None

    elsewhere = write_projector(tmp_path / "elsewhere" / "vision.gguf")
    assert resolve(name, projector=str(elsewhere)).projector == elsewhere
    for projector, words in {name: "not a projector", str(tmp_path / "gone.gguf"): "does not exist"}.items():
        with pytest.raises(ModelError, match=words):
            resolve(name, projector=projector)
