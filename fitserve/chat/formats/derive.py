"""Find a template's tool format, by rendering sample calls with it and looking at what it writes around them."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import takewhile
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from fitserve.chat.conversation import CallArguments, CallStart, Schema
from fitserve.chat.formats.base import MessageDict
from fitserve.chat.formats.derived import Arguments, Derived, marker_of
from fitserve.chat.formats.json_calls import JsonArguments, JsonCall, parse_json, to_json
from fitserve.chat.formats.markup import CALL_ID, KEY, NAME, NUMBER, TAG, first_word, words
from fitserve.chat.formats.python_calls import PythonArguments
from fitserve.chat.formats.reasoning import ReasoningTags
from fitserve.chat.formats.tagged import Tags
from fitserve.chat.parse.reply import Reply, ReplyParser

# Words that no template has of its own.
QUESTION, TEXT, THOUGHT, RESULT = "zqquestion", "zqtext", "zqthought", "zqresult"
TOOL_A, TOOL_B, ID_A, ID_B = "zqtoola", "zqtoolb", "zqcallida", "zqcallidb"
KEY_A, KEY_B, VALUE_A, VALUE_B = "zqkeya", "zqkeyb", "zqvaluea", "zqvalueb"
SAMPLE = {KEY_A: VALUE_A, KEY_B: VALUE_B}

OTHER_VALUES = (7351, 73.5, True, None, [7351], {"k": 7351})  # one of each type but the string
AWKWARD_TEXT = 'a "b" <c> & d\ne'
PROOF = {"count": 12, "flag": True, "items": [{"a": "b", "c": [1.5]}], "number": "12", "text": AWKWARD_TEXT}
TYPES = {
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    str: "string",
    dict: "object",
    type(None): "null",
}
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

Call = tuple[str, dict[str, Any]]


class Render(Protocol):
    def __call__(self, messages: Sequence[MessageDict], tools: dict[str, Schema], *, opens_a_turn: bool) -> str:
        """The prompt, or "" if the template refuses."""


class Span(NamedTuple):
    """Where a call's arguments stand in a text, and in which notation."""

    start: int
    end: int
    arguments: Arguments


def derive_format(samples: "Samples") -> Derived | None:
    """The template's format, if one is found that reads the template's own calls back."""
    derived = _derive(samples)
    return derived if derived and _reads_back(derived, samples) else None


class Samples:
    """Has a template write answers, and cuts out what its model would generate after the prompt and any reasoning."""

    def __init__(self, render: Render, reasoning: ReasoningTags) -> None:
        self.reasoning = reasoning
        self._render = render
        self.prompt_ending = self._after_question([], [(TOOL_A, SAMPLE)], opens_a_turn=True)

    def answer(self, calls: Sequence[Call] = (), text: str = "", *, last: bool = False, **fields: str) -> str:
        """The answer and all that follows it. Unless it is the last message, its calls have results."""
        message: MessageDict = {"role": "assistant", "content": text, "reasoning_content": "", **fields}
        results = []
        for (name, arguments), call_id in zip(calls, (ID_A, ID_B), strict=False):
            call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            message.setdefault("tool_calls", []).append(call)
            results.append({"role": "tool", "content": RESULT, "tool_call_id": call_id, "name": name})
        rendered = self._after_question([message] if last else [message, *results], calls, opens_a_turn=False)
        rendered = rendered.partition(RESULT)[0]
        start = re.search("zq", rendered)
        return self._without_header(rendered[: start.start()]) + rendered[start.start() :] if start else ""

    def _after_question(self, messages: list[MessageDict], calls: Sequence[Call], *, opens_a_turn: bool) -> str:
        tools = {name: _schema_of(arguments) for name, arguments in calls or [(TOOL_A, SAMPLE)]}
        prompt = self._render([{"role": "user", "content": QUESTION}, *messages], tools, opens_a_turn=opens_a_turn)
        return str.__str__(prompt).partition(QUESTION)[2]

    def _without_header(self, text: str) -> str:
        ending = self.prompt_ending.rstrip()
        shared = SequenceMatcher(None, ending, text, autojunk=False).find_longest_match()
        header = text[: shared.b + shared.size]
        if shared.a + shared.size < len(ending):  # the two may part in the middle of a tag
            header = re.sub(r"[<\[][^<>\[\]\s]*\Z", "", header)
        rest = text[len(header) :].rpartition(self.reasoning.closer)[2]
        return rest.removeprefix(self.reasoning.header).lstrip().removeprefix(self.reasoning.opener).lstrip()


def _schema_of(value: Any) -> Schema:
    schema: Schema = {"type": TYPES[type(value)], "description": "A value"}
    if isinstance(value, dict):
        schema |= {"properties": {key: _schema_of(member) for key, member in value.items()}, "required": list(value)}
    elif isinstance(value, list):
        schema["items"] = _schema_of(value[0])
    return schema


def _derive(samples: Samples) -> Derived | None:
    one_call = samples.answer([(TOOL_A, SAMPLE)])
    first = _find_arguments(one_call)
    if not first or TOOL_A not in one_call[: first.end]:
        return None
    arguments = _with_notations(first.arguments, samples) if isinstance(first.arguments, Tags) else first.arguments
    opening = _with_holes(one_call[: first.start])
    text_opening, _, text_ending = samples.answer(text=TEXT, last=True).partition(TEXT)
    between, after_calls = _between_and_after(samples, text_ending)
    closing, ending = _closing_and_ending(after_calls, text_ending, between)

    with_text = samples.answer([(TOOL_A, SAMPLE)], TEXT).partition(TEXT)[2]
    if after_text := _find_arguments(with_text):
        opening_after_text = _with_holes(with_text[: after_text.start])
    else:
        opening_after_text = "" if text_opening else opening

    derived = Derived(
        arguments=_knowing_its_end(arguments, closing, marker_of(opening_after_text)),
        opening=opening,
        opening_after_text=opening_after_text,
        between=between,
        closing=closing,
        ending=ending,
        text_opening=text_opening,
        text_ending=_up_to_layout(text_ending) if text_opening else "",
        text_field=_field_for_text(samples),
    )
    example = one_call[: first.end] + closing
    for sample, shown in ((TOOL_A, "tool_name"), (ID_A, "call00001"), ("zqkey", "parameter_"), ("zqvalue", "value_")):
        example = example.replace(sample, shown)
    derived.example = example
    return derived


def _with_holes(markup: str) -> str:
    for sample, hole in ((TOOL_A, NAME), (TOOL_B, NAME), (ID_A, CALL_ID), (ID_B, CALL_ID)):
        markup = markup.replace(sample, hole)
    return re.sub(r"(?<![^\W_])[012](?![^\W_]|>)", NUMBER, markup)


def _between_and_after(samples: Samples, turn_ending: str) -> tuple[str, str]:
    """What stands between the arguments of two calls, if an answer can have two, and what follows the last."""
    calls = [(TOOL_A, SAMPLE), (TOOL_B, SAMPLE)]
    between, *rest = _after_each_call(samples.answer(calls)) or [""]
    ends_the_turn = bool(turn_ending.strip()) and turn_ending.strip() in between
    if not rest or ends_the_turn:
        between, calls = "", calls[:1]
    after_calls = _after_each_call(samples.answer(calls, last=True)) or [""]
    return _with_holes(between), after_calls[-1]


def _after_each_call(answer: str) -> list[str]:
    pieces = []
    while span := _find_arguments(answer):
        pieces.append(answer[: span.start])
        answer = answer[span.end :]
    return [*pieces, answer][1:]


def _closing_and_ending(after_calls: str, turn_ending: str, between: str) -> tuple[str, str]:
    """Split what follows the last call into what a model must write, and what may be the end of its turn."""
    after_calls, turn_ending = after_calls.rstrip(), turn_ending.strip()
    if turn_ending and after_calls.endswith(turn_ending):
        ending = turn_ending
    else:
        pieces = words(after_calls)
        shared = _shared_length(pieces[::-1], words(turn_ending)[::-1])
        if not shared and pieces and pieces[-1] not in between:  # calls may have an end token of their own
            shared = 1
        ending = "".join(pieces[len(pieces) - shared :])
    return after_calls.removesuffix(ending).rstrip(), _up_to_layout(ending)


def _up_to_layout(markup: str) -> str:
    return "".join(takewhile(str.strip, words(markup.lstrip())))


def _knowing_its_end(arguments: Arguments, closing: str, marker: str) -> Arguments:
    if isinstance(arguments, Tags):
        return replace(arguments, call_closer=first_word(closing))
    if isinstance(arguments, PythonArguments):
        return arguments
    return replace(arguments, stops=(*TAG.findall(closing), "```", marker))


def _field_for_text(samples: Samples) -> str:
    """Where the template drops text that comes with a call: the field in which it would show that as reasoning."""
    call = [(TOOL_A, SAMPLE)]
    if TEXT in samples.answer(call, TEXT, reasoning_content=THOUGHT):
        return ""
    shown = (field for field in REASONING_FIELDS if THOUGHT in samples.answer(call, last=False, **{field: THOUGHT}))
    return next(shown, "")


def _find_arguments(text: str) -> Span | None:
    """Find the first call's `SAMPLE`."""
    return _find_json(text) or _find_python(text) or _find_tags(text)


def _find_json(text: str) -> Span | None:
    for brace in re.finditer("{", text):
        with suppress(ValueError):
            members, end = json.JSONDecoder().raw_decode(text, brace.start())
            if members == SAMPLE:
                return Span(brace.start(), end, JsonArguments())
            if call := _as_json_call(members, text[brace.start() : end]):
                return Span(brace.start(), end, call)
    return None


def _as_json_call(members: dict[str, Any], text: str) -> JsonCall | None:
    pairs = [(to_json(key), value) for key, value in members.items()]
    names = [key for key, value in pairs if value in (TOOL_A, TOOL_B)]
    places = [index for index, (_, value) in enumerate(pairs) if value == SAMPLE]
    if not names or not places:
        return None

    def others(these: list[tuple[str, Any]]) -> tuple[tuple[str, str], ...]:
        return tuple((key, _with_holes(to_json(value))) for key, value in these if key != names[0])

    layout = max(re.findall(r"\s+", text), key=len, default=" ")
    place = places[0]
    return JsonCall(names[0], pairs[place][0], others(pairs[:place]), others(pairs[place + 1 :]), layout)


def _find_python(text: str) -> Span | None:
    found = re.search(rf"""(?<=\(){KEY_A}=(['"]){VALUE_A}\1,\s*{KEY_B}=\1{VALUE_B}\1(?=\))""", text)
    return Span(*found.span(), PythonArguments()) if found else None


def _find_tags(text: str) -> Span | None:
    found = re.search(rf'(?s){KEY_A}(.*?)("?){VALUE_A}\2(.*?){KEY_B}.*?{VALUE_B}\2', text)
    if not found:
        return None
    to_value, quote, to_next_key = found.groups()
    after = text[found.end() :].replace(KEY_B, KEY)
    value_closer = _shared_tags(to_next_key.replace(KEY_A, KEY), after)
    key_opener = to_next_key.removeprefix(value_closer.replace(KEY, KEY_A)).lstrip()
    if not (value_closer and key_opener and to_value.strip() and text[: found.start()].endswith(key_opener)):
        return None

    tag = TAG.match(to_value)
    key_closer = tag[0] if tag else to_value[0]
    text_opener = to_value.removeprefix(key_closer).rstrip()
    tags = Tags(
        key_opener=key_opener,
        key_closer=key_closer,
        text_opener=text_opener,
        padding=to_value.removeprefix(key_closer + text_opener),
        value_closer=value_closer,
        bare_text=not quote,
    )
    return Span(found.start() - len(key_opener), found.end() + len(value_closer.replace(KEY, KEY_B)), tags)


def _shared_tags(to_next_key: str, after_last_value: str) -> str:
    """The whole tags that both texts start with. A tag ends where whitespace follows, or the next one begins."""
    shared = _shared_length(to_next_key, after_last_value)
    next_tag = re.escape(to_next_key.lstrip()[:1])
    ends = [
        end.end() for end in re.finditer(rf">(?=[\s<]|{next_tag})|\](?=[\s\[])", to_next_key) if end.end() <= shared
    ]
    return to_next_key[: max(ends, default=0)]


def _shared_length(one: Sequence[str], other: Sequence[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, one, other)))


def _with_notations(tags: Tags, samples: Samples) -> Tags:
    """Add how the template writes other values than plain strings."""

    def shown(value: object) -> str:
        after_key = samples.answer([(TOOL_A, {KEY_A: value})]).partition(KEY_A + tags.key_closer)[2]
        return after_key.partition(tags.value_closer.replace(KEY, KEY_A))[0]

    json_openers = []
    for value in OTHER_VALUES:
        text = shown(value)
        spellings = [spelling for spelling in (to_json(value), repr(value)) if text.endswith(spelling)]
        json_openers += [text.removesuffix(spelling).rstrip() for spelling in spellings]
    item = re.search(rf"{re.escape(tags.key_opener)}(\w+){re.escape(tags.key_closer)}", shown([7351]))
    before, _, after = shown(AWKWARD_TEXT).removeprefix(tags.text_opener + tags.padding).partition(AWKWARD_TEXT)
    return replace(
        tags,
        json_openers=tuple(dict.fromkeys(json_openers)) or (tags.text_opener,),
        python_values=shown({"k": 7351}).endswith(repr({"k": 7351})),
        item_key=item[1] if item else "",
        text_wrapper=(before, after) if before and after else None,
    )


def _reads_back(derived: Derived, samples: Samples) -> bool:
    """Whether the parser gets from the template's text the calls that went into it."""
    calls = [(TOOL_A, PROOF), (TOOL_B, {})][: 2 if derived.parallel else 1]
    reply = Reply({name: _schema_of(arguments) for name, arguments in calls})
    parser = ReplyParser(reply, derived.read_answer(reply, samples.reasoning))
    deltas = parser.feed(samples.answer(calls)) + parser.finish()
    names = [delta.name for delta in deltas if isinstance(delta, CallStart)]
    texts = [""] * len(names)
    for delta in deltas:
        if isinstance(delta, CallArguments):
            texts[delta.index] += delta.text
    return list(zip(names, map(parse_json, texts), strict=True)) == calls
