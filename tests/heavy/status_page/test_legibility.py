"""The page and /docs on phones and in both colour schemes."""

import re

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from fitserve.fit.attempt import Change, Fallback
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.memory import Usage
from fitserve.protocol.status import Happening
from tests.api.scripted import model_status
from tests.heavy.status_page.support import (
    ADMIN_KEY,
    GIB,
    KEY,
    SETTINGS,
    attempt,
    device,
    request,
    showing,
)

NAME = "bartowski/DeepSeek_R1_Distill_Qwen_32B_abliterated-GGUF:IQ4_XS"
LEAST_CONTRAST = 4.5

# Underscores are part of a word, so a setting's name must stay whole.
BROKEN_WORDS = r"""() => {
  const broken = [], range = new Range(), texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    for (const { 0: word, index } of texts.currentNode.data.matchAll(/\w+/g)) {
      range.setStart(texts.currentNode, index);
      range.setEnd(texts.currentNode, index + word.length);
      if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) broken.push(word);
    }
  }
  return broken;
}"""
CONTRASTS = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (layers) => {
    for (const colour of layers) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
    const linear = (part) => (part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map((part) => linear(part / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  };
  const paper = matchMedia("(prefers-color-scheme: dark)").matches ? "#121212" : "#fff";
  const behind = (item) => (item ? [...behind(item.parentElement), getComputedStyle(item).backgroundColor] : [paper]);
  const hasText = (item) => [...item.childNodes].some((node) => node instanceof Text && node.data.trim());
  const shown = [...document.querySelectorAll("body *")].filter((item) => item.checkVisibility());
  return shown.filter((item) => item.placeholder || hasText(item)).map((item) => {
    const ink = getComputedStyle(item, item.placeholder ? "::placeholder" : null).color;
    const both = [luminance(behind(item)), luminance([...behind(item), ink])];
    return [(Math.max(...both) + 0.05) / (Math.min(...both) + 0.05), item.placeholder || item.textContent];
  });
}"""


def busy_model(name):
    lowered = replace(SETTINGS, context=2048, devices=("Vulkan0", "Vulkan1"))
    fallback = Fallback(Cause.RECURRENT_STATE, "projector_on_gpu", True, False, 0)
    failure = Failure(Cause.RECURRENT_STATE, "Vulkan0", GIB, "ggml_vulkan: Device memory allocation failed")
    usage = Usage("Vulkan0", weights=4 * GIB, cache=2 * GIB, compute=GIB, driver=GIB // 2)
    card = device("Vulkan0", description="Radeon RX 7800 XT", free=5 * GIB, unusable=3 * GIB, reading_age=75)
    return model_status(
        name,
        degraded=True,
        outlook=("It keeps these settings.", "Raise that with `fitserve limit --max-vram SIZE`."),
        effective=lowered,
        changes=(Change("context", 131072, 2048, "there is too little GPU memory"),),
        attempts=(
            attempt("failed", failure=failure),
            attempt("loaded", usage, settings=lowered, fallbacks=(fallback,)),
        ),
        happenings=(Happening(0, "evicted", "unloaded to make room for another model"),),
        devices=(card,),
        requests=(request("waiting", waits_for="replay", answer_tokens=120), request("reading", prompt_read=20)),
        requests_running=1,
        requests_waiting=1,
    )


@pytest.fixture(params=["page", "locked", "docs"])
def everything_shown(request, page):
    with showing(page, admin_key=ADMIN_KEY, api_keys=(KEY,) * (request.param == "locked")) as models:
        models.statuses = [busy_model(NAME), *(model_status(state, state=state) for state in ("loading", "failed"))]
        if request.param == "page":
            models.statuses = [*models.statuses, model_status("unloaded", state="unloaded")]
            expect(page.locator(".model")).to_have_count(4)
            for selector in (".model:not([open]) > summary", ".more:not([open]) > summary"):
                while page.locator(selector).count():
                    page.locator(selector).first.click()
        elif request.param == "locked":
            expect(page.get_by_label("API key")).to_be_visible()
        else:
            page.get_by_role("link", name="API").click()
            expect(page.get_by_role("heading", name="ModelStatus")).to_be_visible()
        yield


@pytest.mark.usefixtures("everything_shown")
def test_fits_phones_without_breaking_a_word(page):
    for width in (320, 390, 600, 850):
        page.set_viewport_size({"width": width, "height": 700})
        assert (page.evaluate("document.documentElement.scrollWidth"), page.evaluate(BROKEN_WORDS)) == (width, [])


@pytest.mark.usefixtures("everything_shown")
def test_all_text_has_contrast_in_both_schemes(page):
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        ratio, text = min(page.evaluate(CONTRASTS))
        assert ratio >= LEAST_CONTRAST, (scheme, text)


def test_follows_dark_mode(page, scripted):
    expect(page.locator("body")).to_have_css("background-color", re.compile(r"rgb\(2\d\d, 2\d\d, 2\d\d\)"))
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", re.compile(r"rgb\(\d\d, \d\d, \d\d\)"))


def test_limits_are_not_clipped_on_a_phone(page, scripted):
    page.set_viewport_size({"width": 320, "height": 700})
    for name, typed in {"max_vram": "CUDA0=1000MiB,CUDA1=8GiB", "max_ram": "1000MiB", "margin": "1000MiB"}.items():
        page.get_by_label(name).fill(typed)
        assert page.get_by_label(name).evaluate("field => field.scrollWidth <= field.clientWidth"), name
    expect(page.get_by_label("margin")).to_have_accessible_description(re.compile("Left free"))


@pytest.mark.parametrize("path", ["docs", "docs/"])
def test_docs_lead_back_to_the_page(page, scripted, path):
    page.goto(page.url + path)
    document = page.get_by_role("link", name="OpenAPI document").evaluate("link => link.href")
    assert page.request.get(document).ok
    page.get_by_role("link", name="Status page").click()
    expect(page.locator("#health")).to_have_text("Serving")
