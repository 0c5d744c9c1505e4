"""The forms for the two keys, and a server that comes and goes behind them."""

import pytest
from playwright.sync_api import expect

from tests.api.scripted import ScriptedModels, model_status, serving
from tests.heavy.status_page.support import ADMIN_KEY, KEY, STATUS, ask, let_it_poll, note_in, press, showing


@pytest.fixture
def locked(page):
    with showing(page, api_keys=(KEY,)) as models:
        expect(page.get_by_label("API key")).to_be_focused()
        yield models


def test_recovers_when_the_server_answers_again(page, scripted):
    page.context.set_offline(True)
    expect(page.locator("#health")).to_have_text("Unreachable")
    page.context.set_offline(False)
    expect(page.locator("#health")).to_have_text("Serving")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_locked_page_notices_a_server_that_goes_and_comes_back(page, locked):
    page.keyboard.type("half a k")
    page.context.set_offline(True)
    expect(page.locator("#health")).to_have_text("Unreachable")
    expect(page.locator("#outage")).to_have_text("The server does not answer. This page keeps trying.")
    page.context.set_offline(False)
    expect(page.locator("#health")).to_have_text("Locked")
    expect(page.locator("#outage")).to_be_hidden()
    expect(page.get_by_label("API key")).to_have_value("half a k")


def test_unlocks_when_the_server_comes_back_without_a_key(page, locked):
    with serving(ScriptedModels()) as keyless:
        page.route(STATUS, lambda route: route.fulfill(response=route.fetch(url=f"{keyless}/status")))
        expect(page.locator("#health")).to_have_text("Serving")
        expect(page.get_by_label("API key")).to_be_hidden()
        page.unroute_all(behavior="wait")


def test_polls_leave_the_focus_and_the_refusal_alone(page, locked):
    page.keyboard.type("wrong\n")
    expect(page.locator("#key-problem")).to_have_text("The server does not accept that key.")
    page.get_by_role("link", name="Metrics").focus()
    let_it_poll(page)
    expect(page.get_by_role("link", name="Metrics")).to_be_focused()
    expect(page.locator("#key-problem")).to_have_text("The server does not accept that key.")


def test_refusal_does_not_outlast_the_wrong_key(page, locked):
    page.keyboard.type("wrong\n")
    expect(page.locator("#key-problem")).not_to_be_empty()
    page.context.set_offline(True)
    page.keyboard.type(KEY)
    page.get_by_role("button", name="Unlock").dblclick()
    expect(page.locator("#health")).to_have_text("Unreachable")
    expect(page.locator("#key-problem")).to_be_empty()
    page.context.set_offline(False)
    expect(page.locator("#health")).to_have_text("Serving")


def test_says_what_is_wrong_with_what_cannot_be_a_key(page, locked):
    for typed, problem in {"": "Type the key", "   ": "only spaces", "a\x01b": "control characters"}.items():
        page.get_by_label("API key").fill(typed)
        page.keyboard.press("Enter")
        expect(page.locator("#key-problem")).to_contain_text(problem)


def stored(page):
    return page.evaluate("JSON.stringify([sessionStorage, localStorage])")


def test_admin_key_is_asked_for_in_sight_and_the_action_is_tried_again(page):
    page.set_viewport_size({"width": 320, "height": 500})
    with showing(page, api_keys=(KEY,), admin_key=ADMIN_KEY) as models:
        models.statuses = [model_status("org/seer"), model_status("talker")]
        page.get_by_label("API key").fill(KEY)
        press(page, "Unlock")
        card, dialog = page.locator(".model", has_text="talker"), page.get_by_role("dialog")
        press(card, "Unload")
        expect(dialog).to_be_in_viewport(ratio=1)
        page.keyboard.press("Escape")
        expect(note_in(card, ".actions")).to_have_text("Nothing was sent, since that needs the admin key.")

        press(card, "Unload")
        expect(dialog.get_by_label("Admin key")).to_be_focused()
        page.keyboard.type(f"{KEY}\n")
        expect(dialog.get_by_role("alert")).to_have_text("The server does not accept that admin key.")
        assert models.actions == []
        page.keyboard.type(f"{ADMIN_KEY}\n")
        expect(note_in(card, ".actions")).to_have_text("It was unloaded.")
        expect(note_in(card, ".actions")).to_be_in_viewport()
        press(card, "Load")
        expect(note_in(card, ".actions")).to_have_text("It was loaded.")
        assert KEY in stored(page) and ADMIN_KEY not in stored(page) + page.content()


def test_admin_key_that_opened_the_page_steers_and_a_prompt_asks_for_an_api_key(page):
    with showing(page, api_keys=(KEY,), admin_key=ADMIN_KEY):
        page.get_by_label("API key").fill(ADMIN_KEY)
        press(page, "Unlock")
        press(page, "Forget failures")
        expect(note_in(page, ".actions")).to_contain_text("are forgotten")
        assert ADMIN_KEY not in stored(page)

        ask(page, "Hello")
        expect(page.get_by_role("dialog")).to_contain_text("This needs the API key")
        page.keyboard.type("wrong\n")
        expect(page.get_by_role("dialog")).to_contain_text("does not accept that API key")
        page.keyboard.type(f"{KEY}\n")
        expect(page.get_by_role("group", name="Answer")).to_have_text("Hello")


def test_admin_key_can_be_forgotten_on_a_server_without_api_keys(page):
    with showing(page, admin_key=ADMIN_KEY):
        press(page, "Unload")
        page.keyboard.type(f"{ADMIN_KEY}\n")
        expect(note_in(page, ".actions")).to_have_text("It was unloaded.")
        press(page, "Forget key")
        press(page, "Load")
        expect(page.get_by_role("dialog")).to_be_visible()
