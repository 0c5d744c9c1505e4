"""Calls and arguments that are written as JSON."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from fitserve.chat.conversation import Schema
from fitserve.chat.grammar import Grammar
from fitserve.chat.reader import NAME, Reading
from fitserve.chat.reply import Reply

ARGUMENT_KEYS = ('"arguments"', '"parameters"')
KEYS = ('"name"', '"id"', '"type"', *ARGUMENT_KEYS)
# Templates that print a value without `tojson` teach their models these.
PYTHON_SPELLINGS = {"True": "true", "False": "false", "None": "null"}
NOT_JSON = object()


def decoded(text: str) -> Any:
    try:
        return msgspec.json.decode(PYTHON_SPELLINGS.get(text, text))
    except (ValueError, RecursionError):
        return NOT_JSON


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def read_arguments(reply: Reply, *closers: str) -> Reading[None]:
    yield from reply.space()
    if (yield from reply.peek()) == "{":
        yield from reply.json(reply.arguments, *closers)
    else:
        reply.arguments("{}")


def read_json_call(reply: Reply, *closers: str, unmarked: bool = False) -> Reading[bool]:
    """Read `{"name": ..., "arguments": ...}` with its keys in any order, and say whether it was a call.

    An unmarked object may as well be an ordinary answer, so it must name a known tool and have arguments.
    """
    name, arguments, started = "", None, False
    mark = yield from reply.skip_to("{")
    while mark in ("{", ",") and (key := (yield from reply.skip_to(*KEYS))) and (yield from reply.skip_to(":")):
        yield from reply.space()
        if started and key not in ('"id"', '"type"'):
            break
        if key in ARGUMENT_KEYS and name and (yield from reply.peek()) == "{":
            reply.start_call(name)
            yield from reply.json(reply.arguments, *closers)
            reply.record()
            started = True
        else:
            pieces: list[str] = []
            yield from reply.json(pieces.append, *closers)
            value = decoded("".join(pieces))
            if key in ARGUMENT_KEYS:
                arguments = value if isinstance(value, str) else "{}" if value is None else "".join(pieces)
            elif key == '"name"':
                name = value if isinstance(value, str) and NAME.fullmatch(value) else ""
                if not name or (unmarked and name not in reply.tools):
                    return False
        mark = yield from reply.skip_to(",", "}")
    if mark == "}" and name and not started and (arguments or not unmarked):
        reply.start_call(name)
        reply.arguments(arguments or "{}")
        return True
    if mark == "}" and started:
        reply.stop_recording()
    return started


def json_call_rule(grammar: Grammar, tools: Mapping[str, Schema], key: str = "arguments", extra: str = "") -> str:
    calls = [
        f"{grammar.spaced(to_json(name) + ',', to_json(key) + ':')} {grammar.gap} {grammar.json(schema)}"
        for name, schema in tools.items()
    ]
    opening = grammar.spaced("{", '"name":')
    return f'{opening} {grammar.gap} {grammar.either(*calls)} {extra} {grammar.gap} "}}"'
