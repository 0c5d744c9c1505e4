"""A tool whose input is text under a grammar, in each family's way of writing a call."""

import json
import random
import re

import pytest

from fitserve.chat import ChatError, NamedTool, Tool, lark_for_regex
from tests.chat.families import FAMILIES, ask, written
from tests.chat.support import model_of, parse

PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
EDITS = r"""
start: begin change+ "done" LF?  // a comment with a "quote
begin: "edit "i path LF
?path: /(.+)/ -> file
change: ("+" | "-") /(.*)/ LF
      | "@" "1".."9" INT? LF
%import common.LF
%import common (INT)
"""
LISTS = r"""
start: value
value: "[" [value ("," value)*] "]" | "\"" /[^"]*/ "\"" | NUMBER
%import common.NUMBER
%import common.WS
%ignore WS
"""
CASES = {
    "edits": (
        EDITS,
        ['EDIT a b.py\n+say("é\\n")\t<b>\n-\n@12\ndone\n', "edit x\n+\ndone"],
        ["edit x\ndone", "edit x\n*\ndone"],
    ),
    "anything": (r"start: /[\s\S]+/", ['a "b"\n</p> \\ }', "1"], []),
    "regex": (
        lark_for_regex(r'^(?s:a.)/\d{2}[^"x]\\$'),
        ["a\n/12y\\", 'a"/00é\\'],
        ['a./12"\\', "a./12x\\", "a./1y\\"],
    ),
    "recursive": (LISTS, ['[1, ["a b", "c"], []]'], ["[1, [2]", "[1 2]"]),
}


def turn_for(model, lark, choice):
    return model.prepare(ask(tools=[Tool("edit", "", PARAMETERS, strict=True, lark=lark)], tool_choice=choice))


@pytest.mark.parametrize("family", FAMILIES.values(), ids=list(FAMILIES))
@pytest.mark.parametrize("control", [True, False], ids=["tokens", "text"])
def test_the_grammar_is_enforced_and_the_text_comes_back_whole(family, control):
    model = model_of(family.template, control)
    for lark, good, bad in CASES.values():
        turn = turn_for(model, lark, "auto" if control else NamedTool("edit"))
        for text in good:
            call = written(model, family, [("edit", {"input": text})])
            assert model.accepts(turn.grammar, call), call
            assert parse(turn, [call]).decoded_calls() == [("edit", {"input": text})]
        for text in bad:
            assert not model.accepts(turn.grammar, written(model, family, [("edit", {"input": text})])), text


def test_a_regex_between_quotes_matches_just_what_it_does_bare():
    rng, family = random.Random(0), FAMILIES["hermes"]
    model, letters = model_of(family.template), 'ab"\\\n\t/'
    atoms = ["a", '"', r"\\", r"\n", ".", "/", r"\s", r"\W", '[^"a]', r"[b\\\t]", r"[\x00-b]", "(?s:.)", "(a|\\n)"]
    before, _, after = written(model, family, [("edit", {"input": "TEXT"})]).partition('"TEXT"')
    for _ in range(40):
        pattern = "".join(rng.choice(atoms) + rng.choice(["", "", "*", "?", "{2}"]) for _ in range(rng.randint(1, 3)))
        grammar = turn_for(model, lark_for_regex(pattern), "required").grammar
        for text in {"".join(rng.choices(letters, k=rng.randrange(4))) for _ in range(12)}:
            expected = bool(re.fullmatch(pattern, text))
            assert model.accepts(grammar, before + json.dumps(text) + after) == expected, (pattern, text)


@pytest.mark.parametrize(
    "lark", ["", "start: missing", "start: /(?=a)a/", "start: <|im_end|>", 'start: %json {"a": 1}', 'start: "a" }']
)
def test_a_grammar_that_cannot_be_enforced_is_refused_by_its_tools_name(lark):
    with pytest.raises(ChatError, match="'edit' cannot be enforced"):
        turn_for(model_of(FAMILIES["hermes"].template), lark, "auto")


def test_llama_3_cannot_hold_a_tools_grammar_and_a_schema_open_together():
    tool = Tool("edit", "", PARAMETERS, strict=True, lark=LISTS)
    with pytest.raises(ChatError, match="Leave one out"):
        model_of(FAMILIES["llama3.1"].template).prepare(ask(tools=[tool], schema={"type": "object"}))
