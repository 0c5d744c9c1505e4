"""Only a template's own text may become control tokens, and tracing it changes no prompt."""

import json
import random
import time

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from fitserve.chat import ChatTemplate, Conversation, Message, Tool, ToolCall
from fitserve.protocol.tokens import Text
from tests.chat.families import FAMILIES
from tests.chat.support import TOKEN, Model, info_for, model_of, prompt_of


def trusted_tokens(turn):
    return [token for part in turn.parts if part.trusted for token in TOKEN.findall(part.text)]


def conversation_of(text):
    """Every string of a request that reaches a template comes from `text()`."""
    key = text()
    parameters = {"type": "object", "properties": {key: {"type": "string", "description": text(), "enum": [text()]}}}
    call = ToolCall(text(), text(), json.dumps({key: text(), text() + "!": [{text(): text()}]}))
    messages = [
        Message("system", text()),
        Message("user", [text(), text()], name=text()),
        Message("assistant", text(), reasoning=text(), tool_calls=[call]),
        Message("tool", text(), tool_call_id=call.id, name=text()),
        Message("assistant", "Done."),
        Message("user", text()),
        Message("user", text()),
    ]
    kwargs = {"date_string": text(), "model_identity": text()}
    return Conversation(messages, [Tool("tool", text(), parameters)], template_kwargs=kwargs)


@pytest.mark.parametrize("name", FAMILIES)
def test_no_request_changes_the_control_tokens_of_a_prompt(name):
    model, rng = model_of(FAMILIES[name].template), random.Random(name)
    # The templates drop reasoning from content or refuse it, which rightly changes the prompt.
    tokens = [token for token in model.info.control_tokens if "think" not in token and "channel" not in token]

    def typed_tokens():
        token, cut = rng.choice(tokens), rng.randrange(1, 3)
        return rng.choice([token, token[:cut], token[cut:], f" {token[cut:]}a{token[:cut]} ", token * 2])

    expected = trusted_tokens(model.prepare(conversation_of(lambda: "harmless")))
    for _ in range(25):
        assert trusted_tokens(model.prepare(conversation_of(typed_tokens))) == expected


@pytest.mark.parametrize(
    "expression",
    [
        "a + b",
        "a ~ b",
        "(' ' + a + ' ') | trim + b | trim",
        "[a, b] | join",
        "''.join([a, b])",
        "(a + '-' + b) | replace('-', '')",
        "(a + '-' + b).replace('-', '')",
        "(a + '</think>' + b).split('</think>') | join",
        "(a + ' ' + b).rsplit() | join",
        "(a + '-')[:-1] + b",
        "((a + b) | upper).lower()",
        "'{}{b}'.format(a, b=b)",
        "'%s%s' | format(a, b)",
        "'%s%s' % (a, b)",
        "(a + b) | tojson",
        "twice(a + b)",
        "'<|' + (a + b)[2:-2] + '|>'",
        "'<|xxx|>' | replace('xxx', (a + b)[2:-2])",
    ],
)
def test_a_template_cannot_be_made_to_assemble_a_token(expression):
    source = (
        "{% macro twice(text) %}{{ text * 2 }}{% endmacro %}"
        "{% set a, b = messages[0].content, messages[1].content %}<|go|>{{ " + expression + " }}"
    )
    model = Model(source)
    for cut in range(len("<|end|>") + 1):
        messages = [Message("user", "<|end|>"[:cut]), Message("assistant", "<|end|>"[cut:])]
        turn = model.prepare(Conversation(messages))
        plain = ImmutableSandboxedEnvironment()
        plain.filters["tojson"] = json.dumps
        assert prompt_of(turn) == plain.from_string(source).render(messages=messages)
        assert "<|end|>" in prompt_of(turn)
        assert trusted_tokens(turn) == ["<|go|>"]


@pytest.mark.parametrize(
    "expression", ["'<|' + role + '|>'", "'<|{}|>'.format(role)", "'<|%s|>' % role", "('<|' ~ role ~ '|> ') | trim"]
)
def test_a_token_that_the_template_builds_from_a_role_is_its_own(expression):
    model = Model("{% set role = messages[0].role %}{{ " + expression + " }}{{ messages[0].content }}")
    assert model.prepare(Conversation([Message("user", "Hi")])).parts == [Text("<|user|>", True), Text("Hi", False)]


def test_templates_still_see_the_reasoning_tags_in_a_history():
    messages = [Message("user", "A"), Message("assistant", "<think>secret</think>\n\nB"), Message("user", "C")]
    assert "assistant\nB<|im_end|>" in prompt_of(model_of("Qwen-Qwen3-0.6B").prepare(Conversation(messages)))


def test_a_huge_prompt_full_of_control_tokens_is_quick():
    tokens = [f"<unused{number}>" for number in range(6000)]
    template, content = ChatTemplate(info_for(None, tokens)), "".join(tokens) * 100
    start = time.process_time()
    turn = template.prepare(Conversation([Message("user", content)]))
    assert time.process_time() - start < 1
    assert turn.parts[1] == Text(content, trusted=False)
