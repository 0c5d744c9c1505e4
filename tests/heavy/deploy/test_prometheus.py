"""A real Prometheus, which first scrapes the server after its fallbacks."""

import contextlib
import json
import re
import subprocess

import pytest
import yaml

from tests.heavy.deploy.chart import CHART, KEDA, ON, render
from tests.heavy.deploy.daemons import prometheus
from tests.rig import gpu_environment, model, set_hidden
from tests.rig.files import run
from tests.rig.server import serve, wait_until

ALERTS = CHART / "files/alerts.yaml"
(ADAPTER_RULE,) = yaml.safe_load((CHART / "files/prometheus-adapter.yaml").read_text())["rules"]["custom"]
DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
VARIABLES = {"$job": "fitserve", "$instance": ".*", "$model": "llama3-8b", "$__rate_interval": "5m"}
PROMPT = {"model": "llama3-8b", "prompt": "Once upon a time", "max_tokens": 8}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("prometheus")


@pytest.fixture(scope="module")
def server(folder):
    """Its workspace grew since the last start, its GPU gives less than it shows, and one of its models is broken."""
    broken = folder / "broken.gguf"
    broken.write_text("not a model")
    arguments = model("llama3-8b"), broken, "--threads=1", "--parallel=1", "--no-comeback"
    with serve(*arguments, folder=folder, env=gpu_environment("24576", folder / "gpu", hollow=True)):
        pass
    set_hidden(folder / "gpu", 9000)
    grown = gpu_environment("24576", folder / "gpu", hollow=True, expand_kib=256)
    with serve(*arguments, folder=folder, env=grown) as server:
        assert server.metric("fallbacks_total", cause="kv_cache") > 0
        yield server


@pytest.fixture(scope="module")
def query(server, folder):
    rules = yaml.safe_load(ALERTS.read_text())
    for rule in rules["groups"][0]["rules"]:
        rule.pop("for", None)  # the waits are left to promtool, which has its own clock
    (folder / "rules.yaml").write_text(yaml.safe_dump(rules))
    target = {"targets": [f"127.0.0.1:{server.port}"], "labels": {"namespace": "serving", "pod": "fitserve-0"}}
    config = {
        "global": {"scrape_interval": "250ms", "evaluation_interval": "250ms"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [{"job_name": "fitserve", "static_configs": [target]}],
    }
    with prometheus(folder, config) as query:
        yield query


def firing(query, alert):
    return query(f'ALERTS{{alertname="Fitserve{alert}", alertstate="firing"}}')


def test_rules_pass_their_unit_tests():
    assert "SUCCESS" in run("promtool", "test", "rules", CHART.parents[1] / "tests/heavy/deploy/alert_cases.yaml")


def test_metrics_pass_promtool(server):
    server.http.post("/v1/completions", json=PROMPT).raise_for_status()
    metrics = server.http.get("/metrics").text
    result = subprocess.run(["promtool", "check", "metrics"], input=metrics, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("alert", "about"),
    [
        ("Degraded", "llama3-8b"),
        ("RecentFallback", "llama3-8b"),
        ("EngineRegression", "llama3-8b"),
        ("CannotLoad", "broken"),
    ],
)
def test_what_happened_before_the_first_scrape_fires(query, alert, about):
    assert {sample["metric"]["model"] for sample in wait_until(lambda: firing(query, alert))} == {about}


def test_every_dashboard_query_returns_data(server, query):
    expressions = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
    expressions += [annotation["expr"] for annotation in DASHBOARD["annotations"]["list"]]
    for name, value in VARIABLES.items():
        expressions = [expression.replace(name, value) for expression in expressions]

    repetitive = {"max_tokens": 40, "logit_bias": {5: 100}}  # so that there are guesses

    def all_have_data():
        server.http.post("/v1/completions", json=PROMPT | repetitive).raise_for_status()
        expressions[:] = [expression for expression in expressions if not query(expression)]
        return not expressions

    with contextlib.suppress(TimeoutError):
        wait_until(all_have_data, 15)
    assert expressions == []


def scaling_queries():
    """KEDA's, and the one that prometheus-adapter makes of its rule when the autoscaler asks about two pods."""
    (trigger,) = render({"autoscaling": ON | {"keda": KEDA}})["ScaledObject/fitserve"]["spec"]["triggers"]
    (metric,) = render({"autoscaling": ON})["HorizontalPodAutoscaler/fitserve"]["spec"]["metrics"]
    blanks = {
        "Series": metric["pods"]["metric"]["name"],
        "LabelMatchers": 'namespace="serving",pod=~"fitserve-0|fitserve-1"',
        "GroupBy": "pod",
    }
    return trigger["metadata"]["query"], re.sub(
        r"<<\.(\w+)>>", lambda blank: blanks[blank[1]], ADAPTER_RULE["metricsQuery"]
    )


def test_a_queue_fires_and_the_autoscalers_see_it_once_for_the_pod(server, query):
    keda, adapter = scaling_queries()

    def values(expression):
        return [(sample["metric"], sample["value"][1]) for sample in query(expression)]

    assert len(query(ADAPTER_RULE["seriesQuery"])) == 2  # one for each model
    wait_until(lambda: values(keda) == [({}, "0")])
    assert not firing(query, "QueueBackingUp")
    endless = PROMPT | {"max_tokens": 20000, "ignore_eos": True, "n": 8, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=endless) as response:
        assert response.status_code == 200
        wait_until(lambda: firing(query, "QueueBackingUp"))
        wait_until(lambda: values(keda) == [({}, "7")])
        assert values(adapter) == [({"pod": "fitserve-0"}, "7")]


def test_repeated_fallbacks_fire(server, query, folder):
    assert not firing(query, "RepeatedFallbacks")
    for _ in range(3):
        (device, *_) = server.status()["models"][0]["devices"]
        set_hidden(folder / "gpu", (device["free"] + device["unusable"]) // 2**20 + 100)
        server.http.post("/v1/completions", json=PROMPT).raise_for_status()
        latest = server.metric("last_fallback_timestamp_seconds", model="llama3-8b")
        wait_until(lambda latest=latest: query(f"fitserve_last_fallback_timestamp_seconds == {latest}"))
    wait_until(lambda: firing(query, "RepeatedFallbacks"))


def test_a_server_that_exits_fires(server, query):
    wait_until(lambda: not firing(query, "Down"))
    server.process.terminate()
    wait_until(lambda: firing(query, "Down"))
