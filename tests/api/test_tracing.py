"""Which requests get which spans, and the variables that turn tracing on."""

import os
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest

from fitserve.api.app import ROUTES
from fitserve.api.http.routes import spec_of
from fitserve.api.tracing.spans import OPERATION_OF_ROUTE
from fitserve.api.tracing.start import start_tracing
from fitserve.protocol.errors import UnavailableError
from tests.api.asking import GENERATING_ROUTES
from tests.api.scripted import ScriptedModels, serving
from tests.rig.collector import attributes, collecting

ONE_REQUEST = """
import socket, sys, threading, types, urllib.request
import fitserve.cli.commands.serve
from fitserve.cli.http_server import Config, HttpServer
from tests.api.scripted import ScriptedModels
listener = socket.create_server(("127.0.0.1", 0))
server = HttpServer(ScriptedModels(), Config(), listener, types.SimpleNamespace(reload=None))
threading.Thread(target=server.run, args=([listener],), daemon=True).start()
url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/completions"
urllib.request.urlopen(url, b'{"model": "talker", "prompt": "Hi"}').read()
print([name for name in sys.modules if name.startswith(("opentelemetry", "fitserve.api.tracing.spans"))])
"""


@pytest.fixture
def collector(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    with collecting() as collector:
        for name, value in collector.environment.items():
            monkeypatch.setenv(name, value)
        yield collector


@contextmanager
def traced(models):
    """The collector has every span once the block ends."""
    tracing = start_tracing(models)
    with (
        serving(models, trace=tracing.export, api_keys=["ann: secret-key"]) as url,
        httpx.Client(base_url=url, trust_env=False, headers={"x-api-key": "secret-key"}) as http,
    ):
        yield http
    tracing.close()


def test_with_tracing_off_nothing_of_it_is_imported():
    env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")} | {"no_proxy": "*"}
    assert subprocess.check_output([sys.executable, "-c", ONE_REQUEST], env=env, text=True, timeout=60) == "[]\n"


def test_each_kind_of_request_has_its_operation_and_none_has_text(collector, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "llm")
    models = ScriptedModels()
    models.steps = ["secret answer"]
    with traced(models) as http:
        for path, body in GENERATING_ROUTES.items():
            http.post(path, json=body | {"model": "talker", "stop": ["secret stop"]})
        http.post("/v1/embeddings", json={"model": "sizer", "input": "secret"})
        http.post("/tokenize", json={"model": "talker", "content": "secret"})
        http.post("/v1/completions", json={"model": "secret", "prompt": "secret"})
        http.get("/metrics/picker")
        models.steps = ["secret", UnavailableError("secret")]
        http.post("/v1/completions", json={"model": "talker", "prompt": "secret", "stream": True})

    assert [(span.name, attributes(span).get("error.type"), span.status.code) for span in collector.spans] == [
        ("text_completion talker", None, 0),
        *[("chat talker", None, 0)] * 3,
        ("embeddings sizer", None, 0),
        ("POST /tokenize", None, 0),
        ("text_completion", "model_not_found", 2),
        ("text_completion talker", "model_unavailable", 2),
    ]
    assert {attributes(span)["fitserve.key_name"] for span in collector.spans} == {"ann"}
    assert attributes(collector.exports[0].resource_spans[0].resource)["service.name"] == "llm"
    assert b"secret" not in collector.raw
    assert OPERATION_OF_ROUTE.keys() <= {spec_of(route).path for route in ROUTES}


def test_a_caller_that_does_not_sample_gets_no_span_and_a_broken_context_a_new_trace(collector):
    with traced(ScriptedModels()) as http:
        for parent in (f"00-{'a' * 32}-{'b' * 16}-00", "00-nonsense"):
            http.post("/v1/completions", json={"model": "talker", "prompt": "Hi"}, headers={"traceparent": parent})
    (span,) = collector.spans
    assert span.parent_span_id == b""


@pytest.mark.parametrize(
    ("name", "value", "warning"),
    [
        ("OTEL_SDK_DISABLED", "True", ""),
        ("OTEL_TRACES_EXPORTER", "none", ""),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "", ""),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "pigeon", "no exporter for 'pigeon'"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "-1", "check the OTEL_ variables"),
    ],
)
def test_variables_that_leave_it_off(collector, monkeypatch, caplog, name, value, warning):
    monkeypatch.setenv(name, value)
    assert start_tracing(ScriptedModels()) is None
    assert warning in caplog.text if warning else not caplog.text


def test_without_the_extra_the_log_names_it(collector, monkeypatch, caplog):
    monkeypatch.delitem(sys.modules, "fitserve.api.tracing.spans")
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    assert start_tracing(ScriptedModels()) is None
    assert "fitserve[tracing]" in caplog.text
