"""/v1/messages through the official client."""

import base64
import itertools

import anthropic
import pytest

from fitserve.api.http import events
from fitserve.protocol.errors import ContextExceededError, QueueFullError, UnavailableError
from fitserve.protocol.tokens import Picture
from tests.api.asking import ALPHABET, CAPITAL, THOUGHT_AND_CALLS, WEATHER, user
from tests.api.scripted import FOREVER, in_pieces

HI = user("Hi")
TOOL = {"name": WEATHER["name"], "description": WEATHER["description"], "input_schema": WEATHER["parameters"]}
PNG = b"\x89PNG\r\n\x1a\n and so on"
IMAGE = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PNG).decode()},
}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}


def client_of(url, key="-"):
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, timeout=120, _strict_response_validation=True)


@pytest.fixture
def real(server):
    with client_of(server.url, server.client.api_key) as client:
        yield client.messages


@pytest.fixture
def ask(stage):
    with client_of(stage.url) as client:
        yield lambda messages=HI, how="create", **fields: getattr(client.messages, how)(
            **{"model": "talker", "max_tokens": 32000, "messages": messages} | fields
        )


def greedy(real, messages, **fields):
    return real.create(
        **{"model": "any", "max_tokens": 100, "messages": messages} | fields, extra_body={"temperature": 0}
    )


def after_a_call(*result, **fields):
    call = {"type": "tool_use", "id": "c1", "name": "get_weather", "input": {"city": "Oslo"}}
    answer = {"type": "tool_result", "tool_use_id": "c1", "content": list(result), **fields}
    return [*HI, {"role": "assistant", "content": [call]}, *user([answer])]


def test_text_and_its_count_and_reuse_across_billing_lines(real):
    def system(stamp):
        return [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {stamp};", "Be brief. " * 3)]

    first, second = (greedy(real, CAPITAL, system=system(stamp), max_tokens=10) for stamp in ("a01", "b02"))
    count = real.count_tokens(model="any", messages=CAPITAL, system=system("c03")).input_tokens
    assert "Paris" in first.content[0].text
    assert first.usage.input_tokens + first.usage.cache_read_input_tokens == count
    assert (second.usage.input_tokens, second.usage.cache_read_input_tokens) == (1, count - 1)


def test_a_last_assistant_turn_is_continued_up_to_a_stop_sequence(real):
    begun = {"role": "assistant", "content": (ALPHABET * 3)[:-40]}
    answer = greedy(real, [*HI, begun], stop_sequences=[" k"], max_tokens=32000)
    assert (answer.content[0].text, answer.stop_reason, answer.stop_sequence) == (" g h i j", "stop_sequence", " k")


@pytest.mark.parametrize(
    "choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "get_weather"}]
)
@pytest.mark.slow
def test_forced_call(real, choice):
    answer = greedy(real, user("What is the weather in Paris?"), tools=[TOOL], tool_choice=choice)
    (call,) = answer.content
    assert (answer.stop_reason, call.name) == ("tool_use", "get_weather")
    assert call.input in ({"city": "Paris"}, {"city": "Oslo"})


def test_overflow_has_the_words_that_agents_match_and_can_still_be_counted(real):
    count = real.count_tokens(model="any", messages=user(ALPHABET * 100)).input_tokens
    with pytest.raises(
        anthropic.BadRequestError, match=f"prompt is too long: {count} tokens > 2048 maximum"
    ) as refusal:
        greedy(real, user(ALPHABET * 100))
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_a_wrong_key_is_refused_in_anthropics_shape(server):
    with client_of(server.url, "wrong") as client, pytest.raises(anthropic.AuthenticationError) as refusal:
        greedy(client.messages, HI)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "authentication_error")


@pytest.mark.parametrize("steps", [in_pieces(THOUGHT_AND_CALLS), [in_pieces(THOUGHT_AND_CALLS)]], ids=["slow", "burst"])
def test_a_stream_comes_in_anthropics_order_and_adds_up_to_the_whole(stage, ask, steps):
    stage.models.steps = steps
    whole = ask(tools=[TOOL])
    assert [block.type for block in whole.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert [block.input for block in whole.content[2:]] == [{"city": "Paris"}, {"city": "Oslo"}]

    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    kinds = [kind for kind, _ in itertools.groupby(event.type for event in ask(tools=[TOOL], stream=True))]
    assert kinds == ["message_start", *block * 4, "message_delta", "message_stop"]
    with ask(how="stream", tools=[TOOL]) as stream:
        streamed = stream.get_final_message()
    random = {"id": True, "content": {"__all__": {"id", "parsed_output"}}}
    assert streamed.model_dump(exclude=random) == whole.model_dump(exclude=random)
    assert whole.stop_reason == "tool_use"


def test_an_answer_can_be_sent_back_with_its_results(stage, ask):
    stage.models.steps = in_pieces(THOUGHT_AND_CALLS)
    content = ask(tools=[TOOL]).content
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Snow."} for call in content[2:]]
    ask(
        [*HI, {"role": "assistant", "content": content}, *user([*results, {"type": "text", "text": "So?"}])],
        tools=[TOOL],
    )
    prompt = stage.models.prompt_text
    assert "<think>Two cities.</think>Let me look.<tool_call>" in prompt
    assert prompt.count("Snow.") == 2 and prompt.rindex("Snow.") < prompt.index("So?")


def test_a_call_that_is_cut_off_is_no_tool_use(stage, ask):
    stage.models.steps = in_pieces(THOUGHT_AND_CALLS)
    answer = ask(tools=[TOOL], max_tokens=len(stage.models.steps) - 8)
    assert (answer.stop_reason, answer.content[-1].input) == ("max_tokens", {})


def test_a_configured_limit_is_not_taken_for_a_full_context(stage, monkeypatch):
    monkeypatch.setitem(stage.models.info_of("talker").sampling, "max_tokens", 2)
    stage.models.steps = ["a", "b", "c"]
    answer = stage.http.post("/v1/messages", json={"model": "talker", "messages": HI}).json()
    assert (answer["stop_reason"], answer["usage"]["output_tokens"]) == ("max_tokens", 2)


def test_with_the_choice_none_no_tool_is_shown(stage, ask):
    ask(tools=[TOOL], tool_choice={"type": "none"})
    assert "get_weather" not in stage.models.prompt_text


def test_a_picture_in_a_result_is_seen_or_else_becomes_a_note(stage, ask):
    ask(after_a_call(IMAGE), model="org/seer")
    assert stage.models.answers[-1].prompt.media == [Picture(PNG)]
    ask(after_a_call({"type": "text", "text": "No such file."}, IMAGE, PDF, is_error=True))
    assert not stage.models.answers[-1].prompt.media
    assert all(words in stage.models.prompt_text for words in ("Error:", "No such file.", "image", "reads no PDFs"))


def test_a_deferred_tool_is_described_where_it_is_found_and_changes_nothing_before(stage, ask):
    search = {"name": "search", "input_schema": {"type": "object"}}
    tools = [
        search,
        TOOL | {"name": "later", "defer_loading": True},
        {"type": "web_search_20250305", "name": "web_search"},
    ]
    ask(tools=tools)
    before = stage.models.prompt_text
    ask(after_a_call({"type": "tool_reference", "tool_name": "later"}), tools=tools)
    assert "later" not in before and "web_search" not in before
    assert stage.models.prompt_text.startswith(before) and '"name":"later"' in stage.models.prompt_text


def test_a_system_turn_reads_the_same_as_blocks_and_as_text(stage, ask):
    prompts = []
    for content in ("Hurry.", [{"type": "text", "text": "Hurry.", "cache_control": {"type": "ephemeral"}}]):
        ask([*HI, {"role": "system", "content": content}], system="Be careful.")
        prompts.append(stage.models.prompt_text)
    assert prompts[0] == prompts[1] and prompts[0].index("careful") < prompts[0].index("Hi") < prompts[0].index("Hurry")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "messages"),
        ({"messages": user([PDF])}, "reads no PDFs"),
        ({"messages": user([{"type": "image", "source": {"type": "url", "url": "https://a.example/a.png"}}])}, "data:"),
        ({"messages": user([{"type": "tool_result"}])}, "lacks its fields"),
        ({"tools": [{"input_schema": {}}]}, "needs `name`"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "other"}}, "other"),
        ({"extra_body": {"mcp_servers": [{"url": "https://a.example"}]}}, "Connect to them yourself"),
    ],
)
def test_a_mistake_is_named(ask, fields, words):
    with pytest.raises(anthropic.BadRequestError, match=words) as refusal:
        ask(**fields)
    assert refusal.value.body["type"] == "error"


@pytest.mark.parametrize(
    ("error", "kind"), [(QueueFullError("Full."), "rate_limit_error"), (UnavailableError("Gone."), "overloaded_error")]
)
def test_a_busy_server_says_so_in_anthropics_words(stage, ask, error, kind):
    stage.models.before_lease = error
    with pytest.raises(anthropic.APIStatusError) as refusal:
        ask()
    assert refusal.value.body["error"] == {"type": kind, "message": str(error)}
    assert int(refusal.value.response.headers["retry-after"]) > 0


def test_overflow_in_mid_stream_has_the_same_words(stage, ask):
    stage.models.steps = ["a", ContextExceededError(100, 120, "")]
    with pytest.raises(anthropic.APIStatusError, match="prompt is too long: 120 tokens > 100 maximum"):
        list(ask(stream=True))


def test_a_long_prompt_is_filled_with_pings_after_the_start(stage, monkeypatch):
    monkeypatch.setattr(events, "KEEP_ALIVE_SECONDS", 0.01)
    stage.models.steps = [FOREVER]
    with stage.http.stream(
        "POST", "/v1/messages", json={"model": "talker", "messages": HI, "stream": True}
    ) as response:
        names = (line for line in response.iter_lines() if line.startswith("event:"))
        assert list(itertools.islice(names, 3)) == ["event: message_start", "event: ping", "event: ping"]
