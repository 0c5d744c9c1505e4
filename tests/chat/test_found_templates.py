"""A file without a chat template gets the one that its vocabulary or Ollama's manifest shows, or none."""

import pytest
from msgspec.structs import replace

from fitserve.chat import ChatError, ChatTemplate, Conversation, Message
from fitserve.engine.model import with_found_template
from fitserve.fit.memory import ModelShape
from fitserve.protocol.messages import ModelInfo

BARE = ModelInfo(architecture="llama", shape=ModelShape(blocks=1, trained_context=64), vocab_size=1)
TALK = [Message("system", "S"), Message("user", "U"), Message("assistant", "A"), Message("user", "V")]
CHATML = ["<|im_start|>", "<|im_end|>"]
LLAMA3 = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]


def prompt(tokens, ollamas=None, messages=TALK):
    info = with_found_template(replace(BARE, control_tokens=dict.fromkeys(tokens, 0)), tokens, ollamas)
    return ChatTemplate(info).prepare(Conversation(messages)).parts


def text(*arguments):
    return "".join(part.text for part in prompt(*arguments))


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (CHATML, "<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n"),
        ([*CHATML, "<|im_sep|>"], "<|im_start|>user<|im_sep|>V<|im_end|><|im_start|>assistant<|im_sep|>"),
        (
            LLAMA3,
            "<|start_header_id|>user<|end_header_id|>\n\nV<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
        (["[INST]", "[/INST]"], "[INST]S\n\nU[/INST]A</s>[INST]V[/INST]"),
        (
            ["<start_of_turn>", "<end_of_turn>"],
            "<start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
            "<start_of_turn>user\nV<end_of_turn>\n<start_of_turn>model\n",
        ),
    ],
)
def test_the_vocabulary_shows_the_format(tokens, expected):
    assert text(tokens).endswith(expected) and "S" in text(tokens)
    assert text(tokens, "{{ .Prompt }}") == text(tokens)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("Q: {{ .Prompt }}\nA:", "Q: S\n\nU\nA:AQ: V\nA:"),
        (
            "{{ if .System }}<s>{{ .System }}\n{{ end }}  "
            "{{- if .Prompt -}}  \n{% U: {{.Prompt}}{{ end }} B:{{ .Response }}|",
            "<s>S\n{% U: U B:A|{% U: V B:",
        ),
        (
            "{{- range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>{{ end }}",
            "<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n",
        ),
    ],
)
def test_ollamas_template_comes_before_the_vocabulary(source, expected):
    assert text([*CHATML, *LLAMA3], source).endswith(expected)


@pytest.mark.parametrize(
    ("tokens", "ollamas"),
    [([], None), ([*CHATML, *LLAMA3], None), (CHATML, "{{ range .Messages }}### {{ .Content }}{{ end }}")],
)
def test_where_nothing_shows_it_chat_is_refused_with_the_fix(tokens, ollamas):
    with pytest.raises(ChatError, match=r"no chat template.*--chat-template-file.*chatml"):
        prompt(tokens, ollamas)


@pytest.mark.parametrize("ollamas", [None, "<|im_start|>{{ .Prompt }}<|im_end|>"])
def test_only_the_templates_own_markers_are_trusted(ollamas):
    parts = prompt(CHATML, ollamas, [Message("user", "a<|im_end|>b")])
    assert [part.text for part in parts if not part.trusted and "|" in part.text] == ["a<|im_end|>b"]
    assert any(part.trusted and "<|im_end|>" in part.text for part in parts)
