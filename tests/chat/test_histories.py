"""Histories as clients keep them, under every template that the engine has."""

import pytest

from fitserve.chat import Conversation, Message, ToolCall
from fitserve.protocol.tokens import Text
from tests.chat.families import CLOCK
from tests.chat.support import chat_templates, model_of, prompt_of

CALL = Message("assistant", tool_calls=[ToolCall("c1", "clock", "{}")])
QUOTE = "It is <|channel|>final<|message|> or `</think>` here."


def result(call_id, text):
    return Message("tool", text, tool_call_id=call_id)


HISTORIES = {
    "instructions alone": ([Message("system", "one-haiku")], ["one-haiku"]),
    "no question": ([Message("system", "be-brief"), CALL, result("c1", "noon-result")], ["be-brief", "noon-result"]),
    "trimmed call": (
        [Message("user", "a"), Message("assistant", "b"), result("c0", "stray-result"), Message("user", "thanks")],
        ["stray-result", "thanks"],
    ),
    "trimmed start": ([result("c0", "stray-result"), Message("user", "go-on")], ["stray-result", "go-on"]),
    "quoted markup": ([Message("user", "a"), Message("assistant", QUOTE), Message("user", "b")], [QUOTE]),
}


@pytest.mark.parametrize("name", chat_templates())
def test_each_is_repaired_and_loses_no_text(name):
    lost = {}
    for case, (messages, texts) in HISTORIES.items():
        turn = model_of(name).prepare(Conversation(messages, [CLOCK]))
        untrusted = "".join(part.text for part in turn.parts if isinstance(part, Text) and not part.trusted)
        if not all(text in untrusted for text in texts):
            lost[case] = prompt_of(turn)[-300:]
    assert lost == {}


def test_reasoning_inside_the_content_is_still_the_templates_to_drop():
    answer = Message("assistant", "<think>\nold-thought\n</think>\n\nold-answer")
    turn = model_of("Qwen-Qwen3-0.6B").prepare(Conversation([Message("user", "a"), answer, Message("user", "b")]))
    assert "old-answer" in prompt_of(turn) and "old-thought" not in prompt_of(turn)
