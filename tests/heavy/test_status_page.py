"""The status page in Chromium: against the real server, and against scripted models for states that are rare."""

import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from fitserve.errors import UnavailableError
from fitserve.fit.attempt import Attempt, Regression
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.memory import Usage
from fitserve.fit.settings import Settings
from fitserve.fit.speed import Speed
from fitserve.supervisor.status import DeviceStatus, RequestStatus
from tests.api.scripted import FOREVER, ScriptedModels, model_status, serving
from tests.rig import gpu_environment, model, set_hidden, set_tenant
from tests.rig.server import serve, wait_until

MARKUP = "<img src=x onerror=alert(1)></h2><script>alert(2)</script>&amp;\"'"
KEY = "sk-test-4f9d2c"
GIB = 2**30
PHONE = {"width": 340, "height": 700}
SETTINGS = Settings(context=4096)
FASTER_POLLS = "const later = setTimeout; window.setTimeout = (run, ms) => later(run, ms / 5);"

expect.set_options(timeout=15_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium must be on PATH; scripts/test-heavy installs it"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """Fails the test on a script error, a breach of the security policy, or markup that became elements."""
    problems = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error.message))
        page.on("console", lambda line: line.text.startswith("Failed to load resource") or problems.append(line.text))
        yield page
        assert page.locator("main img, main script").count() == 0
    assert problems == []


@contextmanager
def after_a_fallback(folder, *flags):
    environment = gpu_environment("16303", folder / "gpu", hollow=True)
    set_hidden(folder / "gpu", 4096)
    set_tenant(folder / "gpu", 1024)
    flags = f"--id={MARKUP}", "--context=65536", "--threads=1", *flags
    with serve(model("llama3-8b"), *flags, folder=folder, env=environment) as server:
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with after_a_fallback(tmp_path_factory.mktemp("page")) as running:
        yield running


@pytest.fixture
def scripted(page):
    """Models whose every change of `statuses` the open page must follow."""
    models = ScriptedModels()
    models.statuses = [model_status("talker")]
    page.add_init_script(FASTER_POLLS)
    with serving(models) as url:
        page.goto(url)
        yield models


def ask(page, prompt):
    page.get_by_role("textbox", name="Prompt").fill(prompt)
    page.keyboard.press("Enter")


def loaded(*memory):
    return Attempt(started=0, outcome="loaded", settings=SETTINGS, predicted=memory, actual=memory)


def test_shows_a_real_fallback_under_a_name_full_of_markup(page, server):
    page.goto(server.url)
    expect(page.locator(".model h2")).to_have_text(MARKUP)
    expect(page.locator(".model > summary .badge")).to_have_text(["Ready", "Degraded"])
    expect(page.locator("tr.changed td")).to_have_text(
        ["f16", "q8_0", re.compile(r"GPU, after a failure \(kv_cache\)")]
    )
    failed, succeeded = page.locator(".timeline > li").all()
    expect(failed).to_contain_text("Could not allocate 8.0 GiB for the cache on SIM0.")
    expect(failed.locator("pre")).to_contain_text("cudaMalloc failed: out of memory")
    expect(succeeded).to_contain_text("kv_type f16 → q8_0")


def test_bar_is_drawn_to_scale(page, server):
    (status,) = server.status()["models"]
    device, usage = status["devices"][0], status["attempts"][-1]["actual"][0]
    sizes = [usage["weights"], usage["cache"], usage["compute"], GIB, device["free"]]
    page.goto(server.url)
    figure = page.locator(".device", has_text="SIM0")
    labels = ["Weights", "Cache", "Workspace", "Other programs 1.0 GiB", "Free"]
    expect(figure.get_by_role("listitem")).to_contain_text(labels)
    widths = [segment.bounding_box()["width"] for segment in figure.locator(".bar > span").all()]
    shares = [size / device["total"] for size in sizes]
    assert [width / sum(widths) for width in widths] == pytest.approx(shares, abs=0.005)


def test_fits_a_phone_and_follows_dark_mode(page, server):
    page.set_viewport_size(PHONE)
    page.goto(server.url)
    page.get_by_text("more settings").click()
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    expect(page.locator("body")).to_have_css("background-color", re.compile(r"rgb\(2\d\d, 2\d\d, 2\d\d\)"))
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", re.compile(r"rgb\(\d\d, \d\d, \d\d\)"))


def test_shows_a_request_while_it_runs(page, server):
    page.goto(server.url)
    body = {"prompt": "Count", "max_tokens": 60_000, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        row = page.locator(".requests li", has_text=response.headers["x-request-id"])
        expect(row).to_contain_text(re.compile(r"Writing: [\d,]+ tokens at [\d,.]+/s"))
    expect(page.locator(".activity")).to_contain_text("None right now.")


def test_needs_the_key_for_all_data_and_notices_when_the_server_goes(page, tmp_path):
    with after_a_fallback(tmp_path, f"--api-key={KEY}") as server:
        policy = page.goto(server.url).headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("wrong…\n")
        expect(page.get_by_role("alert")).to_have_text("The server does not accept that key.")
        assert "onerror" not in page.content()

        page.keyboard.type(f"{KEY}\n")
        expect(page.locator(".model h2")).to_have_text(MARKUP)
        page.reload()
        ask(page, "Hello")
        expect(page.get_by_role("group", name="Answer")).to_contain_text(re.compile(r"\w"))

        page.get_by_role("button", name="Forget key").click()
        expect(page.get_by_label("API key")).to_be_focused()
        assert "onerror" not in page.content()
        assert page.evaluate("sessionStorage.length") == 0
        page.keyboard.type(f"{KEY}\n")
        expect(page.locator("#health")).to_have_text("Serving, degraded")
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer. What you see is from")
    expect(page.locator(".model h2")).to_have_text(MARKUP)


def test_recovers_when_the_server_answers_again(page, scripted):
    page.context.set_offline(True)
    expect(page.locator("#health")).to_have_text("Unreachable")
    page.context.set_offline(False)
    expect(page.locator("#health")).to_have_text("Serving")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_prompt_streams_as_text_and_stops(page, scripted):
    scripted.steps = [MARKUP, FOREVER]
    ask(page, "Hello")
    expect(page.get_by_role("group", name="Answer")).to_have_text(MARKUP)
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".prompt").get_by_role("status")).to_have_text("Stopped.")
    wait_until(scripted.lease_ended.is_set)


def test_prompt_reports_an_end_and_a_refusal(page, scripted):
    note = page.locator(".prompt").get_by_role("status")
    ask(page, "Hello")
    expect(note).to_have_text(re.compile(r"\d+ tokens? in"))
    scripted.before_lease = UnavailableError(MARKUP)
    ask(page, "Again")
    expect(note).to_have_text(MARKUP)


def test_follows_a_model_from_loading_to_failure(page, scripted):
    loading = Attempt(started=0, outcome="loading", settings=SETTINGS, predicted=())
    scripted.ready = False
    scripted.statuses = [model_status("talker", state="loading", effective=None, attempts=(loading,))]
    expect(page.locator("#health")).to_have_text("Loading")
    expect(page.locator(".timeline strong")).to_have_text("Loading")

    failures = tuple(
        Attempt(started=0, outcome="failed", settings=SETTINGS, predicted=(), failure=Failure(cause, words=MARKUP))
        for cause in Cause
    )
    scripted.statuses = [model_status("talker", state="failed", error=MARKUP, effective=None, attempts=failures)]
    expect(page.locator(".model .notice")).to_have_text(f"Cannot serve. {MARKUP}")
    expect(page.locator("#health")).to_have_text("Not serving")
    expect(page.locator("pre:visible")).to_have_text([MARKUP] * 4)
    page.get_by_text("earlier attempts").click()
    expect(page.locator("pre:visible")).to_have_count(len(Cause))


def test_polls_keep_focus_and_what_was_opened(page, scripted):
    more = page.get_by_text("more settings")
    more.press("Enter")
    reading = RequestStatus(
        id="r1", state="reading", prompt_tokens=2000, prompt_read=500, answer_tokens=0, tokens_per_second=0, seconds=2
    )
    changes = {"effective": Settings(context=2048), "requests": (reading,), "requests_running": 1}
    scripted.statuses = [model_status("talker", **changes)]
    expect(page.locator(".requests")).to_contain_text("Reading 500 of 2,000 tokens")
    expect(page.get_by_role("progressbar")).to_have_js_property("position", 0.25)
    expect(more).to_be_focused()
    expect(page.get_by_role("rowheader", name="flash_attn")).to_be_visible()


def test_many_models_are_folded_and_filtered_and_share_a_device(page, scripted):
    devices = (DeviceStatus(name="GPU0", description="", total=16 * GIB, free=9 * GIB, other_programs=0, budget=0),)
    regressions = (Regression("GPU0", "compute", GIB, 3 * GIB, "older"),)
    small, large = (loaded(Usage("GPU0", weights=GIB * size)) for size in (2, 5))
    scripted.statuses = [
        *(model_status(f"spare-{n}", state="unloaded", attempts=(large,), devices=devices) for n in range(40)),
        model_status("small", attempts=(small,), devices=devices, regressions=regressions),
        model_status("large", attempts=(large,), devices=devices),
    ]
    expect(page.locator(".model")).to_have_count(42)
    expect(page.locator(".model h2").first).to_have_text("small")
    expect(page.locator(".model[open]")).to_have_count(0)

    page.get_by_role("searchbox").fill("SMALL")
    expect(page.locator(".model:visible")).to_have_count(1)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".legend li")).to_have_text(["Weights 2.0 GiB", "Other models 5.0 GiB", "Free 9.0 GiB"])
    expect(page.locator(".model .notice")).to_contain_text("Workspace on GPU0: 1.0 GiB → 3.0 GiB")

    page.get_by_role("searchbox").fill("spare-39")
    page.get_by_role("heading", name="spare-39").click()
    expect(page.locator(".legend li:visible")).to_have_text(["Other models 7.0 GiB", "Free 9.0 GiB"])
    page.get_by_role("searchbox").fill("no such name")
    expect(page.get_by_text("No models to show.")).to_be_visible()


def test_shows_predicted_beside_measured_speed(page, scripted):
    guesses = {"drafted_tokens": {"mtp": 1200, "ngram": 0}, "accepted_tokens": {"mtp": 900}}
    scripted.statuses = [model_status("talker", predicted_speed=Speed(96, 5.8, 50), measured_speed=91.2, **guesses)]
    expect(page.locator(".speed p")).to_contain_text(
        ["Predicted: 96 tokens a second, 5.8 at a full", "Measured: 91 tokens", "900 of 1,200 mtp guesses were right"]
    )


def test_embedding_model_has_no_prompt_box(page, scripted):
    def mark_as_embedding(route):
        status = route.fetch().json()
        status["models"][0]["embedding"] = True
        route.fulfill(json=status)

    expect(page.get_by_role("textbox", name="Prompt")).to_be_visible()
    page.route("**/status", mark_as_embedding)
    expect(page.get_by_role("textbox", name="Prompt")).to_have_count(0)
    page.unroute_all(behavior="wait")
