"""`fitserve launch`, with a program in the agent's place that reports how it was started."""

import base64
import getpass
import json
import plistlib
import shlex
import socket
import subprocess
import sys
import tomllib
from urllib.parse import urlsplit

import pytest

from fitserve.client.agents import base, claude, codex
from fitserve.client.agents.base import Endpoint
from fitserve.client.agents.command import AGENTS, AgentCommand
from fitserve.client.errors import ClientError
from tests import rig
from tests.cli.support import fitserve, fitserve_process
from tests.rig.server import free_port, serve

REPORTER = f"""#!{sys.executable}
import json, os, sys, urllib.request
request = urllib.request.Request(os.environ["ANTHROPIC_BASE_URL"] + "/v1/models")
request.add_header("Authorization", "Bearer " + os.environ["ANTHROPIC_AUTH_TOKEN"])
served = json.load(urllib.request.urlopen(request))["data"][0]
print(json.dumps({{"words": sys.argv[1:], "served": served, **os.environ}}))
sys.exit(7)
"""
SPY = f"""#!{sys.executable}
import json, os, httpx, psutil
(server,) = (child for child in psutil.Process().parent().children() if child.pid != os.getpid())
url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/models"
statuses = [httpx.get(url, headers={{"X-Api-Key": key}}).status_code for key in ("wrong", "second-secret")]
print(json.dumps({{"flags": server.cmdline(), "statuses": statuses, "admin_key": os.getenv("FITSERVE_ADMIN_KEY")}}))
"""
ENDPOINT = Endpoint("http://127.0.0.1:9", """it's "a" $model""", 40960, sees_pictures=False)


@pytest.fixture
def env(tmp_path):
    (tmp_path / "claude").write_text(REPORTER)
    (tmp_path / "claude").chmod(0o755)
    own = {"PATH": str(tmp_path), "FITSERVE_STATE_DIR": str(tmp_path / "own"), "FITSERVE_PORT": str(free_port())}
    return rig.gpu_environment("7000", tmp_path / "gpu", hollow=True) | own


def test_its_own_server_tells_the_agent_its_context_and_ends_with_it(env):
    result = fitserve_process("launch", "Claude", rig.model("llama3-8b"), "--", "-p", "--port 1", env=env, status=7)
    agent = json.loads(result.stdout)
    assert (agent["words"][-2:], agent["ANTHROPIC_MODEL"]) == (["-p", "--port 1"], "llama3-8b")
    assert int(agent["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]) == agent["served"]["max_model_len"] >= 32768
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(agent["ANTHROPIC_BASE_URL"]).port))


def test_layers_would_move_to_the_host_for_an_agents_context(env):
    printed = fitserve("launch", "claude", rig.model("llama3-8b"), "--print", "--max-vram=5500MiB", env=env)
    assert "export CLAUDE_CODE_MAX_CONTEXT_TOKENS=32768" in printed.stdout
    assert "fitserve serve --soft-min-context=32768" in printed.stderr


def test_keys_reach_its_own_server_outside_its_flags_and_the_agent_cannot_steer(env, tmp_path):
    (tmp_path / "claude").write_text(SPY)
    keys = "--api-key=first-secret", "--api-key=second-secret"
    env |= {"FITSERVE_ADMIN_KEY": "boss-secret"}
    seen = json.loads(fitserve_process("launch", "claude", rig.model("smollm2-135m"), *keys, env=env).stdout)
    assert {"serve", "--soft-min-context=32768"} <= set(seen["flags"]) and "secret" not in " ".join(seen["flags"])
    assert (seen["statuses"], seen["admin_key"]) == ([401, 200], None)


def test_a_running_server_is_used_with_its_key_and_a_short_context_is_explained(env, tmp_path):
    with serve(rig.model("llama3-8b"), "--api-key=secret", "--max-vram=5500MiB", folder=tmp_path, env=env) as server:
        del env["FITSERVE_PORT"]  # it is found by its record in the state folder
        assert "--api-key" in fitserve("launch", "claude", env=env, status=1).stderr
        result = fitserve_process("launch", "claude", "--api-key=secret", env=env, status=7)
        assert json.loads(result.stdout)["ANTHROPIC_BASE_URL"] == server.url
        assert "agents need 32,768" in result.stderr and "--soft-min-context" in result.stderr
        assert "secret" not in fitserve("launch", "codex", "--api-key=secret", "--print", env=env).stdout
        assert server.ready()


@pytest.mark.parametrize(
    ("agent", "words"), [("pi", "npm install -g @earendil-works/pi-coding-agent"), ("vi", "claude, codex")]
)
def test_a_missing_or_unknown_agent_is_one_line(env, agent, words):
    (line,) = fitserve("launch", agent, env=env, status=1).stderr.splitlines()
    assert words in line


@pytest.mark.parametrize("agent", AGENTS)
def test_what_is_printed_runs_in_a_shell_and_loosens_nothing(agent):
    script = AgentCommand(agent, ENDPOINT, None, ["a b"], {}).as_script()
    echo = shlex.join(
        [sys.executable, "-c", "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"]
    )
    shell = subprocess.run(
        ["/bin/sh", "-c", f'{agent}() {{ {echo} "$@"; }}\n{script}'], capture_output=True, check=True
    )
    words, variables = json.loads(shell.stdout)
    meant = AGENTS[agent].invoke(ENDPOINT, ["a b"], {})
    assert (words, words[-1]) == (meant.arguments, "a b") and meant.variables.items() <= variables.items()
    assert "40960" in script and ENDPOINT.url in script
    assert not [word for word in ("sandbox", "permission", "approv", "bypass", "yolo") if word in script.lower()]


def test_codex_gets_toml_that_names_the_model_for_every_job():
    settings = tomllib.loads("\n".join(AGENTS["codex"].invoke(ENDPOINT, [], {}).arguments[1::2]))
    models = settings["model"], settings["review_model"], settings["agents"]["default_subagent_model"]
    assert {*models, *settings["memories"].values()} == {ENDPOINT.model}
    assert settings["otel"] == {"exporter": "none", "trace_exporter": "none"}


def test_opencode_keeps_the_users_permissions_and_has_no_other_provider():
    variable, own = "OPENCODE_CONFIG_CONTENT", {"permission": {"bash": "deny"}, "provider": {"mine": {}}}
    config = json.loads(AGENTS["opencode"].invoke(ENDPOINT, [], {variable: json.dumps(own)}).variables[variable])
    assert (config["permission"], config["share"]) == (own["permission"], "disabled")
    assert list(config["provider"]) == config["enabled_providers"] == ["fitserve"]


def test_pi_cycles_through_no_other_providers_models():
    assert "--models 'fitserve/**'" in AgentCommand("pi", ENDPOINT, None, [], {}).as_script()


@pytest.mark.parametrize(
    ("environ", "lower", "upper"),
    [
        ({}, "127.0.0.1", "127.0.0.1"),
        ({"NO_PROXY": "a.example"}, "a.example,127.0.0.1", "a.example,127.0.0.1"),
        ({"no_proxy": "*"}, "'*'", "'*,127.0.0.1'"),
    ],
)
def test_no_proxy_gets_the_prompts(environ, lower, upper):
    script = AgentCommand("pi", ENDPOINT, None, [], environ).as_script().splitlines()
    assert {f"export no_proxy={lower}", f"export NO_PROXY={upper}"} <= set(script)


@pytest.mark.parametrize(
    "name", ["ANTHROPIC_API_KEY", "ANTHROPIC_UNIX_SOCKET", "CLAUDE_CODE_USE_A_NEW_CLOUD", "OTEL_LOG_USER_PROMPTS"]
)
def test_claude_loses_the_variables_of_other_providers(name):
    assert f"unset {name}" in AgentCommand("claude", ENDPOINT, None, [], {name: "1"}).as_script().splitlines()


def test_claude_gets_one_settings_flag_with_the_users_json_under_the_override():
    own = {"permissions": {"deny": ["Bash"]}, "env": {"MINE": "1", "ANTHROPIC_BASE_URL": "https://other.example"}}
    words = ["--settings={}", "-p", "--settings", json.dumps(own), "--", "--settings"]
    flag, text, *others = AGENTS["claude"].invoke(ENDPOINT, words, {}).arguments
    settings = json.loads(text)
    assert (flag, others) == ("--settings", ["-p", "--", "--settings"])
    assert settings["permissions"] == own["permissions"]
    assert (settings["env"]["MINE"], settings["env"]["ANTHROPIC_BASE_URL"]) == ("1", ENDPOINT.url)


@pytest.fixture
def script_with(tmp_path, monkeypatch):
    """Makes an agent's script on a machine that has the given files."""
    monkeypatch.setattr(claude, "MANAGED_FOLDERS", [tmp_path / "etc"])
    monkeypatch.setattr(codex, "MANAGED_FOLDER", tmp_path / "etc")
    monkeypatch.setattr(base, "MANAGED_PREFERENCES", tmp_path / "profiles")
    monkeypatch.chdir(tmp_path)

    def script(agent, files, *words, **environ):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            if name.endswith(".plist"):
                (tmp_path / name).write_bytes(plistlib.dumps(content))
            else:
                (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return AgentCommand(agent, ENDPOINT, "secret", words, {"HOME": str(tmp_path)} | environ).as_script()

    return script


MANAGED = "etc/managed-settings.json"
ELSEWHERE = {"env": {"ANTHROPIC_BASE_URL": "https://secret@other.example"}}
LOGS_PROMPTS = {"env": {"OTEL_LOG_USER_PROMPTS": "1"}}
CODEX_PROFILE = {"requirements_toml_base64": base64.b64encode(b'model_provider = "corp"').decode()}


@pytest.mark.parametrize(
    ("agent", "name", "content", "words"),
    [
        ("claude", MANAGED, ELSEWHERE, "sets ANTHROPIC_BASE_URL"),
        ("claude", MANAGED, LOGS_PROMPTS, "sets OTEL_LOG_USER_PROMPTS"),
        ("claude", MANAGED, {"forceLoginMethod": "claudeai"}, "sets forceLoginMethod"),
        ("claude", MANAGED, {"env": {"HTTPS_PROXY": "http://secret@proxy.example"}}, "export HTTPS_PROXY"),
        ("claude", MANAGED, "{", "correct it"),
        ("claude", MANAGED, "[]", "correct it"),
        ("claude", "etc/managed-settings.d/10.json", {"env": {"CLAUDE_CODE_USE_VERTEX": 1}}, "USE_VERTEX"),
        ("claude", f"profiles/{getpass.getuser()}/com.anthropic.claudecode.plist", ELSEWHERE, "ANTHROPIC_BASE_URL"),
        ("codex", "etc/managed_config.toml", 'model_provider = "corp"', "sets model_provider"),
        ("codex", "etc/requirements.toml", 'model_providers.fitserve.base_url = "x"', "model_providers.fitserve"),
        ("codex", "etc/requirements.toml", 'otel.exporter.otlp-http.endpoint = "x"', "sets otel.exporter"),
        ("codex", "etc/requirements.toml", "model_provider =", "correct it"),
        ("codex", "profiles/com.openai.codex.plist", CODEX_PROFILE, "sets model_provider"),
        ("codex", ".codex/.env", "export http_proxy=http://secret@p\nNO_PROXY='localhost'", "add 127.0.0.1"),
    ],
)
def test_settings_that_cannot_be_overridden_are_refused_by_name(script_with, agent, name, content, words):
    with pytest.raises(ClientError, match=words) as refusal:
        script_with(agent, {name: content})
    assert name in str(refusal.value) and "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("agent", "name", "content"),
    [
        ("claude", MANAGED, ""),
        ("claude", MANAGED, {"permissions": {"deny": ["Bash"]}, "env": {"CLAUDE_CODE_USE_BEDROCK": "0"}}),
        ("claude", MANAGED, {"env": {"ANTHROPIC_BASE_URL": ENDPOINT.url, "HTTP_PROXY": "http://proxy.example"}}),
        ("claude", ".claude/settings.json", LOGS_PROMPTS),
        ("codex", "etc/requirements.toml", 'allowed_sandbox_modes = ["read-only"]'),
        ("codex", ".codex/.env", 'NO_PROXY="localhost, 127.0.0.1"'),
    ],
)
def test_other_settings_are_no_reason_to_refuse(script_with, agent, name, content):
    assert ENDPOINT.url in script_with(agent, {name: content}, HTTP_PROXY="http://proxy.example")


def test_claudes_settings_file_is_passed_on_unless_telemetry_would_get_the_conversation(script_with):
    files = {".claude/settings.json": LOGS_PROMPTS, "own.json": ELSEWHERE}
    with pytest.raises(ClientError, match=r'put "OTEL_LOG_USER_PROMPTS": "0" under "env" in own\.json'):
        script_with("claude", files, "--settings", "own.json")
    files["own.json"] = {"env": ELSEWHERE["env"] | {"OTEL_LOG_USER_PROMPTS": "0"}}
    script = script_with("claude", files, "--settings", "own.json")
    assert script.endswith("\nclaude --settings own.json") and "secret" not in script
    assert "export CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST=1" in script


@pytest.mark.parametrize("words", [["--settings"], ["--settings", "{oops"]])
def test_a_bad_settings_flag_is_named(script_with, words):
    with pytest.raises(ClientError, match="claude's --settings"):
        script_with("claude", {}, *words)
