"""Point pi at fitserve. In it, flags beat the default model, and an extension's provider beats one of the same name."""

from collections.abc import Sequence
from pathlib import Path

from fitserve.client.agents.base import KEY_VARIABLE, PROVIDER, Endpoint, Environment, Invocation, as_json


def invoke(endpoint: Endpoint, arguments: Sequence[str], environ: Environment) -> Invocation:
    model = {
        "id": endpoint.model,
        "name": endpoint.model,
        "reasoning": False,
        "input": endpoint.inputs,
        "cost": dict.fromkeys(("input", "output", "cacheRead", "cacheWrite"), 0),
        "contextWindow": endpoint.context,
        "maxTokens": endpoint.longest_answer,
    }
    provider = {
        "baseUrl": f"{endpoint.url}/v1",
        "api": "openai-completions",
        "apiKey": f"${KEY_VARIABLE}",
        "headers": {"Authorization": f"Bearer ${KEY_VARIABLE}"},  # a key that pi stored for this name beats apiKey
        "models": [model],
    }
    extension = str(Path(__file__).with_name("pi_provider.js"))
    flags = ["--extension", extension, "--provider", PROVIDER, "--model", endpoint.model]
    flags += ["--models", f"{PROVIDER}/**"]  # or Ctrl+P would move on to one of the user's other models
    return Invocation([*flags, *arguments], {"AGENT_FITSERVE_PROVIDER": as_json(provider)})
