"""Running under systemd, and not running on Windows."""

import socket
import sys

import pytest

from tests import rig
from tests.cli.support import fitserve
from tests.rig.server import serve


def test_systemd_hears_of_readiness_only_once_it_is_true(tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("")  # an abstract address
        systemd.settimeout(60)
        env = {"NOTIFY_SOCKET": f"@{systemd.getsockname()[1:].decode()}"}
        with serve(rig.model("tiny-sliding"), folder=tmp_path, env=env, wait=False) as server:
            assert systemd.recv(100) == b"READY=1" and server.ready()
        assert systemd.recv(100) == b"STOPPING=1"


@pytest.mark.parametrize("command", ["serve", "chat"])
def test_native_windows_is_pointed_to_wsl(monkeypatch, command):
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        (line,) = fitserve(command, status=1).stderr.splitlines()
    assert "WSL" in line
