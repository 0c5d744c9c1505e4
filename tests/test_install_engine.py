"""The install script, with real pip and a stand-in package that records its flags instead of compiling."""

import functools
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import threading
import venv
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

from fitserve.engine.binding.library import FOLDER
from tests.rig.files import run

SCRIPT = Path(__file__).parent.parent / "scripts" / "install-engine"
VERSION = version("llama-cpp-python")
BACKEND = f"""
import os, zipfile

def build_wheel(folder, config_settings=None, metadata_directory=None):
    name, info = "llama_cpp_python-{VERSION}-py3-none-any.whl", "llama_cpp_python-{VERSION}.dist-info"
    with zipfile.ZipFile(os.path.join(folder, name), "w") as wheel:
        wheel.writestr("engine_flags.txt", os.environ.get("CMAKE_ARGS", "prebuilt"))
        wheel.writestr(info + "/METADATA", "Metadata-Version: 2.1\\nName: llama-cpp-python\\nVersion: {VERSION}\\n")
        wheel.writestr(info + "/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr(info + "/RECORD", "")
    return name
"""
FULL_GPU = """
void llama_backend_init() {}
long ggml_backend_dev_by_type() { return 1; }
long ggml_backend_dev_init() { return 0; }
long ggml_init() { return 0; }
"""


def write_wheel(folder, name, release, files, metadata=""):
    """With a page that lists it, as an index has."""
    folder.mkdir(parents=True, exist_ok=True)
    path, info = folder / f"{name}-{release}-py3-none-any.whl", f"{name}-{release}.dist-info"
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n{metadata}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(path, "w") as wheel:
        for file, content in files.items():
            wheel.writestr(file, content)
    (folder / "index.html").write_text(f'<a href="{path.name}">{path.name}</a>')
    return path


class Machine:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        venv.create(folder / "venv", with_pip=False, symlinks=True)
        self.site = next(folder.glob("venv/lib/*/site-packages"))
        shutil.copytree(Path(find_spec("pip").origin).parent, self.site / "pip")  # much quicker than ensurepip

        source = folder / f"llama_cpp_python-{VERSION}"
        source.mkdir()
        (source / "backend.py").write_text(BACKEND)
        build_system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
        (source / "pyproject.toml").write_text(build_system)
        for name in ("bin", "source/llama-cpp-python", "prebuilt/cu124/llama-cpp-python"):
            (folder / name).mkdir(parents=True)
        with tarfile.open(folder / "source/llama-cpp-python" / f"{source.name}.tar.gz", "w:gz") as archive:
            archive.add(source, source.name)
        wheels = folder / "prebuilt/cu124/llama-cpp-python"
        subprocess.run([sys.executable, "-c", f"{BACKEND}\nbuild_wheel('.')"], cwd=wheels, env={}, check=True)
        for listing in (wheels, folder / "source/llama-cpp-python"):
            (listing / "index.html").write_text("".join(f'<a href="{p.name}">{p.name}</a>' for p in listing.iterdir()))

    def add_working_wheel(self, name: str) -> None:
        """With the real engine's libraries, which have no GPU backend."""
        listing = shutil.copytree(self.folder / "prebuilt/cu124", self.folder / "prebuilt" / name)
        with zipfile.ZipFile(next(listing.glob("*/*.whl")), "a") as wheel:
            for path in (FOLDER / "libllama.so", *FOLDER.glob("libggml*.so.?")):
                wheel.write(path, f"llama_cpp/lib/{path.name}")

    def add_program(self, name: str, prints: str) -> None:
        (self.folder / "bin" / name).write_text(f"#!/bin/sh\necho '{prints}'\n")
        (self.folder / "bin" / name).chmod(0o755)

    def add_cuda(self, *, toolkit: bool) -> None:
        self.add_program("nvidia-smi", "GPU 0: NVIDIA L4 (UUID: GPU-1) CUDA Version: 12.4")
        if toolkit:
            self.add_program("nvcc", "release 12.4")

    def add_wheel_that_needs_cuda(self) -> None:
        """A cu124 wheel that sees a full GPU once it has CUDA's runtime, and NVIDIA's package of that runtime."""
        runtime, source = "libcudart.so.99", self.folder / "full_gpu.c"
        source.write_text(FULL_GPU)
        run("cc", "-shared", "-fPIC", source, f"-Wl,-soname,{runtime}", "-o", runtime, cwd=self.folder)
        run("cc", "-shared", "-fPIC", source, "-Wl,--no-as-needed", runtime, "-o", "libllama.so", cwd=self.folder)
        with zipfile.ZipFile(next(self.folder.glob("prebuilt/cu124/*/*.whl")), "a") as wheel:
            wheel.write(self.folder / "libllama.so", "llama_cpp/lib/libllama.so")
        files = {f"nvidia/cuda_runtime/lib/{runtime}": (self.folder / runtime).read_bytes()}
        write_wheel(self.folder / "source/cuda-toolkit", "cuda_toolkit", "12.4.1", files)

    def install(self, *command: object, **variables: str) -> subprocess.CompletedProcess:
        environment = {
            "PATH": str(self.folder / "bin"),
            "HOME": str(self.folder),
            "CUDA_HOME": str(self.folder),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": (self.folder / "source").as_uri(),
            "ENGINE_INDEX": (self.folder / "prebuilt").as_uri(),
        }
        words = [sys.executable, SCRIPT, *(command or [self.folder / "venv/bin/python"])]
        return subprocess.run(words, env=environment | variables, capture_output=True, text=True)

    def flags(self) -> str:
        return (self.site / "engine_flags.txt").read_text()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_a_wheel_is_reused_only_under_the_same_flags(machine):
    machine.add_program("nvcc", "release 12.4")
    first = machine.install()
    assert "some minutes" in first.stdout and "no NVIDIA driver" in first.stdout
    assert machine.flags() == "-DGGML_RPC=ON"
    assert machine.install().stdout == ""

    machine.add_program("nvidia-smi", "GPU 0: NVIDIA L4 (UUID: GPU-1)")
    assert "compiling" in machine.install(CMAKE_ARGS="-DGGML_NATIVE=OFF").stdout
    assert machine.flags() == "-DGGML_RPC=ON -DGGML_CUDA=ON -DGGML_NATIVE=OFF"

    assert "compiling" not in machine.install(ENGINE="cpu").stdout
    assert machine.flags() == "-DGGML_RPC=ON"


@pytest.fixture
def index(machine):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=machine.folder / "prebuilt")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
def test_a_wheel_that_loads_spares_the_compile_until_rpc_is_needed(machine, index):
    machine.add_working_wheel("cpu")
    assert "compiling" not in machine.install(ENGINE_INDEX=index).stdout
    assert (machine.install(ENGINE_INDEX=index).stdout, machine.flags()) == ("", "prebuilt")
    assert "lacks the RPC backend" in machine.install(ENGINE_INDEX=index, ENGINE_RPC="1").stdout
    assert (machine.install(ENGINE_INDEX=index).stdout, machine.flags()) == ("", "-DGGML_RPC=ON")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("driver", "reasons"),
    [
        ("12.4", ["cu124 wheel", "does not load here", "cu118 has no wheel"]),
        ("11.8", ["cu118 wheel", "it sees no GPU"]),
    ],
)
def test_the_wheel_follows_the_driver_and_a_compile_says_why_none_would_do(machine, index, driver, reasons):
    machine.add_program("nvcc", "release 12.4")
    machine.add_program("nvidia-smi", f"GPU 0: NVIDIA L4 (UUID: GPU-1) CUDA Version: {driver}")
    if driver == "11.8":
        machine.add_working_wheel("cu118")
    said = machine.install(ENGINE_INDEX=index).stdout
    assert [reason for reason in reasons if reason in said] == reasons and "-DGGML_CUDA=ON" in machine.flags()


@pytest.fixture
def closed_index():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "backend"),
    [("auto", "CUDA"), ("prebuilt-cu124", "CUDA"), ("prebuilt-vulkan", "VULKAN"), ("prebuilt", "RPC")],
)
def test_with_the_index_down_the_same_backend_is_compiled_and_stays(machine, closed_index, engine, backend):
    machine.add_cuda(toolkit=True)
    assert machine.install(ENGINE=engine, ENGINE_INDEX=closed_index).returncode == 0
    assert machine.flags().endswith(f"-DGGML_{backend}=ON")
    assert machine.install(ENGINE_INDEX=closed_index).stdout == ""


@pytest.mark.slow
def test_a_gpu_that_an_outage_left_idle_gets_its_wheel_and_libraries_later(machine, closed_index):
    machine.add_cuda(toolkit=False)
    machine.add_wheel_that_needs_cuda()
    assert "NVIDIA L4 STAYS UNUSED" in machine.install(ENGINE_INDEX=closed_index).stdout.splitlines()[-1]
    assert machine.flags() == "-DGGML_RPC=ON"

    assert "STAYS UNUSED" not in machine.install().stdout
    assert machine.flags() == "prebuilt"
    assert (machine.site / "nvidia/cuda_runtime/lib/libcudart.so.99").exists()


@pytest.mark.slow
def test_no_other_source_of_pips_stands_in_for_a_gpus_wheel(machine, closed_index):
    wheel = write_wheel(machine.folder / "other/llama-cpp-python", "llama_cpp_python", VERSION, {})
    config = machine.folder / "pip.conf"
    config.write_text(f"[global]\nextra-index-url = {wheel.parents[1].as_uri()}\nfind-links = {wheel.parent}\n")
    result = machine.install(ENGINE="prebuilt-cu124", ENGINE_INDEX=closed_index, PIP_CONFIG_FILE=str(config))
    assert result.returncode == 1 and "out of reach" in result.stderr.splitlines()[-1]


@pytest.mark.slow
def test_a_tool_is_not_run_without_an_engine_and_its_failure_is_ours(machine, closed_index):
    assert "uv is not on PATH" in machine.install("uv", "tool", "install", ".").stderr
    machine.add_program("uv", "uv ran'; exit '7")
    result = machine.install("uv", "tool", "install", ".", ENGINE="prebuilt-cu124", ENGINE_INDEX=closed_index)
    assert result.returncode == 1 and "uv ran" not in result.stdout
    assert machine.install("uv", "tool", "install", ".", ENGINE="prebuilt-cu124").returncode == 7


@pytest.mark.slow
def test_a_prebuilt_wheel_stays_chosen(machine):
    assert "compiling" not in machine.install(ENGINE="prebuilt-cu124").stdout
    assert machine.install().stdout == ""
    assert machine.flags() == "prebuilt"


@pytest.mark.parametrize(
    ("engine", "advice"),
    [("gpu", "use auto, source, cpu"), ("cuda", "nvcc"), ("prebuilt-cu1", "ENGINE=source to compile")],
)
def test_an_impossible_choice_gets_advice(machine, engine, advice):
    result = machine.install(ENGINE=engine)
    assert result.returncode == 1
    assert advice in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr
