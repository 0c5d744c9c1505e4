"""Point opencode at fitserve. In it, OPENCODE_CONFIG_CONTENT is merged over the user's and the project's files."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Sequence

from fitserve.client.agents.base import (
    KEY_VARIABLE,
    PROVIDER,
    AgentSettings,
    Endpoint,
    Environment,
    Invocation,
    as_json,
    refuse_managed,
    section,
)
from fitserve.client.errors import ClientError

CONFIG_VARIABLE = "OPENCODE_CONFIG_CONTENT"
SDK = "@ai-sdk/openai-compatible"
TIMEOUT_SECONDS = 60
# While these hold, no other setting can send a prompt elsewhere.
ROUTE = (
    ("enabled_providers",),
    ("provider", PROVIDER, "options", "baseURL"),
    ("provider", PROVIDER, "npm"),
    ("share",),
    ("experimental", "openTelemetry"),
)


def invoke(endpoint: Endpoint, arguments: Sequence[str], environ: Environment) -> Invocation:
    name = f"{PROVIDER}/{endpoint.model}"
    config = _own_config(environ)  # it may hold permissions
    config |= {
        "provider": {PROVIDER: _provider(endpoint)},  # without the user's, whose keys --print would show
        "enabled_providers": [PROVIDER],
        "disabled_providers": [],
        "model": name,
        "small_model": name,
        "share": "disabled",
        "experimental": section(config, "experimental") | {"openTelemetry": False},
    }
    resolved = _resolved_config({**environ, CONFIG_VARIABLE: as_json(config)})
    _check_route(config, resolved)

    # An agent with a model of its own would find that model's provider disabled.
    for kind in ("agent", "mode"):
        for agent in section(resolved, kind):
            if section(resolved, kind, agent).get("model"):
                config[kind] = section(config, kind) | {agent: section(config, kind, agent) | {"model": name}}

    # So would a session that is continued, since it keeps its model unless a flag names another.
    flags = {word.partition("=")[0] for word in arguments}
    continues = flags & {"-c", "--continue", "-s", "--session"}
    names_a_model = flags & {"-m", "--model"}
    model_flag = ["--model", name] if continues and not names_a_model else []
    return Invocation([*model_flag, *arguments], {CONFIG_VARIABLE: as_json(config)})


def _provider(endpoint: Endpoint) -> AgentSettings:
    """Give every field that chooses a route, because a provider of this name in the user's files is merged in."""
    url = f"{endpoint.url}/v1"
    model = {
        "id": endpoint.model,
        "provider": {"npm": SDK, "api": url},
        "limit": {"context": endpoint.context, "output": endpoint.longest_answer},
        "modalities": {"input": endpoint.inputs, "output": ["text"]},
    }
    return {
        "npm": SDK,
        "options": {"baseURL": url, "apiKey": f"{{env:{KEY_VARIABLE}}}"},
        "models": {endpoint.model: model},
        "whitelist": [endpoint.model],
        "blacklist": [],
    }


def _own_config(environ: Environment) -> AgentSettings:
    try:
        config = json.loads(environ.get(CONFIG_VARIABLE) or "{}")
    except ValueError:
        config = None
    if not isinstance(config, dict):
        raise ClientError(f"{CONFIG_VARIABLE} must be a plain JSON object for fitserve to add to; correct or unset it")
    return config


def _resolved_config(environ: Environment) -> AgentSettings:
    """Ask opencode what all its sources add up to. One that cannot tell cannot start either, and says why itself."""
    program = shutil.which("opencode", path=environ.get("PATH", ""))
    if not program:
        return {}
    with tempfile.TemporaryFile() as output:  # opencode may exit before a pipe has taken all of it
        try:
            subprocess.run(
                [program, "debug", "config", "--pure"],
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.DEVNULL,
                timeout=TIMEOUT_SECONDS,
            )
            output.seek(0)
            return dict(json.load(output))
        except subprocess.TimeoutExpired:
            raise ClientError(
                f"opencode did not show its settings within {TIMEOUT_SECONDS} s; try `opencode debug config` to see why"
            ) from None
        except (OSError, ValueError, TypeError):
            return {}


def _check_route(config: AgentSettings, resolved: AgentSettings) -> None:
    """Refuse where an administrator chose the route. Only the machine's and an organization's settings beat ours."""
    for *parents, key in ROUTE:
        wanted = section(config, *parents)[key]
        if section(resolved, *parents).get(key, wanted) != wanted:
            refuse_managed("opencode's managed configuration", ".".join([*parents, key]))
