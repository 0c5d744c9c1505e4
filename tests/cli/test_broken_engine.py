"""An engine that lacks a library, or whose containers cannot be read, gets one line with the fix."""

import os
import shlex
import sys

import pytest

from fitserve.engine.binding import cpp_maps
from fitserve.engine.binding.library import FOLDER
from tests import rig
from tests.cli.support import fitserve
from tests.rig.files import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the libraries and the loader's words are Linux's")

# No machine has release 99, so the tests hold beside a real toolkit.
CUDART, CUBLAS, CUBLAS_LT = "libcudart.so.99", "libcublas.so.99", "libcublasLt.so.99"
CUDA_FIX = shlex.join([sys.executable, "-m", "pip", "install", "cuda-toolkit[cudart,cublas]==99.*"])


def library(path, *needs, source=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_name("source.c").write_text(source)
    linking = f"-Wl,-soname,{path.name},-rpath,{FOLDER},--no-as-needed"
    run("cc", "-shared", "-fPIC", path.with_name("source.c"), linking, *needs, "-o", path)
    return path


def engine(folder, *needs, source=""):
    """The real engine behind a libllama that also needs these libraries. Returns what makes it the installed one."""
    library(folder / "engine" / "libllama.so", FOLDER / "libllama.so", *needs, source=source)
    return {"LLAMA_CPP_LIB_PATH": str(folder / "engine")}


def last_words(command, folder, *flags, env=None):
    words = {
        "serve": (rig.model("tiny-sliding"), f"--state-dir={folder}", "--port=0"),
        "plan": (rig.model("tiny-sliding"), f"--state-dir={folder}"),
        "devices": (),
    }
    (line,) = fitserve(command, *words[command], *flags, env=env, status=1).stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("command", "name", "fix"),
    [
        ("serve", CUDART, CUDA_FIX),
        ("plan", CUBLAS, CUDA_FIX),
        ("devices", "libcuda.so.99", "install NVIDIA's driver"),
        ("devices", "libvulkan.so.99", "apt install libvulkan1"),
        ("devices", "libunheard-of.so.1", "install the engine again with ENGINE=source"),
    ],
)
def test_a_missing_library_is_named_with_its_fix(tmp_path, command, name, fix):
    line = last_words(command, tmp_path, env=engine(tmp_path, library(tmp_path / "elsewhere" / name)))
    assert name in line and fix in line


def test_another_build_gets_the_same_fix(tmp_path):
    engine(tmp_path, library(tmp_path / "elsewhere" / CUDART))
    assert last_words("devices", tmp_path, f"--engine={tmp_path / 'engine'}").endswith(CUDA_FIX)


def test_so_does_a_separate_backend_that_would_be_skipped(tmp_path):
    engine(tmp_path)
    library(tmp_path / "engine" / "libggml-cuda.so", library(tmp_path / "elsewhere" / CUDART))
    (line,) = fitserve("devices", f"--engine={tmp_path / 'engine'}").stderr.splitlines()
    assert "runs without libggml-cuda.so" in line and line.endswith(CUDA_FIX)


@pytest.mark.parametrize(
    ("variable", "runtime", "cublas"),
    [("PYTHONPATH", "nvidia/cuda_runtime/lib", "nvidia/cublas/lib"), ("CUDA_HOME", "lib64", "lib64")],
)
def test_cudas_libraries_are_found_in_nvidias_packages_and_in_a_toolkit(tmp_path, variable, runtime, cublas):
    blas = library(tmp_path / cublas / CUBLAS, library(tmp_path / cublas / CUBLAS_LT))
    env = engine(tmp_path, library(tmp_path / runtime / CUDART), blas)
    others = [os.environ[variable]] if variable == "PYTHONPATH" and variable in os.environ else []
    assert "CPU" in fitserve("devices", env=env | {variable: os.pathsep.join([str(tmp_path), *others])}).stdout


WILD_VECTOR = f"""
void *tensors() __asm__("{cpp_maps.TENSOR_LISTS[0]}");
void *tensors() {{ static long vector[] = {{8, 168}}; return vector; }}
"""
WILD_MAP = f"""
struct map {{ long words[6]; }} sizes() __asm__("{cpp_maps.BREAKDOWN}");
struct map sizes() {{ return (struct map) {{{{8, 8, 8, 8, 8, 8}}}}; }}
"""


@pytest.mark.parametrize("source", [WILD_VECTOR, WILD_MAP], ids=["tensors", "sizes"])
def test_a_misread_container_stops_the_server(tmp_path, source):
    assert str(cpp_maps.MisreadError()) in last_words("serve", tmp_path, env=engine(tmp_path, source=source))
