"""What happens to an answer when clients leave, wait or crowd, and when the model fails."""

import contextlib
import itertools

import openai
import pytest

from fitserve.api.http import events, request
from fitserve.protocol.errors import ContextExceededError, QueueFullError, UnavailableError
from tests.api.asking import ALPHABET, CAPITAL, GENERATING_ROUTES, data_events, unread_request, user
from tests.api.scripted import FOREVER
from tests.rig.server import wait_until

ENDLESS = {"prompt": "Once", "max_tokens": 2000, "ignore_eos": True}
every_route = pytest.mark.parametrize("path", GENERATING_ROUTES)


def body_for(path, **fields):
    return {"model": "talker", **GENERATING_ROUTES[path], **fields}


@pytest.mark.slow
def test_second_request_does_not_interrupt_a_stream(server):
    body = {"prompt": ALPHABET * 3, "temperature": 0, "max_tokens": 52, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        chunks = response.iter_text()
        first = next(chunks)
        other = server.client.chat.completions.create(model="any", messages=CAPITAL, temperature=0, max_tokens=10)
        said = data_events(first + "".join(chunks))
    assert "".join(event["choices"][0]["text"] for event in said) == ALPHABET * 2
    assert "Paris" in other.choices[0].message.content


@pytest.mark.parametrize("stream", [False, True])
def test_generation_stops_when_the_client_leaves(server, stream):
    before = server.metric("completion_tokens_total")
    with unread_request(server.url, "/v1/completions", ENDLESS | {"stream": stream}, server.client.api_key):
        wait_until(lambda: server.metric("completion_tokens_total") > before)
    wait_until(lambda: server.metric("requests_running") == 0)
    assert server.metric("completion_tokens_total") - before < ENDLESS["max_tokens"] / 2


def test_full_queue_is_429_and_empties_when_its_clients_leave(server):
    with contextlib.ExitStack() as crowd:
        for _ in range(20):
            crowd.enter_context(unread_request(server.url, "/v1/completions", ENDLESS, server.client.api_key))
        wait_until(lambda: server.metric("requests_total", status="429"))
        assert server.metric("requests_waiting") <= 12
    wait_until(lambda: server.metric("requests_running") + server.metric("requests_waiting") == 0)
    assert server.client.completions.create(model="any", prompt="Hi", max_tokens=1).choices


@every_route
@pytest.mark.parametrize("stream", [False, True])
def test_leaving_closes_the_answer_and_the_lease(stage, path, stream):
    stage.models.steps = ["a", FOREVER]
    with unread_request(stage.url, path, body_for(path, stream=stream)):
        assert stage.models.started.wait(10)
    assert stage.models.lease_ended.wait(10)
    assert stage.models.answers[0].closed.is_set()


def test_leaving_ends_the_wait_for_a_model(stage):
    stage.models.before_lease = FOREVER
    with unread_request(stage.url, "/v1/completions", body_for("/v1/completions")):
        assert stage.models.lease_asked.wait(10)
    assert stage.models.lease_ended.wait(10)


def test_stop_string_ends_generation_and_drops_the_rest_of_a_burst(stage):
    stage.models.steps = [["a", "ST", "OP", "b"], FOREVER]
    answer = stage.client.completions.create(model="talker", prompt="Hi", stop="STOP")
    assert (answer.choices[0].text, answer.usage.completion_tokens) == ("a", 3)
    assert stage.models.answers[0].closed.is_set()


def test_character_split_across_tokens_arrives_whole(stage):
    stage.models.steps = [bytes([byte]) for byte in "🦊".encode()]
    text = stage.http.post("/v1/completions", json=body_for("/v1/completions", stream=True)).text
    assert [event["choices"][0]["text"] for event in data_events(text)] == ["🦊", ""]


@every_route
def test_silence_is_filled_with_comments(stage, path, monkeypatch):
    monkeypatch.setattr(events, "KEEP_ALIVE_SECONDS", 0.01)
    stage.models.steps = ["a", FOREVER]
    with stage.http.stream("POST", path, json=body_for(path, stream=True)) as response:
        assert ": keep-alive" in response.iter_lines()


@every_route
def test_a_long_wait_for_the_model_opens_the_stream(stage, path, monkeypatch):
    monkeypatch.setattr(events, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(request, "HEADERS_WAIT_SECONDS", 0.01)
    stage.models.before_lease = FOREVER
    with stage.http.stream("POST", path, json=body_for(path, stream=True)) as response:
        assert ": keep-alive" in response.iter_lines()


def test_a_wait_for_the_model_opens_the_stream_and_sends_events_that_codex_counts(stage, monkeypatch):
    monkeypatch.setattr(events, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(request, "HEADERS_WAIT_SECONDS", 0.01)
    stage.models.before_lease = FOREVER
    with stage.client.responses.create(model="talker", input="Hi", stream=True) as stream:
        first = [(event.sequence_number, event.type) for event in itertools.islice(stream, 3)]
    assert first == [(0, "response.created"), (1, "response.in_progress"), (2, "response.in_progress")]


@pytest.mark.parametrize(
    "open_stream",
    [
        lambda client: client.chat.completions.create(model="talker", messages=user("Hi"), stream=True),
        lambda client: client.chat.completions.create(model="talker", messages=user("Hi"), stream=True, n=2),
        lambda client: client.responses.create(model="talker", input="Hi", stream=True),
    ],
    ids=["chat", "two-choices", "responses"],
)
def test_failure_in_mid_stream_makes_the_client_raise(stage, open_stream):
    stage.models.steps = ["a", ContextExceededError(100, 120, " It no longer fits.")]
    # The client's strict types lack the code that OpenAI itself sends in `response.failed`.
    stream = open_stream(stage.client.with_options(_extra_kwargs={"_strict_response_validation": False}))
    with pytest.raises(openai.APIError, match=r"maximum context length is 100 tokens.*no longer fits") as failure:
        list(stream)
    assert failure.value.code == "context_length_exceeded"
    assert all(answer.closed.is_set() for answer in stage.models.answers)


@every_route
def test_failure_in_mid_stream_does_not_look_like_an_end(stage, path):
    stage.models.steps = ["a", UnavailableError("Gone.")]
    text = stage.http.post(path, json=body_for(path, stream=True)).text
    assert data_events(text)[-1]["error"]["message"] == "Gone."
    assert not any(ending in text for ending in ("[DONE]", '"finish_reason":"', "response.completed", "message_stop"))


def test_overflow_in_mid_response_has_the_code_that_codex_matches(stage):
    stage.models.steps = ["a", ContextExceededError(100, 120, "")]
    *_, failed, _ = data_events(stage.http.post("/v1/responses", json=body_for("/v1/responses", stream=True)).text)
    assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


@pytest.mark.parametrize(("error", "status"), [(QueueFullError("Full."), 429), (UnavailableError("Gone."), 503)])
def test_busy_server_says_when_to_retry(stage, error, status):
    stage.models.before_lease = error
    response = stage.http.post("/v1/completions", json=body_for("/v1/completions", stream=True))
    assert (response.status_code, response.json()["error"]["message"]) == (status, str(error))
    assert int(response.headers["retry-after"]) > 0


def test_bug_is_a_500_that_points_to_the_log(stage, caplog):
    stage.models.steps = [KeyError("private detail")]
    response = stage.http.post("/v1/completions", json=body_for("/v1/completions"))
    assert response.status_code == 500
    assert "private detail" not in response.text
    assert response.headers["x-request-id"] in response.text
    assert response.headers["x-request-id"] in caplog.text


def test_reader_that_stalls_holds_up_nobody_else(stage):
    stage.models.steps = ["x" * 2**20] * 200
    with unread_request(stage.url, "/v1/completions", body_for("/v1/completions", stream=True)):
        assert stage.models.started.wait(10)
        stalled, stage.models.steps = stage.models.answers[0], ["Hello"]
        assert stage.client.completions.create(model="talker", prompt="Hi").choices[0].text == "Hello"
        assert stalled.finish is None  # it was not read into memory meanwhile
    assert stalled.closed.wait(10)
