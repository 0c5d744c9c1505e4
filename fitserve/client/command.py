"""An agent's command line and environment: run it, or show it."""

import shlex
import signal
import subprocess
from collections.abc import Mapping, Sequence

from fitserve.client.agents import AGENTS
from fitserve.client.errors import LaunchError
from fitserve.client.invocation import Endpoint
from fitserve.worker.os_setup import STOP_SIGNALS

NO_KEY = "unused"  # agents insist on one
ADMIN_KEY = "FITSERVE_ADMIN_KEY"


class AgentCommand:
    def __init__(
        self, name: str, endpoint: Endpoint, key: str | None, arguments: Sequence[str], environ: Mapping[str, str]
    ) -> None:
        words, variables = AGENTS[name].invoke(endpoint, arguments, environ)
        self._words, self._environ = [name, *words], environ
        self._key_variable, self._has_key = AGENTS[name].key_variable, key is not None
        self._variables = {**variables, **_without_proxy(endpoint.host, environ), self._key_variable: key or NO_KEY}
        if ADMIN_KEY in environ:  # an agent runs whatever its model writes
            self._variables[ADMIN_KEY] = None

    def as_script(self) -> str:
        values = {name: None if value is None else shlex.quote(value) for name, value in self._variables.items()}
        if self._has_key:
            values[self._key_variable] = '"$FITSERVE_API_KEY"'
        lines = [f"unset {name}" if value is None else f"export {name}={value}" for name, value in values.items()]
        return "\n".join([*lines, shlex.join(self._words)])

    def run(self) -> int:
        """Its exit status. The terminal sends it Ctrl-C itself, and other stop signals are passed on."""
        env = {name: value for name, value in {**self._environ, **self._variables}.items() if value is not None}
        try:
            agent = subprocess.Popen(self._words, env=env)
        except OSError as error:
            raise LaunchError(f"{self._words[0]} could not be started: {error.strerror}; install it again") from None
        for number in STOP_SIGNALS:
            signal.signal(number, lambda got, _: None if got == signal.SIGINT else agent.send_signal(got))
        status = agent.wait()
        return status if status >= 0 else 128 - status


def _without_proxy(host: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Keep the server out of any proxy's reach, even with none in the environment: an agent's settings may name one."""
    direct = environ.get("no_proxy") or environ.get("NO_PROXY")
    hosts = f"{direct},{host}" if direct else host
    # Most programs read no_proxy first, and know "*" only alone. Codex reads NO_PROXY, where "*" matches no address.
    return {"no_proxy": "*" if direct == "*" else hosts, "NO_PROXY": hosts}
