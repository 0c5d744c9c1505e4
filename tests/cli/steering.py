"""Run the commands that reach a running server, in this process."""

import os
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from fitserve.client import finding
from tests.cli.support import run_main


class Terminal:
    def __init__(self, state, monkeypatch):
        self.state, self._monkeypatch = state, monkeypatch

    def __call__(self, *words, status=0):
        result = run_main(*words, status=status)
        self.errors = result.stderr
        return result.stdout

    def refusal(self, *words):
        self(*words, status=1)
        (line,) = self.errors.splitlines()
        return line

    def make_usual(self, port):
        """So that no test asks the real usual port, where a developer's own server may be."""
        self._monkeypatch.setattr(finding, "USUAL_PORT", port)
        self._monkeypatch.setenv("FITSERVE_PORT", str(port))


@pytest.fixture
def run(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("FITSERVE_", "LLAMA_")) and name != "FITSERVE_RIG"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("FITSERVE_STATE_DIR", str(tmp_path / "state"))
    # The scripted servers log in this process too, and that is not the command's output.
    monkeypatch.setattr("fitserve.cli.flags.set_up_logging", lambda config: None)
    terminal = Terminal(tmp_path / "state", monkeypatch)
    with closed_port() as port:
        terminal.make_usual(port)
        yield terminal


@contextmanager
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def port_of(url):
    return int(url.rpartition(":")[2])


@contextmanager
def stranger(answer):
    """Another program. `answer` takes a path, and gives a status, headers and a body. Yields what it was sent, too."""
    heard = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(f"{self.path} {self.headers}")
            self.rfile.read(int(self.headers.get("content-length", 0)))
            status, headers, body = answer(self.path)
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", heard
        finally:
            server.shutdown()
