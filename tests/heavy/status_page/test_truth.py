"""Memory that adds up, and one reason for each thing that changed."""

import re
from typing import get_args, get_type_hints

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from fitserve.fit.attempt import Change, Fallback
from fitserve.fit.causes import Cause
from fitserve.fit.memory import Usage
from fitserve.protocol.status import Happening
from tests.api.scripted import model_status
from tests.heavy.status_page.support import (
    GIB,
    MARKUP,
    SETTINGS,
    attempt,
    device,
)

LOAD = attempt("loaded", Usage("GPU0", weights=4 * GIB, cache=2 * GIB, compute=GIB, driver=GIB))
ALL_OF_IT = {"Weights": 4, "Cache": 2, "Workspace": 1, "Driver and scratch": 1}


@pytest.mark.parametrize(
    ("state", "attempts", "ours", "parts"),
    [
        pytest.param("ready", [LOAD], 8, ALL_OF_IT, id="as allocated"),
        pytest.param("ready", [LOAD], 9, ALL_OF_IT | {"Server processes": 1}, id="more than the model"),
        pytest.param("ready", [LOAD], 6, {"Weights": 4, "Cache": 1, "Driver and scratch": 1}, id="untouched pages"),
        pytest.param("recovering", [LOAD, attempt("loading")], 3, {"Server processes": 3}, id="loading again"),
        pytest.param("unloaded", [LOAD], 0, {}, id="unloaded"),
    ],
)
def test_memory_adds_up(page, scripted, state, attempts, ours, parts):
    parts = parts | {"Other programs": 2, "Unusable": 3, "Free": 11 - ours}
    assert sum(parts.values()) == 16
    card = device(free=(11 - ours) * GIB, other_programs=2 * GIB, unusable=3 * GIB)
    scripted.statuses = [model_status("talker", state=state, attempts=tuple(attempts), devices=(card,))]
    expect(page.locator(".legend li")).to_have_text([f"{name} {size}.0 GiB" for name, size in parts.items()])


def test_old_reading_says_its_age(page, scripted):
    devices = tuple(device(f"GPU{n}", free=16 * GIB, reading_age=age) for n, age in enumerate([0.4, 75, 7300]))
    scripted.statuses = [model_status("talker", devices=devices)]
    expect(page.locator("figcaption > .quiet")).to_have_text(
        ["16.0 GiB", "read 1 min 15 s ago · 16.0 GiB", "read 2 h 1 min ago · 16.0 GiB"]
    )


def test_timeline_has_each_reason_between_the_attempts(page, scripted):
    happenings = Happening(10, "evicted", MARKUP), Happening(30, "comeback", "memory came free")
    attempts = attempt(started=20), attempt(started=30)
    scripted.statuses = [model_status("talker", attempts=attempts, happenings=happenings)]
    expect(page.locator(".timeline strong")).to_have_text(["Evicted", "Loaded", "Comeback", "Loaded"])
    expect(page.locator(".timeline > li.idle p")).to_have_text([MARKUP, "memory came free"])


def test_every_kind_of_happening_has_a_name(page, scripted):
    kinds = get_args(get_type_hints(Happening)["kind"])
    scripted.statuses = [model_status("talker", happenings=tuple(Happening(0, kind, "why") for kind in kinds))]
    expect(page.locator(".timeline strong")).to_have_text([re.compile(r"\w")] * len(kinds))


def test_loss_has_the_plans_reason_alone_and_nothing_is_called_requested(page, scripted):
    lowered = replace(SETTINGS, kv_type="q8_0")
    fallback = Fallback(Cause.KV_CACHE, "kv_type", "f16", "q8_0", 0)
    changes = {"requested": lowered, "effective": lowered, "changes": (Change("kv_type", "f16", "q8_0", "to fit"),)}
    scripted.statuses = [model_status("talker", attempts=(attempt(fallbacks=(fallback,)),), **changes)]
    expect(page.locator("tr.changed td")).to_have_text(["f16 → q8_0", "to fit"])
    expect(page.locator(".settings")).not_to_contain_text("requested", ignore_case=True)


def test_setting_that_follows_from_others_is_marked_too(page, scripted):
    effective = replace(SETTINGS, ubatch=128, batch=128, prompt_cache=GIB)
    scripted.statuses = [model_status("talker", effective=effective, changes=(Change("ubatch", 512, 128, MARKUP),))]
    expect(page.locator("tr.changed:not(.reason) th")).to_have_text(["ubatch", "batch", "prompt_cache"])
    expect(page.locator("tr.reason")).to_have_text([MARKUP, "follows from the other settings", "more RAM is free"])
