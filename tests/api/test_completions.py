"""Text completions and tokenizing with the real model."""

import json

import openai
import pytest

from tests.api.asking import ALPHABET, data_events, user
from tests.rig import gpu_environment, model
from tests.rig.server import serve
from tests.serving.support import kill_worker

PROMPT = ALPHABET * 3


def complete(client, prompt=PROMPT, **fields):
    return client.completions.create(model="any", prompt=prompt, **{"temperature": 0, "max_tokens": 6, **fields})


def streamed(server, **fields):
    """By hand: the client's own type forbids the null `finish_reason` that OpenAI streams too."""
    body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 6, "stream": True, **fields}
    text = server.http.post("/v1/completions", json=body).raise_for_status().text
    assert text.endswith("data: [DONE]\n\n")
    return [choice for event in data_events(text) for choice in event["choices"]]


def tokenize(server, content, **fields):
    return server.http.post("/tokenize", json={"content": content, **fields}).raise_for_status().json()["tokens"]


def test_stream_says_what_the_whole_answer_says(client, server):
    whole, pieces = complete(client).choices[0], streamed(server)
    assert whole.text == "".join(piece["text"] for piece in pieces) == ALPHABET[:12]
    assert whole.finish_reason == pieces[-1]["finish_reason"] == "length"


def test_stop_string_across_tokens_does_not_leak(client, server):
    pieces = streamed(server, stop=["c d e"])
    assert "".join(piece["text"] for piece in pieces) == complete(client, stop="c d e").choices[0].text == " a b "
    assert pieces[-1]["finish_reason"] == "stop"


def test_prompts_as_lists_and_token_ids(client, server):
    ids = tokenize(server, PROMPT)
    assert complete(client, ids, max_tokens=2).choices[0].text == " a b"
    assert [choice.text for choice in complete(client, [ids, ids[:-1]], max_tokens=1).choices] == [" a", " z"]
    answer = complete(client, [PROMPT, PROMPT + " a"], n=2, max_tokens=1)
    assert [(choice.index, choice.text) for choice in answer.choices] == [(0, " a"), (1, " a"), (2, " b"), (3, " b")]
    assert answer.usage.prompt_tokens == 2 * len(ids) + 1


def test_echo_begins_with_the_prompt(client, server):
    assert complete(client, tokenize(server, PROMPT), echo=True, max_tokens=1).choices[0].text == PROMPT + " a"


def test_logprobs(client):
    logprobs = complete(client, logprobs=2, max_tokens=3).choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == ([" a", " b", " c"], [0, 2, 4])
    assert [max(top.values()) for top in logprobs.top_logprobs] == logprobs.token_logprobs
    assert {len(top) for top in logprobs.top_logprobs} == {2}


def scores(server, prompt, **fields):
    """By hand: the client's own type forbids the null that OpenAI gives for a prompt's first token too."""
    body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0, **fields}
    return server.http.post("/v1/completions", json=body).raise_for_status().json()


def test_a_prompt_gets_the_logprobs_that_its_tokens_had_when_generated(client, server):
    made = complete(client, logprobs=1, max_tokens=4).choices[0]
    answer = scores(server, PROMPT + made.text)  # all of it is cached now
    logprobs = answer["choices"][0]["logprobs"]
    assert "".join(logprobs["tokens"]) == answer["choices"][0]["text"] == PROMPT + " a b c d e"
    assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (None, None)
    assert logprobs["token_logprobs"][-5:-1] == pytest.approx(made.logprobs.token_logprobs, abs=0.05)
    assert len(logprobs["tokens"]) == answer["usage"]["total_tokens"] and answer["usage"]["completion_tokens"] == 1

    pieces = [piece["logprobs"] for piece in streamed(server, echo=True, logprobs=1, max_tokens=5)]
    for field in ("tokens", "text_offset"):
        assert [value for piece in pieces for value in piece[field]] == logprobs[field]


def test_a_scored_prompt_ends_with_one_more_logprob_even_if_the_model_stops(server):
    prompt = "<|im_start|>user\nCafé 🚆?"
    (end,) = server.http.post("/tokenize", json={"content": "<|im_end|>"}).json()["tokens"]
    [choice] = scores(server, prompt, logit_bias={end: 100})["choices"]
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert (choice["text"], choice["finish_reason"], tokens[-2:]) == (prompt, "stop", ["?", "<|im_end|>"])
    assert (offsets[1], offsets[-2:]) == (prompt.index("user"), [len(prompt) - 1, len(prompt)])


def test_an_echo_may_have_no_answer(server):
    answer = scores(server, ["a", "a b c"], max_tokens=0, n=2)
    assert [choice["logprobs"]["tokens"] for choice in answer["choices"]] == [["a"]] * 2 + [["a", " b", " c"]] * 2
    assert answer["usage"]["completion_tokens"] == 0
    assert scores(server, "a b", max_tokens=0, logprobs=None)["choices"][0]["text"] == "a b"


@pytest.mark.slow
def test_scores_come_once_each_though_the_worker_dies(tmp_path):
    prompt = [20 + index * 7 % 200 for index in range(1500)]
    body = {"prompt": prompt, "echo": True, "logprobs": 5, "max_tokens": 500, "temperature": 0, "ignore_eos": True}
    with serve(model("tiny-dense"), "--threads=1", "--context=2048", folder=tmp_path) as server:
        calm = server.http.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]
        logprobs = []
        with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
            for line in filter(lambda line: line.startswith("data: {"), response.iter_lines()):
                if not logprobs:
                    kill_worker(server)
                logprobs += json.loads(line.removeprefix("data: "))["choices"][0]["logprobs"]["token_logprobs"]
        assert server.metric("replays_total") == 1
    assert len(logprobs) == len(prompt) + 500
    assert logprobs[1 : len(prompt)] == pytest.approx(calm["token_logprobs"][1 : len(prompt)], abs=0.02)


def test_logit_bias_forces_a_token(client, server):
    (token,) = tokenize(server, " river")
    assert complete(client, logit_bias={token: 100}, max_tokens=2).choices[0].text == " river river"


def test_seed_repeats_an_answer_and_no_seed_does_not(client):
    def sample(**seed):
        wild = {"temperature": 5, "max_tokens": 8, "extra_body": {"min_p": 0, "ignore_eos": True}}
        return complete(client, "Once", **wild, **seed).choices[0].text

    assert sample(seed=-7) == sample(seed=-7)
    assert sample() != sample()


@pytest.mark.slow
def test_schema_constrains_a_raw_prompt(client):
    response_format = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes", "no"]}}}
    assert json.loads(complete(client, extra_body={"response_format": response_format}).choices[0].text) in (
        "yes",
        "no",
    )


def test_empty_prompt_is_refused(client):
    with pytest.raises(openai.BadRequestError):
        complete(client, "")


def test_tokens_round_trip(server):
    text = "Grüße 🦊<|im_end|>"
    ids = tokenize(server, text)
    assert server.http.post("/detokenize", json={"tokens": ids}).json() == {"content": text}
    assert len(tokenize(server, text, parse_special=False)) > len(ids)
    pieces = [token["piece"] for token in tokenize(server, text, with_pieces=True)]
    assert b"".join(piece.encode() if isinstance(piece, str) else bytes(piece) for piece in pieces) == text.encode()


def test_models_give_the_real_context(client):
    (listed,) = client.models.list()
    assert (listed.id, listed.max_model_len) == ("smollm2-135m", 2048)
    assert client.models.retrieve("smollm2-135m") == listed


@pytest.mark.slow
def test_bos_is_neither_doubled_nor_missing(tmp_path):
    """The small real model uses no BOS, so this needs one that does."""
    flags = "--threads=1", "--context=2048"
    with serve(
        model("llama3-8b"), *flags, folder=tmp_path, env=gpu_environment("16303", tmp_path, hollow=True)
    ) as server:
        (bos,) = tokenize(server, "<|begin_of_text|>")
        chat = server.http.post("/tokenize", json={"messages": user("Hi")}).json()["tokens"]
        assert (chat[0], chat.count(bos)) == (bos, 1)
        for prompt in ("Hi", "<|begin_of_text|>Hi"):
            assert complete(server.client, prompt, max_tokens=1).usage.prompt_tokens == 2
