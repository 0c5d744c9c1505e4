"""The image that scripts/build-image made, run by buildah as its own user and through its own entry point."""

import json
import os
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.heavy.deploy.daemons import get, running
from tests.rig import model
from tests.rig.collector import collecting
from tests.rig.files import run
from tests.rig.server import free_port

ASK_SERVER = Path(__file__).parents[2] / "charts/fitserve/files/ask_server.py"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
STORE = Path(os.environ.get("IMAGE_STORE") or CACHE / "fitserve-tests/image")
BUILDAH = "buildah", f"--root={STORE / 'layers'}", f"--runroot={STORE / 'run'}", "--storage-driver=vfs"
IN_CONTAINER = *BUILDAH, "run", "--isolation=chroot"


@pytest.fixture(scope="module")
def container():
    name = run(*BUILDAH, "from", "--pull-never", "localhost/fitserve:cpu").strip()
    yield name
    run(*BUILDAH, "rm", name)


@pytest.fixture
def collector():
    with collecting() as collector:
        yield collector


def test_its_user_serves_a_model_traces_it_and_stops_cleanly(container, collector, tmp_path):
    config = json.loads(run(*BUILDAH, "inspect", container))["OCIv1"]["config"]
    run(*BUILDAH, "copy", "--chmod=644", container, model("smollm2-135m"), "/model.gguf")
    run(*BUILDAH, "copy", "--chmod=644", container, ASK_SERVER, "/ask_server.py")
    port = free_port()
    variables = [f"--env={name}={value}" for name, value in collector.environment.items()]
    command = (
        *config["Entrypoint"],
        *config["Cmd"],
        "/model.gguf",
        "--host=127.0.0.1",
        f"--port={port}",
        "--context=2048",
    )

    with running(
        *IN_CONTAINER,
        *variables,
        container,
        *command,
        log=tmp_path / "server.log",
        ready=lambda: get(port, "/readyz").is_success,
    ) as buildah:
        (init,) = (child for child in psutil.Process(buildah.pid).children(recursive=True) if child.name() == "tini")
        try:
            assert {process.uids().real for process in [init, *init.children(recursive=True)]} == {10001}
            assert "model answered" in run(
                *IN_CONTAINER, container, "python", "/ask_server.py", f"http://127.0.0.1:{port}"
            )
            assert get(port, "/").is_success
        finally:
            init.terminate()
        assert buildah.wait(30) == 0
    assert "decode" in [span.name for span in collector.spans]


def test_it_holds_no_compiler_and_its_user_cannot_change_it(container):
    for probe in ("command -v g++", "command -v pip", "test -w /opt/fitserve/bin"):
        assert subprocess.run([*IN_CONTAINER, container, "sh", "-c", f"! {probe}"]).returncode == 0, probe
