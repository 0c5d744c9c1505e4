"""One row for each agent. All is said by flags and variables, and nothing about its sandbox or permissions."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from fitserve.launch.errors import LaunchError

PROVIDER = "fitserve"
KEY_VARIABLE = "AGENT_FITSERVE_KEY"  # not FITSERVE_..., which fitserve would take for a mistyped key


class Endpoint(Struct, frozen=True):
    url: str
    model: str
    context: int
    sees_pictures: bool

    @property
    def longest_answer(self) -> int:
        """Agents keep this much of the context free, so their usual 32,000 would leave a small one nothing."""
        return min(32_000, self.context // 8)

    @property
    def inputs(self) -> list[str]:
        return ["text", "image"] if self.sees_pictures else ["text"]


class Invocation(NamedTuple):
    flags: list[str]
    variables: Mapping[str, str | None]  # None removes one


class Agent(Struct, frozen=True):
    package: str  # on npm
    invoke: Callable[[Endpoint, Mapping[str, str]], Invocation]  # also gets the user's environment
    key_variable: str = KEY_VARIABLE


def _claude(endpoint: Endpoint, environ: Mapping[str, str]) -> Invocation:
    tiers = (f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU"))
    variables = dict.fromkeys(("ANTHROPIC_MODEL", *tiers, "CLAUDE_CODE_SUBAGENT_MODEL"), endpoint.model) | {
        "ANTHROPIC_BASE_URL": endpoint.url,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(endpoint.longest_answer),
    }
    clouds = (f"CLAUDE_CODE_USE_{cloud}" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY", "ANTHROPIC_AWS", "MANTLE"))
    elsewhere = [name for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_SMALL_FAST_MODEL", *clouds) if name in environ]
    return Invocation([], {**variables, **dict.fromkeys(elsewhere)})


def _codex(endpoint: Endpoint, environ: Mapping[str, str]) -> Invocation:
    provider = {"name": PROVIDER, "base_url": f"{endpoint.url}/v1", "wire_api": "responses", "env_key": KEY_VARIABLE}
    settings = {f"model_providers.{PROVIDER}.{name}": value for name, value in provider.items()} | {
        "model_provider": PROVIDER,
        "model": endpoint.model,
        "model_context_window": endpoint.context,
        "model_auto_compact_token_limit": endpoint.context - 2 * endpoint.longest_answer,
    }
    return Invocation([word for name, value in settings.items() for word in ("-c", f"{name}={_json(value)}")], {})


def _opencode(endpoint: Endpoint, environ: Mapping[str, str]) -> Invocation:
    model = {
        "limit": {"context": endpoint.context, "output": endpoint.longest_answer},
        "modalities": {"input": endpoint.inputs, "output": ["text"]},
    }
    options = {"baseURL": f"{endpoint.url}/v1", "apiKey": f"{{env:{KEY_VARIABLE}}}"}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {endpoint.model: model}}
    variable, name = "OPENCODE_CONFIG_CONTENT", f"{PROVIDER}/{endpoint.model}"
    try:  # the user's own may hold permissions
        config = json.loads(environ.get(variable) or "{}")
        config |= {"provider": config.get("provider", {}) | {PROVIDER: provider}, "model": name, "small_model": name}
    except (ValueError, TypeError, AttributeError):
        raise LaunchError(
            f"{variable} must be a plain JSON object for fitserve to add to; correct or unset it"
        ) from None
    return Invocation([], {variable: _json(config)})


def _pi(endpoint: Endpoint, environ: Mapping[str, str]) -> Invocation:
    model = {
        "id": endpoint.model,
        "name": endpoint.model,
        "reasoning": False,
        "input": endpoint.inputs,
        "cost": dict.fromkeys(("input", "output", "cacheRead", "cacheWrite"), 0),
        "contextWindow": endpoint.context,
        "maxTokens": endpoint.longest_answer,
    }
    provider = {"baseUrl": f"{endpoint.url}/v1", "api": "openai-completions", "apiKey": f"${KEY_VARIABLE}"}
    extension = str(Path(__file__).with_name("pi_provider.js"))
    flags = ["--extension", extension, "--provider", PROVIDER, "--model", endpoint.model]
    return Invocation(flags, {"AGENT_FITSERVE_PROVIDER": _json({**provider, "models": [model]})})


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


AGENTS = {
    "claude": Agent("@anthropic-ai/claude-code", _claude, key_variable="ANTHROPIC_AUTH_TOKEN"),
    "codex": Agent("@openai/codex", _codex),
    "opencode": Agent("opencode-ai", _opencode),
    "pi": Agent("@earendil-works/pi-coding-agent", _pi),
}
