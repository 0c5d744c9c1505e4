import shlex

import pytest

from fitserve.config.load import load_config
from tests.cli.support import parse


def configured(command, **environ):
    """Load the configuration as `fitserve serve COMMAND` would."""
    parameters = parse("serve", *shlex.split(command))
    return load_config(parameters["flags"], environ, parameters["models"])


@pytest.fixture
def configure(tmp_path):
    """Loads a command line, with a file's text or bytes, and variables named without their prefix."""

    def configure(command="", file=None, **variables):
        environ = {f"FITSERVE_{name}": value for name, value in variables.items()}
        if file is not None:
            (tmp_path / "c.toml").write_bytes(file if isinstance(file, bytes) else file.encode())
            environ["FITSERVE_CONFIG"] = str(tmp_path / "c.toml")
        return configured(command, **environ)

    return configure
