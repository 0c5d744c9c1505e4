"""Named keys, a caller's request id, and the figures for a router."""

import logging

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from fitserve.config.load import load_config
from fitserve.config.parsers import ConfigError
from tests.api.scripted import ScriptedModels, serving
from tests.rig.server import wait_until

HI = {"model": "talker", "prompt": "Hi"}


def keys_in(tmp_path, content, **flags):
    (tmp_path / "keys").write_bytes(content.encode())
    return [tuple(key) for key in load_config({"api_key_file": str(tmp_path / "keys"), **flags}, {}).api_keys]


def samples(http, path="/metrics"):
    return [sample for family in text_string_to_metric_families(http.get(path).text) for sample in family.samples]


def logged(caplog, request_id):
    def records():
        return [record for record in caplog.records if getattr(record, "fields", {}).get("request_id") == request_id]

    return wait_until(records)[0]


@pytest.fixture
def http(caplog):
    caplog.set_level(logging.INFO, "fitserve.api")
    keys = "ann: secret-1", "ann: secret-2", "bo: secret-3", "secret-4"
    with serving(ScriptedModels(), api_keys=keys) as url, httpx.Client(base_url=url, trust_env=False) as client:
        yield client


def test_a_name_stands_before_a_colon_and_a_space_and_earlier_keys_keep_their_meaning(tmp_path):
    content = "\ufeff# team\r\nann: k1\r\n\r\nZoë Li:\tk2==\r\nci@example.com = k3\r\nuser:k4\r\nk5=,a=b\r\n"
    assert keys_in(tmp_path, content, api_key=["k1"]) == [
        *(("k1", "ann"), ("k2==", "Zoë Li"), ("k3", "ci@example.com")),
        *(("user:k4", ""), ("k5=", ""), ("a=b", "")),
    ]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("secret ann", "write `NAME: KEY`"),
        ("ann: \nbo: secret", "empty key"),
        ("ann: secret # hers", "spaces"),
        ('a"n\\n: secret', "unusable name"),
        ("x" * 65 + ": secret", "unusable name"),
        ("ann: secret\nbo: secret", "two names"),
        ("secret: ann\nsecret", "also the name"),
    ],
)
def test_an_unclear_line_is_refused_without_its_key(tmp_path, content, problem):
    with pytest.raises(ConfigError, match=problem) as refusal:
        keys_in(tmp_path, content)
    assert "secret" not in str(refusal.value)


def test_requests_and_tokens_are_counted_and_logged_by_name(http, caplog):
    def by_name(metric):
        counted = [s for s in samples(http) if s.name == f"fitserve_{metric}" and s.labels["model"] == "talker"]
        return {sample.labels["key_name"]: sample.value for sample in counted}

    assert by_name("prompt_tokens_total") == {"": 0, "ann": 0, "bo": 0}
    for number in range(1, 6):
        http.post("/v1/completions", json=HI, headers={"x-api-key": f"secret-{number}", "x-request-id": f"r{number}"})
    assert [logged(caplog, f"r{n}").fields["key_name"] for n in range(1, 6)] == ["ann", "ann", "bo", None, None]
    assert logged(caplog, "r3").getMessage().endswith("request r3, key bo")
    assert by_name("requests_total") == by_name("completion_tokens_total") == {"": 1, "ann": 2, "bo": 1}
    assert by_name("prompt_tokens_total") == {"": 2, "ann": 4, "bo": 2}
    (whole,) = [sample for sample in samples(http) if sample.name == "fitserve_request_seconds_count"]
    assert (whole.labels, whole.value) == ({"model": "talker", "route": "/v1/completions"}, 4)

    http.post("/v1/embeddings", json={"model": "sizer", "input": "abc"}, headers={"x-api-key": "secret-3"})
    tokens = [(s.labels, s.value) for s in samples(http) if s.name == "fitserve_prompt_tokens_total"]
    assert ({"model": "sizer", "key_name": "bo"}, 3) in tokens
    assert "secret" not in http.get("/metrics").text + caplog.text


@pytest.mark.parametrize(
    ("sent", "kept"),
    [(b'<b>"%s" {x}', '<b>"%s" {x}'), (b"a\tb\xc2\x9b\xff", "a%09b%C2%9B%FF"), (b"x" * 5000, "x" * 200)],
    ids=["markup", "controls", "long"],
)
def test_a_callers_request_id_is_kept_as_text_and_answers_keep_ids_of_their_own(http, caplog, sent, kept):
    headers = {"x-request-id": sent, "x-api-key": "secret-1"}
    answers = [http.post("/v1/completions", json=HI, headers=headers) for _ in range(2)]
    others = http.post("/v1/completions", headers={"x-request-id": sent}), http.post("/reload", headers=headers)
    assert {response.headers["x-request-id"] for response in (*answers, *others)} == {kept}
    assert answers[0].json()["id"] != answers[1].json()["id"]
    assert kept in logged(caplog, kept).getMessage()


def test_the_pickers_figures_need_no_key_and_have_no_labels(http):
    assert [(sample.name, sample.labels, sample.value) for sample in samples(http, "/metrics/picker")] == [
        ("fitserve_pod_requests_waiting", {}, 3),
        ("fitserve_pod_requests_running", {}, 2),
        ("fitserve_pod_kv_cache_usage_ratio", {}, 0.25),
        ("fitserve_pod_degraded", {}, 1),
    ]
