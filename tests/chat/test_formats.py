"""Each family's parser and grammar against what its real template writes."""

import random
from typing import Annotated, Literal

import msgspec
import numpy as np
import pytest

from fitserve.chat import CallArguments, ChatError, NamedTool, Tool
from tests.chat.families import ARGUMENTS, CLOCK, FAMILIES, THOUGHT, TRIP, ask, written
from tests.chat.support import END, model_of, parse, parse_every_way, prompt_of

CALL = ("plan_trip", ARGUMENTS)
SECOND_CALL = ("clock", {})
NO_REASONING = {"reasoning_effort": "none", "template_kwargs": {"thinking_mode": "disabled"}}
UNSUPPORTED = {
    "type": "object",
    "properties": {"a": {"type": "array", "items": {"type": "string"}, "uniqueItems": True}},
}


@pytest.fixture(params=FAMILIES.values(), ids=list(FAMILIES))
def family(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["tokens", "text"])
def model(request, family):
    return model_of(family.template, request.param)


def before_content(family, call):
    return family.before_text or "".join(call.rpartition("</think>")[:2])


def test_calls_round_trip_at_every_chunk_boundary(family):
    model = model_of(family.template)
    calls = [CALL, SECOND_CALL] if family.parallel else [CALL]
    answer = parse_every_way(model.prepare(ask()), written(model, family, calls))
    assert answer.decoded_calls() == calls
    assert answer.content == ""
    assert answer.reasoning == (THOUGHT if family.keeps_reasoning else "")


def test_calls_parse_when_markers_are_ordinary_text(family):
    model = model_of(family.template, False)
    answer = parse(model.prepare(ask()), written(model, family, [CALL]))
    assert (answer.decoded_calls(), answer.content) == ([CALL], "")


def test_a_long_string_streams_before_it_ends(family):
    model = model_of(family.template)
    text = written(model, family, [("plan_trip", {"city": "Llanfair-pwllgwyngyll"})])
    deltas = model.prepare(ask()).reply.parser().feed(text[: text.index("gwyngyll")])
    assert "".join(delta.text for delta in deltas if isinstance(delta, CallArguments)).endswith('"Llanfair-pwll')


def test_a_call_that_is_cut_short_keeps_its_text(family):
    model = model_of(family.template)
    text = written(model, family, [("plan_trip", {"city": "Paris", "days": 12})])
    turn = model.prepare(ask())
    for cut in range(len(text)):
        answer = parse(turn, [text[:cut]])
        for word in ("plan_trip", "Paris", "12"):
            assert word not in text[:cut] or word in repr(answer), text[:cut]


def test_damaged_calls_parse_alike_however_they_are_cut(family):
    model, rng = model_of(family.template), random.Random(1)
    turn, text = model.prepare(ask()), written(model, family, [CALL, SECOND_CALL][: 1 + family.parallel])
    for _ in range(40):
        start, other = rng.randrange(len(text)), rng.randrange(len(text))
        damaged = text[:start] + text[other : other + rng.randrange(12)] + text[start + rng.randrange(12) :]
        answer = parse(turn, [damaged], model.info.control_tokens)
        assert parse(turn, damaged, model.info.control_tokens) == answer, damaged
        assert not any(token in answer.content for token in model.info.control_tokens)
        assert ("Zürich" in repr(answer)) == ("Zürich" in damaged), damaged


def test_required_call_is_held_to_the_schema(model, family):
    grammar = model.prepare(ask(tool_choice="required")).grammar
    assert model.accepts(grammar, written(model, family, [CALL]))
    assert model.accepts(grammar, written(model, family, [SECOND_CALL]))
    assert not model.accepts(grammar, "It will be sunny.")
    for wrong in (
        ("other", ARGUMENTS),
        ("plan_trip", {"city": "Paris"}),
        ("plan_trip", {"city": "Paris", "days": 0}),
        ("plan_trip", {"city": "Paris", "days": "many"}),
        ("plan_trip", {"city": "Paris", "days": 1, "unit": "feet"}),
        ("plan_trip", {"city": "Paris", "days": 1, "stops": [{}]}),
        ("clock", {"zone": "UTC"}),
    ):
        assert not model.accepts(grammar, written(model, family, [wrong])), wrong


def test_named_call_allows_no_other_tool(model, family):
    grammar = model.prepare(ask(tool_choice=NamedTool("clock"))).grammar
    assert model.accepts(grammar, written(model, family, [SECOND_CALL]))
    assert not model.accepts(grammar, written(model, family, [CALL]))


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_parallel_calls_can_be_forbidden(model, family, choice):
    if not family.parallel:
        assert model.prepare(ask(parallel_tool_calls=False)).grammar is None
        return
    one, two = written(model, family, [CALL]), written(model, family, [CALL, SECOND_CALL])
    single = model.prepare(ask(tool_choice=choice, parallel_tool_calls=False)).grammar
    assert model.accepts(single, one)
    assert not model.accepts(single, two)
    assert model.accepts(single, before_content(family, one) + "No need.") == (choice == "auto")
    assert model.accepts(model.prepare(ask(tool_choice="required")).grammar, two)


def test_a_strict_tool_is_held_to_its_schema_though_text_is_allowed(model, family):
    grammar = model.prepare(ask(tools=[msgspec.structs.replace(TRIP, strict=True), CLOCK])).grammar
    call = written(model, family, [CALL])
    assert model.accepts(grammar, call)
    assert model.accepts(grammar, written(model, family, [SECOND_CALL]))
    assert model.accepts(grammar, before_content(family, call) + "No need.")
    assert not model.accepts(grammar, written(model, family, [("plan_trip", {"city": "Paris"})]))


def test_schemas_that_clients_generate_render_and_compile(family):
    properties = {
        "optional": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
        "either": {"type": ["string", "null"]},
        "level": {"type": "integer", "enum": [1, 2], "default": 1},
        "link": {"type": "string", "format": "uri"},
        "links": {"type": "array", "items": {"$ref": "#/properties/link"}},
        "anything": {},
    }
    model, tool = model_of(family.template), Tool("f", "", {"type": "object", "properties": properties})
    turn = model.prepare(ask(tools=[tool], tool_choice="required"))
    assert "either" in prompt_of(turn)
    assert model.accepts(turn.grammar, written(model, family, [("f", {"level": 2})]))


def test_tools_with_a_schema_allow_either(model, family):
    turn = model.prepare(ask(schema={"type": "object", "properties": {"name": {"const": "Ann"}}, "required": ["name"]}))
    call = written(model, family, [CALL])
    before = before_content(family, call)
    assert model.accepts(turn.grammar, call)
    assert model.accepts(turn.grammar, before + '{"name": "Ann"}')
    assert not model.accepts(turn.grammar, before + '{"name": "Bob"}')
    answer = parse(turn, before + '{"name": "Ann"}')
    assert (answer.content, answer.calls) == ('{"name": "Ann"}', [])


def test_an_unsupported_schema_is_an_error_only_where_it_would_be_promised(family):
    model, tools = model_of(family.template), [Tool("odd", "Odd", UNSUPPORTED)]
    model.matcher(model.prepare(ask(tools=tools, schema={"type": "object"})).grammar)
    model.matcher(model.prepare(ask(tools=tools, tool_choice="required")).grammar)
    with pytest.raises(ChatError, match=r"'odd'.*uniqueItems"):
        model.prepare(ask(tools=[Tool("odd", "Odd", UNSUPPORTED, strict=True)]))


def test_the_generic_format_cannot_repeat_calls_without_end():
    family = FAMILIES["generic"]
    model = model_of(family.template)
    grammar = model.prepare(ask(tool_choice="required")).grammar
    assert model.accepts(grammar, written(model, family, [SECOND_CALL] * 8))
    assert not model.accepts(grammar, written(model, family, [SECOND_CALL] * 9))


def test_strict_tagged_arguments_refuse_a_rule_about_the_whole_object():
    tools = [Tool("odd", "Odd", {"type": "object", "minProperties": 1}, strict=True)]
    with pytest.raises(ChatError, match="minProperties"):
        model_of("Qwen3-Coder").prepare(ask(tools=tools, tool_choice="required"))


def only(key, kind):
    return {"type": "object", "properties": {key: {"type": kind}}, "required": [key]}


@pytest.mark.parametrize("name", ["qwen3-coder", "glm4.7", "gemma4", "deepseek-v4", "kimi-k3", "seed"])
@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, ["12", "", None]),
        ({"type": ["integer", "boolean", "null"]}, [-12, False, None]),
        ({"anyOf": [{"enum": ["all", "all but one"]}, {"type": "number"}]}, ["all", "all but one", 1.5]),
        ({"anyOf": [only("a", "integer"), only("ab", "string")]}, [{"a": 1}, {"ab": "c"}]),
        ({"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}, ["a", ["a", "b"], []]),
        ({"type": "object"}, [{}, {"a": {"b": [1, "c", None]}}]),
        ({}, ["words", 1, [True]]),
    ],
)
def test_values_keep_their_type_in_formats_that_are_not_json(name, schema, values):
    model = model_of(FAMILIES[name].template)
    tool = Tool("f", "", {"type": "object", "properties": {"value": schema}})
    turn = model.prepare(ask(tools=[tool], tool_choice="required"))
    for value in values:
        text = written(model, FAMILIES[name], [("f", {"value": value})])
        assert parse(turn, text).decoded_calls() == [("f", {"value": value})]
        assert model.accepts(turn.grammar, text), text


Short = Annotated[str, msgspec.Meta(min_length=1, max_length=4)]


class Node(msgspec.Struct, forbid_unknown_fields=True):
    label: Short
    children: Annotated[list["Node"], msgspec.Meta(max_length=1)] = []


class Order(msgspec.Struct, forbid_unknown_fields=True):
    code: Annotated[str, msgspec.Meta(pattern="^[A-C]{2}[0-9]$")]
    count: Annotated[int, msgspec.Meta(ge=1, le=99)]
    note: Short | None
    size: Literal["s", "small", "10"]
    tree: Node
    pair: Annotated[list[bool], msgspec.Meta(min_length=2, max_length=3)] | None = None


@pytest.mark.parametrize(
    "name",
    [
        "qwen3-coder",
        "glm4.7",
        "gemma4",
        "deepseek-v4",
        "mistral-nemo",
        "llama3.1",
        "minimax-m3",
        "LFM2.5-VL",
        "command",
    ],
)
def test_whatever_the_grammar_allows_parses_to_valid_arguments(name):
    model, rng = model_of(FAMILIES[name].template if name in FAMILIES else name), random.Random(2)
    schema = msgspec.json.schema(Order)
    tool = Tool("order", "Order", {**schema["$defs"]["Order"], "$defs": schema["$defs"]})
    turn = model.prepare(ask(tools=[tool], tool_choice=NamedTool("order"), **NO_REASONING))
    for _ in range(15):
        matcher, text = model.matcher(turn.grammar), b""
        while (token := rng.choice(np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)))) != END:
            assert matcher.consume_token(token), matcher.get_error()
            text += model.tokens[token].removeprefix(b"\xff")
        [(called, arguments)] = parse(turn, [text.decode()]).calls
        assert called == "order"
        msgspec.json.decode(arguments, type=Order)
