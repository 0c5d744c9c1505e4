"""A preset applies in every dialect, and only where the request gives nothing of its own."""

import pytest

from fitserve.protocol.preset import Preset

HELLO = {"role": "user", "content": "Hello"}
OWN = {"role": "system", "content": "Own."}
# For each route: a conversation without a system prompt, and what gives it one.
CONVERSATIONS = {
    "/v1/chat/completions": ({"messages": [HELLO]}, {"messages": [OWN | {"role": "developer"}, HELLO]}),
    "/v1/responses": ({"input": "Hello"}, {"instructions": "Own."}),
    "/v1/messages": ({"messages": [HELLO], "max_tokens": 99}, {"system": "Own."}),
    "/api/chat": ({"messages": [HELLO], "stream": False}, {"messages": [OWN, HELLO]}),
    "/api/generate": ({"prompt": "Hello", "stream": False}, {"system": "Own."}),
}


@pytest.fixture
def ask(stage):
    preset = Preset(system="Preset.", messages=(("user", "Ahoy"), ("assistant", "Arr")), stop=("STOP",))
    stage.models.presets["talker"] = preset
    stage.models.steps = ["kept ", "STOP", " later", "END", " dropped"]
    return lambda path, body: stage.http.post(path, json={"model": "talker", **body}).raise_for_status().text


@pytest.mark.parametrize("path", CONVERSATIONS)
def test_the_system_prompt_and_stop_strings_apply(stage, ask, path):
    plain, with_system = CONVERSATIONS[path]
    answer = ask(path, plain)
    assert "kept" in answer and "later" not in answer
    opening = "<|im_end|>\n<|im_start|>user\nAhoy<|im_end|>\n<|im_start|>assistant\nArr<|im_end|>\n"
    assert stage.models.prompt_text.startswith(f"<|im_start|>system\nPreset.{opening}<|im_start|>user\nHello")

    ask(path, plain | with_system)
    assert stage.models.prompt_text.startswith(f"<|im_start|>system\nOwn.{opening}")


def test_a_raw_prompt_gets_no_system_prompt_and_a_requests_stops_replace_the_presets(stage, ask):
    assert "later" not in ask("/v1/completions", {"prompt": "Hello"})
    answer = ask("/v1/completions", {"prompt": "Hello", "stop": "END"})
    assert "later" in answer and "dropped" not in answer
    assert stage.models.prompt_text == "Hello"
