"""What all requests and connections together may hold."""

import contextlib
import json
import resource
import socket
import threading
from types import SimpleNamespace

import httpx
import pytest
from msgspec.structs import replace

from fitserve.api import limits
from fitserve.cli import http_server
from fitserve.config.options import Config
from tests.api.asking import user
from tests.api.scripted import FOREVER, ScriptedModels
from tests.rig.hostile import raw_request
from tests.rig.server import wait_until

MIB = limits.MIB
PLAIN = {"model": "talker", "prompt": "Hi"}


class Front:
    """The real HTTP server, with its connections, before scripted models."""

    def __init__(self, server, models, port, http):
        self.server, self.models, self.port, self.http = server, models, port, http

    @property
    def held(self):
        return self.server.config.app.state.server.memory.used

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=30)

    def complete(self, **fields):
        return self.http.post("/v1/completions", json=PLAIN | fields)


@pytest.fixture(scope="module")
def shared_front():
    models = ScriptedModels()
    models.traffic_bounds = replace(models.traffic_bounds, requests=16 * MIB, connections=40)
    with pytest.MonkeyPatch.context() as patch, socket.create_server(("127.0.0.1", 0)) as listener:
        patch.setattr(http_server, "TICKS_A_SECOND", 1)
        server = http_server.HttpServer(models, Config(max_queue=0), listener, SimpleNamespace(reload=None))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        yield server, models, listener.getsockname()[1]
        server.should_exit = True
        thread.join(10)


@pytest.fixture
def front(shared_front):
    """Each test must leave the server with no memory held and no request running."""
    server, models, port = shared_front
    models.reset()
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, verify=False, timeout=30) as http:
        running = Front(server, models, port, http)
        yield running
    wait_until(lambda: running.held == 0 and not server.server_state.tasks)


def is_closed(link):
    with contextlib.suppress(ConnectionError):
        while link.recv(MIB):
            pass
    return True


def test_uploads_that_stall_are_bounded_and_shut_no_smaller_request_out(front):
    with contextlib.ExitStack() as links:
        for count in (1, 2, 3):
            last = links.enter_context(raw_request(front.port, "/v1/completions", bytes(6 * MIB), withhold=1))
            wait_until(lambda: front.held > min(count, 2) * 5.8 * MIB)  # noqa: B023
        assert last.recv(12) == b"HTTP/1.1 503"
        assert front.complete(prompt="x" * 200_000).status_code == 200
        refused = front.complete(prompt="x" * (2 * MIB))
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "server_busy")
        assert refused.headers["retry-after"]
    wait_until(lambda: front.complete(prompt="x" * MIB).status_code == 200)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/completions", {"prompt": "x" * 20_000, "echo": True, "n": 128}),
        ("/v1/completions", {"prompt": "x", "stop": [f"{i}".ljust(1024, "x") for i in range(64)]}),
        ("/v1/completions", {"prompt": "x", "logprobs": 20, "max_tokens": None}),
        ("/v1/completions", {"prompt": "x", "unknown": [[]] * 100_000}),
        ("/v1/chat/completions", {"messages": user("x"), "logprobs": True, "n": 20}),
        ("/v1/responses", {"input": "x", "top_logprobs": 20}),
        ("/tokenize", {"content": "x" * 300_000}),
    ],
    ids=["echo", "stop", "logprobs", "values", "choices", "response", "tokens"],
)
def test_a_small_body_that_multiplies_is_refused(front, path, fields):
    front.models.steps = [["x"] * 500] * 4
    response = front.http.post(path, json={"model": "talker"} | fields)
    assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")


def test_a_stream_counts_only_what_is_unsent(front):
    front.models.steps = [["x"] * 500] * 4
    assert front.complete(logprobs=20, max_tokens=None, stream=True).text.endswith("[DONE]\n\n")


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"POST /v1/comp",
        b"POST /tokenize HTTP/1.1\r\nContent-Length: 9\r\n\r\n{",
        b"GET /health HTTP/1.1\r\n\r\n\r\n GE",
    ],
)
def test_a_client_that_stops_sending_is_closed_and_one_that_waits_for_its_answer_is_not(front, monkeypatch, sent):
    monkeypatch.setattr(limits, "SENDING_SECONDS", 0.2)
    front.models.steps = [FOREVER]
    with raw_request(front.port, "/v1/completions", PLAIN) as waiting:
        assert front.models.started.wait(10)
        waiting.sendall(b"\r\n")
        with front.connect() as silent:
            silent.sendall(sent)
            assert is_closed(silent)
        assert not front.models.lease_ended.is_set()


def test_a_client_that_stops_reading_is_closed(front, monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_SECONDS", 0.2)
    front.models.steps = ["x" * MIB] * 100 + [FOREVER]
    with raw_request(front.port, "/v1/completions", PLAIN | {"stream": True, "max_tokens": None}):
        assert front.models.lease_ended.wait(20)


def test_silent_connections_make_way_and_busy_ones_leave_room_for_probes(front):
    front.models.steps = [FOREVER]
    with contextlib.ExitStack() as links:
        oldest, *_ = [links.enter_context(front.connect()) for _ in range(60)]
        assert is_closed(oldest)
        for _ in range(40):
            links.enter_context(raw_request(front.port, "/v1/completions", PLAIN))
        wait_until(lambda: len(front.models.answers) == 24)
        assert (front.http.get("/health").status_code, front.complete().status_code) == (200, 503)
        assert len(front.server.server_state.connections) <= 40


def test_connections_leave_the_files_that_a_restart_needs(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (256, 256))
    monkeypatch.setattr(resource, "setrlimit", lambda *_: None)
    assert http_server.most_connections(models=2, wanted=1024) == 256 - 64 - 2 * 16


def test_endless_headers_and_pipelines_are_refused(front):
    with front.connect() as link:
        link.sendall(b"GET /health HTTP/1.1\r\nX: " + b"x" * (limits.HEADER_BYTES + 1))
        head, _, body = link.recv(1000).partition(b"\r\n\r\n")
        assert (head[9:12], json.loads(body)["error"]["code"]) == (b"431", "request_too_large")
    with front.connect() as link:
        link.sendall(b"GET /health HTTP/1.1\r\n\r\n" * 100)
        assert is_closed(link)
    for count, status in ((limits.HEADERS, b"200"), (limits.HEADERS + 1, b"400")):
        with front.connect() as link:
            link.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n" + b"a: b\r\n" * (count - 1) + b"\r\n")
            assert link.recv(1000)[9:12] == status
