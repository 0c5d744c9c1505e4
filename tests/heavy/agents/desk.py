"""A place for a real agent to work, and what it is asked and answered there."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests import rig
from tests.chat.support import template_folder
from tests.rig.server import serve
from tests.serving.support import in_workers

OFFLINE = (
    *("DO_NOT_TRACK", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"),
    *("DISABLE_ERROR_REPORTING", "PI_OFFLINE", "PI_SKIP_VERSION_CHECK"),
    *(f"OPENCODE_DISABLE_{name}" for name in ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")),
)
CODEX_OFFLINE = """\
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features = { plugins = false, apps = false }
"""
TASK = "Look at the notes."
UNATTENDED = {
    "claude": ("-p", TASK),
    "codex": ("exec", "--skip-git-repo-check", TASK),
    "opencode": ("run", "--pure", TASK),
    "pi": ("-p", TASK),
}
READS = {"claude": ("Read", "file_path"), "opencode": ("read", "filePath"), "pi": ("read", "path")}
FINISHED = "All is done."


def call(name, **arguments):
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def reading(agent, path):
    if agent == "codex":  # its shell needs namespaces, which a container may lack
        return call("view_image", path=str(path))
    name, parameter = READS[agent]
    return call(name, **{parameter: str(path)})


class Desk:
    """A project folder, a home, and a hybrid model whose answers are scripted."""

    def __init__(self, folder, programs, refusing):
        self.folder, self.project, self.home = folder, folder / "project", folder / "home"
        for path in (self.project, self.home / ".codex", folder / "tmp"):
            path.mkdir(parents=True)
        (self.home / ".codex/config.toml").write_text(CODEX_OFFLINE)
        self.model = rig.model("qwen35-9b-1m"), f"--chat-template-file={template_folder() / 'Qwen3.5-4B.jinja'}"
        self._for_server = rig.gpu_environment("24564", folder, hollow=True) | {"SCRIPT": str(folder)}
        self._for_server |= in_workers(folder, Path(__file__).with_name("scripted_tokens.py").read_text())
        self.env = dict.fromkeys(OFFLINE, "1") | dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), refusing)
        self.env |= {"PATH": programs, "HOME": str(self.home), "TMPDIR": str(folder / "tmp"), "PI_TELEMETRY": "0"}
        self.env["AWS_EC2_METADATA_DISABLED"] = "true"

    def write(self, files):
        """Takes text or JSON by its path from the folder."""
        for name, content in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(content if isinstance(content, str) else json.dumps(content))

    def script(self, *answers):
        (self.folder / "answers").write_text(json.dumps(answers))

    def prompts(self, kind):
        asked = map(json.loads, (self.folder / "prompts").read_text().splitlines())
        return [prompt["text"] for prompt in asked if prompt["kind"] == kind]

    @contextmanager
    def server(self, *flags):
        with serve(*self.model, "--log-format=json", *flags, folder=self.folder, env=self._for_server) as server:
            yield server

    def launch(self, *words):
        return self.run(sys.executable, "-m", "fitserve", "launch", *map(str, words))

    def run(self, *command):
        options = {"cwd": self.project, "env": self.env | self._for_server, "stdin": subprocess.DEVNULL}
        result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
        # opencode's status is 1 after any error, even one that it got over.
        assert result.returncode == 0 or "context length" in result.stderr, (
            result.stdout[-2000:] + result.stderr[-2000:]
        )
        return result
