"""/metrics, /status, the probes and the list of models."""

import logging

from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from fitserve.fit.attempt import Attempt, Regression
from fitserve.fit.causes import Cause
from fitserve.fit.memory import Usage
from fitserve.fit.settings import Settings
from fitserve.protocol.status import FallbackCount
from tests.api.scripted import device_status, model_status
from tests.rig.server import wait_until


def samples(stage):
    families = text_string_to_metric_families(stage.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def value(stage, name, /, **labels):
    (found,) = [s for s in samples(stage) if s.name == f"fitserve_{name}" and labels.items() <= s.labels.items()]
    return found.value


def test_real_request_moves_the_counters(server):
    names = ["prompt_tokens_total", "completion_tokens_total", "requests_total"]
    names += [f"{name}_seconds_count" for name in ("time_to_first_token", "time_per_token", "queue")]
    before = list(map(server.metric, names))
    usage = server.client.completions.create(model="any", prompt="a b c", max_tokens=3, temperature=0).usage
    assert [server.metric(name) - was for name, was in zip(names, before, strict=True)] == [
        *(usage.prompt_tokens, 3, 1),
        *(1, 1, 1),
    ]


def test_real_status_and_metrics_agree(server):
    (status,) = server.status()["models"]
    assert status["effective"]["context"] == server.metric("context_tokens", stage="effective") == 2048
    assert server.metric("load_attempts_total", outcome="loaded") == server.metric("load_seconds_count") == 1
    assert server.metric("memory_bytes", buffer="cache", stage="actual") > 0
    assert server.metric("model_up", model="smollm2-135m") == 1


def test_fallback_is_exported_under_the_fixed_names(stage):
    name, lowered = 'a "b"\\\n<i>', Settings(context=1024, kv_type="q8_0")
    memory = {"predicted": (Usage("CUDA0", 1, 2, 3),), "actual": (Usage("CUDA0", 4, 5, 6),)}
    stage.models.statuses = [
        model_status(
            name,
            degraded=True,
            effective=lowered,
            last_fallback=1234.0,
            fallbacks=(FallbackCount(Cause.KV_CACHE, "context", 2),),
            attempts=(Attempt(started=0, outcome="loaded", settings=lowered, **memory),),
            regressions=(Regression("CUDA0", "compute", 10, 25, "older"),),
            devices=(device_status(name="CUDA0", description="", total=9, free=2, other_programs=3, budget=4),),
        )
    ]
    expected = [
        ("context_tokens", {"stage": "requested"}, 4096),
        ("context_tokens", {"stage": "effective"}, 1024),
        ("settings_info", {"kv_type": "q8_0", "engine": "scripted"}, 1),
        ("degraded", {}, 1),
        ("last_fallback_timestamp_seconds", {}, 1234),
        ("fallbacks_total", {"cause": "kv_cache", "setting": "context"}, 2),
        ("load_attempts_total", {"outcome": "failed"}, 0),
        ("memory_bytes", {"device": "CUDA0", "buffer": "cache", "stage": "actual"}, 5),
        ("engine_regression_bytes", {"device": "CUDA0", "buffer": "compute"}, 15),
        ("engine_regression_bytes", {"device": "CUDA0", "buffer": "cache"}, 0),
        ("device_other_programs_bytes", {"device": "CUDA0"}, 3),
    ]
    assert [(metric, labels, value(stage, metric, model=name, **labels)) for metric, labels, _ in expected] == expected


def test_limits_unusable_memory_and_a_readings_age_are_exported(stage):
    card = device_status(name="CUDA0", description="", total=2**34, free=2, other_programs=3, budget=4)
    devices = (replace(card, unusable=7, reading_age=1.5), replace(card, name="CPU", total=2**35))
    stage.models.statuses = [model_status("talker", devices=devices, refits={"limit": 2})]
    assert value(stage, "device_unusable_bytes", device="CUDA0") == 7
    assert value(stage, "device_reading_age_seconds", device="CUDA0") == 1.5
    assert value(stage, "refits_total", reason="limit") == 2

    def limits():
        exported = (sample for sample in samples(stage) if sample.name == "fitserve_device_limit_bytes")
        return {(sample.labels["device"], sample.labels["limit"]): sample.value for sample in exported}

    stage.http.post("/limits", json={"max_vram": "8GiB", "margin": "25%"})
    assert limits() == {("CUDA0", "max_vram"): 2**33, ("CUDA0", "margin"): 2**32, ("CPU", "margin"): 2**33}
    assert (changed := value(stage, "limits_changed_timestamp_seconds")) > 0
    stage.http.post("/limits", json={"max_vram": "8GiB"})
    assert value(stage, "limits_changed_timestamp_seconds") == changed
    stage.http.post("/limits", json={"max_vram": None, "margin": None})
    assert (limits(), value(stage, "limits_changed_timestamp_seconds")) == ({}, 0)


def test_load_histogram_goes_on_when_a_model_returns_to_the_folder(stage):
    for loads in ((1.0, 2.0), (4.0,)):
        stage.models.statuses = [model_status("back", load_attempts={"loaded": len(loads)}, load_seconds=loads)]
        total = value(stage, "load_seconds_sum", model="back")
    assert total == 7


def test_load_histogram_keeps_growing_after_the_status_forgets_old_loads(stage):
    for count, latest in ((2, (1.0, 2.0)), (3, (2.0, 4.0)), (3, (2.0, 4.0))):
        stage.models.statuses = [model_status("often", load_attempts={"loaded": count}, load_seconds=latest)]
        assert value(stage, "load_seconds_count", model="often") == count
    assert value(stage, "load_seconds_sum", model="often") == 7


def test_labels_never_come_from_a_request(stage):
    for name in ("chatty", "made-up"):
        stage.http.post("/tokenize", json={"model": name, "content": "Hi"})
    stage.http.get("/made-up")
    assert value(stage, "requests_total", model="talker", route="/tokenize", status="200") == 1
    assert value(stage, "requests_total", model="", route="/tokenize", status="404") == 1
    assert all("model" in sample.labels and "made-up" not in str(sample.labels) for sample in samples(stage))


def test_log_fields(stage, caplog):
    with caplog.at_level(logging.INFO, "fitserve.api"):
        request_id = stage.client.completions.create(model="chatty", prompt="secret")._request_id
        (record,) = wait_until(lambda: [record for record in caplog.records if request_id in record.getMessage()])
    expected = {"event": "request", "model": "talker", "status": 200, "prompt_tokens": 6, "completion_tokens": 1}
    assert expected.items() <= record.fields.items()
    assert "secret" not in str(record.fields)


def test_readiness_fails_while_health_holds(stage):
    stage.models.ready = False
    assert (stage.http.get("/health").status_code, stage.http.get("/readyz").status_code) == (200, 503)


def test_models_list_aliases_and_no_context_when_unloaded(stage):
    stage.models.statuses[1] = model_status("org/seer", state="unloaded")
    listed = {model.id: (model.root, model.max_model_len) for model in stage.client.models.list()}
    assert (listed["chatty"], listed["org/seer"]) == (("talker", 4096), ("org/seer", None))
    assert stage.client.models.retrieve("org/seer").state == "unloaded"
