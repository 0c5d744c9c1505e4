"""What the steering routes take, answer and log, and a list of models that changes."""

import logging
import threading
from typing import get_args

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fitserve.api import limits
from fitserve.config.options import OPTIONS
from fitserve.fit.budget import Limits
from fitserve.fit.sizes import GiB, amount_text, parse_amount
from fitserve.protocol.errors import BadInputError, UnavailableError
from fitserve.protocol.status import StateName
from tests.api.asking import GENERATING_ROUTES, unread_request
from tests.api.scripted import ScriptedModels, model_status, serving
from tests.rig.server import wait_until

NO_LIMITS = {"max_vram": None, "max_ram": None, "margin": None}


@pytest.fixture
def steering_lines(caplog):
    caplog.set_level(logging.INFO, "fitserve.api")
    return lambda: [record.getMessage() for record in caplog.records if getattr(record, "fields", {}).get("by")]


def test_load_and_unload_take_an_alias_and_show_in_llama_servers_list(stage):
    for action, value in (("unload", "unloaded"), ("load", "loaded")):
        # As `curl -d` sends it.
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        answer = stage.http.post(f"/models/{action}", content=b'{"model": "chatty"}', headers=form)
        assert (answer.status_code, answer.json()) == (200, {"success": True, "model": "talker"})
        assert stage.http.get("/models").json()["data"][0]["status"] == {"value": value}


@pytest.mark.parametrize(
    ("action", "needless_in"), [("load", {"ready", "refitting"}), ("unload", {"unloaded", "failed"})]
)
def test_an_action_says_if_there_was_nothing_to_do(stage, action, needless_in):
    for state in get_args(StateName):
        stage.models.statuses = [model_status("talker", state=state)]
        answer = stage.http.post(f"/models/{action}", json={"model": "chatty"}).json()
        assert answer.get("unchanged", False) == (state in needless_in), state


def test_every_state_is_shown_in_the_list_the_slots_and_the_metrics(stage):
    # llama-server's `status`, whether the settings are shown, and `model_up`.
    expected = {
        "unloaded": ({"value": "unloaded"}, False, 0),
        "loading": ({"value": "loading"}, False, 0),
        "ready": ({"value": "loaded"}, True, 1),
        "refitting": ({"value": "loading"}, True, 0),
        "recovering": ({"value": "loading"}, True, 0),
        "unloading": ({"value": "loaded"}, True, 1),
        "failed": ({"value": "unloaded", "failed": True}, False, 0),
    }
    assert expected.keys() == set(get_args(StateName))
    for state, (load_status, has_settings, up) in expected.items():
        stage.models.statuses = [model_status("talker", state=state)]
        card = stage.http.get("/v1/models/talker").json()
        assert (card["state"], card["status"], card["max_model_len"] is not None) == (state, load_status, has_settings)
        assert bool(stage.http.get("/slots?model=talker").json()) == has_settings
        metrics = stage.http.get("/metrics").text
        assert f'fitserve_model_up{{model="talker"}} {up}.0' in metrics
        assert f'fitserve_model_state{{model="talker",state="{state}"}} 1.0' in metrics


@pytest.mark.parametrize(("name", "ids"), [("chatty", ["talker"]), (None, ["talker", "org/seer", "sizer"])])
def test_forget(stage, name, ids):
    assert stage.http.post("/models/forget", json={"model": name}).json() == {"success": True, "models": ids}


def test_a_limit_that_is_left_out_stays_and_null_lifts_one(stage):
    for changes, shown in (
        ({"max_vram": "8G", "margin": "5%"}, {"max_vram": "8GiB", "margin": "5%"}),
        ({"max_ram": 3 * GiB // 2}, {"max_vram": "8GiB", "max_ram": "1.5GiB", "margin": "5%"}),
        ({"max_vram": None, "max_ram": "auto"}, {"margin": "5%"}),
        ({}, {"margin": "5%"}),
        ({"max_vram": "CUDA1=8G, CUDA0=0"}, {"max_vram": "CUDA0=0B,CUDA1=8GiB", "margin": "5%"}),
        ({"max_vram": {"CUDA1": "50%", "CUDA2": None}, "margin": None}, {"max_vram": "CUDA1=50%"}),
    ):
        assert stage.http.post("/limits", json=changes).json() == NO_LIMITS | shown
        assert stage.http.get("/limits").json() == stage.http.get("/status").json()["limits"] == NO_LIMITS | shown


@pytest.mark.parametrize("value", ["8GiB", "8 gb", "7.3g", " 512Mi ", "80%", "0", 0, 2**33, "AUTO"])
def test_limits_are_read_as_the_configuration_reads_them(stage, value):
    stage.http.post("/limits", json={"margin": value}).raise_for_status()
    assert stage.models.actions == [("limits", {"margin": OPTIONS["margin"].parse(value)})]


@given(st.decimals(0, 100, places=4), st.sampled_from(["%", "B", "KiB", "MB", "MiB", "GB", "GiB", "TiB"]))
def test_a_shown_amount_reads_back_the_same(number, unit):
    amount = parse_amount(f"{number:f}{unit}")
    assert parse_amount(amount_text(amount)) == amount


@pytest.mark.parametrize("text", ["8GiB", "8GB", "7.3GiB", "512MiB", "1025MiB", "80%", "7.3%", "100%", "0B"])
def test_an_amount_is_shown_as_people_write_it(text):
    assert amount_text(parse_amount(text)) == text


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/limits", b'{"max_ram": "8GiB", "max_vram": "lots"}', 400, "`max_vram`: 'lots' is not a size"),
        ("/limits", b'{"max_vram": 8}', 400, "add a unit"),
        ("/limits", b'{"max_vram": "-1GiB"}', 400, "is not a size"),
        ("/limits", b'{"max_vram": ""}', 400, "is not a size"),
        ("/limits", b'{"margin": "101%"}', 400, "at most 100%"),
        ("/limits", b'{"margin": true}', 400, "`margin`"),
        ("/limits", b'{"margin": 1%b}' % (b"0" * 5000), 400, ""),
        ("/limits", b'{"vram": "8GiB"}', 400, "`vram`. This route takes max_vram, max_ram, margin"),
        ("/limits", b"max_vram=8GiB", 400, "not valid JSON"),
        ("/limits", b"[" * 5000, 400, "nests"),
        ("/limits", b" " * (limits.ADMIN_BODY_BYTES + 1), 413, "64 KiB"),
        ("/models/unload", b"", 400, "not valid JSON"),
        ("/models/unload", b"{}", 400, "`model`"),
        ("/models/unload", b'{"model": ""}', 400, "`model`"),
        ("/models/unload", b'{"model": null}', 400, "`model`"),
        ("/models/load", b'{"model": "./other.gguf"}', 404, "This server has: talker"),
        ("/models/load", b'{"model": "a\\nb\\ud83d"}', 404, "does not exist"),
        ("/models/forget", b'{"modle": "talker"}', 400, "This route takes model"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_input_says_why_and_changes_nothing(stage, path, body, status, words):
    answer = stage.http.post(path, content=body)
    assert answer.status_code == status
    assert words in answer.json()["error"]["message"]
    assert stage.models.actions == []


@pytest.mark.parametrize(
    ("path", "body", "error", "status"),
    [
        ("/limits", {"max_ram": "2MiB"}, BadInputError("talker needs 90 MiB more."), 400),
        ("/models/load", {"model": "talker"}, UnavailableError("Nothing fits."), 503),
    ],
)
def test_the_supervisors_refusal_reaches_the_operator(stage, path, body, error, status):
    stage.models.before_action = error
    answer = stage.http.post(path, json=body)
    assert (answer.status_code, answer.json()["error"]["message"]) == (status, str(error))
    assert stage.models.limits == Limits()


def test_each_action_is_one_line_without_the_requests_own_text(stage, steering_lines):
    stage.http.post("/models/unload", json={"model": "chatty"})
    stage.http.post("/models/load", json={"model": "made-up\n"})
    stage.http.post("/limits", json={"max_vram": "8 g", "margin": None})
    stage.http.get("/limits")
    assert [line.partition(" in ")[0] for line in steering_lines()] == [
        "steering (local): unload talker, done",
        "steering (local): load, failed with 404 model_not_found",
        "steering (local): limits max_vram=8GiB margin=none, done",
    ]


def test_an_action_outlasts_its_client(stage, steering_lines):
    stage.models.before_action = may_end = threading.Event()
    with unread_request(stage.url, "/models/unload", {"model": "talker"}):
        assert stage.models.action_asked.wait(10)
    stage.http.get("/health")  # by now the server has seen it leave
    may_end.set()
    assert len(wait_until(steering_lines)) == 1
    assert stage.models.actions == [("unload", "talker")]


def test_a_server_with_no_room_for_requests_is_still_steered():
    with serving(ScriptedModels(), most_requests=lambda: 0) as url, httpx.Client(base_url=url, trust_env=False) as http:
        paths = ("/v1/completions", "/models/unload")
        assert [http.post(path, json={"model": "talker"}).status_code for path in paths] == [503, 200]


@pytest.mark.parametrize("path", ["/v1/models", "/models", "/v1/models/new", "/slots?model=new"])
def test_asking_which_models_there_are_reads_the_folder(stage, path):
    stage.models.folder = ["new"]
    assert stage.http.get(path).status_code == 200
    assert "new" in stage.models.ids
    stage.models.folder = []
    assert "new" not in [model.id for model in stage.client.models.list()]


def test_a_model_whose_file_is_gone_is_not_listed_while_it_finishes(stage, monkeypatch):
    monkeypatch.setattr(ScriptedModels, "ids", ["talker", "sizer"])
    assert [model.id for model in stage.client.models.list()] == ["talker", "sizer", "chatty"]


@pytest.mark.parametrize("path", GENERATING_ROUTES)
def test_an_answer_names_a_model_that_its_own_request_found(stage, path):
    stage.models.folder = ["new"]
    assert stage.http.post(path, json={"model": "new", **GENERATING_ROUTES[path]}).json()["model"] == "new"
