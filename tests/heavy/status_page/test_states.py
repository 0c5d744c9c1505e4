"""What the page says of the server, its models and their requests in each state."""

import pytest
from playwright.sync_api import expect

from fitserve.fit.attempt import Regression
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.memory import Usage
from fitserve.fit.planner.speed import Speed
from fitserve.fit.settings import Settings
from tests.api.scripted import model_status
from tests.heavy.status_page.support import GIB, MARKUP, attempt, device, request


@pytest.mark.parametrize(
    ("phase", "model", "health", "tone"),
    [
        ("starting", {"state": "unloaded"}, "Starting", "busy"),
        ("starting", {"state": "loading"}, "Starting", "busy"),
        ("draining", {}, "Draining", "busy"),
        ("failed", {"state": "loading"}, "Loading", "busy"),
        ("failed", {"stalled": True}, "Stalled", "bad"),
        ("failed", {"state": "failed"}, "Not serving", "bad"),
    ],
)
def test_only_trouble_is_red(page, scripted, phase, model, health, tone):
    scripted.ready, scripted.phase, scripted.statuses = False, phase, [model_status("talker", **model)]
    expect(page.locator("#health")).to_have_text(health)
    expect(page.locator("#health")).to_have_class(f"badge {tone}")
    expect(page.locator(".model > summary .bad")).to_have_count(int(tone == "bad"))


@pytest.mark.parametrize(
    ("state", "badge", "notice", "settings"),
    [
        ("refitting", "Refitting", "Nothing failed.", "Last used"),
        ("recovering", "Recovering", "after a failure", "Last used"),
        ("unloading", "Unloading", "Its running answers finish first.", "Effective"),
    ],
)
def test_a_refit_a_recovery_and_an_unload_are_told_apart(page, scripted, state, badge, notice, settings):
    scripted.statuses = [model_status("talker", state=state)]
    expect(page.locator(".model > summary .badge.busy")).to_have_text(badge)
    expect(page.locator(".model > summary .facts")).to_contain_text("context 4,096")
    expect(page.locator(".model .notice")).to_contain_text(notice)
    expect(page.locator(".settings table").first).to_contain_text(settings)
    expect(page.locator("#health")).to_have_text("Serving")


def test_draining_promises_only_the_answers_that_run(page, scripted):
    writing = request("writing", answer_tokens=9, prompt_read=41)
    scripted.ready, scripted.phase = False, "draining"
    scripted.statuses = [
        model_status("talker", requests=(writing,), requests_running=1),
        model_status("spare", state="unloaded"),
    ]
    expect(page.locator("#phase")).to_contain_text("takes no new requests. It finishes 1 answer first.")
    expect(page.locator(".model .notice")).to_have_text("Not in memory.")


def test_each_request_says_what_it_waits_for_and_what_it_keeps(page, scripted):
    rows = {
        "Prefill again, to go on after the 120 tokens generated": request("reading", answer_tokens=120),
        "Starting the prefill of 41 tokens": request("waiting", waits_for="engine"),
        "Waiting for the context to grow, with a prompt of 41 tokens": request("waiting", waits_for="context"),
        "Waiting for the model to load": request("waiting", waits_for="load", prompt_tokens=0),
        "Waiting for a free slot, with a prompt of 41 tokens": request("waiting", waits_for="slot"),
        "Waiting for the model to be back, with a prompt of 41 tokens": request("waiting", waits_for="replay"),
        "Paused with 120 tokens generated and kept. Waiting for the model to be back": request(
            "waiting", waits_for="replay", answer_tokens=120
        ),
        "Paused with 7 tokens generated and kept. Waiting for a free slot": request(
            "waiting", waits_for="slot", answer_tokens=7
        ),
    }
    scripted.statuses = [model_status("talker", requests=tuple(rows.values()), requests_running=1, requests_waiting=5)]
    expect(page.locator(".requests .row > span:first-child")).to_have_text(list(rows))


def test_follows_a_model_from_loading_to_failure(page, scripted):
    loading = attempt("loading")
    scripted.ready, scripted.phase = False, "starting"
    scripted.statuses = [model_status("talker", state="loading", effective=None, attempts=(loading,))]
    expect(page.locator("#health")).to_have_text("Starting")
    expect(page.locator(".timeline strong")).to_have_text("Loading")

    failures = tuple(attempt("failed", failure=Failure(cause, words=MARKUP)) for cause in Cause)
    scripted.phase = "failed"
    scripted.statuses = [model_status("talker", state="failed", error=MARKUP, effective=None, attempts=failures)]
    expect(page.locator(".model .notice")).to_have_text(f"Cannot serve. {MARKUP}")
    expect(page.locator("#health")).to_have_text("Not serving")
    expect(page.locator("pre:visible")).to_have_text([MARKUP] * 4)
    page.get_by_text(f"{len(Cause) - 4} earlier").click()
    expect(page.locator("pre:visible")).to_have_count(len(Cause))
    expect(page.get_by_text("no rule names")).to_have_count(1)


def test_polls_keep_focus_and_what_was_opened(page, scripted):
    more = page.get_by_text("more settings")
    more.press("Enter")
    reading = request("reading", prompt_tokens=2000, prompt_read=500)
    changes = {"effective": Settings(context=2048), "requests": (reading,), "requests_running": 1}
    scripted.statuses = [model_status("talker", **changes)]
    expect(page.locator(".requests")).to_contain_text("Prefill: 500 of 2,000 tokens")
    expect(page.get_by_role("progressbar")).to_have_js_property("position", 0.25)
    expect(more).to_be_focused()
    expect(page.get_by_role("rowheader", name="flash_attn")).to_be_visible()


def test_many_models_are_folded_and_filtered_and_share_a_device(page, scripted):
    devices = (device(free=9 * GIB),)
    regressions = (Regression("GPU0", "compute", GIB, 3 * GIB, "older"),)
    small, large = (attempt("loaded", Usage("GPU0", weights=GIB * size)) for size in (2, 5))
    scripted.statuses = [
        *(model_status(f"spare-{n}", state="unloaded", attempts=(large,), devices=devices) for n in range(40)),
        model_status("small", attempts=(small,), devices=devices, regressions=regressions),
        model_status("large", attempts=(large,), devices=devices),
    ]
    expect(page.locator(".model")).to_have_count(42)
    expect(page.locator(".model h2").first).to_have_text("small")
    expect(page.locator(".model[open] h2")).to_have_text(["small", "large"])

    page.get_by_role("searchbox").fill("SMALL")
    expect(page.locator(".model:visible")).to_have_count(1)
    expect(page.locator(".legend li:visible")).to_have_text(["Weights 2.0 GiB", "Other models 5.0 GiB", "Free 9.0 GiB"])
    expect(page.locator(".model .notice")).to_contain_text("Compute buffer on GPU0: 1.0 GiB → 3.0 GiB")

    page.get_by_role("searchbox").fill("spare-39")
    page.get_by_role("heading", name="spare-39").click()
    expect(page.locator(".legend li:visible")).to_have_text(["Other models 7.0 GiB", "Free 9.0 GiB"])
    page.get_by_role("searchbox").fill("no such name")
    expect(page.get_by_text("No model matches the filter.")).to_be_visible()


def test_model_that_loads_rises_above_a_library_unless_it_is_being_read(page, scripted):
    def library(*loaded):
        return [model_status(f"m{n}", state="ready" if n in loaded else "unloaded") for n in reversed(range(100))]

    names = page.locator(".model h2")
    scripted.statuses = library()
    expect(names).to_have_text([f"m{n}" for n in range(100)])
    page.get_by_role("heading", name="m50", exact=True).click()
    scripted.statuses = library(50, 77)
    expect(page.locator("#census")).to_have_text("100 models · 2 loaded")
    expect(names).to_have_text(["m77", *(f"m{n}" for n in range(100) if n != 77)])
    page.get_by_role("searchbox").fill("ready m7")
    expect(page.locator(".model:visible h2")).to_have_text(["m77"])


def test_empty_library_says_how_to_fill_it(page, scripted):
    scripted.statuses = []
    expect(page.locator("#health")).to_have_text("No models")
    expect(page.locator("#no-models")).to_contain_text("fitserve pull NAME")
    scripted.statuses = [model_status("new", state="unloaded")]
    expect(page.locator("#no-models")).to_be_hidden()


def test_shows_predicted_beside_measured_speed(page, scripted):
    drafts = {"drafted_tokens": {"mtp": 1200, "ngram": 0}, "accepted_tokens": {"mtp": 900}}
    scripted.statuses = [
        model_status("talker", predicted_speed=Speed(96, 5.8, 50, 2400), measured_speed=91.2, **drafts)
    ]
    expect(page.locator(".speed p")).to_contain_text(
        [
            "Predicted decode: 96 tokens/s, 5.8 at a full",
            "Predicted prefill: 2,400 tokens/s",
            "Measured decode: 91 tokens/s",
            "Speculative decoding (mtp): 900 of 1,200 draft tokens accepted",
        ]
    )
