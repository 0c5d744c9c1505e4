"""Answers that no template would write: sloppy calls, reasoning of each kind, stray control tokens."""

import time

import pytest

from fitserve.chat import Content, Conversation
from fitserve.chat.schema.grammar import json_grammar
from tests.chat.families import FAMILIES, QUESTION, ask
from tests.chat.support import Answer, Model, model_of, parse, parse_every_way

OBJECT = {"type": "object"}


def family_model(name):
    return model_of(FAMILIES[name].template)


REASONING = [
    ("qwen3", "<think>\nHm.\n</think>\n\n"),
    ("qwen3.5", "Hm.\n</think>\n\n"),
    ("deepseek-r1", "Hm.\n</think>\n"),
    ("glm4.6", "\n<think>Hm.</think>\n"),
    ("ministral", "[THINK]Hm.[/THINK]"),
    ("gemma4", "<|channel>thought\nHm.\n<channel|>"),
    ("gpt-oss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>"),
]


@pytest.mark.parametrize("control", [True, False])
@pytest.mark.parametrize(("name", "reasoning"), REASONING)
def test_reasoning_is_split_off_and_may_precede_json(name, reasoning, control):
    model = model_of(FAMILIES[name].template, control)
    turn = model.prepare(ask(tools=[], schema=OBJECT))
    assert parse_every_way(turn, reasoning + '{"a": 1}') == Answer('{"a": 1}', "Hm.")
    assert model.accepts(turn.grammar, reasoning + '{"a": 1}')
    assert not model.accepts(turn.grammar, reasoning + "Hello")


def test_reasoning_that_the_prompt_opened_must_be_closed():
    model = family_model("qwen3.5")
    turn = model.prepare(ask(tools=[], schema=OBJECT))
    assert not model.accepts(turn.grammar, "{}")
    assert parse(turn, "Still going") == Answer(reasoning="Still going")


def test_reasoning_that_is_switched_off_stays_off():
    model = family_model("qwen3.5")
    turn = model.prepare(ask(tools=[], schema=OBJECT, reasoning_effort="none"))
    assert model.accepts(turn.grammar, "{}")
    assert not model.accepts(turn.grammar, "<think>Hm.</think>{}")
    assert parse(turn, "{}") == Answer("{}")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen2.5", 'Sure.\n<tool_call>{"name":"clock"}</tool_call>\n', Answer("Sure.", calls=[("clock", "{}")])),
        ("qwen2.5", '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', Answer(calls=[("f", '{"a": 1}')])),
        ("qwen2.5", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', Answer(calls=[("f", '{"a": 1}')])),
        (
            "qwen2.5",
            '<tool_call>{"name": "f", "arguments": {"a": 1</tool_call>!',
            Answer("!", calls=[("f", '{"a": 1')]),
        ),
        (
            "qwen2.5",
            '<tool_call>{"name": "f", "arguments": {"a": "</tool_call>"}}</tool_call>',
            Answer(calls=[("f", '{"a": "</tool_call>"}')]),
        ),
        ("qwen2.5", "<tool_call>clock()</tool_call> ok", Answer("clock() ok")),
        ("qwen2.5", '<tool_call>{"name": "f", "a": 1}</tool_call>', Answer('{"name": "f", "a": 1}')),
        ("qwen2.5", "  a < b, and <tool \n", Answer("  a < b, and <tool \n")),
        ("llama3.1", '<|python_tag|>{"name": "clock", "parameters": {}}', Answer(calls=[("clock", "{}")])),
        ("llama3.1", '{"type": "function", "name": "clock", "parameters": {}}', Answer(calls=[("clock", "{}")])),
        ("llama3.1", '{"name": "clock", "made": 1900}', Answer('{"name": "clock", "made": 1900}')),
        ("llama3.1", "<|python_tag|>print(1)", Answer("print(1)")),
        (
            "qwen3-coder",
            "<tool_call><function=plan_trip><parameter=days>soon</parameter><parameter=x>[1]</parameter></function>",
            Answer(calls=[("plan_trip", '{"days": "soon", "x": [1]}')]),
        ),
        (
            "gemma4",
            '<|tool_call>call:f{"a": "b", c: plain words, d: None}<tool_call|>',
            Answer(calls=[("f", '{"a":"b","c":"plain words","d":null}')]),
        ),
        (
            "gpt-oss",
            "<|channel|>commentary<|message|>One moment.<|end|>"
            "<|start|>assistant<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{}",
            Answer("One moment.", calls=[("clock", "{}")]),
        ),
        ("gpt-oss", "No header at all", Answer("No header at all")),
        ("gpt-oss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>fin", Answer("", "Hm.")),
    ],
)
def test_answers_off_the_beaten_track(name, text, expected):
    model = family_model(name)
    assert parse_every_way(model.prepare(ask()), text, model.info.control_tokens) == expected


def test_without_tools_a_call_is_only_text():
    text = '<tool_call>{"name": "clock", "arguments": {}}</tool_call>'
    turn = model_of(FAMILIES["qwen2.5"].template, False).prepare(ask(tool_choice="none"))
    assert (turn.grammar, parse(turn, text)) == (None, Answer(text))


def test_plain_text_is_not_held_back():
    parser = Model(None, ["<|im_end|>"]).prepare(Conversation([QUESTION])).reply.parser()
    assert [parser.feed(piece) for piece in ("Hello", " ", "there\n")] == [
        [Content("Hello")],
        [Content(" ")],
        [Content("there\n")],
    ]


def test_only_control_tokens_that_the_model_emitted_are_left_out():
    turn = Model(None, ["<s>", "</s>", "<|pad|>"]).prepare(Conversation([QUESTION]))
    answer = parse_every_way(turn, "<think><s>Hm<|pad|></s></think><|pad|><s>old</s> new<|pad|>", ["<|pad|>"])
    assert answer == Answer("<s>old</s> new", "<s>Hm</s>")


@pytest.mark.parametrize(
    ("opening", "piece"),
    [("", " "), ("x", " "), ("", "<"), ("<think>", "a "), ("<tool_call>", " "), ("", "<tool_call>"), ("", "<s>")],
)
def test_work_is_linear(opening, piece):
    turn = family_model("qwen3").prepare(ask())

    def seconds(count):
        start = time.process_time()
        parse(turn, [opening, *[piece] * count, piece * count], ["<s>"])
        return time.process_time() - start

    assert seconds(16_000) < 24 * max(seconds(2_000), 0.005)


def test_json_grammar_bounds_whitespace_and_cannot_be_made_lenient():
    model, grammar = Model(None), json_grammar(OBJECT)
    assert model.accepts(grammar, '{\n  "a": [\n    1\n  ],\n  "é": {}\n}')
    for wrong in ("{" + " " * 30 + "}", '{"a":' + "\n" * 3 + "1}", "[]", "{} "):
        assert not model.accepts(grammar, wrong)
    with pytest.raises(AssertionError, match="uniqueItems"):
        model.matcher(json_grammar({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}))
