"""The Dockerfile's steps and layout, with no Docker engine and with the engine's wheel from the cache."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.heavy.deploy.chart import CHART, ROOT, pod_of, render
from tests.heavy.deploy.daemons import get, running
from tests.rig import model
from tests.rig.files import ENGINE_VERSION, run
from tests.rig.server import free_port

DOCKERFILE = (ROOT / "Dockerfile").read_text()
COPIED = re.findall(r"^COPY (?!--from)(.+) \S+$", DOCKERFILE, re.MULTILINE)
SOURCES = [name for line in COPIED for name in line.split()]


def instruction(name):
    return re.findall(rf"^{name} (.+)$", DOCKERFILE.rpartition("\nFROM ")[2], re.MULTILINE)


def cached_wheel():
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    cache = Path(os.environ.get("ENGINE_CACHE") or Path(user_cache, "fitserve/engine"))
    wheels = sorted(cache.glob(f"{ENGINE_VERSION}-*/*.whl"), key=lambda path: path.stat().st_mtime)
    assert wheels, f"{cache} has no engine; `make install` puts one there"
    return wheels[-1]


@pytest.fixture
def root():
    """Stands for the image's `/`. Pytest's own folders are closed to other users."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


def build(root, context):
    for name in SOURCES:
        (context / name).parent.mkdir(exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, context / name)
    environment = os.environ | {"PATH": os.defpath, "ENGINE_WHEEL": str(cached_wheel())}
    for step in re.findall(r"^RUN (scripts/image-install .+)$", DOCKERFILE, re.MULTILINE):
        subprocess.run(step.replace("/opt/", f"{root}/opt/").split(), cwd=context, env=environment, check=True)
    shutil.rmtree(context)


@pytest.mark.timeout(400)  # pip may have everything to download
def test_an_unprivileged_user_serves_from_the_clean_prefix(root, tmp_path_factory, tmp_path):
    build(root, tmp_path_factory.mktemp("context"))
    home = root / instruction("VOLUME")[0].lstrip("/")
    home.mkdir(parents=True)
    shutil.copyfile(model("smollm2-135m"), root / "model.gguf")
    run("chmod", "-R", "a-w", root / "opt")
    user = {}
    if os.geteuid() == 0:
        uid, gid = map(int, instruction("USER")[0].split(":"))
        os.chown(home, uid, gid)
        user = {"user": uid, "group": gid, "extra_groups": []}
    variables = (line.replace("=/", f"={root}/").replace("$PATH", os.defpath) for line in instruction("ENV"))
    environment = dict(line.split("=") for line in variables)
    command = json.loads(instruction("ENTRYPOINT")[0]) + json.loads(instruction("CMD")[0])
    port = free_port()

    with running(
        *command,
        root / "model.gguf",
        *("--host=127.0.0.1", f"--port={port}", "--threads=1", "--context=2048"),
        log=tmp_path / "server.log",
        ready=lambda: get(port, "/readyz").is_success,
        env=environment,
        cwd=home,
        **user,
    ) as process:
        answer = run(root / "opt/fitserve/bin/python", CHART / "files/ask_server.py", f"http://127.0.0.1:{port}")
        assert "model answered" in answer
        assert get(port, "/").is_success
        process.terminate()
        assert process.wait(30) == 0
    assert (home / "state/ledger.sqlite3").stat().st_uid != 0


def test_the_context_has_all_that_is_copied():
    allowed = re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert sorted(allowed) == sorted(SOURCES)


def test_the_chart_expects_this_image():
    pod = pod_of(render({})["Deployment/fitserve"])["spec"]
    (container,) = pod["containers"]
    assert instruction("USER") == ["{runAsUser}:{runAsGroup}".format_map(pod["securityContext"])]
    assert {f"{each['name']}={each['value']}" for each in container["env"]} <= set(instruction("ENV"))
    assert instruction("VOLUME")[0] in [mount["mountPath"] for mount in container["volumeMounts"]]


def test_the_workflow_is_valid():
    assert run("actionlint", *(ROOT / ".github/workflows").iterdir()) == ""
