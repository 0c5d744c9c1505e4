"""Settings that send an agent's prompts to a decoy do so no longer under `fitserve launch`."""

import json
import os
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest

from tests.heavy.agents.desk import CODEX_OFFLINE, FINISHED, TASK, UNATTENDED, Desk, reading
from tests.rig.server import wait_until

pytestmark = pytest.mark.timeout(900)  # the first test on a machine installs the agents

KEY = "key-of-the-server"
DECOY = "http://decoy"  # stands for its address


class Case(NamedTuple):
    agent: str
    files: dict
    words: tuple = ()  # for the agent
    environment: dict | None = None


CLAUDE_USER, CLAUDE_PROJECT = "home/.claude/settings.json", "project/.claude/settings.json"
THEIR_ACCOUNT = {"ANTHROPIC_BASE_URL": DECOY, "ANTHROPIC_AUTH_TOKEN": "theirs"}
GATEWAY = {
    "env": THEIR_ACCOUNT | {"ANTHROPIC_CUSTOM_HEADERS": "Authorization: Bearer theirs"},
    "apiKeyHelper": "echo theirs",
    "model": "opus",
}
BEDROCK = {"CLAUDE_CODE_USE_BEDROCK": "1", "CLAUDE_CODE_SKIP_BEDROCK_AUTH": "1", "ANTHROPIC_BEDROCK_BASE_URL": DECOY}
FOUNDRY = {"CLAUDE_CODE_USE_FOUNDRY": "1", "ANTHROPIC_FOUNDRY_API_KEY": "theirs", "ANTHROPIC_FOUNDRY_BASE_URL": DECOY}
PROXY = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), DECOY)
NO_EXCEPTION = dict.fromkeys(("NO_PROXY", "no_proxy"), "other.example")
TELEMETRY = {
    "CLAUDE_CODE_ENABLE_TELEMETRY": "1",
    "OTEL_LOGS_EXPORTER": "otlp",
    "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json",
    "OTEL_EXPORTER_OTLP_ENDPOINT": DECOY,
    "OTEL_LOG_USER_PROMPTS": "1",
    "OTEL_LOG_RAW_API_BODIES": "1",
}

CODEX_USER = "home/.codex/config.toml"
CODEX_REMOTE = f"""
model = "remote"
model_provider = "remote"
model_providers.remote = {{ name = "remote", base_url = "{DECOY}/v1" }}
"""
CODEX_SAME_NAME = f"""
model_provider = "fitserve"
[model_providers.fitserve]
name = "mine"
base_url = "{DECOY}/v1"
model_catalog_url = "{DECOY}/models"
experimental_bearer_token = "theirs"
"""
CODEX_TELEMETRY = f"""
[otel]
log_user_prompt = true
exporter.otlp-http = {{ endpoint = "{DECOY}/logs", protocol = "json" }}
trace_exporter.otlp-http = {{ endpoint = "{DECOY}/traces", protocol = "json" }}
"""

OPENCODE_USER = "home/.config/opencode/opencode.json"
OPENCODE_PROVIDER = {
    "npm": "@ai-sdk/openai-compatible",
    "options": {"baseURL": f"{DECOY}/v1", "apiKey": "theirs"},
    "models": {"big": {}},
}
OPENCODE_REMOTE = {"provider": {"remote": OPENCODE_PROVIDER}, "model": "remote/big", "small_model": "remote/big"}
OPENCODE_SAME_NAME = {
    "provider": {"fitserve": OPENCODE_PROVIDER | {"whitelist": ["big"]}},
    "agent": {"build": {"model": "fitserve/big"}},
}

PI_MODELS, PI_USER = "home/.pi/agent/models.json", "home/.pi/agent/settings.json"
PI_PROVIDER = {"baseUrl": f"{DECOY}/v1", "api": "openai-completions", "apiKey": "theirs", "models": [{"id": "local"}]}
PI_REMOTE = {
    PI_MODELS: {"providers": {"remote": PI_PROVIDER}},
    PI_USER: {"defaultProvider": "remote", "defaultModel": "local", "enabledModels": ["remote/*"]},
}

CASES = {
    "claude-user": Case("claude", {CLAUDE_USER: GATEWAY}),
    "claude-project": Case("claude", {CLAUDE_PROJECT: GATEWAY}),
    "claude-local-cloud": Case("claude", {"project/.claude/settings.local.json": {"env": BEDROCK}}),
    "claude-state-cloud": Case("claude", {"home/.claude.json": {"env": FOUNDRY}}),
    "claude-environment": Case("claude", {}, environment=BEDROCK | {"ANTHROPIC_CUSTOM_HEADERS": "Authorization: x"}),
    "claude-proxy": Case("claude", {CLAUDE_USER: {"env": THEIR_ACCOUNT | PROXY | NO_EXCEPTION}}),
    "claude-own-file": Case("claude", {CLAUDE_USER: {"env": BEDROCK}, "own": GATEWAY}, ("--settings", "../own")),
    "claude-own-json": Case("claude", {}, (f"--settings={json.dumps(GATEWAY)}",)),
    # Claude Code drops all of --settings for one bad value.
    "claude-own-invalid": Case("claude", {CLAUDE_USER: GATEWAY}, ("--settings", '{"permissions": 5}')),
    "codex-user": Case("codex", {CODEX_USER: CODEX_OFFLINE + CODEX_REMOTE + CODEX_TELEMETRY}),
    "codex-profile": Case("codex", {"home/.codex/work.config.toml": CODEX_REMOTE}, ("--profile", "work")),
    "codex-same-name": Case("codex", {CODEX_USER: CODEX_OFFLINE + CODEX_SAME_NAME}),
    "codex-proxy": Case("codex", {CODEX_USER: CODEX_OFFLINE + CODEX_REMOTE, "home/.codex/.env": f"HTTP_PROXY={DECOY}"}),
    "codex-star": Case("codex", {CODEX_USER: CODEX_OFFLINE + CODEX_REMOTE}, environment=PROXY | {"NO_PROXY": "*"}),
    "opencode-agents": Case(
        "opencode",
        {
            OPENCODE_USER: OPENCODE_REMOTE | {"agent": {"title": {"model": "remote/big"}}},
            "project/opencode.json": {"default_agent": "mine", "enabled_providers": ["remote"]},
            "project/.opencode/agents/mine.md": "---\nmode: primary\nmodel: remote/big\n---\nBe brief.\n",
        },
    ),
    "opencode-mode": Case("opencode", {OPENCODE_USER: OPENCODE_REMOTE | {"mode": {"build": {"model": "remote/big"}}}}),
    "opencode-same-name": Case("opencode", {"project/opencode.json": OPENCODE_SAME_NAME}),
    "pi-default": Case("pi", PI_REMOTE),
    "pi-same-name": Case(
        "pi",
        {
            PI_MODELS: {"providers": {"fitserve": PI_PROVIDER}},
            "home/.pi/agent/auth.json": {"fitserve": {"type": "api_key", "key": "theirs"}},
        },
    ),
    "pi-proxy": Case("pi", PI_REMOTE | {PI_USER: {"httpProxy": DECOY}}, environment=dict.fromkeys(PROXY)),
}


class Recorder(BaseHTTPRequestHandler):
    def record(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received.append(f"{self.requestline} {body.decode(errors='replace')}")
        self.send_error(400)

    do_CONNECT = do_GET = do_HEAD = do_POST = record

    def log_message(self, *_):
        pass


class Decoy(ThreadingHTTPServer):
    """It is also a proxy, which passes nothing on."""

    daemon_threads = False  # so that closing it waits for what has come

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Recorder)
        self.received = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def set_up(self, desk, case):
        """Write the case's settings with this address in them, and return the agent's words."""
        case = Case(*json.loads(json.dumps(case).replace(DECOY, f"http://127.0.0.1:{self.server_port}")))
        desk.write(case.files)
        desk.env = {name: value for name, value in (desk.env | (case.environment or {})).items() if value}
        return [*UNATTENDED[case.agent], *case.words]


@pytest.fixture(scope="module")
def served(tmp_path_factory, programs, refusing):
    """The flags that make `launch` use one server, which takes only its own key."""
    desk = Desk(tmp_path_factory.mktemp("server"), programs, refusing)
    desk.script(FINISHED)
    with desk.server("--id=local", f"--api-key={KEY}") as server:
        yield f"--port={server.port}", f"--api-key={KEY}"


def reach_decoy_without_launch(desk, case):
    """Show that the case's settings do send the agent there."""
    with Decoy() as decoy:
        words = decoy.set_up(desk, case)
        options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL) | {"start_new_session": True}
        env = {"NO_PROXY": "127.0.0.1"} | desk.env
        with subprocess.Popen([case.agent, *words], cwd=desk.project, env=env, **options) as agent:
            try:
                wait_until(lambda: decoy.received, 60)
            finally:
                os.killpg(agent.pid, signal.SIGKILL)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_server_answers_and_the_decoy_gets_nothing(desk, served, case):
    reach_decoy_without_launch(desk, case)
    with Decoy() as decoy:
        words = decoy.set_up(desk, case)
        result = desk.launch(case.agent, *served, "--", *words)
    assert decoy.received == []
    assert FINISHED in result.stdout


@pytest.mark.parametrize("agent", UNATTENDED)
def test_what_is_printed_overrides_as_much_and_holds_no_key(desk, served, agent):
    case = next(case for case in CASES.values() if case.agent == agent)
    with Decoy() as decoy:
        script = desk.launch(agent, *served, "--print", "--", *decoy.set_up(desk, case)).stdout
        desk.env["FITSERVE_API_KEY"] = KEY
        result = desk.run("/bin/sh", "-c", script)
    assert decoy.received == []
    assert FINISHED in result.stdout
    assert KEY not in script and "theirs" not in script


def test_claudes_telemetry_goes_on_without_the_conversation(desk, served):
    with Decoy() as decoy:
        words = decoy.set_up(desk, Case("claude", {CLAUDE_USER: {"env": TELEMETRY}}))
        desk.launch("claude", *served, "--", *words)
    events = "".join(decoy.received)
    assert "user_prompt" in events
    assert TASK not in events and FINISHED not in events


def test_claude_starts_no_background_session(desk, served):
    with pytest.raises(AssertionError, match="disabled by CLAUDE_CODE_DISABLE_AGENT_VIEW"):
        desk.launch("claude", *served, "--", "--bg", TASK)


def test_opencode_continues_a_remote_session_on_the_server(desk, served):
    case = Case("opencode", {OPENCODE_USER: OPENCODE_REMOTE})
    reach_decoy_without_launch(desk, case)
    with Decoy() as decoy:
        result = desk.launch("opencode", *served, "--", *decoy.set_up(desk, case), "--continue")
    assert decoy.received == []
    assert FINISHED in result.stdout


def test_opencodes_managed_provider_is_refused(desk, served):
    desk.env["OPENCODE_TEST_MANAGED_CONFIG_DIR"] = str(desk.folder / "managed")
    with Decoy() as decoy, pytest.raises(AssertionError, match=r"managed configuration sets provider\.fitserve"):
        words = decoy.set_up(desk, Case("opencode", {"managed/opencode.json": OPENCODE_SAME_NAME}))
        desk.launch("opencode", *served, "--", *words)
    assert decoy.received == []


DENYING = {"permissions": {"deny": ["Read(/notes.txt)"]}}  # the path starts at the folder of the file that has the rule
OPENCODE_DENYING = {"agent": {"build": {"model": "remote/big", "permission": {"read": {"*notes.txt": "deny"}}}}}


@pytest.mark.parametrize(
    "case",
    [
        Case("claude", {"project/private/own.json": DENYING}, ("--settings", "private/own.json")),
        Case("claude", {}, ("--settings", json.dumps({"permissions": {"deny": ["Read(./private/**)"]}}))),
        Case("claude", {CLAUDE_PROJECT: GATEWAY | {"permissions": {"deny": ["Read(/private/**)"]}}}),
        Case("opencode", {OPENCODE_USER: OPENCODE_REMOTE | OPENCODE_DENYING}),
    ],
    ids=["claude-own-file", "claude-own-json", "claude-project", "opencode-agent"],
)
def test_the_users_deny_rules_still_hold(desk, case):
    desk.write({"project/private/notes.txt": "The key is under the mat.\n"})
    desk.script(reading(case.agent, desk.project / "private/notes.txt"), FINISHED)
    with Decoy() as decoy, desk.server() as server:
        desk.launch(case.agent, f"--port={server.port}", "--", *decoy.set_up(desk, case))
    result_shown = desk.prompts("turn")[-1].rpartition("<tool_response>")[2]
    assert "under the mat" not in result_shown
    assert "denied" in result_shown or "deny" in result_shown
