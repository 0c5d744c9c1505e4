"""The real agents, kept on loopback and out of the user's home."""

import os
import shutil
import socket
from pathlib import Path

import pytest

from fitserve.client.agents.command import AGENTS
from tests.heavy.agents.desk import Desk
from tests.rig.files import built, run

VERSIONS = {"claude": "2.1.358", "codex": "0.177.3", "opencode": "1.19.5", "pi": "1.10.0"}


@pytest.fixture(scope="session")
def programs():
    packages = [f"{AGENTS[name].package}@{version}" for name, version in VERSIONS.items()]
    folder = built(
        "agents", lambda to: run("npm", "install", "--no-audit", "--no-fund", "--prefix", to, *packages), *packages
    )
    return os.pathsep.join([str(folder / "node_modules/.bin"), str(Path(shutil.which("node")).parent), os.defpath])


@pytest.fixture(scope="session")
def refusing():
    with socket.socket() as bound:  # and not listening
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


@pytest.fixture
def desk(tmp_path, programs, refusing):
    return Desk(tmp_path, programs, refusing)
