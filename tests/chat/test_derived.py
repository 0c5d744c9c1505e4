"""Tool formats that are derived from the template: every one of the engine's, and some that no model has yet."""

import json
import pickle
import re

import pytest

from fitserve.chat import ChatError, Conversation, Message, Tool, ToolCall
from tests.chat.families import ARGUMENTS, CLOCK, QUESTION, TRIP, ask
from tests.chat.support import (
    BAR,
    Answer,
    Model,
    model_of,
    parse,
    parse_every_way,
    prompt_of,
    source_of,
    template_folder,
)

CALLS = [("plan_trip", ARGUMENTS), ("clock", {})]
# The tokens at which the models stop.
END_OF_TURN = re.compile(
    r"<\|(im_end|ifm\|im_end|eot_id|eom_id|eot|end_of_text|end_of_msg|role_end|observation|call|calls|tools_suffix|"
    r"END_OF_TURN_TOKEN|START_OF_TURN_TOKEN|content_model_end_sampling)\|>|<\|message_sep\|>\n\nfunction result|"
    rf"<{BAR}(end▁of▁sentence|hy_eos:opensource){BAR}>|</s>|</assistant>|<seed:eos>|<end_of_sentence>|<SPECIAL_12>|"
    r"\[e~\[|<sep>|<\|tool_response>|\n<\|end\|>"
)
WITHOUT_PARALLEL_CALLS = ("GigaChat", "Llama-3.1-8B-Instruct", "Llama-3.2", "Llama-3.3", "gpt-oss", "llm-jp")


def templates_with_calls():
    return sorted(path.stem for path in template_folder().glob("*.jinja") if "tool_calls" in source_of(path.stem))


def generated(model, calls, tools=(TRIP, CLOCK), **options):
    """What a model would write after our prompt for its template to show these calls, and the turn that reads it."""
    made = [ToolCall(f"call_{index}", name, json.dumps(arguments)) for index, (name, arguments) in enumerate(calls)]
    results = [Message("tool", "done", tool_call_id=call.id) for call in made]
    asked = {"tools": list(tools), **options}
    turn = model.prepare(ask(**asked))
    history = model.prepare(ask(messages=[QUESTION, Message("assistant", tool_calls=made), *results], **asked))
    prompt, whole = (prompt_of(each).split(QUESTION.content)[1] for each in (turn, history))

    tags = turn.reply.reasoning
    header = prompt.rpartition(tags.opener)[0] if tags.opener in prompt else prompt
    header = header if tags.header else header.removesuffix(tags.closer)
    answer = whole.split(header.rstrip()[-30:], 1)[1].lstrip("\n")
    if tags.opener in prompt or not tags.possible:
        answer = answer.split(tags.closer, 1)[-1] if not tags.header else answer
    else:
        answer = answer.removeprefix(tags.closer)
    return turn, (f"Hm.{tags.closer}" if tags.opened else "") + END_OF_TURN.split(answer)[0]


def test_the_engine_has_the_templates_that_the_manual_counts():
    assert len(templates_with_calls()) == 69


@pytest.mark.parametrize("name", templates_with_calls())
def test_every_template_gets_its_own_calls_back(name):
    model = model_of(name)
    facts = model.template.facts()
    assert facts.tool_format != "generic"
    assert facts.parallel_calls != any(word in name for word in WITHOUT_PARALLEL_CALLS)
    calls = CALLS if facts.parallel_calls else CALLS[:1]
    turn, text = generated(model, calls)
    turn = pickle.loads(pickle.dumps(turn))  # as it comes from an intake process
    for chunks in ([text], text):
        answer = parse(turn, chunks)
        assert (answer.decoded_calls(), answer.content) == (calls, ""), text

    plain = [("plan_trip", {"city": "Paris", "days": 2, "flexible": False, "unit": "km"}), ("clock", {})][: len(calls)]
    for options in ({"tool_choice": "required"}, {"tools": [Tool(TRIP.name, "", TRIP.parameters, strict=True), CLOCK]}):
        turn, text = generated(model, plain, **options)
        assert model.accepts(turn.grammar, text), text
        assert not model.accepts(turn.grammar, text.replace("km", "ft")), text


@pytest.mark.parametrize(
    ("name", "tool_format"),
    [
        ("Qwen-Qwen3-0.6B", "hermes"),
        ("Qwen3-Coder", "qwen_xml"),
        ("GLM-4.6", "glm"),
        ("meta-llama-Llama-3.1-8B-Instruct", "llama3"),
        ("Mistral-Small-3.2-24B-Instruct-2506", "mistral"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "mistral_list"),
        ("google-gemma-4-31B-it", "gemma"),
        ("deepseek-ai-DeepSeek-V3.1", "deep_seek"),
        ("llama-cpp-deepseek-r1", "deep_seek"),
        ("deepseek-ai-DeepSeek-V4", "deep_seek_markup"),
        ("openai-gpt-oss-120b", "harmony"),
        ("MiniMax-M2", "derived"),
        ("google-gemma-2-2b-it", "generic"),
    ],
)
def test_formats_keep_their_names(name, tool_format):
    assert model_of(name).template.facts().tool_format == tool_format


def made_up(calls: str) -> Model:
    return Model(
        "{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


EACH_CALL = "{%% for c in m.tool_calls %%}{%% set f = c.function %%}%s{%% endfor %%}"
EACH_ARGUMENT = "{%% for k, v in f.arguments.items() %%}%s{%% endfor %%}"
BARE = "{{ v if v is string else v | tojson }}"
MADE_UP = {
    "brackets": EACH_CALL % f"[CALL]{{{{ f.name }}}}{EACH_ARGUMENT % f'[KEY]{{{{ k }}}}[IS]{BARE}[DONE]'}[/CALL]",
    "json values": EACH_CALL % f"<do {{{{ f.name }}}}>{EACH_ARGUMENT % '<a {{ k }}>{{ v | tojson }}</a>'}</do>",
    "keys as tags": EACH_CALL % f"<use:{{{{ f.name }}}}>{EACH_ARGUMENT % f'<{{{{ k }}}}>{BARE}</{{{{ k }}}}>'}</use>",
    "as OpenAI's": "<calls>{{ m.tool_calls | tojson }}</calls>",
    "bare list": "{{ m.tool_calls | map(attribute='function') | list | tojson }}",
    "fenced": EACH_CALL % "```tool\n{{ {'tool': f.name, 'input': f.arguments} | tojson }}\n```\n",
    "python": "<py>"
    + EACH_CALL
    % ("{{ f.name }}(" + EACH_ARGUMENT % "{{ k }}={{ v | tojson }}{{ '' if loop.last else ', ' }}" + ")\n\n")
    + "</py>",
}


@pytest.mark.parametrize("name", MADE_UP)
def test_a_format_that_no_model_has_yet_is_derived(name):
    model = made_up(MADE_UP[name])
    turn, text = generated(model, CALLS, tool_choice="required")
    answer = parse_every_way(turn, text)
    assert (answer.decoded_calls(), answer.content) == (CALLS, "")
    assert model.accepts(turn.grammar, text)
    assert parse(turn, "[1] is <b>, and clock is a word.") == Answer("[1] is <b>, and clock is a word.")


@pytest.mark.parametrize(
    "call",
    [
        "{{ f.name }}: " + EACH_ARGUMENT % "{{ k }} is {{ v }}. ",
        "<call {{ f.name }}>" + EACH_ARGUMENT % "<a {{ k }}>{{ v | string | e }}</a>" + "</call>",
        "<call>{{ f.arguments | tojson }}</call>",
    ],
    ids=["prose", "escaped", "no name"],
)
def test_a_format_that_cannot_be_read_back_gives_way_to_the_generic_one(call):
    assert made_up(EACH_CALL % call).template.facts().tool_format == "generic"


K3_RESPONSE = "<|close|>think<|sep|><|open|>response<|sep|>"
INKLING_TEXT = "<|end_message|><|message_model|><|content_text|>"
TEXTS = {
    "Kimi-K3": f"Hm.{K3_RESPONSE}%s<|close|>response<|sep|><|close|>message<|sep|>",
    "muse-glimmer": " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>%s",
    "thinkingmachines-Inkling": f"<|content_thinking|>Hm.{INKLING_TEXT}%s<|end_message|>",
    "upstage-Solar-Open-100B": "<|think|>Hm.<|end|><|begin|>assistant<|content|>%s",
    "Cohere2MoE": "Hm.<|END_THINKING|><|START_TEXT|>%s<|END_TEXT|>",
    "tencent-Hy3": "Hm.</think:opensource>%s",
}


@pytest.mark.parametrize("name", TEXTS)
def test_the_markup_around_text_and_reasoning_is_no_part_of_them(name):
    model, text = model_of(name), TEXTS[name] % '{"a": 1}'
    for options in ({"tools": [], "schema": {"type": "object"}}, {"parallel_tool_calls": False}):
        turn = model.prepare(ask(**options))
        assert parse_every_way(turn, text) == Answer('{"a": 1}', "Hm.")
        assert model.accepts(turn.grammar, text)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "meetkai-functionary-medium-v3.2",
            "all\nTry >>> 1\n>>>clock\n{}",
            Answer("Try >>> 1", calls=[("clock", "{}")]),
        ),
        (
            "Mistral-Small-3.2-24B-Instruct-2506",
            "[TOOL_CALLS]clock[ARGS]{}",
            Answer(calls=[("clock", "{}")]),
        ),
        (
            "LFM2.5-8B-A1B",
            r"""<|tool_call_start|>[f(a='it\'s\n\u00e9', b="print("x") + 1", c=[1, 'y)'], d=None,)]<|tool_call_end|>""",
            Answer(calls=[("f", r"""{"a": "it's\n\u00e9", "b": "print(\"x\") + 1", "c": [1, "y)"], "d": null}""")]),
        ),
        ("LFM2.5-8B-A1B", "<|tool_call_start|>[f(a=1, b", Answer("b", calls=[("f", '{"a": 1')])),
        (
            "Qwen3-Coder",
            "<tool_call><function=f><parameter=a>1</parameter><para",
            Answer("<para", calls=[("f", '{"a": 1')]),
        ),
    ],
)
def test_answers_that_differ_from_the_template(name, text, expected):
    assert parse_every_way(model_of(name).prepare(ask()), text) == expected


def test_kimi_gets_ids_that_pair_a_result_with_its_call():
    calls = [ToolCall("x", "plan_trip", "{}"), ToolCall("y", "clock", "{}")]
    messages = [QUESTION, Message("assistant", tool_calls=calls), Message("tool", "noon", tool_call_id="y")]
    source = source_of("moonshotai-Kimi-K2")
    only_the_id = source.replace("'functions.' + func_name + ':' + loop.index0|string", "tool_call.id")
    assert only_the_id != source
    for model in (Model(source), Model(only_the_id)):
        prompt = prompt_of(model.prepare(ask(messages=messages)))
        assert "<|tool_call_begin|>functions.clock:1<|" in prompt and "Return of functions.clock:1" in prompt


def test_a_variable_that_chooses_the_tool_format_is_followed():
    for kind in ("json", "xml"):
        turn, text = generated(model_of("IFM-K2-Horizon"), CALLS, template_kwargs={"tool_call_format": kind})
        assert ('"arguments"' in text) == (kind == "json")
        assert parse(turn, text).decoded_calls() == CALLS


def test_a_template_that_wants_its_variables_in_the_message_gets_them_there():
    model = model_of("google-translategemma-4b-it")
    messages = [Message("user", "Good morning"), Message("assistant", "Guten Morgen"), Message("user", "Good night")]
    for code, language in (("de", "German"), ("fr", "French")):
        codes = {"source_lang_code": "en", "target_lang_code": code}
        prompt = prompt_of(model.prepare(Conversation(messages, template_kwargs=codes)))
        assert f"English text into {language}:\n\n\nGood night" in prompt and "Guten Morgen" in prompt
    for variables in ({}, {"source_lang_code": "en", "target_lang_code": "no such"}):
        with pytest.raises(ChatError, match=r"source_lang_code.*chat_template_kwargs"):
            model.prepare(Conversation(messages, template_kwargs=variables))
