"""/v1/responses through the official client."""

import itertools
import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.api.asking import RESPONSES_TOOL, THOUGHT_AND_CALLS
from tests.api.scripted import in_pieces

QUESTION = "What is the capital of France?"


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Oslo"]


def test_text(client):
    response = client.responses.create(model="any", input=QUESTION, temperature=0, max_output_tokens=10)
    assert "Paris" in response.output_text
    assert response.usage.total_tokens == response.usage.input_tokens + response.usage.output_tokens


@pytest.mark.slow
def test_parse_and_stream_helpers_get_the_schema(client):
    fields = {"model": "any", "input": QUESTION, "text_format": Capital, "temperature": 0}
    parsed = client.responses.parse(**fields).output_parsed
    with client.responses.stream(**fields) as stream:
        assert stream.get_final_response().output_parsed == parsed
    assert isinstance(parsed, Capital)


@pytest.mark.slow
def test_forced_call(client):
    response = client.responses.create(
        model="any",
        input="What is the weather in Paris?",
        tools=[RESPONSES_TOOL],
        tool_choice={"type": "function", "name": "get_weather"},
        parallel_tool_calls=False,
        temperature=0,
    )
    (call,) = response.output
    assert (response.status, call.type, call.name) == ("completed", "function_call", "get_weather")
    assert json.loads(call.arguments)["city"] in ("Paris", "Oslo")


def test_events_come_in_openais_order(stage):
    stage.models.steps = in_pieces(THOUGHT_AND_CALLS)
    events = list(stage.client.responses.create(model="talker", input="Hi", tools=[RESPONSES_TOOL], stream=True))

    def item(*inside):
        return ["output_item.added", *inside, "output_item.done"]

    def text(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    order = ["created", "in_progress", *text("reasoning_text"), *text("output_text"), *call, *call, "completed"]
    assert [kind for kind, _ in itertools.groupby(event.type.removeprefix("response.") for event in events)] == order
    assert [event.sequence_number for event in events] == list(range(len(events)))

    output = events[-1].response.output
    assert output == [event.item for event in events if event.type == "response.output_item.done"]
    for index, said in enumerate(output):
        deltas = [event.delta for event in events if event.type.endswith(".delta") and event.output_index == index]
        assert "".join(deltas) == (said.arguments if said.type == "function_call" else said.content[0].text)


def test_output_can_be_sent_back_as_one_turn(stage):
    stage.models.steps = in_pieces(THOUGHT_AND_CALLS)
    question = [{"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]}]
    fields = {"model": "talker", "tools": [RESPONSES_TOOL], "instructions": "Be brief."}
    output = stage.client.responses.create(input=question, **fields).output
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Snow."} for call in output[2:]]
    stage.client.responses.create(input=[*question, *output, *results], **fields)
    prompt = stage.models.prompt_text
    assert prompt.count("<|im_start|>assistant") == prompt.count("Snow.") == 2
    assert "<think>Two cities.</think>Let me look.<tool_call>" in prompt
    assert "Be brief." in prompt


def test_token_limit_makes_it_incomplete(stage):
    stage.models.steps = ["a", "b", "c"]
    *_, last = stage.client.responses.create(model="talker", input="Hi", max_output_tokens=2, stream=True)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert (last.response.output_text, last.response.output[0].status) == ("ab", "incomplete")


def test_empty_answer_is_an_empty_message(stage):
    stage.models.steps = []
    (message,) = stage.client.responses.create(model="talker", input="Hi").output
    assert (message.status, message.content[0].text) == ("completed", "")


def test_logprobs(stage):
    stage.models.steps = ["a", "b"]
    response = stage.client.responses.create(model="talker", input="Hi", include=["message.output_text.logprobs"])
    assert [(token.token, token.logprob) for token in response.output[0].content[0].logprobs] == [
        ("a", -0.5),
        ("b", -0.5),
    ]


def test_stored_state_is_refused_with_advice(stage):
    with pytest.raises(openai.BadRequestError, match="whole conversation"):
        stage.client.responses.create(model="talker", input="Hi", previous_response_id="resp_1")
