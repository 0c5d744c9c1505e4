"""Memory that adds up, and one reason for each thing that changed."""

import re
from typing import get_args, get_type_hints

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from fitserve.fit.attempt import Change, Fallback
from fitserve.fit.budget import Limits
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.device_amounts import parse_device_amounts
from fitserve.fit.memory import Usage
from fitserve.protocol.status import Happening, Pause
from tests.api.scripted import model_status
from tests.heavy.status_page.support import (
    GIB,
    MARKUP,
    SETTINGS,
    attempt,
    device,
)

LOAD = attempt("loaded", Usage("GPU0", weights=4 * GIB, cache=2 * GIB, compute=GIB, driver=GIB))
ALL_OF_IT = {"Weights": 4, "KV cache": 2, "Compute buffer": 1, "Driver and scratch": 1}


@pytest.mark.parametrize(
    ("state", "attempts", "ours", "parts"),
    [
        pytest.param("ready", [LOAD], 8, ALL_OF_IT, id="as allocated"),
        pytest.param("ready", [LOAD], 9, ALL_OF_IT | {"Server processes": 1}, id="more than the model"),
        pytest.param("ready", [LOAD], 6, {"Weights": 4, "KV cache": 1, "Driver and scratch": 1}, id="untouched pages"),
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


def test_weights_on_the_cpu_are_never_called_all_on_the_gpu(page, scripted):
    on_gpu = replace(SETTINGS, gpu_layers=33, devices=("GPU0",))
    for changes, short, long in (
        ({}, "all on the GPU", "all 33 layers on GPU0."),
        ({"gpu_layers": 32}, "partly on the CPU", "1 whole layer on the CPU, the rest on GPU0."),
        ({"gpu_layers": 0}, "on the CPU", "all on the CPU."),
        ({"cpu_moe_layers": 5}, "partly on the CPU", "the experts of 5 layers on the CPU, the rest on GPU0."),
        ({"cpu_ffn_layers": 7}, "partly on the CPU", "the feed-forward weights of 7 layers on the CPU, the rest on"),
    ):
        settings = replace(on_gpu, **changes)
        shown = {"requested": settings, "effective": settings, "attempts": (attempt(settings=settings),)}
        scripted.statuses = [model_status("talker", layers=33, **shown)]
        expect(page.locator(".gist")).to_contain_text(f"Weights: {long}")
        expect(page.locator(".facts")).to_have_text(f"context 4,096 · {short}")
    expect(page.get_by_role("rowheader", name="cpu_ffn_layers")).to_be_visible()
    expect(page.locator(".timeline")).to_contain_text("gpu_layers 33 · cpu_ffn_layers 7")


def test_reachable_context_and_the_pause_of_each_refit(page, scripted):
    happenings = tuple(Happening(at, "longer_prompt", "context 1 -> 2") for at in (10, 20, 30))
    pauses = Pause(12, "longer_prompt", 2.5), Pause(21, "longer_prompt", 0.7)
    scripted.statuses = [model_status("talker", reachable_context=32768, happenings=happenings, refit_pauses=pauses)]
    expect(page.locator(".gist")).to_contain_text("4,096 tokens allocated, 32,768 reachable")
    expect(page.locator(".timeline > li")).to_contain_text(["paused 2.5 s", "paused 0.7 s", "context 1 → 2"])
    expect(page.locator(".timeline .badge")).to_have_count(2)


def test_each_device_shows_its_own_limits(page, scripted):
    max_vram, margin = parse_device_amounts("50%,gpu0=0,GPU2=none"), parse_device_amounts("GPU2=2GiB")
    scripted.limits = Limits(max_vram=max_vram, max_ram=parse_device_amounts("4GiB"), margin=margin)
    devices = tuple(device(name, free=GIB) for name in ("GPU0", "GPU1", "GPU2", "CPU"))
    scripted.statuses = [model_status("talker", devices=devices)]
    expect(page.locator("figcaption > :first-child")).to_have_text(
        ["GPU0 max_vram 0B", "GPU1 max_vram 50%", "GPU2 margin 2GiB", "CPU max_ram 4GiB"]
    )
    expect(page.get_by_role("region", name="Memory limits")).to_contain_text("for each card GPU0=0, GPU1=8GiB")


def test_outlook_is_shown_and_speculative_decoding_has_its_name(page, scripted):
    fallback = Fallback(Cause.GUESSES, "speculation", 63, 8, 0)
    attempts = attempt("failed", failure=Failure(Cause.GUESSES)), attempt(fallbacks=(fallback,))
    changes = (Change("speculation", 63, 8, f"after a failure ({Cause.GUESSES})"),)
    outlook = MARKUP, "Raise that with `fitserve limit`."
    scripted.statuses = [model_status("talker", degraded=True, outlook=outlook, attempts=attempts, changes=changes)]
    expect(page.locator(".model .notice")).to_have_text(f"Degraded. {MARKUP} Raise that with fitserve limit.")
    expect(page.locator("tr.reason")).to_have_text("after a failure (speculative decoding)")
    expect(page.locator("main")).not_to_contain_text("guess")
