"""fitserve as people install it, outside a checkout. The engine's wheel is the one that was compiled here."""

import functools
import json
import shutil
import socket
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pexpect
import pytest

from tests.rig.files import run
from tests.rig.server import free_port
from tests.rig.terminal import say, terminal, wait_for_prompt
from tests.test_install_engine import SCRIPT, VERSION, Machine, write_wheel

PROJECT = Path(__file__).parents[2]
TOOLS = {"uv": ("uv", "tool", "install", f"--python={sys.executable}"), "pipx": ("pipx", "install")}
PROGRAM = """
from pathlib import Path

def main():
    site = Path(__file__).parent
    print((site / "engine_flags.txt").read_text(), (site / "nvidia").exists())
"""
pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def engine_index(tmp_path):
    """Stands in for the binding's index of prebuilt wheels."""
    origin = json.loads(distribution("llama-cpp-python").read_text("direct_url.json"))["url"]
    wheel, folder = Path(url2pathname(urlsplit(origin).path)), tmp_path / "index" / "cpu" / "llama-cpp-python"
    folder.mkdir(parents=True)
    shutil.copy(wheel, folder)
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path / "index")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def checkout(folder):
    for name in ("fitserve", "pyproject.toml", "README.md", ".gitignore"):
        run("cp", "-r", PROJECT / name, folder)
    return folder


def git_url(folder):
    checkout(folder)
    run("git", "init", "-q", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.test", "commit", "-qm", "copy", cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize(("tool", "source"), [("uv", git_url), ("pipx", checkout)])
def test_chat_answers_on_the_default_model(tmp_path, monkeypatch, engine_index, tool, source):
    for name, folder in {"UV_TOOL": "_DIR", "PIPX": "_HOME"}.items():
        monkeypatch.setenv(name + folder, str(tmp_path / name))
        monkeypatch.setenv(f"{name}_BIN_DIR", str(tmp_path / "bin"))
    (tmp_path / "source").mkdir()
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    variables = "ENGINE=prebuilt", f"ENGINE_INDEX={engine_index}", f"ENGINE_CACHE={tmp_path / 'cache'}"
    run("env", *variables, SCRIPT, *TOOLS[tool], source(tmp_path / "source"), cwd=tmp_path)
    flags = f"--state-dir={tmp_path}", f"--port={free_port()}", "--temperature=0"
    with terminal(tmp_path / "bin" / "fitserve", "chat", *flags, cwd=tmp_path) as child:
        assert "SmolLM2-135M-Instruct" in wait_for_prompt(child)
        assert "Paris" in say(child, "What is the capital of France?")
        child.sendeof()
        child.expect(pexpect.EOF)
        assert child.wait() == 0


@pytest.mark.parametrize(("tool", "backend"), [("uv", ""), ("pipx", "pip"), ("pipx", "uv")])
def test_a_tool_gets_a_gpu_build_with_the_index_down_and_the_wheel_once_it_is_up(tmp_path, tool, backend):
    """The packages are stand-ins. The program prints the flags of its engine, and whether it has CUDA's runtime."""
    machine = Machine(tmp_path / "a home")
    machine.add_cuda(toolkit=True)
    machine.add_wheel_that_needs_cuda()
    for name in TOOLS:
        (machine.folder / "bin" / name).symlink_to(Path(sys.executable).with_name(name))
    files = {
        "program.py": PROGRAM,
        "program-1.dist-info/entry_points.txt": "[console_scripts]\nprogram = program:main\n",
    }
    program = write_wheel(tmp_path, "program", "1", files, f"Requires-Dist: llama-cpp-python=={VERSION}\n")
    variables = {"UV_DEFAULT_INDEX": (machine.folder / "source").as_uri(), "PIPX_DEFAULT_BACKEND": backend}
    if backend == "pip":  # pipx fetches a pip of its own, which the stand-in for PyPI lacks
        variables["PIPX_SHARED_LIBS"] = str(tmp_path / "shared")
        places = f"PIPX_HOME={tmp_path / 'pipx'}", f"PIPX_SHARED_LIBS={tmp_path / 'shared'}"
        run("env", *places, sys.executable, "-m", "pipx", "upgrade-shared")

    def installed(*flags, **more):
        result = machine.install(*TOOLS[tool], program, *flags, **variables, **more)
        assert result.returncode == 0, result.stdout + result.stderr
        return subprocess.check_output(machine.folder / ".local/bin/program", text=True).strip()

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert installed(ENGINE_INDEX=down) == "-DGGML_RPC=ON -DGGML_CUDA=ON False"
    again = ["--force"] if tool == "pipx" else []
    assert installed(*again, ENGINE="prebuilt-cu124") == "prebuilt True"


def test_systemd_accepts_the_unit_and_finds_it_hardened():
    unit = PROJECT / "docs" / "fitserve.service"
    assert unit.name not in run("systemd-analyze", "verify", unit)
    assert "OK" in run("systemd-analyze", "security", "--offline=true", "--threshold=30", unit).splitlines()[-1]
