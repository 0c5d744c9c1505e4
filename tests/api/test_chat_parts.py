"""Reasoning, tool calls and images in chat completions, with models that say what they are told to."""

import base64
import json

import openai
import pytest

from fitserve.protocol.sampling import Sampling
from fitserve.protocol.tokens import Picture
from tests.api.asking import CHAT_TOOL, THOUGHT_AND_CALLS, WEATHER, user
from tests.api.scripted import in_pieces

HI = user("Hi")


def ask(stage, messages=HI, model="talker", **fields):
    return stage.client.chat.completions.create(model=model, messages=messages, **fields)


def picture(url):
    return {"type": "image_url", "image_url": {"url": url}}


def test_reasoning_and_calls_come_apart_from_the_answer(stage):
    stage.models.steps = in_pieces(THOUGHT_AND_CALLS)
    answer = ask(stage, tools=[CHAT_TOOL])
    message = answer.choices[0].message
    assert (message.reasoning_content, message.content) == ("Two cities.", "Let me look.")
    assert [json.loads(call.function.arguments)["city"] for call in message.tool_calls] == ["Paris", "Oslo"]
    assert answer.choices[0].finish_reason == "tool_calls"
    assert 0 < answer.usage.completion_tokens_details.reasoning_tokens < answer.usage.completion_tokens / 2


@pytest.mark.parametrize("steps", [in_pieces(THOUGHT_AND_CALLS), [in_pieces(THOUGHT_AND_CALLS)]], ids=["slow", "burst"])
def test_streamed_calls_keep_their_index_and_are_named_once(stage, steps):
    stage.models.steps = steps
    choices = [chunk.choices[0] for chunk in ask(stage, tools=[CHAT_TOOL], stream=True)]
    assert "".join(getattr(choice.delta, "reasoning_content", "") for choice in choices) == "Two cities."
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["tool_calls"]
    calls = [call for choice in choices for call in choice.delta.tool_calls or ()]
    for index, city in enumerate(["Paris", "Oslo"]):
        first, *rest = [call for call in calls if call.index == index]
        assert first.id and first.function.name == "get_weather"
        assert not any(call.id or call.function.name for call in rest)
        assert json.loads("".join(call.function.arguments for call in rest)) == {"city": city}


def test_call_cut_off_by_the_limit_finishes_with_length(stage):
    stage.models.steps = in_pieces(THOUGHT_AND_CALLS)
    answer = ask(stage, tools=[CHAT_TOOL], max_tokens=len(stage.models.steps) - 8)
    assert answer.choices[0].finish_reason == "length"


def test_history_reaches_the_template_with_arguments_as_an_object(stage):
    call = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": '{"city":"Oslo"}'}}
    history = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        *HI,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Snow."},
    ]
    ask(stage, history, tools=[CHAT_TOOL])
    assert all(part in stage.models.prompt_text for part in ("Be brief.", '"arguments": {"city": "Oslo"}', "Snow."))


def test_effort_and_template_variables_reach_the_template(stage):
    ask(stage, reasoning_effort="high", extra_body={"chat_template_kwargs": {"mood": "calm"}})
    assert "[effort high][mood calm]" in stage.models.prompt_text


def test_allowed_tools_hide_the_others(stage):
    other = {"type": "function", "function": WEATHER | {"name": "get_tides"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [other]}}
    ask(stage, tools=[CHAT_TOOL, other], tool_choice=allowed)
    assert "get_tides" in stage.models.answers[0].sampling.grammar
    assert "get_weather" not in stage.models.prompt_text


def test_sampling_comes_from_the_request_then_the_model_then_the_defaults(stage):
    ask(stage, temperature=0, seed=5, n=2, extra_body={"repetition_penalty": 1.1})
    expected = {"temperature": 0, "top_k": 7, "repeat_penalty": 1.1}
    assert [answer.sampling for answer in stage.models.answers] == [Sampling(seed=seed, **expected) for seed in (5, 6)]


def test_stream_helper_collects_logprobs_of_held_back_tokens(stage):
    stage.models.steps = ["a", "ST", "b"]
    with stage.client.chat.completions.stream(model="talker", messages=HI, logprobs=True, stop="STOP") as stream:
        choice = stream.get_final_completion().choices[0]
    assert choice.message.content == "".join(token.token for token in choice.logprobs.content) == "aSTb"


def test_image_bytes_reach_a_model_with_a_projector_and_no_other(stage):
    messages = user([picture("data:image/png;base64," + base64.b64encode(b"\x89PNG").decode())])
    ask(stage, messages, model="org/seer")
    assert stage.models.answers[0].prompt.media == [Picture(b"\x89PNG")]
    with pytest.raises(openai.BadRequestError, match="no projector"):
        ask(stage, messages)


@pytest.mark.parametrize(
    ("urls", "reason"),
    [
        (["file:///no/such/picture.png"], "fetches no URLs"),
        (["data:image/png,plain"], "fetches no URLs"),
        (["data:image/png;base64,é!"], "not valid base64"),
        (["data:image/png;base64,AAAA"] * 65, "65 images"),
        (["data:image/png;base64," + "AAAA" * 7_000_000], "20 MiB"),
    ],
    ids=["file", "not-base64", "broken", "many", "large"],
)
def test_bad_images_are_refused(stage, urls, reason):
    with pytest.raises(openai.BadRequestError, match=reason):
        ask(stage, user(list(map(picture, urls))), model="org/seer")


def test_image_url_is_not_fetched(stage):
    with pytest.raises(openai.BadRequestError, match="fetches no URLs"):
        ask(stage, user([picture(f"{stage.url}/health")]), model="org/seer")


def prompt_of(stage, messages):
    stage.http.post("/v1/chat/completions", json={"model": "org/seer", "messages": messages}).raise_for_status()
    return stage.models.answers[-1].prompt


@pytest.mark.parametrize(
    "thought",
    [
        {"type": "thinking", "thinking": "Hmm.", "signature": "x"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hmm."}], "closed": True},
        {"type": "think", "think": "Hmm."},
        {"type": "reasoning", "text": "Hmm."},
        {"type": "reasoning", "id": "rs_1", "content": [], "summary": [{"type": "summary_text", "text": "Hmm."}]},
        {"type": "reasoning_content", "reasoning_content": {"text": "Hmm."}},
    ],
)
def test_a_history_in_another_apis_parts_makes_the_same_prompt(stage, thought):
    call = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": '{"city":"Oslo"}'}}
    usual = [
        *user(
            [{"type": "text", "text": text} for text in ("Hi", "a.txt\nNotes", "there")]
            + [picture("data:;base64,AAAA")]
        ),
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hmm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Snow."},
    ]
    file = {"type": "file", "file": {"filename": "a.txt", "file_data": "data:text/plain;base64,Tm90ZXM="}}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    use = {"type": "tool_use", "id": "1", "name": "get_weather", "input": {"city": "Oslo"}}
    redacted = {"type": "redacted_thinking", "data": "x"}
    foreign = [
        *user([{"type": "input_text", "text": "Hi"}, file, "there", image]),
        {"role": "assistant", "content": [redacted, thought, {"type": "output_text", "text": "Wait."}, use]},
        *user([{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "Snow."}]}]),
    ]
    assert prompt_of(stage, foreign) == prompt_of(stage, usual)


def test_a_file_that_is_not_text_is_refused_but_is_only_a_note_in_a_result(stage):
    pdf = {"filename": "a.pdf", "file_data": base64.b64encode(b"%PDF-1.4").decode()}
    with pytest.raises(openai.BadRequestError, match="only text files"):
        ask(stage, user([{"type": "file", "file": pdf}]))
    result = {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_file", **pdf}]}
    stage.client.responses.create(model="talker", input=[*HI, result])
    assert "left out" in stage.models.prompt_text
