"""No request is lost when its worker is."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests import rig
from tests.api.asking import data_events
from tests.rig.server import wait_until
from tests.serving.support import ALPHABET, NO_END, complete, effective, hollow, kill_worker, read, real, slow, stream

ENDLESS = {"tokens": 50000, "logit_bias": NO_END, "temperature": 1}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with real(tmp_path_factory.mktemp("replay"), "--hang-seconds=2", "-c=2048") as server:
        yield server


@pytest.mark.parametrize("harm", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_frozen_worker_is_replaced_with_the_same_settings(server, harm):
    restarts = server.metric("worker_restarts_total")
    text = read(stream(server, tokens=52), lambda: server.workers()[0].send_signal(harm))
    assert text == ALPHABET * 2
    assert server.metric("worker_restarts_total") == restarts + 1
    assert (server.metric("fallbacks_total"), server.metric("degraded"), len(server.workers())) == (0, 0, 1)


@pytest.mark.slow
def test_stop_strings_and_usage_survive(server):
    chunks = []
    answer = stream(server, stop=["x y"], stream_options={"include_usage": True})
    assert read((chunks.append(chunk) or chunk for chunk in answer), lambda: kill_worker(server)) == ALPHABET[:47]
    assert (chunks[-1].usage.prompt_tokens, chunks[-1].usage.completion_tokens) == (52, 25)


@pytest.mark.slow
@pytest.mark.parametrize("as_tool", [False, True])
def test_json_and_tool_calls_carry_on_where_they_broke_off(server, as_tool):
    words = {"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 12, "maxItems": 12}
    schema = {"type": "object", "properties": {"words": words}, "required": ["words"], "additionalProperties": False}
    fields = {"response_format": {"type": "json_schema", "json_schema": {"name": "list", "schema": schema}}}
    if as_tool:
        tool = {"type": "function", "function": {"name": "say", "parameters": schema}}
        fields = {"tools": [tool], "tool_choice": {"type": "function", "function": {"name": "say"}}}
    messages, replays, text, killed = (
        [{"role": "user", "content": "Colours."}],
        server.metric("replays_total"),
        "",
        None,
    )
    for chunk in server.client.chat.completions.create(model="any", messages=messages, stream=True, seed=1, **fields):
        delta = chunk.choices[0].delta
        text += (
            "".join(call.function.arguments or "" for call in delta.tool_calls or ())
            if as_tool
            else delta.content or ""
        )
        killed = killed or (len(text) > 12 and kill_worker(server))
    assert len(json.loads(text)["words"]) == 12
    assert server.metric("replays_total") == replays + 1


@pytest.mark.slow
def test_reasoning_carries_on_where_it_broke_off(tmp_path):
    messages = [{"role": "user", "content": f"<think>{ALPHABET}</think>Done.\n" * 3}]
    reasoning, content, killed = "", "", None
    with real(tmp_path, "--chat-template={{ messages[-1].content }}<think>") as server:
        for chunk in server.client.chat.completions.create(
            model="any", messages=messages, stream=True, temperature=0, stop="\n"
        ):
            reasoning += getattr(chunk.choices[0].delta, "reasoning_content", None) or ""
            content += chunk.choices[0].delta.content or ""
            killed = killed or (reasoning and kill_worker(server))
        assert (reasoning, content, server.metric("replays_total")) == (ALPHABET.strip(), "Done.", 1)


@pytest.mark.slow
def test_a_long_prompt_on_a_slow_cpu_is_no_hang(tmp_path):
    with real(tmp_path, "--hang-seconds=0.5", "-ub=1024") as server:
        assert complete(server, ALPHABET * 30, 1).choices[0].text == " a"
        assert server.metric("worker_restarts_total") == 0


def test_a_gpu_squeezed_in_mid_answer_loses_nothing(tmp_path):
    with real(tmp_path, "-ub=64", mib="2048") as server:
        assert read(stream(server, tokens=52), lambda: rig.set_hidden(tmp_path, 1760)) == ALPHABET * 2
        assert server.metric("fallbacks_total", cause="runtime_oom") >= 1


@pytest.mark.slow
def test_a_refit_keeps_the_context_that_a_request_needs(tmp_path):
    with hollow(tmp_path, "llama3-8b", "-c=32768", "--kv-type=f16", "-ub=64") as server:
        chunks = stream(server, [5] * 100, tokens=30000, logit_bias=NO_END, temperature=1)
        next(chunks)
        rig.set_hidden(tmp_path, 16303 - 8600 + 1000)
        wait_until(lambda: server.metric("load_attempts_total", outcome="loaded") == 2, 90)
        assert effective(server, "context_tokens") >= 30100
        assert effective(server, "cpu_ffn_layers") > 0


@pytest.mark.slow
def test_a_request_that_no_longer_fits_gets_an_error_event(tmp_path):
    with hollow(tmp_path, "llama3-8b", "-c=16384", "--kv-type=f16", "-ngl=-1", "--pin=gpu_layers,kv_type") as server:
        chunks = stream(server, [5] * 8000, **ENDLESS)
        with pytest.raises(openai.APIError, match=r"maximum context length is \d+ tokens.*runtime_oom"):
            read(chunks, lambda: rig.set_hidden(tmp_path, 16303 - 5800))
        assert complete(server).usage.completion_tokens == 4


@pytest.mark.slow
def test_a_worker_that_cannot_come_back_fails_readiness_and_then_exits(tmp_path):
    with hollow(tmp_path, "llama3-8b", "-c=8192", "-ngl=-1", "--strict") as server:
        with pytest.raises(openai.APIError, match="nothing fits"):
            read(stream(server, **ENDLESS), lambda: rig.set_hidden(tmp_path, 16000))
        assert (server.http.get("/readyz").status_code, server.http.get("/health").status_code) == (503, 200)
        assert server.process.wait(30) == 1


@pytest.mark.slow
def test_a_reader_that_stalls_gives_up_its_slot_and_misses_nothing(tmp_path):
    tokens = 16000  # with their logprobs, more than the sockets' buffers hold
    body = {"model": "any", "prompt": [5], "max_tokens": tokens, "ignore_eos": True, "logprobs": 20}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with (
        hollow(tmp_path, "tiny-sliding", "-c=32768", "-np=1", "--speculation=0") as server,
        server.http.stream("POST", "/v1/completions", json=body) as stalled,
    ):
        assert complete(server, [6]).usage.completion_tokens == 4
        (waiting,) = server.status()["models"][0]["requests"]
        assert 0 < waiting["answer_tokens"] < tokens
        *chunks, last = data_events(stalled.read().decode())
        logprobs = (chunk["choices"][0]["logprobs"] for chunk in chunks)
        assert sum(len(part["tokens"]) for part in logprobs if part) == last["usage"]["completion_tokens"] == tokens


@pytest.mark.parametrize("stop", [signal.SIGTERM, slow(signal.SIGHUP)])
def test_a_stop_signal_fails_readiness_finishes_answers_and_exits_zero(tmp_path, stop):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # a server inherits nohup's wish to ignore it
    begun = threading.Event()
    with real(tmp_path) as server, ThreadPoolExecutor(1) as pool:
        answer = pool.submit(read, stream(server, tokens=104), begun.set)
        assert begun.wait(60)
        for process in (*server.workers(), server.process):  # as a terminal or a kubelet signals them all
            process.send_signal(stop)
        wait_until(lambda: server.http.get("/readyz").status_code == 503)
        assert answer.result(60) == ALPHABET * 4
        assert server.process.wait(30) == 0


@pytest.mark.slow
def test_an_answer_past_the_grace_period_ends_in_an_error(tmp_path):
    with real(tmp_path, "--drain-seconds=0.1") as server:
        with pytest.raises(openai.APIError, match="stopping"):
            read(stream(server, tokens=5000), server.process.terminate)
        assert server.process.wait(30) == 0


@pytest.mark.slow
def test_not_even_a_frozen_worker_outlives_its_front(tmp_path):
    with hollow(tmp_path, "llama3-8b") as server:
        (worker,) = server.workers()
        worker.suspend()
        server.process.kill()
        wait_until(lambda: is_gone(worker))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_no_token_of_a_step_that_fails_late_reaches_the_client(tmp_path):
    with real(tmp_path, "-ub=32", mib="2048", knobs={"fault": "late"}) as server:
        assert read(stream(server), lambda: rig.fail_a_step_late(tmp_path)) == (ALPHABET * 3)[:120]
        assert server.metric("fallbacks_total", cause="runtime_oom") and server.metric("replays_total") == 1
