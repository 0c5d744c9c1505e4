"""The real agents, kept on loopback and out of the user's home."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from fitserve.launch.agents import AGENTS
from tests import rig
from tests.chat.support import template_folder
from tests.rig.files import built, run
from tests.rig.server import serve
from tests.serving.support import in_workers

VERSIONS = {"claude": "2.1.358", "codex": "0.177.3", "opencode": "1.19.5", "pi": "1.10.0"}
OFFLINE = (
    *("DO_NOT_TRACK", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"),
    *("DISABLE_ERROR_REPORTING", "PI_OFFLINE", "PI_SKIP_VERSION_CHECK"),
    *(f"OPENCODE_DISABLE_{each}" for each in ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")),
)
CODEX_OFFLINE = """\
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features = { plugins = false, apps = false }
"""


@pytest.fixture(scope="session")
def programs():
    packages = [f"{AGENTS[name].package}@{version}" for name, version in VERSIONS.items()]
    folder = built(
        "agents", lambda to: run("npm", "install", "--no-audit", "--no-fund", "--prefix", to, *packages), *packages
    )
    return os.pathsep.join([str(folder / "node_modules/.bin"), str(Path(shutil.which("node")).parent), os.defpath])


class Desk:
    """A project folder, a home, and a hybrid model whose answers are scripted."""

    def __init__(self, folder, programs, refusing):
        self.folder, self.project, self.home = folder, folder / "project", folder / "home"
        for each in (self.project, self.home / ".codex", folder / "tmp"):
            each.mkdir(parents=True)
        (self.home / ".codex/config.toml").write_text(CODEX_OFFLINE)
        self.model = rig.model("qwen35-9b-1m"), f"--chat-template-file={template_folder() / 'Qwen3.5-4B.jinja'}"
        self._for_server = rig.gpu_environment("24564", folder, hollow=True) | {"SCRIPT": str(folder)}
        self._for_server |= in_workers(folder, Path(__file__).with_name("scripted_tokens.py").read_text())
        self._env = dict.fromkeys(OFFLINE, "1") | dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), refusing)
        self._env |= {"PATH": programs, "HOME": str(self.home), "TMPDIR": str(folder / "tmp"), "PI_TELEMETRY": "0"}

    def script(self, *answers):
        (self.folder / "answers").write_text(json.dumps(answers))

    def prompts(self, kind):
        asked = map(json.loads, (self.folder / "prompts").read_text().splitlines())
        return [each["text"] for each in asked if each["kind"] == kind]

    @contextmanager
    def server(self, *flags):
        with serve(*self.model, "--log-format=json", *flags, folder=self.folder, env=self._for_server) as server:
            yield server

    def launch(self, *words):
        return self.run(sys.executable, "-m", "fitserve", "launch", *map(str, words))

    def run(self, *command):
        options = {"cwd": self.project, "env": self._env | self._for_server, "stdin": subprocess.DEVNULL}
        result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
        # opencode's status is 1 after any error, even one that it got over.
        assert result.returncode == 0 or "context length" in result.stderr, (
            result.stdout[-2000:] + result.stderr[-2000:]
        )
        return result


@pytest.fixture
def desk(tmp_path, programs):
    with socket.socket() as bound:  # and not listening
        bound.bind(("127.0.0.1", 0))
        yield Desk(tmp_path, programs, f"http://127.0.0.1:{bound.getsockname()[1]}")
