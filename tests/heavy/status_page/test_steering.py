"""Loading, unloading, forgetting and limits, from the page."""

import threading

from playwright.sync_api import expect

from fitserve.fit.budget import Limits
from fitserve.fit.sizes import Amount
from fitserve.protocol.errors import UnavailableError
from tests.api.scripted import model_status
from tests.heavy.status_page.support import (
    GIB,
    KEY,
    MARKUP,
    let_it_poll,
    press,
    showing,
)

ADMIN_KEY = "admin-7c1e55"
EIGHT_GIB = Amount(bytes=8 * GIB)


def note_in(page, selector):
    return page.locator(selector).get_by_role("status")


def test_unloads_loads_and_forgets(page, scripted):
    badge, note = page.locator(".model > summary .badge"), note_in(page, ".actions")
    expect(page.get_by_role("button", name="Load", exact=True)).to_be_disabled()
    expect(page.get_by_label("Admin key")).to_be_hidden()
    press(page, "Unload")
    expect(badge).to_have_text("Unloaded")
    expect(note).to_have_text("It was unloaded.")
    press(page, "Load")
    expect(badge).to_have_text("Ready")
    page.get_by_role("button", name="Forget failures").dblclick(delay=50)
    expect(note).to_contain_text("is forgotten")
    let_it_poll(page)
    assert scripted.actions == [("unload", "talker"), ("load", "talker"), ("forget", ["talker"])]


def test_slow_action_is_sent_once_keeps_the_focus_and_is_not_reported_for_ever(page, scripted):
    scripted.before_action = answers_ended = threading.Event()
    unload, note = page.get_by_role("button", name="Unload"), note_in(page, ".actions")
    unload.press("Enter")
    page.keyboard.press("Enter")
    let_it_poll(page)
    expect(note).to_contain_text("Unloading once its answers have ended")
    answers_ended.set()
    expect(note).to_have_text("It was unloaded.")
    let_it_poll(page)
    expect(unload).to_be_focused()
    assert scripted.actions == [("unload", "talker")]

    scripted.statuses = [model_status("talker")]
    expect(note).to_be_empty()


def test_refusal_and_lost_connection_are_told(page, scripted):
    scripted.before_action = UnavailableError(MARKUP)
    press(page, "Unload")
    expect(note_in(page, ".actions")).to_have_text(MARKUP)
    page.context.set_offline(True)
    press(page, "Unload")
    expect(note_in(page, ".actions")).to_contain_text("may or may not have been done")


def test_sets_and_lifts_only_the_limits_that_were_edited(page, scripted):
    vram, note = page.get_by_label("max_vram"), note_in(page, "#steering")
    press(page, "Apply limits")
    expect(note).to_have_text("No limit was changed.")
    vram.fill(" 8G ")
    scripted.limits = Limits(margin=Amount(bytes=GIB))
    expect(page.get_by_label("margin")).to_have_value("1GiB")
    vram.press("Enter")
    expect(vram).to_have_value("8GiB")
    expect(page.locator("#steering")).to_contain_text("Limits: max_vram 8GiB, margin 1GiB.")
    vram.fill("")
    press(page, "Apply limits")
    expect(page.locator("#steering")).to_contain_text("Limits: margin 1GiB.")
    assert scripted.actions == [("limits", {"max_vram": EIGHT_GIB}), ("limits", {"max_vram": None})]


def test_bad_limit_stays_in_its_field_with_the_reason(page, scripted):
    page.get_by_label("max_ram").fill("lots")
    press(page, "Apply limits")
    expect(note_in(page, "#steering")).to_contain_text("is not a size")
    let_it_poll(page)
    expect(page.get_by_label("max_ram")).to_have_value("lots")
    assert scripted.actions == []


def test_typing_outlasts_polls_and_changes_from_elsewhere(page, scripted):
    vram = page.get_by_label("max_vram")
    vram.press_sequentially("1GiB")
    vram.press("Home")
    scripted.limits = Limits(max_vram=EIGHT_GIB)
    scripted.statuses = [model_status("talker", state="unloaded"), model_status("new")]
    expect(page.locator("#steering")).to_contain_text("max_vram 8GiB")
    page.keyboard.type("1")
    expect(vram).to_have_value("11GiB")


def test_admin_key_is_asked_for_and_never_stored(page):
    with showing(page, api_keys=(KEY,), admin_key=ADMIN_KEY) as models:
        page.get_by_label("API key").fill(KEY)
        press(page, "Unlock")
        press(page, "Unload")
        expect(note_in(page, ".actions")).to_contain_text("This needs the admin key.")
        expect(page.get_by_label("Admin key")).to_be_focused()
        page.keyboard.type(KEY)
        press(page, "Unload")
        expect(note_in(page, ".actions")).to_have_text("The server does not accept that admin key.")
        assert models.actions == []

        page.get_by_label("Admin key").fill(ADMIN_KEY)
        press(page, "Unload")
        expect(note_in(page, ".actions")).to_have_text("It was unloaded.")
        assert ADMIN_KEY not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
        press(page, "Forget key")
        expect(page.get_by_label("Admin key")).to_have_value("")


def test_says_that_steering_is_off_and_offers_no_controls(page):
    with showing(page, allowed_hosts=("example.test",)):
        expect(page.locator("#steering")).to_contain_text("Steering is off. Start the server with --admin-key")
        expect(page.get_by_role("button")).to_have_text(["Send"])
