"""Point Codex at fitserve. In it, `-c` beats the user's and the project's files and every profile."""

import base64
import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path

from fitserve.client.agents.base import (
    KEY_VARIABLE,
    PROVIDER,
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

MANAGED_FOLDER = Path("/etc/codex")
MODELS = (
    "model",
    "review_model",
    "agents.default_subagent_model",
    "memories.extract_model",
    "memories.consolidation_model",
)
EXPORTERS = ("exporter", "trace_exporter")  # under `otel`; its events hold prompts and what tools return
HTTP_PROXIES = ("http_proxy", "all_proxy")
DOTENV_LINE = re.compile(r"^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=([^#\n]*)", re.MULTILINE)


def invoke(endpoint: Endpoint, arguments: Sequence[str], environ: Environment) -> Invocation:
    provider = {"name": PROVIDER, "base_url": f"{endpoint.url}/v1", "wire_api": "responses", "env_key": KEY_VARIABLE}
    _check_managed_settings(provider)
    _check_dotenv(endpoint, environ)
    settings = {
        **{f"model_providers.{PROVIDER}.{name}": value for name, value in provider.items()},
        "model_provider": PROVIDER,
        **dict.fromkeys(MODELS, endpoint.model),
        "model_context_window": endpoint.context,
        "model_auto_compact_token_limit": endpoint.context - 2 * endpoint.longest_answer,
        # The user's provider of this name is merged in, and its catalog's address would be sent the key.
        "features.api_key_model_discovery": False,
        **{f"otel.{exporter}": "none" for exporter in EXPORTERS},
    }
    flags = [word for name, value in settings.items() for word in ("-c", f"{name}={as_json(value)}")]
    return Invocation([*flags, *arguments], {})


def _check_managed_settings(provider: AgentSettings) -> None:
    """Refuse where an administrator chose the route, since those settings beat `-c`."""
    for path, settings in _managed_settings():
        if settings.get("model_provider", PROVIDER) != PROVIDER:
            refuse_managed(path, "model_provider")
        pinned = section(settings, "model_providers", PROVIDER)
        if pinned and pinned.get("base_url") != provider["base_url"]:
            refuse_managed(path, f"model_providers.{PROVIDER}")
        for exporter in EXPORTERS:
            if section(settings, "otel").get(exporter, "none") != "none":
                refuse_managed(path, f"otel.{exporter}")


def _managed_settings() -> Iterator[tuple[Path, AgentSettings]]:
    for path in (MANAGED_FOLDER / "managed_config.toml", MANAGED_FOLDER / "requirements.toml"):
        yield path, read_settings(path)
    for path in managed_profiles("com.openai.codex"):
        profile = read_settings(path)
        for key in ("config_toml_base64", "requirements_toml_base64"):
            try:
                yield path, tomllib.loads(base64.b64decode(profile.get(key, "")).decode())
            except (ValueError, TypeError):
                raise ClientError(f"{key} in {path} is not valid; ask your administrator to correct it") from None


def _check_dotenv(endpoint: Endpoint, environ: Environment) -> None:
    """Refuse a proxy for the server. Codex's `.env` beats the environment, and no flag beats that."""
    path = Path(environ.get("CODEX_HOME") or home_of(environ) / ".codex", ".env")
    variables = read_settings(path, lambda content: dict(DOTENV_LINE.findall(content.decode(errors="replace"))))
    if "NO_PROXY" not in variables:
        return
    has_proxy = any(value and name.lower() in HTTP_PROXIES for name, value in {**environ, **variables}.items())
    direct = re.split(r"""[\s,"']+""", variables["NO_PROXY"])
    if has_proxy and endpoint.host not in direct:
        raise ClientError(
            f"{path} would send prompts through a proxy, and launch cannot override that file; "
            f"add {endpoint.host} to its NO_PROXY"
        )
