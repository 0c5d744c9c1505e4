"""Schemas as pydantic, zod and MCP servers write them."""

import json
import random

import pytest

from fitserve.chat import ChatError, Conversation, NamedTool, Tool
from fitserve.chat.schema.grammar import json_grammar
from fitserve.chat.schema.normalize import normalize
from fitserve.chat.schema.supported import supported_subset
from tests.chat.families import FAMILIES, QUESTION, ask, written
from tests.chat.support import Model, chat_templates, model_of, parse, prompt_of

LOOKAHEAD = {"type": "string", "pattern": r"^(?!\.)[a-z.]+$", "maxLength": 5}
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


def an_object(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


# Each with a value that it takes, and one that must still be ruled out.
ODD = {
    "lookahead": (LOOKAHEAD, "a.b", "too long"),
    "backreference": ({"type": "string", "pattern": r"(a)\1"}, "aa", 1),
    "format": ({"type": "string", "format": "file-path", "minLength": 2}, "/x", "x"),
    "property names": (
        {"type": "object", "propertyNames": LOOKAHEAD, "additionalProperties": WHOLE},
        {"a": 1},
        {"a": ""},
    ),
    "conditional": (an_object(["a"], a=WHOLE) | {"if": {"required": ["a"]}, "then": {"required": ["a"]}}, {"a": 1}, {}),
    "overlapping oneOf": ({"oneOf": [WHOLE, {"type": "number"}]}, 1.5, "1"),
    "unique": ({"type": "array", "items": WHOLE, "uniqueItems": True}, [1, 2], ["a"]),
    "not": ({"type": "integer", "not": {"const": 0}}, 1, "a"),
    "empty list": ({"type": "object", "properties": [], "additionalProperties": []}, {}, []),
    "old tuple": ({"type": "array", "items": [WHOLE, TEXT]}, [1, "a"], ["a", 1]),
    "old bound": ({"type": "int", "minimum": 1, "exclusiveMinimum": True}, 2, 1),
    "nullable": ({"type": "string", "nullable": True}, None, 1),
    "lost reference": ({"type": "integer", "$ref": "#/$defs/Gone"}, 1, "a"),
    "nested": (
        an_object(["a"], a={"type": "array", "items": {"anyOf": [LOOKAHEAD, WHOLE]}}),
        {"a": ["b", 1]},
        {"a": [[]]},
    ),
}


@pytest.mark.parametrize("name", ODD)
def test_what_can_be_enforced_still_is(name):
    (schema, good, bad), model = ODD[name], Model(None)
    grammar = model.prepare(Conversation([QUESTION], schema=an_object(["x"], x=schema))).grammar
    assert [model.accepts(grammar, json.dumps({"x": case})) for case in (good, bad)] == [True, False]


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma4", "gpt-oss", "deepseek-v4", "glm4.7", "generic"])
def test_odd_tools_can_be_called_and_fail_no_request(name):
    family = FAMILIES[name]
    model, names = model_of(family.template), {case: f"t{index}" for index, case in enumerate(ODD)}
    tools = [Tool(names[case], "", an_object(["x"], x=schema)) for case, (schema, _, _) in ODD.items()]
    tools += [Tool("unmatchable", "", an_object(["x"], x={"type": "integer", "minimum": 2, "maximum": 1}, y=False))]
    tools += [Tool("either", "", an_object(h=WHOLE, m=WHOLE) | {"anyOf": [{"required": ["h"]}, {"required": ["m"]}]})]
    tools += [Tool("union", "", {"anyOf": [an_object(["a"], a=WHOLE), an_object(["b"], b=TEXT)]})]
    turn = model.prepare(ask(tools=tools, tool_choice="required"))
    calls = [(names[case], {"x": ODD[case][1]}) for case in ("unique", "not", "conditional")]
    for call in (*calls, ("either", {"m": 1}), ("union", {"b": "7"})):
        text = written(model, family, [call])
        assert model.accepts(turn.grammar, text) and parse(turn, [text]).decoded_calls() == [call]
    assert {"pattern", "uniqueItems"} <= turn.relaxed
    assert not model.accepts(turn.grammar, written(model, family, [("either", {})]))


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
@pytest.mark.parametrize("choice", ["auto", NamedTool("mail")])
def test_a_strict_refusal_names_the_tool_and_the_property(name, choice):
    schema = an_object(to={"type": "array", "items": an_object(address=LOOKAHEAD)})
    with pytest.raises(ChatError, match=r"tool 'mail'.*`pattern` of the property 'to\.address'"):
        model_of(FAMILIES[name].template).prepare(
            ask(tools=[Tool("mail", "", schema, strict=True)], tool_choice=choice)
        )


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_of_keywords_has_a_subset_that_compiles(seed):
    rng = random.Random(seed)
    values = [None, [], {}, True, 0, "x", "#", ["a"], *(schema for schema, _, _ in ODD.values())]
    keywords = [
        "type",
        "items",
        "anyOf",
        "allOf",
        "properties",
        "required",
        "$ref",
        "enum",
        "$defs",
        "pattern",
        "oneOf",
    ]

    def schema(depth):
        nested = [schema(depth - 1), [schema(depth - 1)], {"a": schema(depth - 1)}] if depth else []
        return {keyword: rng.choice(values + nested * 6) for keyword in rng.sample(keywords, 3)}

    Model(None).matcher(json_grammar(supported_subset(normalize(odd := schema(2)))[0]))
    for family in ("qwen3.5", "gemma4", "gpt-oss"):
        model = model_of(FAMILIES[family].template)
        model.matcher(model.prepare(ask(tools=[Tool("odd", "", odd)], tool_choice="required")).grammar)


BOOKING = Tool(
    "book",
    "Books a room",
    an_object(
        ["guest"],
        guest={"$ref": "#/$defs/Guest"},
        others={"type": "array", "items": {"$ref": "#/$defs/Guest"}},
        board={"anyOf": [{"type": "string", "enum": ["halfboard", "fullboard"]}, {"type": "null"}], "default": None},
        view={"type": ["string", "null"], "enum": ["seaview", None]},
        type={"type": "string", "enum": ["penthouse"], "description": "which-kind"},
        payment={"oneOf": [an_object(cardnumber=TEXT), an_object(vouchercode=TEXT)]},
        floors={"enum": [4711, 4712]},
        version={"const": "secondedition"},
        anything=True,
    )
    | {
        "$defs": {
            "Guest": an_object(surname=TEXT | {"description": "as-in-passport"}, friend={"$ref": "#/$defs/Guest"})
        }
    },
)
SHOWN = "surname as-in-passport friend halfboard seaview penthouse which-kind cardnumber vouchercode 4712 secondedition"


@pytest.mark.parametrize("name", chat_templates())
def test_the_model_sees_every_parameter(name):
    prompt = prompt_of(model_of(name).prepare(Conversation([QUESTION], [BOOKING])))
    assert [word for word in (*SHOWN.split(), "anything") if word not in prompt] == []


def test_an_ordinary_tool_is_left_as_the_template_writes_it():
    tool = Tool("t", "", an_object(city=TEXT | {"description": "Where"}, unit={"type": "string", "enum": ["km"]}))
    for name in ("gemma4", "gpt-oss", "qwen3-coder"):
        assert "JSON Schema" not in prompt_of(model_of(FAMILIES[name].template).prepare(ask(tools=[tool])))
