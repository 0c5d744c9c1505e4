"""Calls and arguments that are written as JSON."""

import json
from typing import Any

import msgspec
from msgspec import Struct

from fitserve.chat.conversation import Schema
from fitserve.chat.formats.markup import markup_rule, read_markup
from fitserve.chat.parse.reply import NAME, Reading, Reply
from fitserve.chat.schema.grammar import GrammarBuilder

# Models mix these up, whichever their template has.
ARGUMENT_KEYS = ('"arguments"', '"parameters"')
OTHER_KEYS = ('"id"', '"type"')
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


class JsonArguments(Struct, frozen=True):
    """`{"a": 1}`, after markup that has named the tool."""

    stops: tuple[str, ...] = ()  # each ends an object that the model left open

    def read(self, reply: Reply, tool: str) -> Reading[None]:
        yield from reply.space()
        if (yield from reply.peek()) == "{":
            yield from reply.json(reply.arguments, *self.stops)
        elif not reply.ended:
            reply.arguments("{}")

    def rule(self, grammar: GrammarBuilder, tool: str, schema: Schema) -> str:
        return grammar.json(schema)


class CallHead(Struct, frozen=True):
    name: str
    arguments: str | None = None  # if they have been read already


class JsonCall(Struct, frozen=True):
    """`{"name": "f", "arguments": {"a": 1}}`, which is read with its keys in any order. Keys are in their quotes."""

    name_key: str = '"name"'
    arguments_key: str = '"arguments"'
    before: tuple[tuple[str, str], ...] = ()  # further keys, such as the call's id, with the markup of their values
    after: tuple[tuple[str, str], ...] = ()
    layout: str = " "  # the longest that the template puts between them
    stops: tuple[str, ...] = ()  # each ends a value that the model left open

    def read_call(self, reply: Reply, *, unmarked: bool = False) -> Reading[bool]:
        """Read a call if one comes next, and say whether it did.

        An unmarked object may as well be an ordinary answer, so it must name a known tool and have arguments.
        """
        head = yield from reply.attempt(self.read_head(reply, unmarked=unmarked))
        if head:
            reply.start_call(head.name)
            yield from self.read_rest(reply, head)
        return head is not None

    def read_head(self, reply: Reply, *, unmarked: bool) -> Reading[CallHead | None]:
        """Read as far as it takes to know that this is a call."""
        name = ""
        early_arguments = None  # those that came before the name, or as something else than an object
        argument_keys = (self.arguments_key, *ARGUMENT_KEYS)
        mark = yield from reply.skip_to("{")
        while mark in ("{", ","):
            key = yield from _read_key(reply, self.name_key, *argument_keys, *self._other_keys)
            if not key:
                return None
            if key in argument_keys and name and (yield from reply.peek()) == "{":
                return CallHead(name)
            text = yield from self._collect_value(reply)
            if key in argument_keys:
                early_arguments = _as_arguments(text)
            elif key == self.name_key:
                name = _as_name(text)
                if not name or (unmarked and name not in reply.tools):
                    return None
            mark = yield from reply.skip_to(",", "}")
        if mark != "}" or not name or (unmarked and not early_arguments):
            return None
        return CallHead(name, early_arguments or "{}")

    def read_rest(self, reply: Reply, head: CallHead) -> Reading[None]:
        if head.arguments is not None:
            reply.arguments(head.arguments)
            return
        yield from reply.json(reply.arguments, *self.stops)
        while (yield from reply.attempt(self._read_other_member(reply))):
            pass
        yield from read_markup(reply, "}")

    def rule(self, grammar: GrammarBuilder, tool: str, schema: Schema) -> str:
        space = grammar.layout(self.layout)

        def member(key: str, value: str) -> str:
            return f"{grammar.literal(key + ':')} {grammar.gap} {value}"

        before = [f'({member(key, markup_rule(grammar, value))} "," {space})?' for key, value in self.before]
        after = [f'("," {space} {member(key, markup_rule(grammar, value))})?' for key, value in self.after]
        name = member(self.name_key, grammar.literal(to_json(tool) + ","))
        arguments = member(self.arguments_key, grammar.json(schema))
        return " ".join(['"{"', space, *before, name, space, arguments, *after, space, '"}"'])

    @property
    def _other_keys(self) -> tuple[str, ...]:
        return (*OTHER_KEYS, *(key for key, _ in self.before + self.after))

    def _read_other_member(self, reply: Reply) -> Reading[bool | None]:
        if not (yield from reply.skip_to(",")) or not (yield from _read_key(reply, *self._other_keys)):
            return None
        yield from self._collect_value(reply)
        return True

    def _collect_value(self, reply: Reply) -> Reading[str]:
        pieces: list[str] = []
        yield from reply.json(pieces.append, *self.stops)
        return "".join(pieces)


def _read_key(reply: Reply, *keys: str) -> Reading[str]:
    key = yield from reply.skip_to(*keys)
    if not key or not (yield from reply.skip_to(":")):
        return ""
    yield from reply.space()
    return key


def _as_arguments(text: str) -> str:
    value = parse_json(text)
    if value is None:
        return "{}"
    return value if isinstance(value, str) else text  # some models put the JSON inside a string


def _as_name(text: str) -> str:
    value = parse_json(text)
    return value if isinstance(value, str) and NAME.fullmatch(value) else ""
