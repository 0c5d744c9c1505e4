"""Arguments that are written as in a Python call: `a=1, b='text'`, up to the closing bracket."""

import re

from msgspec import Struct

from fitserve.chat.conversation import Schema
from fitserve.chat.formats.json_calls import NOT_JSON, to_json
from fitserve.chat.formats.markup import comes_next, read_markup
from fitserve.chat.formats.one_by_one import ANY_KEY, COMMA, arguments_rule, parse_literal, python_rule
from fitserve.chat.parse.reply import Reading, Reply
from fitserve.chat.schema.grammar import GrammarBuilder
from fitserve.chat.schema.shape import Shape

KEY = re.compile(r"""[^\s=,()\[\]'"]*""")
FOUR_HEX_DIGITS = re.compile(r"[0-9a-fA-F]{4}")
JSON_ESCAPES = set('"\\/bfnrt')
QUOTES = ("'", '"')


class PythonArguments(Struct, frozen=True):
    def read(self, reply: Reply, tool: str) -> Reading[None]:
        """Stream the arguments as a JSON object."""
        reply.arguments("{")
        separator = ""
        while key := (yield from reply.attempt(_read_key(reply))):
            reply.arguments(f"{separator}{to_json(key)}: ")
            separator = ", "
            if quote := (yield from reply.accept(*QUOTES)):
                yield from _read_string(reply, quote)
            else:
                yield from _read_literal(reply)
            yield from read_markup(reply, ",")
        if (yield from comes_next(reply, ")")):
            reply.arguments("}")

    def rule(self, grammar: GrammarBuilder, tool: str, schema: Schema) -> str:
        def member(key: str | None, shape: Shape) -> str:
            opening = f'{ANY_KEY} "="' if key is None else grammar.literal(f"{key}=")
            return f"{opening} {python_rule(grammar, shape)}"

        return arguments_rule(grammar, tool, schema, member, COMMA)


def _read_key(reply: Reply) -> Reading[str | None]:
    yield from reply.space()
    key = yield from reply.run(KEY)
    if not key or not (yield from reply.skip_to("=")):
        return None
    yield from reply.space()
    return key


def _read_string(reply: Reply, quote: str) -> Reading[None]:
    """Templates do not escape quotes, so one ends the string only if the call goes on after it."""
    reply.arguments('"')
    while mark := (yield from reply.until(reply.string_argument, quote, "\\")):
        if mark == "\\":
            yield from _read_escape(reply)
        elif (yield from reply.attempt(_read_what_follows_a_value(reply), keep=False)):
            reply.arguments('"')
            return
        else:
            reply.string_argument(quote)


def _read_escape(reply: Reply) -> Reading[None]:
    letter = yield from reply.character()
    if letter in JSON_ESCAPES:
        reply.arguments("\\" + letter)
    elif letter == "u" and (digits := (yield from reply.attempt(_read_hex_digits(reply)))):
        reply.arguments(f"\\u{digits}")
    else:
        reply.string_argument(letter if letter == "'" else "\\" + letter)


def _read_hex_digits(reply: Reply) -> Reading[str | None]:
    digits = ""
    for _ in range(4):
        digits += yield from reply.character()
    return digits if FOUR_HEX_DIGITS.fullmatch(digits) else None


def _read_what_follows_a_value(reply: Reply) -> Reading[bool | None]:
    if (yield from reply.skip_to(",")) and (yield from reply.attempt(_read_key(reply))):
        return True
    if not (yield from reply.skip_to(")")):
        return None
    return (yield from reply.peek()) in ("", ",", "]", "<", "\n") or None


def _read_literal(reply: Reply) -> Reading[None]:
    """Read up to the comma or bracket that ends the value."""
    pieces: list[str] = []
    depth = 0
    while mark := (yield from reply.until(pieces.append, *"([{}]),", *QUOTES)):
        if depth == 0 and mark in ",)]}":
            reply.unread(mark)
            break
        pieces.append(mark)
        if mark in QUOTES:
            yield from reply.rest_of_string(pieces.append, mark)
        elif mark != ",":
            depth += 1 if mark in "([{" else -1
    text = "".join(pieces).strip()
    value = parse_literal(text)
    reply.arguments(to_json(text if value is NOT_JSON else value) if mark else text)
