"""Ollama's API, through its own client where that can say what is meant."""

import json
import math
from datetime import UTC, datetime, timedelta

import ollama
import pytest

from fitserve.api.dialects.ollama.keep_alive import parse_keep_alive
from fitserve.api.http import events
from fitserve.protocol.errors import UnavailableError
from fitserve.protocol.tokens import Picture
from tests.api.asking import CAPITAL, CHAT_TOOL, THOUGHT_AND_CALLS, unread_request, user
from tests.api.scripted import FOREVER, in_pieces

CHAT, GENERATE = "/api/chat", "/api/generate"
ASKING = {CHAT: {"model": "talker", "messages": user("Hi")}, GENERATE: {"model": "talker", "prompt": "Hi"}}
both_routes = pytest.mark.parametrize("path", ASKING)


@pytest.fixture
def scripted(stage):
    with ollama.Client(stage.url, trust_env=False) as client:
        yield client


@pytest.fixture
def real(server):
    with ollama.Client(server.url, headers=dict(server.http.headers), trust_env=False) as client:
        yield client


def post(stage, path, **fields):
    return stage.http.post(path, json=ASKING[path] | fields)


def lines(response):
    return [json.loads(line) for line in response.text.splitlines()]


# With the real model


def test_a_stream_and_a_whole_answer_agree(real):
    options = {"temperature": 0, "num_predict": 12}
    whole = real.chat("smollm2-135m:latest", CAPITAL, options=options)
    *parts, last = real.generate("smollm2-135m", CAPITAL[0]["content"], options=options, stream=True)
    assert "Paris" in whole.message.content == "".join(part.response for part in parts)
    assert not any(part.done for part in parts) and last.done
    assert (last.prompt_eval_count, last.eval_count) == (whole.prompt_eval_count, whole.eval_count)
    assert len(last.context) == last.prompt_eval_count + last.eval_count


def test_going_on_from_a_context_is_the_next_turn_of_a_chat(real):
    options = {"temperature": 0, "num_predict": 12}
    first = real.generate("any", "My name is Zoe. Say OK.", options=options)
    second = real.generate("any", "What is my name?", context=first.context, options=options)
    history = [*user("My name is Zoe. Say OK."), {"role": "assistant", "content": first.response}]
    chat = real.chat("any", [*history, *user("What is my name?")], options=options)
    assert (second.response, second.prompt_eval_count) == (chat.message.content, chat.prompt_eval_count)


def test_what_copilot_asks(server, real):
    version = server.http.get("/api/version").json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)
    (listed,) = real.list().models
    assert (listed.model, listed.details.family, listed.details.parameter_size) == (
        "smollm2-135m:latest",
        "llama",
        "134.52M",
    )
    shown = real.show(listed.model)
    assert shown.capabilities == ["completion", "tools"] and "im_start" in shown.template
    assert (shown.modelinfo["general.architecture"], shown.modelinfo["general.basename"]) == ("llama", "smollm2-135m")
    assert shown.modelinfo["llama.context_length"] == server.client.models.list().data[0].max_model_len == 2048


def test_a_prompt_is_served_whole_past_num_ctx_and_refused_past_the_context(real):
    assert real.generate("any", "a " * 100, options={"num_ctx": 16, "num_predict": 1}).prompt_eval_count > 100
    with pytest.raises(ollama.ResponseError, match="maximum context length is 2048"):
        real.generate("any", "a " * 3000, options={"num_ctx": 8192})


def test_a_client_with_an_api_key_cannot_unload_a_model_that_stays_loaded(real):
    assert real.generate("any", keep_alive=0).done_reason == "load"
    (loaded,) = real.ps().models
    assert loaded.expires_at > datetime.now(UTC) + timedelta(days=365)
    assert (loaded.context_length, loaded.size_vram) == (2048, 0) and loaded.size > 90e6


def test_a_format_is_enforced(real):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    schema["additionalProperties"] = False
    assert json.loads(real.chat("any", CAPITAL, format=schema).message.content) == {"city": "Paris"}
    assert json.loads(real.generate("any", "Answer:", raw=True, format=schema).response) == {"city": "Paris"}


# With scripted models


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_text_and_whole_calls_come_apart(stage, scripted, stream):
    stage.models.steps = in_pieces(THOUGHT_AND_CALLS)
    answer = scripted.chat("talker", user("Hi"), tools=[CHAT_TOOL], think=True, stream=stream)
    messages = [part.message for part in (answer if stream else [answer])]
    assert "".join(message.thinking or "" for message in messages) == "Two cities."
    assert "".join(message.content for message in messages) == "Let me look."
    calls = [call.function for message in messages for call in message.tool_calls or ()]
    assert [(call.name, call.arguments["city"]) for call in calls] == [
        ("get_weather", "Paris"),
        ("get_weather", "Oslo"),
    ]


def test_a_call_that_was_cut_off_is_not_sent(stage, scripted):
    stage.models.steps = [THOUGHT_AND_CALLS[:-20], "more"]
    answer = scripted.chat("talker", user("Hi"), tools=[CHAT_TOOL], options={"num_predict": 1})
    assert [call.function.arguments for call in answer.message.tool_calls] == [{"city": "Paris"}]
    assert answer.done_reason == "length"


def test_what_home_assistant_sends(stage, scripted):
    def get_weather(city: str, days: int | None = None):
        """The weather in a city."""

    call = {"function": {"name": "get_weather", "arguments": {"city": "Paris"}}}
    history = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Where is this?", "images": [b"a picture"]},
        {"role": "assistant", "thinking": "Hmm.", "tool_calls": [call]},
        {"role": "tool", "content": '{"degrees": 23}'},
    ]
    fields = {"tools": [get_weather], "think": False, "keep_alive": "-1s", "options": {"num_ctx": 8192.0}}
    *_, last = scripted.chat("org/seer", history, stream=True, **fields)
    assert last.done_reason == "stop" and stage.models.actions == [("keep", "org/seer", math.inf)]
    assert stage.models.answers[0].prompt.media == [Picture(b"a picture")]
    for shown in ("Be brief.", "<think>Hmm.", '"arguments": {"city": "Paris"}', '{"degrees": 23}'):
        assert shown in stage.models.prompt_text


def test_results_without_ids_find_their_calls(stage):
    stage.models.use_template(
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>\n"
        '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
        "({{ c.id }}){% endfor %}{% if m.role == 'tool' %}={{ m.name }}/{{ m.tool_call_id }};{% endif %}{% endfor %}"
    )
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("one", "two", "three")]
    results = [{"role": "tool", "content": "C", "tool_name": "three"}, *({"role": "Tool", "content": c} for c in "AB")]
    post(stage, CHAT, messages=[*user("Hi"), {"role": "assistant", "tool_calls": calls}, *results])
    assert stage.models.prompt_text.endswith("(call_1_2)C=three/call_1_2;A=one/call_1_0;B=two/call_1_1;")


@both_routes
def test_options_reach_the_worker(stage, path):
    options = {"top_k": 3.0, "temperature": 0, "seed": 7, "num_predict": 5, "min_p": None, "stop": ["ll"]}
    (*_, last) = lines(post(stage, path, options=options | {"num_gpu": 0, "invented": 1}, think="low"))
    (answer,) = stage.models.answers
    assert (answer.sampling.top_k, answer.sampling.temperature, answer.sampling.seed, answer.max_tokens) == (3, 0, 7, 5)
    assert "[effort low]" in stage.models.prompt_text and last["done_reason"] == "stop"
    for endless in (-1, -2):
        post(stage, path, options={"num_predict": endless})
        assert stage.models.answers[-1].max_tokens is None


@pytest.mark.parametrize("fields", [{"raw": True}, {"template": "{{ .Prompt }}"}])
def test_a_raw_prompt_has_no_template_and_no_context(stage, fields):
    answer = post(stage, GENERATE, stream=False, logprobs=True, **fields).json()
    assert (stage.models.prompt_text, answer["response"], "context" in answer) == ("Hi", "Hello", False)
    assert [(token["token"], token["logprob"]) for token in answer["logprobs"]] == [("Hello", -0.5)]


@pytest.mark.parametrize(
    ("path", "fields", "status", "words"),
    [
        (CHAT, {"options": {"top_p": 7}}, 400, "`options.top_p`"),
        (CHAT, {"options": {"stop": 7}}, 400, "`options.stop`"),
        (CHAT, {"keep_alive": "soon"}, 400, "10m"),
        (CHAT, {"format": "yaml"}, 400, "`format`"),
        (CHAT, {"model": "nobody"}, 404, "talker"),
        (CHAT, {"messages": [{"role": "user", "images": ["?"]}]}, 400, "base64"),
        (GENERATE, {"template": "{{ .System }}"}, 400, "`raw`"),
        (GENERATE, {"raw": True, "system": "Be brief."}, 400, "`system`"),
        (GENERATE, {"context": [999]}, 400, "`context`"),
        (GENERATE, {"suffix": "end"}, 400, "fill-in-the-middle"),
        (GENERATE, {"tools": [CHAT_TOOL]}, 400, "`tools`"),
    ],
)
def test_a_refusal_is_one_text_that_names_the_fix(stage, path, fields, status, words):
    refusal = post(stage, path, **fields)
    assert (refusal.status_code, words in refusal.json()["error"]) == (status, True)


@pytest.mark.parametrize(("path", "status"), [("/api/nothing", 404), ("/api", 404), (CHAT, 405)])
def test_an_unknown_path_or_method_gets_the_error_shape_of_its_dialect(stage, path, status):
    refusal = stage.http.get(path)
    assert (refusal.status_code, "/docs." in refusal.json()["error"]) == (status, True)
    assert stage.http.get(path.replace("/api", "/v1/messages")).json()["type"] == "error"
    assert stage.http.get(path.replace("/api", "/apiary")).json()["error"]["code"] == "invalid_request"


@both_routes
def test_a_stream_is_json_lines_through_silence_and_failure(stage, path, monkeypatch):
    stage.models.steps = ["a", UnavailableError("Gone.")]
    response = post(stage, path)
    first, last = lines(response)
    assert (response.headers["content-type"], first["done"], last) == (
        "application/x-ndjson",
        False,
        {"error": "Gone."},
    )

    monkeypatch.setattr(events, "KEEP_ALIVE_SECONDS", 0.01)
    stage.models.steps = [FOREVER]
    with stage.http.stream("POST", path, json=ASKING[path]) as response:
        silence = json.loads(next(response.iter_lines()))
    assert (silence["done"], silence.get("response", silence.get("message", {}).get("content"))) == (False, "")


@both_routes
def test_leaving_closes_the_answer(stage, path):
    stage.models.steps = ["a", FOREVER]
    with unread_request(stage.url, path, ASKING[path]):
        assert stage.models.started.wait(10)
    assert stage.models.answers[0].closed.wait(10)


def test_an_empty_request_loads_or_unloads(stage, scripted):
    assert scripted.chat("talker").done_reason == "load" and stage.models.lease_ended.is_set()
    assert scripted.generate("chatty", keep_alive="0s").done_reason == "unload"
    assert (stage.models.actions, stage.models.answers) == ([("keep", "talker", 0), ("unload", "talker")], [])


@pytest.mark.parametrize(
    ("sent", "seconds"),
    [(300, 300), ("300", 300), ("1h30m", 5400), ("1.5m", 90), ("500ms", 0.5), ("0", 0), (-1, math.inf), ("", None)],
)
def test_durations(sent, seconds):
    assert parse_keep_alive(sent) == seconds


def test_embeddings(scripted):
    batch = scripted.embed("sizer", ["a", "bcd"])
    assert (batch.embeddings, batch.prompt_eval_count) == ([[1, 0.5], [3, 0.5]], 4)
    assert scripted.embeddings("sizer", "ab").embedding == [2, 0.5]
    assert scripted.embed("sizer", "").embeddings == []


def test_listing_and_showing_load_nothing(stage, scripted):
    assert {model.model for model in scripted.list().models} >= {"talker:latest", "org/seer:latest", "chatty:latest"}
    assert scripted.show("chatty").modelinfo["general.basename"] == "talker"
    assert not stage.models.lease_asked.is_set() and stage.http.head("/").status_code == 200


def test_what_would_change_files_is_refused_with_the_command_to_use(scripted):
    actions = {
        "fitserve pull": lambda: scripted.pull("a"),
        "fitserve rm": lambda: scripted.delete("a"),
        "system": lambda: scripted.create("a", from_="b"),
        "aliases": lambda: scripted.copy("a", "b"),
    }
    for advice, action in actions.items():
        with pytest.raises(ollama.ResponseError, match=advice) as refusal:
            action()
        assert refusal.value.status_code == 403
