import argparse
import shlex

import pytest

from fitserve.config import add_flags, load


@pytest.fixture
def configure(tmp_path):
    """Loads a command line, with a file's text or bytes, and variables named without their prefix."""

    def configure(command="", file=None, **variables):
        parser = argparse.ArgumentParser()
        parser.add_argument("models", nargs="*")
        add_flags(parser, server=True)
        environ = {f"FITSERVE_{name}": value for name, value in variables.items()}
        if file is not None:
            (tmp_path / "c.toml").write_bytes(file if isinstance(file, bytes) else file.encode())
            environ["FITSERVE_CONFIG"] = str(tmp_path / "c.toml")
        return load(parser.parse_args(shlex.split(command)), environ)

    return configure
