"""Loading, unloading, forgetting and limits, from the page."""

import threading

from playwright.sync_api import expect

from fitserve.fit.budget import Limits
from fitserve.fit.sizes import Amount
from fitserve.protocol.errors import UnavailableError
from tests.api.scripted import model_status
from tests.heavy.status_page.support import (
    GIB,
    MARKUP,
    ask,
    let_it_poll,
    note_in,
    press,
    showing,
)

EIGHT_GIB = Amount(bytes=8 * GIB)


def test_unloads_loads_and_forgets(page, scripted):
    badge, note = page.locator(".model > summary .badge"), note_in(page, ".actions")
    expect(page.get_by_role("button", name="Load", exact=True)).to_be_disabled()
    press(page, "Unload")
    expect(badge).to_have_text("Unloaded")
    expect(note).to_have_text("It was unloaded.")
    press(page, "Load")
    expect(badge).to_have_text("Ready")
    page.get_by_role("button", name="Forget failures").dblclick(delay=50)
    expect(note).to_have_text("Its failures are forgotten. Its settings stay as they are.")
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
    expect(page.locator("#steering")).to_contain_text("Limits: max_vram 8GiB; margin 1GiB.")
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


def test_report_on_limits_goes_with_the_limits_and_the_text_that_it_is_about(page, scripted):
    vram, note = page.get_by_label("max_vram"), note_in(page, "#steering")
    vram.fill("lots")
    vram.press("Enter")
    expect(note).to_contain_text("Invalid max_vram: 'lots' is not a size")
    vram.fill("8GiB")
    expect(note).to_be_empty()

    vram.press("Enter")
    expect(note).to_have_text("The limits are in force.")
    let_it_poll(page)
    expect(note).to_have_text("The limits are in force.")
    scripted.limits = Limits()  # by a restart, or by someone else
    expect(note).to_be_empty()

    scripted.limits = Limits(max_vram=EIGHT_GIB)
    expect(vram).to_have_value("8GiB")
    vram.fill("")
    vram.press("Enter")
    expect(note).to_have_text("The limits are lifted.")


def test_limit_that_waits_can_be_replaced(page, scripted):
    scripted.before_action = answers_ended = threading.Event()
    vram = page.get_by_label("max_vram")
    for typed in ("4GiB", "8GiB"):
        vram.fill(typed)
        with page.expect_request("**/limits") as sent:
            vram.press("Enter")
        assert sent.value.post_data_json == {"max_vram": typed}
    answers_ended.set()


def test_refusals_of_a_stopping_server_go_once_it_is_back(page, scripted):
    scripted.before_action = scripted.before_lease = UnavailableError("The server is stopping.")
    scripted.phase = "draining"
    press(page, "Unload")
    ask(page, "Hello")
    page.get_by_label("margin").fill("1GiB")
    press(page, "Apply limits")
    expect(page.locator(".note")).to_have_text(["The server is stopping."] * 3)
    scripted.phase = "serving"
    expect(page.locator(".note")).to_have_text([""] * 3)


def test_load_during_an_unload_is_sent_and_only_the_latest_action_is_reported(page, scripted):
    scripted.before_action = answers_ended = threading.Event()
    press(page, "Unload")
    scripted.statuses = [model_status("talker", state="unloading")]
    expect(page.locator(".model > summary .badge")).to_have_text("Unloading")
    scripted.before_action = loaded = threading.Event()
    press(page, "Load")
    answers_ended.set()
    expect(page.locator(".model > summary .badge")).to_have_text("Unloaded")
    expect(note_in(page, ".actions")).to_contain_text("Loading again")
    loaded.set()
    expect(note_in(page, ".actions")).to_have_text("It was loaded.")


def test_only_the_server_says_that_there_was_nothing_to_do(page, scripted):
    note = note_in(page, ".actions")
    press(page, "Load")
    expect(note).to_have_text("It is loaded already.")
    page.context.set_offline(True)
    expect(note).to_be_empty()
    press(page, "Load")
    expect(note).to_contain_text("did not answer")
    scripted.statuses = [model_status("talker", state="failed", error="no room")]
    page.context.set_offline(False)
    expect(note).to_be_empty()
    press(page, "Unload")
    expect(note).to_have_text("There was nothing to unload.")


def test_says_that_steering_is_off_and_offers_no_controls(page):
    with showing(page, allowed_hosts=("example.test",)):
        expect(page.locator("#steering")).to_contain_text("Steering is off. Start the server with --admin-key")
        expect(page.get_by_role("button")).to_have_text(["Send"])
