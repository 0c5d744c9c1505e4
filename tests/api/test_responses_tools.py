"""The kinds of tool that Codex sends to /v1/responses."""

import json
import re

import openai
import pytest

from tests.api.asking import RESPONSES_TOOL
from tests.api.scripted import in_pieces

NAMESPACE = {"type": "namespace", "name": "sky", "description": "All about the sky.", "tools": [RESPONSES_TOOL]}
PATCH = {"type": "custom", "name": "patch", "description": "Edits a file."}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": {"type": "object"}}
HI = [{"role": "user", "content": "Hi"}]


def calling(stage, name, **arguments):
    stage.models.steps = in_pieces(f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>")


def ask(stage, tools, items=HI, **fields):
    return stage.client.responses.create(model="talker", input=items, tools=tools, **fields)


@pytest.mark.parametrize(
    ("syntax", "definition"), [("lark", 'start: "+" /[a-c]{2}/ "\\n"'), ("regex", r"\+[a-c]{2}\n")]
)
@pytest.mark.slow
def test_the_real_model_is_held_to_a_custom_tools_grammar(client, syntax, definition):
    tool = PATCH | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}
    fields = {"tools": [tool], "tool_choice": {"type": "custom", "name": "patch"}, "max_output_tokens": 100}
    (call,) = client.responses.create(model="any", input="Go.", temperature=0, **fields).output
    assert call.type == "custom_tool_call" and re.fullmatch(r"\+[a-c]{2}\n", call.input)


@pytest.mark.parametrize("written", ["sky.get_weather", "get_weather"])
def test_a_call_in_a_namespace_comes_back_apart_and_can_be_sent_again(stage, written):
    calling(stage, written, city="Oslo")
    (call,) = ask(stage, [NAMESPACE]).output
    assert (call.type, call.namespace, call.name) == ("function_call", "sky", "get_weather")
    ask(stage, [NAMESPACE], [*HI, call, {"type": "function_call_output", "call_id": call.call_id, "output": "Snow."}])
    assert "All about the sky." in stage.models.prompt_text
    assert '{"name": "sky.get_weather", "arguments": {"city": "Oslo"}}' in stage.models.prompt_text


def test_the_same_name_in_a_namespace_and_outside_it_are_two_tools(stage):
    for written, namespace in (("get_weather", None), ("sky.get_weather", "sky")):
        calling(stage, written, city="Oslo")
        assert ask(stage, [NAMESPACE, RESPONSES_TOOL]).output[0].namespace == namespace


def test_a_custom_call_is_plain_text_both_ways(stage):
    text = '+say("é")\n'
    calling(stage, "patch", input=text)
    *events, last = ask(stage, [PATCH], stream=True)
    (call,) = last.response.output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", text)
    assert "".join(event.delta for event in events if event.type == "response.custom_tool_call_input.delta") == text
    ask(stage, [PATCH], [*HI, call, {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done."}])
    assert json.dumps({"input": text}, ensure_ascii=False) in stage.models.prompt_text


def test_a_tool_that_a_search_found_can_be_called_and_changes_nothing_before(stage):
    calling(stage, "tool_search", query="weather")
    (search,) = ask(stage, [SEARCH]).output
    before = stage.models.prompt_text
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "weather"})
    calling(stage, "sky.get_weather", city="Oslo")
    found = {"type": "tool_search_output", "call_id": search.call_id, "execution": "client", "tools": [NAMESPACE]}
    assert ask(stage, [SEARCH], [*HI, search, found]).output[0].namespace == "sky"
    assert stage.models.prompt_text.startswith(before) and "The weather in a city." in stage.models.prompt_text


def test_a_providers_tool_is_left_out_with_one_log_line(stage, caplog):
    caplog.set_level("INFO")
    for _ in range(2):
        ask(stage, [{"type": "image_generation"}, RESPONSES_TOOL], text={"verbosity": "low"})
    assert "image_generation" not in stage.models.prompt_text and "get_weather" in stage.models.prompt_text
    assert caplog.text.count("left the tool image_generation out") == 1
    with pytest.raises(openai.BadRequestError, match="Name one function or custom tool"):
        ask(stage, [{"type": "image_generation"}], tool_choice={"type": "image_generation"})
