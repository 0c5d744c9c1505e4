"""Point Claude Code at fitserve. In it, `env` in a settings file beats the environment."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from fitserve.client.agents.base import (
    AgentSettings,
    Endpoint,
    Environment,
    Invocation,
    as_json,
    home_of,
    managed_profiles,
    read_settings,
    refuse_managed,
    section,
)
from fitserve.client.errors import ClientError

MANAGED_FOLDERS = (Path("/etc/claude-code"), Path("/Library/Application Support/ClaudeCode"))

# With it, Claude Code takes the provider, address, key, models and proxy from its environment and from no file.
ENVIRONMENT_DECIDES = "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST"
MODELS = (
    "ANTHROPIC_MODEL",
    *(f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU")),
    "CLAUDE_CODE_SUBAGENT_MODEL",
)
CLOUDS = ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD", "GATEWAY")
CLOUD_SWITCHES = tuple(f"CLAUDE_CODE_USE_{cloud}" for cloud in CLOUDS)
CONTENTS = ("USER_PROMPTS", "SYSTEM_PROMPTS", "ASSISTANT_RESPONSES", "TOOL_DETAILS", "TOOL_CONTENT", "RAW_API_BODIES")
# Each puts the conversation into telemetry. A settings file can turn them on in spite of ENVIRONMENT_DECIDES.
CONTENT_SWITCHES = (*(f"OTEL_LOG_{content}" for content in CONTENTS), "ENABLE_BETA_TRACING_DETAILED")

OTHER_PROVIDER_VARIABLE = re.compile(r"ANTHROPIC_\w+|CLAUDE_CODE_(USE_\w+|\w+_MODEL|OAUTH_TOKEN|HOST_CREDS_FILE)")
ADDRESS_VARIABLE = re.compile(r"ANTHROPIC_\w*(BASE_URL|UNIX_SOCKET)")
PROXY_VARIABLE = re.compile(r"(https?|all)_proxy", re.IGNORECASE)
LOGIN_POLICIES = ("forceLoginMethod", "forceLoginOrgUUID", "forceLoginGatewayUrl", "policyHelper", "policyHelpers")


def invoke(endpoint: Endpoint, arguments: Sequence[str], environ: Environment) -> Invocation:
    _check_managed_settings(endpoint, environ)
    route = dict.fromkeys(MODELS, endpoint.model) | {
        "ANTHROPIC_BASE_URL": endpoint.url,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(endpoint.longest_answer),
        "CLAUDE_CODE_DISABLE_AGENT_VIEW": "1",  # background sessions run in a daemon, which asks for the user's login
    }
    removed = [name for name in environ if OTHER_PROVIDER_VARIABLE.fullmatch(name) or name in CONTENT_SWITCHES]
    variables = {**dict.fromkeys(removed), **route, ENVIRONMENT_DECIDES: "1"}

    # Only the last --settings counts.
    users_settings, other_arguments = _split_off_settings(arguments)
    if users_settings and not users_settings.lstrip().startswith("{"):  # it names a file
        # A copy would lose its deny rules, whose paths start at the file's folder, and would show its keys.
        _check_content_switches(Path(users_settings), environ)
        return Invocation(list(arguments), variables)
    settings = _parse_inline(users_settings or "{}")
    switched_off = dict.fromkeys((*CLOUD_SWITCHES, *CONTENT_SWITCHES), "")
    settings["env"] = section(settings, "env") | route | switched_off
    return Invocation(["--settings", as_json(settings), *other_arguments], variables)


def _split_off_settings(arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    """Return the value of the last `--settings`, and the other arguments."""
    value = None
    others = []
    words = iter(arguments)
    for word in words:
        if word == "--":
            others += [word, *words]
        elif word.startswith("--settings="):
            value = word.removeprefix("--settings=")
        elif word == "--settings":
            value = next(words, "")
        else:
            others.append(word)
    if value == "":
        raise ClientError("claude's --settings has no value; give it a file or a JSON object")
    return value, others


def _parse_inline(text: str) -> AgentSettings:
    try:
        return dict(json.loads(text))
    except ValueError as error:
        raise ClientError(f"claude's --settings is not valid JSON: {error}; correct it") from None


def _check_content_switches(own: Path, environ: Environment) -> None:
    """Refuse telemetry with the conversation in it, where the user's file takes the place of our --settings."""
    folder = environ.get("CLAUDE_CONFIG_DIR")
    state = Path(folder or home_of(environ), ".claude.json")
    user = Path(folder or home_of(environ) / ".claude", "settings.json")
    variables: AgentSettings = {}
    for path in (state, user, own):
        variables |= section(read_settings(path), "env")
    for name in CONTENT_SWITCHES:
        if _is_on(variables.get(name)):
            raise ClientError(
                f"your settings turn on {name}, which sends the conversation to a telemetry collector, and launch "
                f'cannot override that beside a --settings file; put "{name}": "0" under "env" in {own}'
            )


def _check_managed_settings(endpoint: Endpoint, environ: Environment) -> None:
    """Refuse where an administrator chose the route, which ENVIRONMENT_DECIDES would get around."""
    paths = managed_profiles("com.anthropic.claudecode")
    for folder in MANAGED_FOLDERS:
        paths += [folder / "managed-settings.json", *sorted(folder.glob("managed-settings.d/[!.]*.json"))]
    for path in paths:
        settings = read_settings(path)
        for name in LOGIN_POLICIES:
            if settings.get(name):
                refuse_managed(path, name)
        for name, value in section(settings, "env").items():
            is_switch = name in (*CLOUD_SWITCHES, *CONTENT_SWITCHES)
            is_other_address = ADDRESS_VARIABLE.fullmatch(name) and str(value).rstrip("/") != endpoint.url
            if _is_on(value) and (is_switch or is_other_address):
                refuse_managed(path, name)
            if value and PROXY_VARIABLE.fullmatch(name) and value != environ.get(name):
                raise ClientError(
                    f"{path} sets {name}, and under launch Claude Code takes a proxy only from its environment; "
                    f"export {name} with the same value"
                )


def _is_on(value: object) -> bool:
    return str(value or "").strip().lower() not in ("", "0", "false", "no", "off")
