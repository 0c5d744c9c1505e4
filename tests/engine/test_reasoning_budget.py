"""Reasoning ends at its budget, wherever it began, and a replay ends it at the same token."""

import pytest

from fitserve.engine.decode.reasoning_budget import ReasoningLimiter
from fitserve.protocol.tokens import ReasoningBudget, Text

THINK = {"opener": "<think>", "closer": "</think>"}
HARMONY = {"opener": "<|channel|>analysis<|message|>", "closer": "<|end|>", "next_message": "<|start|>assistant"}


class Bytes:
    """A vocabulary whose tokens are bytes."""

    def tokenize(self, parts):
        return list("".join(part.text for part in parts).encode())

    def piece(self, token):
        return bytes([token])


def written(wanted, budget):
    """What comes out of a model that wants to write this. It is replayed before each token."""
    left, answer = list(wanted.encode()), []
    live = ReasoningLimiter(budget, Bytes(), [])
    while left or live.forced_token is not None:
        assert ReasoningLimiter(budget, Bytes(), answer).forced_token == live.forced_token
        answer.append(left.pop(0) if live.forced_token is None else live.forced_token)
        live.accept(answer[-1])
    return bytes(answer).decode()


@pytest.mark.parametrize(
    ("wanted", "tokens", "more", "expected"),
    [
        ("\n<think>abcdef", 3, {}, "\n<think>abc</think>def"),
        ("abcdef", 3, {"opened": True}, "abc</think>def"),
        ("abc", 0, {"opened": True}, "</think>abc"),
        ("<think>abc", 0, {}, "<think></think>abc"),
        ("<think>a</think>bcdefghijklmnop", 12, {}, "<think>a</think>bcdefghijklmnop"),
        ("No <think>abcdef", 1, {}, "No <think>abcdef"),
        ("<think>aéb", 2, {}, "<think>aé</think>b"),
        ("<think>abc", 1, {"message": " Enough."}, "<think>a Enough.</think>bc"),
        (
            "<|channel|>analysis<|message|>ab<|channel|>analysis<|message|><|channel|>final<|message|>cdef",
            2,
            HARMONY,
            "<|channel|>analysis<|message|>ab<|end|><|start|>assistant"
            "<|channel|>analysis<|message|><|end|><|start|>assistant<|channel|>final<|message|>cdef",
        ),
    ],
)
def test_the_closer_is_forced_only_inside_reasoning(wanted, tokens, more, expected):
    assert written(wanted, ReasoningBudget(tokens, **{"message": ""} | THINK | more)) == expected


def test_the_real_model_goes_on_to_an_answer_under_its_grammar(drivers):
    driver = drivers("smollm2-135m")
    driver.load()
    vocabulary = driver.model.file.vocabulary
    prompt = vocabulary.tokenize([Text("<think>Let me count: one, two,", True)])
    budget = ReasoningBudget(4, "", opened=True, **THINK)
    grammar = 'start: /[a-z, ]*/ "</think>" /[0-9]{40}/'
    sequence = driver.ask(prompt, 10, temperature=0, reasoning_budget=budget, grammar=grammar)
    pieces = [vocabulary.piece(token) for token in sequence.tokens[len(prompt) :]]
    assert b"".join(pieces[:4]) == b" three, four,"
    assert b"".join(pieces[4:]).removeprefix(b"</think>").isdigit()
