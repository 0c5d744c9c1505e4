"""However a request ends, it is counted once, and the log says the same."""

import contextlib
import logging
from collections import Counter

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from fitserve.protocol.errors import QueueFullError, UnavailableError
from tests.api.asking import GENERATING_ROUTES, unread_request, user
from tests.api.scripted import FOREVER, ScriptedModels, serving
from tests.rig.hostile import raw_request
from tests.rig.server import wait_until

CHAT = "/v1/chat/completions"
HI = {"model": "chatty", "messages": user("Hi")}


def totals(http, name):
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples if sample.name == f"fitserve_{name}")
    return Counter({tuple(v for k, v in sample.labels.items() if k != "key_name"): sample.value for sample in samples})


@pytest.fixture(scope="module")
def own_server():
    """No other test's request can end here."""
    models = ScriptedModels()
    with serving(models) as url, httpx.Client(base_url=url, trust_env=False) as http:
        yield models, url, http


class Counted:
    def __init__(self, models, url, http, caplog):
        self.models, self.url, self.http, self._caplog = models, url, http, caplog

    @contextlib.contextmanager
    def once(self, model, route, status):
        before, key = totals(self.http, "requests_total"), (model, route, str(status))
        yield
        assert wait_until(lambda: totals(self.http, "requests_total") - before) == {key: 1}
        assert [(line["model"], line["route"], str(line["status"])) for line in self.lines()] == [key]

    def lines(self):
        fields = (getattr(record, "fields", {}) for record in self._caplog.records)
        return [line for line in fields if line.get("event") == "request"]


@pytest.fixture
def counted(own_server, caplog):
    caplog.set_level(logging.INFO, "fitserve.api")
    own_server[0].reset()
    return Counted(*own_server, caplog)


@pytest.mark.parametrize("path", GENERATING_ROUTES)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("steps", "status"), [(["a"], 200), (["a", UnavailableError("Gone.")], 503)])
def test_an_answer_that_ends_or_breaks_off(counted, path, stream, steps, status):
    counted.models.steps = steps
    with counted.once("talker", path, status):
        counted.http.post(path, json={"model": "chatty", "stream": stream, **GENERATING_ROUTES[path]})


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_an_answer(counted, stream):
    counted.models.steps = ["a", FOREVER]
    with counted.once("talker", CHAT, 499), unread_request(counted.url, CHAT, HI | {"stream": stream, "n": 2}):
        assert counted.models.started.wait(10)


def test_a_client_that_leaves_while_the_model_loads(counted):
    counted.models.before_lease = FOREVER
    with counted.once("talker", CHAT, 499), unread_request(counted.url, CHAT, HI):
        assert counted.models.lease_asked.wait(10)


def test_a_client_that_leaves_in_mid_upload(counted):
    with counted.once("", CHAT, 499), raw_request(counted.http.base_url.port, CHAT, b"{}", withhold=1):
        counted.http.get("/health")  # by now the server has seen it come


@pytest.mark.parametrize(("error", "status"), [(QueueFullError("Full."), 429), (UnavailableError("Gone."), 503)])
def test_a_request_that_no_model_takes(counted, error, status):
    counted.models.before_lease = error
    with counted.once("talker", CHAT, status):
        counted.http.post(CHAT, json=HI)


@pytest.mark.parametrize(
    ("sent", "status"),
    [({"content": b"{"}, 400), ({"json": HI | {"model": "made-up"}}, 404), ({"headers": {"Origin": "null"}}, 403)],
)
def test_a_refusal_before_the_model_is_known_counts_under_the_routes_own_name(counted, sent, status):
    with counted.once("", CHAT, status):
        counted.http.post("/chat/completions", **sent)


def test_an_unknown_name_is_not_counted_against_the_only_model(counted, monkeypatch):
    monkeypatch.setattr(ScriptedModels, "ids", ["talker"])
    with counted.once("", CHAT, 404):
        counted.http.post(CHAT, json=HI | {"model": "made-up"})


def test_a_model_that_came_after_the_start_and_left_during_its_answer(counted, monkeypatch):
    counted.models.folder = ["new"]
    monkeypatch.setattr(ScriptedModels, "ids", ["talker", "sizer"])
    with counted.once("new", CHAT, 200):
        counted.http.post(CHAT, json=HI | {"model": "new"})


def test_tokens_are_counted_as_the_answer_and_the_log_count_them(counted):
    names = ("prompt_tokens", "completion_tokens")
    before = [totals(counted.http, f"{name}_total") for name in names]
    with counted.once("talker", CHAT, 200):
        usage = counted.http.post(CHAT, json=HI | {"n": 3}).json()["usage"]
    added = [(totals(counted.http, f"{name}_total") - was).total() for name, was in zip(names, before, strict=True)]
    assert added == [usage[name] for name in names] == [counted.lines()[0][name] for name in names]
