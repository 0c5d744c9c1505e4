"""Bad requests get a quick error in OpenAI's shape, and good ones from real clients pass."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fitserve.api import limits
from fitserve.api.errors import ApiError
from fitserve.api.http.body import decoded_size
from tests.api.asking import CHAT_TOOL, GENERATING_ROUTES, user

COMPLETIONS, CHAT, RESPONSES, MESSAGES = GENERATING_ROUTES
ALLOWED_TOOLS = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CHAT_TOOL]}}
HUGE_SCHEMA = {"type": "object", "description": "x" * limits.SCHEMA_BYTES}


def post(stage, path, **fields):
    return stage.http.post(path, content=json.dumps({"model": "talker", **GENERATING_ROUTES.get(path, {}), **fields}))


def error_of(response, status=400):
    assert response.status_code == status, response.text[:500]
    assert response.headers["x-request-id"]
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert len(response.text) < 1000
    return response.json()["error"]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (COMPLETIONS, {"temperature": -1}, "temperature"),
        (COMPLETIONS, {"top_p": "high"}, "top_p"),
        (COMPLETIONS, {"seed": 10**30}, "seed"),
        (COMPLETIONS, {"top_k": 2**40}, "top_k"),
        (COMPLETIONS, {"repeat_penalty": 0}, "repeat_penalty"),
        (COMPLETIONS, {"max_tokens": 0}, "max_tokens"),
        (COMPLETIONS, {"n": limits.CHOICES + 1}, "n"),
        (COMPLETIONS, {"n": limits.CHOICES, "prompt": ["a", "b"]}, "n"),
        (COMPLETIONS, {"stop": ["x"] * (limits.STOPS + 1)}, "stop"),
        (COMPLETIONS, {"stop": "x" * (limits.STOP_LENGTH + 1)}, "stop"),
        (COMPLETIONS, {"logit_bias": {"256": 1}}, "logit_bias"),
        (COMPLETIONS, {"logit_bias": {"-1": 1}}, "logit_bias"),
        (COMPLETIONS, {"logit_bias": {"the": 1}}, "logit_bias"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
        (COMPLETIONS, {"prompt": [1, 256]}, "prompt"),
        (COMPLETIONS, {"prompt": [-1]}, "prompt[0]"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"best_of": 3}, "best_of"),
        (COMPLETIONS, {"echo": True, "logprobs": 0, "suffix": "end"}, "echo"),
        (COMPLETIONS, {"model": "sizer"}, "model"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "x" * 10_000}]}, "messages[0].role"),
        (CHAT, {"messages": user([{"type": "input_video"}])}, "messages[0].content[0].type"),
        (CHAT, {"tools": [{"type": "custom", "custom": {"name": "x"}}]}, "tools[0].type"),
        (CHAT, {"tool_choice": "required"}, None),
        (CHAT, {"tool_choice": ALLOWED_TOOLS}, "tool_choice"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"ignore_eos": True, "response_format": {"type": "json_object"}}, "ignore_eos"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": HUGE_SCHEMA}}}, None),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"mirostat": 3}, "mirostat"),
        (RESPONSES, {"input": [{"type": "function_call"}]}, "input"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "input"),
        (RESPONSES, {"tools": [{"type": "funtion", "name": "f"}]}, "tools"),
        (RESPONSES, {"tools": [CHAT_TOOL]}, "tools"),
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"n": 2}, "n"),
        ("/v1/embeddings", {"input": "a"}, "model"),
        ("/v1/embeddings", {"model": "sizer", "input": ["a", ""]}, "input"),
        ("/v1/embeddings", {"model": "sizer", "input": ["a"] * (limits.EMBEDDING_INPUTS + 1)}, "input"),
        ("/v1/embeddings", {"model": "sizer", "input": "a", "dimensions": 3}, "dimensions"),
        ("/tokenize", {}, "content"),
        ("/detokenize", {}, "tokens"),
        ("/detokenize", {"tokens": [256]}, "tokens"),
    ],
)
def test_bad_field_is_named(stage, path, fields, param):
    assert error_of(post(stage, path, **fields))["param"] == param
    assert not stage.models.answers


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"prompt": "a"',
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        pytest.param(b'{"prompt": "a", "temperature": 1%b}' % (b"0" * 400), id="long-number"),
        pytest.param(b'{"prompt": "a", "x": 1%b}' % (b"0" * 5000), id="endless-number"),
        pytest.param(b'{"prompt": "a", "x": %b}' % (b"[" * 100_000 + b"]" * 100_000), id="deep"),
    ],
)
def test_broken_json(stage, body):
    assert error_of(stage.http.post(COMPLETIONS, content=body))["type"] == "invalid_request_error"


@pytest.mark.parametrize("arguments", ['{"a": "\\ud800"}', '{"a": NaN}', "[" * 50_000, "{"], ids=range(4))
def test_broken_arguments_in_a_history_are_no_server_error(stage, arguments):
    call = {"id": "1", "function": {"name": "get_weather", "arguments": arguments}}
    history = [*user("Hi"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "?"}]
    assert post(stage, CHAT, messages=history, tools=[CHAT_TOOL]).status_code in (200, 400)


@pytest.mark.parametrize(
    "make_body",
    [
        lambda: b" " * (limits.BODY_BYTES + 1),
        lambda: (b" " * limits.MIB for _ in range(65)),
        lambda: b"[%b0]" % (b"[]," * limits.JSON_CONTAINERS),
        lambda: b"[%b0]" % (b"0," * (limits.JSON_VALUES + 1)),
        lambda: b"[%b0]" % (b'"",' * limits.JSON_VALUES),
    ],
    ids=["declared", "chunked", "containers", "values", "strings"],
)
def test_oversized_body_is_413(stage, make_body):
    assert error_of(stage.http.post(COMPLETIONS, content=make_body()), 413)["code"] == "request_too_large"


def test_million_token_prompts_pass(stage):
    for prompt in ([7] * 2**20, '[{"a,' * 2**20):
        assert post(stage, COMPLETIONS, prompt=prompt).json()["usage"]["prompt_tokens"] == len(prompt)


@given(st.text('[]{}"\\,a'), st.sampled_from([limits.NESTING, limits.NESTING + 1]))
def test_nesting_is_measured_exactly_whatever_strings_hold(text, depth):
    value = {text: text}
    for _ in range(depth - 1):
        value = {"": text, f"k{text}": value}
    try:
        assert decoded_size(json.dumps(value).encode()) > 0
    except ApiError:
        assert depth > limits.NESTING
    else:
        assert depth == limits.NESTING


def test_neutral_harmless_and_unknown_fields_pass(stage):
    neutral = {"modalities": ["text"], "mirostat": 0, "typical_p": 1.0, "grammar": "", "functions": [], "audio": None}
    harmless = {"user": "u", "metadata": {"a": "b"}, "store": True, "service_tier": "auto", "prompt_cache_key": "k"}
    nulls = dict.fromkeys(("temperature", "n", "stop", "tools", "tool_choice", "stream", "max_tokens", "logit_bias"))
    for path in GENERATING_ROUTES:
        assert post(stage, path, **neutral, **harmless, **nulls, seed=-1, invented=[1]).status_code == 200


@pytest.mark.parametrize("name", ["nothing.js", "x" * 300, "%00", "main.js/x", "..%2Fpages.py"])
def test_only_the_status_pages_own_files_are_served(stage, name):
    assert stage.http.get("/status-page/main.js").headers["content-type"].startswith("text/javascript")
    error_of(stage.http.get(f"/status-page/{name}"), 404)


def test_unknown_route_method_and_model(stage):
    assert "/docs" in error_of(stage.http.get("/v1/nothing"), 404)["message"]
    error_of(stage.http.get(CHAT), 405)
    assert "talker" in error_of(post(stage, CHAT, model="../secret.gguf"), 404)["message"]
    assert error_of(stage.http.get("/v1/models/nothing"), 404)["code"] == "model_not_found"
