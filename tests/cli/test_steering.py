"""`load`, `unload`, `limit` and `history --forget`, against the real routes."""

import json
from contextlib import contextmanager

import pytest

from fitserve.client import records
from fitserve.client.records import recorded
from fitserve.fit.attempt import Attempt
from fitserve.fit.budget import Limits
from fitserve.fit.learned_limits import LearnedLimits
from fitserve.fit.settings import Settings
from fitserve.fit.sizes import Amount, GiB
from fitserve.protocol.errors import BadInputError, UnavailableError
from fitserve.supervisor.ledger import Ledger, Scope
from tests.api.scripted import ScriptedModels, serving
from tests.cli.steering import closed_port, stranger

API_KEY, ADMIN_KEY = "reader-secret", "admin-secret"
ACCESS = {"open": {}, "locked": {"api_keys": (API_KEY,), "admin_key": ADMIN_KEY}}


@pytest.fixture(scope="module")
def servers():
    @contextmanager
    def one(kind):
        with serving(models := ScriptedModels(), **ACCESS[kind]) as models.url:
            yield models

    with one("open") as first, one("locked") as second:
        yield {"open": first, "locked": second}


def on_record(run, models):
    models.reset()
    with recorded(run.state, models.url):
        yield models


@pytest.fixture
def models(run, servers):
    yield from on_record(run, servers["open"])


@pytest.fixture
def locked(run, servers):
    yield from on_record(run, servers["locked"])


def remember(run, *names):
    ledger, attempt = (
        Ledger(run.state),
        Attempt(started=0, outcome="loaded", settings=Settings(context=8), predicted=()),
    )
    for name in names:
        ledger.begin(Scope(name, name, "wish", "engine"), attempt, LearnedLimits(), ())
    ledger.close()


def remembered(run):
    return [entry["model"] for entry in json.loads(run("history", "--json"))]


def test_a_model_is_unloaded_and_loaded_by_any_of_its_names(run, models):
    assert run("unload", "chatty").startswith("talker is unloaded")
    assert json.loads(run("load", "org/seer", "--json")) == {"success": True, "model": "org/seer", "unchanged": True}
    assert models.actions == [("unload", "talker"), ("load", "org/seer")]


def test_the_name_may_be_left_out_only_with_one_model(run, models):
    assert "talker, org/seer, sizer" in run.refusal("unload")
    del models.statuses[1:]
    run("unload")
    assert models.actions == [("unload", "talker")]


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["load", "nobody"], "talker"),
        (["unload", ""], "model"),
        (["load", "\udcff"], "not UTF-8"),
        (["limit", "--max-vram=8"], "add a unit"),
        (["limit", "--max-ram="], "max_ram"),
        (["limit", "--maxvram=8GiB"], "did you mean --max-vram?"),
        (["ps", "--url=127.0.0.1:1", "--port=1"], "leave out"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(run, models, words, says):
    assert says in run.refusal(*words)
    assert models.actions == []


def test_the_servers_reason_for_a_refusal_is_passed_on_as_text(run, models):
    models.before_action = BadInputError("nothing fits")
    assert "nothing fits" in run.refusal("limit", "--max-ram=1MiB")
    models.before_action = UnavailableError("\x1b[2J is broken")
    assert "␛[2J is broken" in run.refusal("load", "talker")


def test_limits_are_set_shown_and_lifted_one_by_one(run, models, monkeypatch):
    monkeypatch.setenv("FITSERVE_MAX_RAM", "1GiB")  # for a start, and no order to a running server
    assert "max_vram  8GiB\nmax_ram   not set (all that is free)" in run("limit", "--max-vram", "8GiB", "--margin=5%")
    assert models.limits == Limits(max_vram=Amount(bytes=8 * GiB), margin=Amount(share=0.05))
    run("limit", "--max-vram=None")
    assert json.loads(run("limit", "--json")) == {"max_vram": None, "max_ram": None, "margin": "5%"}
    assert len(models.actions) == 2
    assert "max_vram  8GiB,CUDA0=0B\n" in run("limit", "--max-vram=CUDA0=0", "--max-vram=8GiB")


def test_keys_come_from_a_flag_a_variable_or_the_file(run, locked, tmp_path, monkeypatch):
    (config := tmp_path / "fitserve.toml").write_text(f'admin_key = "{ADMIN_KEY}"\napi_key = "{API_KEY}"')
    run("load", "talker", f"--admin-key={ADMIN_KEY}")
    run("load", "talker", f"--config={config}")
    assert "talker" in run("ps", f"--api-key={API_KEY}") and "margin" in run("limit", f"--api-key={API_KEY}")
    monkeypatch.setenv("FITSERVE_ADMIN_KEY", ADMIN_KEY)
    run("load", "talker")
    assert "talker" in run("ps") and "margin" in run("limit")
    assert len(locked.actions) == 3


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["ps"], "needs its API key; give it with --api-key or FITSERVE_API_KEY"),
        (["ps", "--api-key=wrong-secret"], "does not accept that API key"),
        (["unload"], "needs its admin key"),
        (["unload", "talker"], "needs its admin key; give it with --admin-key or FITSERVE_ADMIN_KEY"),
        (["unload", "talker", f"--api-key={API_KEY}"], "needs its admin key"),
        (["limit", "--margin=0", f"--admin-key={API_KEY}"], "does not accept that admin key"),
    ],
)
def test_a_missing_or_wrong_key_is_named_but_not_shown(run, locked, words, says):
    assert says in (line := run.refusal(*words)) and "secret" not in line
    assert locked.actions == []


def test_a_server_that_nobody_may_steer_says_how_to_start_it(run):
    with serving(ScriptedModels(), api_keys=(API_KEY,)) as url:
        assert "Start it with --admin-key" in run.refusal("load", "talker", f"--url={url}", f"--api-key={API_KEY}")


def test_forgetting_reaches_every_server_that_shares_the_ledger(run, models, locked):
    remember(run, "talker", "talker", "sizer")
    said = run("history", "--forget=talker", f"--admin-key={ADMIN_KEY}")
    assert "Forgot 2 attempts of talker" in said and models.url in said and locked.url in said
    assert models.actions == locked.actions == [("forget", ["talker"])]
    assert remembered(run) == ["sizer"]


def test_a_server_that_refuses_is_named_and_can_be_told_afterwards(run, models, locked):
    remember(run, "talker")
    told = json.loads(run("history", "--forget=talker", "--json", status=1))
    assert {reply["url"]: bool(reply["error"]) for reply in told["servers"]} == {models.url: False, locked.url: True}
    assert f"keeps what it has learnt: {locked.url} needs its admin key" in run.errors
    assert (remembered(run), locked.actions) == ([], [])
    run("history", "--forget=talker", f"--url={locked.url}", f"--admin-key={ADMIN_KEY}")
    assert models.actions == locked.actions == [("forget", ["talker"])]


def test_a_server_without_the_model_has_nothing_to_forget(run, models):
    remember(run, "retired")
    assert run("history", "--forget=retired") == "Forgot 1 attempt of retired.\n"
    assert "nothing on 'retired'" in run.refusal("history", "--forget=retired")
    assert models.actions == []


def test_an_alias_clears_the_ledger_too(run, models):
    remember(run, "talker")
    assert "Forgot 1 attempt of talker" in run("history", "--forget=chatty")
    assert remembered(run) == []


def test_a_server_that_cannot_be_reached_is_said_to_keep_its_lessons(run, monkeypatch):
    with closed_port() as port, recorded(run.state, f"http://127.0.0.1:{port}"):
        assert "keeps what it has learnt" in run.refusal("history", "--forget=talker")
    monkeypatch.setattr(records, "_this_network", iter(["theirs", "ours"]).__next__)
    with stranger(lambda _: (200, {}, b"")) as (url, heard), recorded(run.state, url):
        assert "in another container" in run.refusal("history", "--forget=talker")
    assert heard == []
