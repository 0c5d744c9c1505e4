"""Calls and arguments that are written as JSON."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from fitserve.chat.conversation import Schema
from fitserve.chat.parse.reply import NAME, Reading, Reply
from fitserve.chat.schema.grammar import GrammarBuilder

ARGUMENT_KEYS = ('"arguments"', '"parameters"')
KEYS = ('"name"', '"id"', '"type"', *ARGUMENT_KEYS)
# Templates that print a value without `tojson` teach their models these.
PYTHON_SPELLINGS = {"True": "true", "False": "false", "None": "null"}
NOT_JSON = object()


def parse_json(text: str) -> Any:
    """The value, or `NOT_JSON`."""
    try:
        return msgspec.json.decode(PYTHON_SPELLINGS.get(text, text))
    except (ValueError, RecursionError):
        return NOT_JSON


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def read_arguments(reply: Reply, *closers: str) -> Reading[None]:
    """Stream a call's JSON object, or an empty one if the model wrote none."""
    yield from reply.space()
    if (yield from reply.peek()) == "{":
        yield from reply.json(reply.arguments, *closers)
    else:
        reply.arguments("{}")


def read_json_call(reply: Reply, *closers: str, unmarked: bool = False) -> Reading[bool]:
    """Read `{"name": ..., "arguments": ...}` with its keys in any order, and say whether it was a call.

    An unmarked object may as well be an ordinary answer, so it must name a known tool and have arguments.
    """
    name = ""
    early_arguments = None  # those that came before the name, or as something else than an object
    started = False
    mark = yield from reply.skip_to("{")
    while mark in ("{", ","):
        key = yield from reply.skip_to(*KEYS)
        if not key or not (yield from reply.skip_to(":")):
            break
        yield from reply.space()
        if started and key not in ('"id"', '"type"'):
            break
        if key in ARGUMENT_KEYS and name and (yield from reply.peek()) == "{":
            reply.start_call(name)
            yield from reply.json(reply.arguments, *closers)
            reply.record()
            started = True
        else:
            text = yield from _collect_value(reply, closers)
            if key in ARGUMENT_KEYS:
                early_arguments = _as_arguments(text)
            elif key == '"name"':
                name = _as_name(text)
                if not name or (unmarked and name not in reply.tools):
                    return False
        mark = yield from reply.skip_to(",", "}")

    if mark != "}":
        return started
    if started:
        reply.stop_recording()
        return True
    if not name or (unmarked and not early_arguments):
        return False
    reply.start_call(name)
    reply.arguments(early_arguments or "{}")
    return True


def _collect_value(reply: Reply, closers: tuple[str, ...]) -> Reading[str]:
    pieces: list[str] = []
    yield from reply.json(pieces.append, *closers)
    return "".join(pieces)


def _as_arguments(text: str) -> str:
    value = parse_json(text)
    if value is None:
        return "{}"
    return value if isinstance(value, str) else text  # some models put the JSON inside a string


def _as_name(text: str) -> str:
    value = parse_json(text)
    return value if isinstance(value, str) and NAME.fullmatch(value) else ""


def json_call_rule(
    grammar: GrammarBuilder, tools: Mapping[str, Schema], key: str = "arguments", extra: str = ""
) -> str:
    """The grammar of `{"name": ..., key: ...}` for any of the tools. `extra` is a rule for members after those."""
    calls = [
        f"{grammar.spaced(to_json(name) + ',', to_json(key) + ':')} {grammar.gap} {grammar.json(schema)}"
        for name, schema in tools.items()
    ]
    opening = grammar.spaced("{", '"name":')
    return f'{opening} {grammar.gap} {grammar.either(*calls)} {extra} {grammar.gap} "}}"'
