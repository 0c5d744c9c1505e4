"""The install script, with real pip and a stand-in package that records its flags instead of compiling."""

import os
import shutil
import subprocess
import sys
import tarfile
import venv
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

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

    def add_program(self, name: str, prints: str) -> None:
        (self.folder / "bin" / name).write_text(f"#!/bin/sh\necho '{prints}'\n")
        (self.folder / "bin" / name).chmod(0o755)

    def install(self, **variables: str) -> subprocess.CompletedProcess:
        environment = {
            "PATH": str(self.folder / "bin"),
            "HOME": str(self.folder),
            "CUDA_HOME": str(self.folder),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": (self.folder / "source").as_uri(),
            "ENGINE_INDEX": (self.folder / "prebuilt").as_uri(),
        }
        command = [sys.executable, SCRIPT, self.folder / "venv/bin/python"]
        return subprocess.run(command, env=environment | variables, capture_output=True, text=True)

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


def test_a_prebuilt_wheel_stays_chosen(machine):
    assert "compiling" not in machine.install(ENGINE="prebuilt-cu124").stdout
    assert machine.install().stdout == ""
    assert machine.flags() == "prebuilt"


@pytest.mark.parametrize(
    ("engine", "advice"), [("gpu", "use auto, cpu, cuda"), ("cuda", "nvcc"), ("prebuilt-cu1", "ENGINE=auto to compile")]
)
def test_an_impossible_choice_gets_advice(machine, engine, advice):
    result = machine.install(ENGINE=engine)
    assert result.returncode == 1
    assert advice in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr
