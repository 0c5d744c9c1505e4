"""The page in front of a real server that has fallen back."""

import re

import pytest
from playwright.sync_api import expect

from tests.heavy.status_page.support import (
    GIB,
    KEY,
    MARKUP,
    after_a_fallback,
    ask,
    note_in,
    press,
)
from tests.rig import gpu_environment, model, set_hidden, set_tenant
from tests.rig.server import serve


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with after_a_fallback(tmp_path_factory.mktemp("page")) as running:
        yield running


def test_shows_a_real_fallback_under_a_name_full_of_markup(page, server):
    page.goto(server.url)
    expect(page.locator(".model h2")).to_have_text(MARKUP)
    expect(page.locator(".model > summary .badge")).to_have_text(["Ready", "Degraded"])
    expect(page.locator("tr.changed td")).to_have_text(["f16 → q8_0", "after a failure (kv_cache)"])
    failed, succeeded = page.locator(".timeline > li").all()
    expect(failed).to_contain_text("Could not allocate 8.0 GiB for the KV cache on SIM0.")
    expect(failed.locator("pre")).to_contain_text("cudaMalloc failed: out of memory")
    expect(succeeded).to_contain_text("kv_type f16 → q8_0")


def test_bar_is_drawn_to_scale(page, server):
    (status,) = server.status()["models"]
    device, usage = status["devices"][0], status["attempts"][-1]["actual"][0]
    sizes = [usage["weights"], usage["cache"], usage["compute"], GIB, device["unusable"], device["free"]]
    page.goto(server.url)
    figure = page.locator(".device", has_text="SIM0")
    labels = ["Weights", "KV cache", "Compute buffer", "Other programs 1.0 GiB", "Unusable", "Free"]
    expect(figure.get_by_role("listitem")).to_contain_text(labels)
    widths = [segment.bounding_box()["width"] for segment in figure.locator(".bar > span").all()]
    shares = [size / device["total"] for size in sizes]
    assert [width / sum(widths) for width in widths] == pytest.approx(shares, abs=0.005)


def test_shows_a_request_while_it_runs(page, server):
    page.goto(server.url)
    body = {"prompt": "Count", "max_tokens": 60_000, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        row = page.locator(".requests li", has_text=response.headers["x-request-id"])
        expect(row).to_contain_text(re.compile(r"Decoding: [\d,]+ tokens at [\d,.]+/s"))
    expect(page.locator(".activity")).to_contain_text("None right now.")


def test_load_during_an_unload_leaves_the_model_loaded(page, server):
    page.goto(server.url)
    badge = page.locator(".model > summary .badge").first
    body = {"prompt": "Count", "max_tokens": 60_000, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body):
        press(page, "Unload")
        expect(badge).to_have_text("Unloading")
        press(page, "Load")
    expect(note_in(page, ".actions")).to_have_text("It was loaded.")
    expect(badge).to_have_text("Ready")
    assert [happening["kind"] for happening in server.status()["models"][0]["happenings"]] == ["unloaded"]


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


def test_unloads_limits_and_loads(page, tmp_path):
    with after_a_fallback(tmp_path) as server:
        page.goto(server.url)
        card = page.locator(".device", has_text="SIM0")
        set_hidden(tmp_path / "gpu", 0)
        press(page, "Forget failures")
        expect(note_in(page, ".actions")).to_contain_text("It was refitted: kv_type q8_0 → f16")

        page.get_by_label("max_vram").fill("8GiB")
        press(page, "Apply limits")
        expect(page.locator("#steering").get_by_role("status")).to_have_text("The limits are in force.")
        expect(card).to_contain_text(re.compile(r"budget [78]\.\d.GiB"))
        expect(page.locator(".timeline")).to_contain_text([re.compile(r"Refit for a limit\s*paused")])

        press(page, "Unload")
        expect(page.locator(".model > summary .badge")).to_have_text(["Unloaded"])
        expect(card).not_to_contain_text(re.compile("Weights|Server processes"))
        set_tenant(tmp_path / "gpu", 3072)
        expect(card).to_contain_text("Other programs 3.0 GiB", timeout=30_000)
        press(page, "Load")
        expect(card).to_contain_text("Weights")


def test_follows_files_that_join_and_leave_the_folder(page, tmp_path):
    (folder := tmp_path / "models").mkdir()
    environment = gpu_environment("16303", tmp_path / "gpu", hollow=True)
    with serve(f"--models-dir={folder}", folder=tmp_path, env=environment) as server:
        page.goto(server.url)
        expect(page.locator("#no-models")).to_contain_text("no models yet")
        (folder / "new.gguf").symlink_to(model("tiny-dense"))
        expect(page.locator(".model h2")).to_have_text("new")
        (folder / "new.gguf").unlink()
        expect(page.locator(".model")).to_have_count(0)
