"""The box to try a prompt."""

import re

import pytest
from playwright.sync_api import expect

from fitserve.protocol.errors import UnavailableError
from tests.api.scripted import FOREVER, model_status
from tests.heavy.status_page.support import (
    MARKUP,
    ask,
    let_it_poll,
    press,
)
from tests.rig.server import wait_until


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


def test_answer_that_broke_off_stays_marked_when_the_reason_has_passed(page, scripted):
    note = page.locator(".prompt").get_by_role("status")
    scripted.phase, scripted.steps = "draining", ["Hello there", UnavailableError("The server is stopping.")]
    ask(page, "Hello")
    expect(note).to_have_text("The server is stopping.")
    scripted.phase = "serving"
    expect(note).to_have_text("This answer broke off.")


def test_double_click_sends_once_and_stops_once(page, scripted):
    scripted.steps = ["Hello", FOREVER]
    note = page.locator(".prompt").get_by_role("status")
    page.get_by_role("textbox", name="Prompt").fill("Hi")
    page.get_by_role("button", name="Send").dblclick(delay=50)
    expect(note).to_have_text("Generating…")
    let_it_poll(page)
    assert [answer.closed.is_set() for answer in scripted.answers] == [False]

    page.get_by_role("button", name="Stop").dblclick(delay=50)
    let_it_poll(page)
    expect(note).to_have_text("Stopped.")
    expect(page.get_by_role("textbox", name="Prompt")).to_be_focused()
    assert len(scripted.answers) == 1


@pytest.mark.parametrize("send", [lambda page: page.keyboard.press("Enter"), lambda page: press(page, "Send")])
def test_says_why_it_sends_nothing(page, scripted, send):
    scripted.steps = ["Hello", FOREVER]
    note, prompt = page.locator(".prompt").get_by_role("status"), page.get_by_role("textbox", name="Prompt")
    prompt.fill("  ")
    send(page)
    expect(note).to_have_text("Type a prompt first.")

    ask(page, "First")
    expect(note).to_have_text("Generating…")
    prompt.fill("Second")
    send(page)
    expect(note).to_contain_text("Not sent: an answer is still coming.")
    expect(prompt).to_have_value("Second")
    assert [answer.closed.is_set() for answer in scripted.answers] == [False]
    press(page, "Stop")


def test_embedding_model_has_no_prompt_box(page, scripted):
    expect(page.get_by_role("textbox", name="Prompt")).to_be_visible()
    scripted.statuses = [model_status("talker", embedding=True)]
    expect(page.get_by_role("textbox", name="Prompt")).to_have_count(0)
