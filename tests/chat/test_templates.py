import json

import pytest

from fitserve.chat import ChatError, ChatTemplate, Conversation, Message, NamedTool, Tool, ToolCall
from fitserve.protocol.tokens import Picture, Text
from tests.chat.families import ARGUMENTS, CLOCK, FAMILIES, QUESTION, TRIP, ask
from tests.chat.support import NOT_FOR_CHAT, TOKEN, Model, info_for, model_of, prompt_of, source_of, template_folder

CHAT = [
    Message("developer", "Be brief."),
    Message("user", ["First", "question"]),
    Message("assistant", "An answer"),
    Message("user", "Second question"),
]
AGENT_SESSION = [
    Message("system", "Be brief."),
    Message("developer", "Be kind."),
    Message("assistant", "Welcome!"),
    Message("user", "One thing."),
    Message("user", "Another thing."),
    Message(
        "assistant",
        None,
        tool_calls=[ToolCall("call_long_id_1", "plan_trip", json.dumps(ARGUMENTS)), ToolCall("2", "clock", "")],
    ),
    Message("tool", "Result one", tool_call_id="call_long_id_1"),
    Message("tool", ["Result two"], tool_call_id="2"),
    Message("user", "Wait."),
    Message("system", "A late rule."),
    Message("assistant", None),
    Message("user", "Go on."),
]
SAID = ("Be brief.", "Be kind.", "One thing.", "Another thing.", "Nord", "Result one", "Result two", "A late rule.")


def test_every_template_of_the_engine_renders_or_is_refused_with_a_reason():
    names = [path.stem for path in template_folder().glob("*.jinja")]
    assert len(names) > 70
    for name in names:
        if name.endswith("voca-tts"):
            continue  # a pronouncing dictionary that takes seconds to compile
        if any(word in name for word in NOT_FOR_CHAT):
            with pytest.raises(ChatError, match=r"chat template refused this conversation: \S"):
                model_of(name).prepare(Conversation(CHAT))
            continue
        for conversation, said in (
            (Conversation(CHAT), ("Be brief.", "First\nquestion", "An answer", "Second question")),
            (ask(messages=AGENT_SESSION), (*SAID, "Plan a trip")),
        ):
            turn = model_of(name).prepare(conversation)
            assert [text for text in said if text not in prompt_of(turn)] == [], name
            own = [token for part in turn.parts if part.trusted for token in TOKEN.findall(part.text)]
            assert own == TOKEN.findall(prompt_of(turn)), name


@pytest.mark.parametrize("name", FAMILIES)
def test_a_tool_history_renders_when_no_tools_are_offered(name):
    prompt = prompt_of(model_of(FAMILIES[name].template).prepare(ask(messages=AGENT_SESSION, tool_choice="none")))
    assert all(text in prompt for text in SAID)
    assert "Plan a trip" not in prompt
    assert "None" not in prompt


def test_single_call_templates_get_each_call_beside_its_result():
    prompt = prompt_of(model_of(FAMILIES["gpt-oss"].template).prepare(ask(messages=AGENT_SESSION)))
    order = ["to=functions.plan_trip", "Result one", "to=functions.clock", "functions.clock to=", "Result two"]
    assert sorted(order, key=prompt.index) == order


@pytest.mark.parametrize(("arguments", "shown"), [('{"a":1}', '{"a": 1}'), ('{"a', r'{"arguments": "{\"a"}')])
def test_arguments_reach_the_template_as_an_object(arguments, shown):
    messages = [QUESTION, Message("assistant", tool_calls=[ToolCall("1", "f", arguments)]), Message("tool", "ok")]
    prompt = prompt_of(model_of(FAMILIES["qwen2.5"].template).prepare(ask(messages=messages)))
    assert f'{{"name": "f", "arguments": {shown}}}' in prompt


def test_chatml_is_the_templates_text_and_the_message_is_the_users():
    assert Model(None).prepare(Conversation([Message("user", "Hi")])).parts == [
        Text("<|im_start|>user\n", True),
        Text("Hi", False),
        Text("<|im_end|>\n<|im_start|>assistant\n", True),
    ]


def test_the_tool_template_is_used_only_with_tools():
    template = ChatTemplate(info_for("Plain {{ messages[0].content }}", tool_template=source_of("Qwen3-Coder")))
    assert prompt_of(template.prepare(Conversation([QUESTION]))) == "Plain Plan my trip."
    assert "<function=" in prompt_of(template.prepare(ask()))


def test_a_template_that_wants_parts_gets_parts():
    model = Model("{% for part in messages[0].content %}{{ part['text'] }}{% endfor %}")
    assert prompt_of(model.prepare(Conversation([QUESTION]))) == QUESTION.content


def test_pictures_keep_their_place():
    first, second = Picture(b"1"), Picture(b"2")
    parts = model_of("Qwen3.5-4B").prepare(Conversation([Message("user", ["a", first, "b", second])])).parts
    assert parts[1:5] == [Text("a", False), first, Text("b", False), second]
    with pytest.raises(ChatError, match="leaves out a message with media"):
        Model("Nothing").prepare(Conversation([Message("user", [first])]))


def test_effort_and_keyword_arguments_reach_the_template():
    model = Model("{{ reasoning_effort }} {{ enable_thinking }} {{ mood }}")
    assert prompt_of(model.prepare(ask(reasoning_effort="none"))) == "none False "
    kwargs = {"mood": "calm", "enable_thinking": False, "_literal_0": "!"}
    assert prompt_of(model.prepare(ask(template_kwargs=kwargs))) == "high False calm"


@pytest.mark.parametrize(
    ("conversation", "reason"),
    [
        (ask(messages=[]), "messages is empty"),
        (ask(messages=[Message("<|im_end|>", "Hi")]), r"messages\[0\] has the role"),
        (ask(template_kwargs={"messages": [], "bos_token": ""}), "cannot set bos_token, messages"),
        (ask(template_kwargs={"raise_exception": 1}), "cannot set raise_exception"),
        (ask(tools=[Tool('a"b')]), "cannot name a tool"),
        (ask(tools=[CLOCK, CLOCK]), "Two tools are named 'clock'"),
        (ask(tools=[TRIP], tool_choice=NamedTool("clock")), "not in tools"),
        (ask(tools=[], tool_choice="required"), "there are no tools"),
    ],
)
def test_bad_requests_are_refused(conversation, reason):
    with pytest.raises(ChatError, match=reason):
        Model(None).prepare(conversation)


@pytest.mark.parametrize("name", ["qwen3-coder", "gemma4", "generic"])
@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": 5},
        {"properties": {"a": {"type": [], "anyOf": 3}, "b": False, "c": {"$ref": "#/nowhere"}}},
        {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"$ref": "#/$defs/a"}}},
        {"properties": {"a": {"type": "string", "minLength": -1}}, "required": "a"},
    ],
)
def test_broken_schemas_raise_nothing_but_a_chat_error(name, parameters):
    try:
        turn = model_of(FAMILIES[name].template).prepare(ask(tools=[Tool("f", "", parameters)], tool_choice="required"))
    except ChatError as error:
        assert "refused this conversation" in str(error) or "cannot be held to" in str(error)
    else:
        assert turn.grammar.startswith("start:")


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{% if %}", "does not compile"),
        ("{{ raise_exception('No users') }}", "No users"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ bos_token._mask.upper() }}", "unsafe"),
    ],
)
def test_a_faulty_template_loads_and_then_says_what_is_wrong(source, reason):
    template = ChatTemplate(info_for(source, bos="<s>"))
    with pytest.raises(ChatError, match=reason):
        template.prepare(Conversation([QUESTION]))
