"""The Dockerfile's steps and layout, with no Docker engine and with the engine's wheel from the cache."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import yaml

from fitserve.api.state import fitserve_version
from tests.heavy.deploy.chart import CHART, ROOT, pod_of, render
from tests.heavy.deploy.daemons import get, running
from tests.rig import model
from tests.rig.files import ENGINE_VERSION, run
from tests.rig.server import free_port, wait_until

DOCKERFILE = (ROOT / "Dockerfile").read_text()
COPIED = re.findall(r"^COPY (?!--from)(.+) \S+$", DOCKERFILE, re.MULTILINE)
SOURCES = [name for line in COPIED for name in line.split()]


def instruction(name):
    return re.findall(rf"^{name} (.+)$", DOCKERFILE.rpartition("\nFROM ")[2], re.MULTILINE)


ENTRYPOINT = json.loads(instruction("ENTRYPOINT")[0])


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
    for step in re.findall(r"^RUN .*(scripts/image-install .+)$", DOCKERFILE, re.MULTILINE):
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
    command = ENTRYPOINT + json.loads(instruction("CMD")[0])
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


@pytest.fixture
def environment(tmp_path):
    """In which the entry point finds the tests' own fitserve."""
    path = f"{Path(sys.executable).parent}:{os.defpath}"
    return os.environ | {"PATH": path, "FITSERVE_STATE_DIR": str(tmp_path)}


def test_the_init_reaps_what_a_dead_worker_leaves(environment, tmp_path):
    port = free_port()
    command = *ENTRYPOINT, "serve", model("tiny-sliding"), f"--port={port}"
    log = tmp_path / "server.log"
    with running(*command, log=log, ready=lambda: get(port, "/readyz").is_success, env=environment) as process:
        init = psutil.Process(process.pid)
        (front,) = init.children()
        (worker,) = (child for child in front.children() if "fitserve.engine" in child.cmdline())
        orphans = worker.children(recursive=True)
        assert orphans

        init.suspend()  # to see that they come to it, and not to this machine's own init
        try:
            worker.kill()
            wait_until(lambda: orphans[0].status() == psutil.STATUS_ZOMBIE and orphans[0].ppid() == init.pid)
        finally:
            init.resume()
        wait_until(lambda: init.children() == [front] and not any(orphan.is_running() for orphan in orphans))

        process.terminate()
        assert process.wait(30) == 0


@pytest.mark.parametrize(("words", "status"), [(["serve", "/absent.gguf", "--port=0"], 1), (["--version"], 0)])
def test_the_exit_status_passes_through_the_init(environment, words, status):
    assert subprocess.run([*ENTRYPOINT, *words], env=environment, capture_output=True).returncode == status


@pytest.mark.parametrize("variant", ["cpu", "cuda", "vulkan"])
def test_each_variant_installs_the_init(tmp_path, variant):
    (tmp_path / "apt-get").symlink_to(shutil.which("echo"))
    command = [ROOT / "scripts/image-packages", "run", variant]
    assert ENTRYPOINT[0] in subprocess.check_output(command, env={"PATH": str(tmp_path)}, text=True).split()


def test_the_charts_server_and_nodes_go_through_the_init():
    objects = render({"nodes": {"count": 1}}).values()
    pods = [pod_of(workload)["spec"] for workload in objects if workload["kind"] in ("Deployment", "StatefulSet")]
    assert [container.get("command") for pod in pods for container in pod["containers"]] == [None, None]


def test_the_context_has_all_that_is_copied():
    allowed = re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert sorted(allowed) == sorted(SOURCES)


def test_the_chart_expects_this_image():
    pod = pod_of(render({})["Deployment/fitserve"])["spec"]
    (container,) = pod["containers"]
    assert instruction("USER") == ["{runAsUser}:{runAsGroup}".format_map(pod["securityContext"])]
    assert {f"{entry['name']}={entry['value']}" for entry in container["env"]} <= set(instruction("ENV"))
    assert instruction("VOLUME")[0] in [mount["mountPath"] for mount in container["volumeMounts"]]


def test_the_workflows_are_valid():
    assert run("actionlint", *(ROOT / ".github/workflows").iterdir()) == ""


def test_a_released_chart_names_the_released_images(tmp_path):
    workflow = yaml.safe_load((ROOT / ".github/workflows/release.yml").read_text())
    run(ROOT / "scripts/package-chart", "registry.example/org/fitserve", tmp_path)
    (package,) = tmp_path.iterdir()
    for variant in workflow["jobs"]["images"]["strategy"]["matrix"]["variant"]:
        gpu = {} if variant == "cpu" else {"enabled": True, "variant": variant}
        (container,) = pod_of(render({"gpu": gpu}, package)["Deployment/fitserve"])["spec"]["containers"]
        assert container["image"] == f"registry.example/org/fitserve:{fitserve_version()}-{variant}"
