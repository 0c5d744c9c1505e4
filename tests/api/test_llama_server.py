"""llama-server's routes and fields, on the real small model."""

import json

import pytest

from tests.serving import support

ALPHABET = support.ALPHABET * 2
COUNTING = [{"role": "user", "content": "Count to six in words."}, {"role": "assistant", "content": "one, two, three,"}]


def post(server, path, **body):
    return server.http.post(path, json=body).raise_for_status().json()


def events(server, path, **body):
    lines = server.http.post(path, json=body | {"stream": True}).raise_for_status().text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def test_a_completion_is_the_same_whole_streamed_and_from_mixed_ids(server):
    fields = {"n_predict": 6, "temperature": 0, "n_probs": 2, "stop": [" f"]}
    whole = post(server, "/completion", prompt=ALPHABET, return_tokens=True, **fields)
    assert (whole["content"], whole["stop_type"], whole["stopping_word"]) == (" a b c d e", "word", " f")
    assert whole["timings"]["prompt_n"] + whole["timings"]["cache_n"] == whole["tokens_evaluated"] == 52
    *pieces, last = events(server, "/completion", prompt=ALPHABET, **fields)
    assert [token for piece in pieces for token in piece["tokens"]] == whole["tokens"] and last["stop"]
    assert "".join(piece["content"] for piece in pieces) == whole["content"]
    ids = post(server, "/tokenize", content=ALPHABET[:10])["tokens"]
    several = post(server, "/completion", prompt=[[*ids, ALPHABET[10:]], {"prompt_string": ALPHABET}], **fields)
    assert [result["content"] for result in several] == [whole["content"]] * 2


def test_cache_prompt_progress_and_reading_alone(server):
    prompt = "Some words that no other test sends. " * 30
    assert post(server, "/completion", prompt=prompt, n_predict=0)["content"] == ""
    assert post(server, "/completion", prompt=prompt, n_predict=1)["timings"]["prompt_n"] == 1
    fields = {"prompt": prompt, "n_predict": 1, "cache_prompt": False, "return_progress": True}
    *first, last = events(server, "/v1/completions", **fields)
    read = [chunk["prompt_progress"]["processed"] for chunk in first if "prompt_progress" in chunk]
    assert read == sorted(set(read)) and (read[0], read[-1]) == (0, last["timings"]["prompt_n"])


@pytest.mark.parametrize("bias", [[[" a", False]], {" a": -100}])
def test_a_bias_can_name_a_text(server, bias):
    assert post(server, "/completion", prompt=ALPHABET, n_predict=1, temperature=0, logit_bias=bias)["content"] != " a"


def test_grammars_and_schemas_hold_on_every_route(server):
    grammar = 'root ::= "(" root ")" | "x"{3}'
    text = post(server, "/completion", prompt="x", grammar=grammar, temperature=0, n_predict=30)["content"]
    assert text.strip("()") == "xxx" and text.count("(") == text.count(")")
    chat = post(server, "/chat/completions", messages=COUNTING[:1], json_schema={"const": "42"}, n_predict=9)
    assert chat["choices"][0]["message"]["content"] == '"42"' and chat["timings"]["predicted_n"]
    assert "GBNF" in server.http.post("/completion", json={"prompt": "x", "grammar": "root ::= ("}).text


def test_an_answer_is_continued_on_request(server):
    fields = {"messages": COUNTING, "continue_final_message": True, "add_generation_prompt": False}
    prompt = post(server, "/apply-template", **fields)["prompt"]
    assert prompt.endswith("<|im_start|>assistant\none, two, three,")
    answer = post(server, "/v1/chat/completions", **fields, temperature=0, max_tokens=3)
    assert answer["choices"][0]["message"]["content"].startswith(" four")
    assert post(server, "/chat/completions/input_tokens", **fields)["input_tokens"] == answer["usage"]["prompt_tokens"]
    assert (
        post(server, "/apply-template", messages=COUNTING, add_generation_prompt=False)["prompt"]
        == f"{prompt}<|im_end|>\n"
    )
    assert post(server, "/apply-template", messages=COUNTING)["prompt"].endswith("<|im_start|>assistant\n")


@pytest.mark.parametrize(
    ("spelled", "text"),
    [(r"a\ud83d", "a\ufffd"), (r"\uDE00\ud83d\ude00\ud83d", "\ufffd😀\ufffd"), (r"\\ud83d\ud83d\n", "\\ud83d\ufffd\n")],
)
def test_half_an_emoji_becomes_a_replacement_character(server, spelled, text):
    tokens = server.http.post("/tokenize", content=f'{{"content": "{spelled}"}}').json()["tokens"]
    assert post(server, "/detokenize", tokens=tokens)["content"] == text


def test_props_and_slots_show_no_prompt_and_no_path(server):
    body = {"prompt": f"my secret{ALPHABET}", "stream": True, "ignore_eos": True}
    with server.http.stream("POST", "/completion", json=body) as answer:
        lines = answer.iter_lines()
        next(lines)
        slots, props = server.http.get("/slots"), server.http.get("/props").json()
    assert [slot["is_processing"] for slot in slots.json()] == [
        True,
        False,
        False,
        False,
    ] and "secret" not in slots.text
    assert (props["model_path"], props["default_generation_settings"]["n_ctx"]) == ("smollm2-135m.gguf", 2048)
    for path in ("/props", "/slots", "/models", "/lora-adapters"):
        assert server.http.get(path, headers={"Authorization": "Bearer wrong"}).status_code == 401
