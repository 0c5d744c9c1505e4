import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from fitserve.fit.attempt import Attempt
from fitserve.fit.budget import Limits
from fitserve.fit.causes import Cause
from fitserve.fit.learned_limits import Ceilings, LearnedLimits
from fitserve.fit.memory import Device, Hardware, Host, Usage
from fitserve.fit.settings import RequestedSettings, Settings
from fitserve.fit.sizes import GiB
from fitserve.supervisor.ledger import Ledger, Scope
from fitserve.supervisor.ledger.rows import ROWS_PER_SCOPE

LOADING = Attempt(started=1, outcome="loading", settings=Settings(context=4096), predicted=())
HARDWARE = Hardware((Device(name="G", total=8 * GiB, free=GiB),), Host(total=8 * GiB, free=GiB, limited=True))
PARTS = {
    "model": "m",
    "fingerprint": "f",
    "engine": "e",
    "hardware": HARDWARE,
    "requested": RequestedSettings(),
    "limits": Limits(),
}
SCOPE = Scope.of(**PARTS)


def begun(folder):
    ledger = Ledger(folder)
    return ledger, ledger.begin(SCOPE, LOADING, LearnedLimits(), [])


def test_an_open_attempt_is_a_kill_only_once_its_owner_is_gone(tmp_path):
    owner, _ = begun(tmp_path)
    assert Ledger(tmp_path).inherit(SCOPE) is None
    owner.file.release_ownership()
    assert Ledger(tmp_path).inherit(SCOPE).unremedied.failure.cause is Cause.OOM_KILLED


def test_a_stop_while_loading_is_no_kill(tmp_path):
    begun(tmp_path)[0].close()
    assert Ledger(tmp_path).inherit(SCOPE) is None


def test_a_kill_while_serving_counts_only_with_evidence(tmp_path):
    for free, counts in ((4 * GiB, False), (GiB // 10, True)):
        owner, row = begun(tmp_path)
        owner.serving(row, replace(LOADING, outcome="loaded"), LearnedLimits(), ())
        owner.note_memory(row, Host(total=8 * GiB, free=free))
        owner.file.release_ownership()
        assert (Ledger(tmp_path).inherit(SCOPE).unremedied is not None) == counts


def test_lessons_expire_with_the_model_engine_hardware_or_settings_but_not_with_free_memory():
    changes = [
        {"fingerprint": "g"},
        {"engine": "f"},
        {"requested": RequestedSettings(context=1)},
        {"hardware": replace(HARDWARE, devices=())},
    ]
    changes.append({"hardware": replace(HARDWARE, host=replace(HARDWARE.host, total=9 * GiB))})
    assert all(Scope.of(**PARTS | change).key != SCOPE.key for change in changes)
    busier = replace(HARDWARE, host=replace(HARDWARE.host, free=0))
    assert Scope.of(**PARTS | {"hardware": busier, "model": "renamed"}).key == SCOPE.key


def test_several_servers_share_it_and_it_stays_bounded(tmp_path, caplog):
    with ThreadPoolExecutor(4) as pool:
        rows = [row for _, row in pool.map(begun, [tmp_path] * 60)]
    assert sorted(rows) == list(range(1, 61))
    assert len(Ledger(tmp_path).history()) == ROWS_PER_SCOPE
    assert not caplog.records


def test_a_damaged_file_is_set_aside_whole(tmp_path, caplog):
    (tmp_path / "ledger.sqlite3").write_bytes(b"not a database" * 100)
    assert begun(tmp_path)[1] == 1
    assert [path.read_bytes() for path in tmp_path.glob("*.damaged-*")] == [b"not a database" * 100]
    assert "damaged" in caplog.text


def test_a_newer_format_is_left_untouched(tmp_path, caplog):
    path = tmp_path / "ledger.sqlite3"
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    before = path.read_bytes()
    assert begun(tmp_path)[1] is None
    assert (path.read_bytes(), "a newer fitserve" in caplog.text) == (before, True)


def test_a_ledger_of_format_1_opens_whole(tmp_path, caplog):
    with closing(sqlite3.connect(tmp_path / "ledger.sqlite3")) as database:
        database.executescript(Path(__file__).with_name("ledger-format-1.sql").read_text())
        ((setup, requested, model, engine),) = database.execute("SELECT setup, wish, model, engine FROM baselines")
    ledger, scope = Ledger(tmp_path), Scope(model, setup, requested, engine)
    assert [(e.attempt.outcome, e.attempt.settings.context) for e in ledger.history()] == [
        ("failed", 92416),
        ("loaded", 59904),
    ]
    inherited = ledger.inherit(scope)
    assert inherited.learned.corrections.withheld["SIM0"] // GiB == 4
    assert [(fallback.cause, fallback.setting) for fallback in inherited.fallbacks] == [("kv_cache", "context")]
    assert ledger.baseline(scope, LOADING.settings).settings.context == 92416
    assert not caplog.records


def test_the_keys_of_format_1_still_name_the_same_set_up():
    requested = RequestedSettings(
        context=8192, kv_type="q8_0", devices=("G",), threads=2, pin=("context",), min_context=512
    )
    assert Scope.of(**PARTS | {"requested": requested}).key == "21988b3d75d841383b4c16c955f5190d"


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("attempt", "replace(attempt, 'loaded', 'a newer outcome')"),
        ("attempt", "replace(attempt, 'f16', 'q1_0')"),
        ("attempt", "x'ff00'"),
        ("attempt", "CAST(x'ff' AS TEXT)"),
        ("lessons", "'[]'"),
        ("fallbacks", """'[{"cause": "newer", "setting": "context", "before": 2, "after": 1, "time": 0}]'"""),
        ("fallbacks", """'[{"cause": "compute", "setting": "newer", "before": 2, "after": 1, "time": 0}]'"""),
    ],
)
def test_a_row_that_cannot_be_read_costs_only_that_row(tmp_path, caplog, column, value):
    for ubatch in (64, 128):
        owner, row = begun(tmp_path)
        owner.serving(row, replace(LOADING, outcome="loaded"), LearnedLimits(ceilings=Ceilings(ubatch=ubatch)), ())
        owner.set_baseline(SCOPE, LOADING.settings, (Usage("G"),))
        owner.file.release_ownership()
    with closing(sqlite3.connect(tmp_path / "ledger.sqlite3")) as database, database:
        database.execute(f"UPDATE attempts SET {column} = {value} WHERE id = {row}")
        database.execute("UPDATE baselines SET settings = '{'")
    ledger = Ledger(tmp_path)
    assert ledger.inherit(SCOPE).learned.ceilings.ubatch == 64
    assert len(ledger.history()) == (1 if column == "attempt" else 2)
    assert ledger.baseline(SCOPE, LOADING.settings) is None
    assert (len(caplog.records), list(tmp_path.glob("*.damaged-*"))) == (1, [])


def test_each_kill_of_the_whole_server_is_counted_for_the_back_off(tmp_path):
    learned = LearnedLimits()
    for kills in (1, 2):
        owner = Ledger(tmp_path)
        owner.begin(SCOPE, LOADING, learned, ())
        owner.file.release_ownership()
        learned = Ledger(tmp_path).inherit(SCOPE).learned
        assert learned.retrials.kills == kills
