"""The table of agents, and the command that runs one."""

import shlex
import signal
import subprocess
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fitserve.client.agents import claude, codex, opencode, pi
from fitserve.client.agents.base import KEY_VARIABLE, Endpoint, Environment, Invocation
from fitserve.client.errors import ClientError
from fitserve.worker.os_setup import STOP_SIGNALS

PLACEHOLDER_KEY = "unused"  # agents insist on one
ADMIN_KEY_VARIABLE = "FITSERVE_ADMIN_KEY"


class Agent(NamedTuple):
    package: str  # on npm
    invoke: Callable[[Endpoint, Sequence[str], Environment], Invocation]  # gets the user's arguments and environment
    key_variable: str = KEY_VARIABLE
    trust_variable: str = "NODE_EXTRA_CA_CERTS"  # names a file of certificates to trust beside the system's


AGENTS = {
    "claude": Agent("@anthropic-ai/claude-code", claude.invoke, key_variable="ANTHROPIC_AUTH_TOKEN"),
    "codex": Agent("@openai/codex", codex.invoke, trust_variable="CODEX_CA_CERTIFICATE"),
    "opencode": Agent("opencode-ai", opencode.invoke),
    "pi": Agent("@earendil-works/pi-coding-agent", pi.invoke),
}


class AgentCommand:
    """An agent's command line and environment, to run or to show."""

    def __init__(
        self, name: str, endpoint: Endpoint, key: str | None, arguments: Sequence[str], environ: Environment
    ) -> None:
        agent = AGENTS[name]
        invocation = agent.invoke(endpoint, arguments, environ)
        self._words = [name, *invocation.arguments]
        self._environ = environ
        self._secret_variable = agent.key_variable if key else None
        self._variables = {
            **invocation.variables,
            **_without_proxy(endpoint.host, environ),
            agent.key_variable: key or PLACEHOLDER_KEY,
        }
        if endpoint.cert_file and not environ.get(agent.trust_variable):
            self._variables[agent.trust_variable] = str(endpoint.cert_file.absolute())
        if ADMIN_KEY_VARIABLE in environ:  # an agent runs whatever its model writes
            self._variables[ADMIN_KEY_VARIABLE] = None

    def as_script(self) -> str:
        """Spell the command for a shell, with a variable in place of the key."""
        lines = []
        for name, value in self._variables.items():
            if value is None:
                lines.append(f"unset {name}")
            elif name == self._secret_variable:
                lines.append(f'export {name}="$FITSERVE_API_KEY"')
            else:
                lines.append(f"export {name}={shlex.quote(value)}")
        return "\n".join([*lines, shlex.join(self._words)])

    def run(self) -> int:
        """Run the agent, and return its exit status as a shell would."""
        env = {name: value for name, value in {**self._environ, **self._variables}.items() if value is not None}
        try:
            agent = subprocess.Popen(self._words, env=env)
        except OSError as error:
            raise ClientError(f"{self._words[0]} could not be started: {error.strerror}; install it again") from None

        def pass_on(number: int, _frame: object) -> None:
            if number != signal.SIGINT:  # the terminal sends Ctrl-C to the agent itself
                agent.send_signal(number)

        for number in STOP_SIGNALS:
            signal.signal(number, pass_on)
        status = agent.wait()
        return status if status >= 0 else 128 - status


def _without_proxy(host: str, environ: Environment) -> dict[str, str]:
    """Keep the server out of any proxy's reach, even with none in the environment: an agent's settings may name one."""
    direct = environ.get("no_proxy") or environ.get("NO_PROXY")
    hosts = f"{direct},{host}" if direct else host
    # Most programs read no_proxy first, and know "*" only alone. Codex reads NO_PROXY, where "*" matches no address.
    return {"no_proxy": "*" if direct == "*" else hosts, "NO_PROXY": hosts}
