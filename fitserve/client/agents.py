"""One row for each agent. All is said by flags and variables, and nothing about its sandbox or permissions.

Each `invoke` overrides the agent's settings that would send prompts elsewhere, and raises LaunchError where it cannot.
"""

from collections.abc import Callable, Sequence

from msgspec import Struct

from fitserve.client import claude, codex, opencode, pi
from fitserve.client.invocation import KEY_VARIABLE, Endpoint, Environment, Invocation


class Agent(Struct, frozen=True):
    package: str  # on npm
    invoke: Callable[[Endpoint, Sequence[str], Environment], Invocation]  # gets the user's arguments and environment
    key_variable: str = KEY_VARIABLE


AGENTS = {
    "claude": Agent("@anthropic-ai/claude-code", claude.invoke, key_variable="ANTHROPIC_AUTH_TOKEN"),
    "codex": Agent("@openai/codex", codex.invoke),
    "opencode": Agent("opencode-ai", opencode.invoke),
    "pi": Agent("@earendil-works/pi-coding-agent", pi.invoke),
}
