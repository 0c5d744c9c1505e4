"""Arguments that are written one by one between tags, with strings bare and other values as JSON."""

import re
from collections.abc import Sequence
from functools import partial

from msgspec import Struct

from fitserve.chat.conversation import Schema
from fitserve.chat.formats.json_calls import NOT_JSON, to_json
from fitserve.chat.formats.markup import KEY, comes_next, markup_rule, read_markup
from fitserve.chat.formats.one_by_one import (
    ANY_KEY,
    arguments_rule,
    is_plain_list,
    items_rule,
    literal_rule,
    members_rule,
    parameters_of,
    parse_literal,
    python_rule,
)
from fitserve.chat.parse.reply import Reading, Reply
from fitserve.chat.schema.grammar import GrammarBuilder
from fitserve.chat.schema.shape import Shape

SCHEMA_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
DEEPEST = 32  # of tags within tags; any deeper are text


class Key(Struct, frozen=True):
    name: str
    opens_text: bool  # the markup after it is that of a string


class Tags(Struct, frozen=True, kw_only=True):
    """The markup around one argument's key and value."""

    key_opener: str
    key_closer: str
    text_opener: str = ""
    json_openers: tuple[str, ...] = ("",)  # they differ from `text_opener` where the format gives a value's type
    padding: str = ""  # before a value, and no part of it
    value_closer: str  # it may repeat the key
    call_closer: str = ""  # the first word after the arguments
    bare_text: bool = True  # otherwise strings are JSON too
    python_values: bool = False  # lists and objects are written as Python prints them
    text_wrapper: tuple[str, str] | None = None  # around a string that holds markup, as CDATA is
    item_key: str = ""  # of a list's items, where lists and objects are written as tags too

    def read(self, reply: Reply, tool: str) -> Reading[None]:
        """Stream a call's arguments as a JSON object. If they are cut short, it does not look complete."""
        reply.arguments("{")
        if not (yield from self._read_members(reply, parameters_of(reply.tools.get(tool, {})), depth=0)):
            return
        if (yield from comes_next(reply, self.call_closer)) or not reply.ended:
            reply.arguments("}")

    def _read_members(self, reply: Reply, shape: Shape, depth: int, *, as_list: bool = False) -> Reading[bool]:
        """Read keys and values while there are any. Returns False if the text ends inside one."""
        keywords = shape.keywords
        separator = ""
        while key := (yield from reply.attempt(self._read_key(reply))):
            reply.arguments(separator if as_list else f"{separator}{to_json(key.name)}: ")
            separator = ", "
            schema = keywords.items if as_list else keywords.properties.get(key.name, keywords.additional_properties)
            if not (yield from self._read_value(reply, key, shape.child(schema), depth)):
                return False
        return True

    def _read_key(self, reply: Reply) -> Reading[Key | None]:
        if (yield from read_markup(reply, self.key_opener)) is None:
            return None
        name = yield from reply.run(re.compile(f"[^\n{re.escape(self.key_closer[0])}]*"))
        is_a_closing_tag = self.key_opener.endswith("<") and name.startswith("/")
        if is_a_closing_tag or not (yield from reply.accept(self.key_closer)):
            return None
        for opener in sorted({self.text_opener, *self.json_openers}, reverse=True):  # before any that it starts with
            if (yield from read_markup(reply, opener)) is not None:
                yield from reply.accept(self.padding)
                return Key(name, opener == self.text_opener)
        return None

    def _read_value(self, reply: Reply, key: Key, shape: Shape, depth: int) -> Reading[bool]:
        """Emit one value as JSON, and say whether it was closed."""
        closer = self.value_closer.replace(KEY, key.name)
        closers = (closer, closer.lstrip())
        branches = shape.branches()
        tag_gives_type = self.text_opener not in self.json_openers
        schema_says_text = bool(branches) and all(map(_is_bare, branches))
        is_text = self.bare_text and (key.opens_text if tag_gives_type else schema_says_text)

        if self.text_wrapper and (yield from reply.accept(self.text_wrapper[0])):
            return (yield from _read_text(reply, self.text_wrapper[1] + closer))
        if is_text:
            return (yield from _read_text(reply, *closers))
        if (
            self.item_key
            and depth < DEEPEST
            and (inner := (yield from reply.attempt(self._read_key(reply), keep=False)))
        ):
            return (yield from self._read_nested(reply, inner, shape, closer, depth + 1))

        text, closed = yield from reply.collect(*closers)
        if not closed:
            reply.arguments(text)
            return False
        kinds = {str(branch.keywords.type) for branch in branches}
        if self.item_key and not text and kinds & {"array", "object"}:
            reply.arguments("[]" if "array" in kinds else "{}")
            return True
        value = parse_literal(text.strip())
        is_json = value is not NOT_JSON and (tag_gives_type or not self.bare_text or _is_meant_as_json(value, branches))
        reply.arguments(to_json(value if is_json else text))
        return True

    def _read_nested(self, reply: Reply, first: Key, shape: Shape, closer: str, depth: int) -> Reading[bool]:
        by_kind = {str(branch.keywords.type): branch for branch in shape.branches()}
        is_list = first.name == self.item_key and ("array" in by_kind or "object" not in by_kind)
        branch = by_kind.get("array" if is_list else "object", shape.child({}))
        reply.arguments("[" if is_list else "{")
        is_whole = yield from self._read_members(reply, branch, depth, as_list=is_list)
        if not is_whole or not (yield from reply.skip_to(closer.lstrip())):
            return False
        reply.arguments("]" if is_list else "}")
        return True

    def rule(self, grammar: GrammarBuilder, tool: str, schema: Schema) -> str:
        """The grammar of a call's arguments."""
        return f"{grammar.gap} {arguments_rule(grammar, tool, schema, partial(self._member_rule, grammar))}"

    def _member_rule(self, grammar: GrammarBuilder, key: str | None, shape: Shape) -> str:
        if key is not None:
            opening = grammar.literal(self.key_opener + key + self.key_closer)
        else:
            opening = f"{grammar.literal(self.key_opener)} {ANY_KEY} {grammar.literal(self.key_closer)}"
        if key is None and KEY in self.value_closer:  # no grammar can say that two words are the same
            before, after = self.value_closer.split(KEY, 1)
            text = grammar.text_through(before, without=self.key_opener)
            nested = self._nested_rule(grammar, shape.child({"type": "object"})) if self.item_key else '""'
            value = f"({text} | {nested} {grammar.literal(before)}) {ANY_KEY} {grammar.literal(after)}"
        else:
            closer = self.value_closer.replace(KEY, key or "")
            branches = shape.branches() or [shape]
            value = grammar.either(
                *(rule for branch in branches for rule in self._value_rules(grammar, branch, closer))
            )
        return f"{opening} {value} {grammar.gap}"

    def _value_rules(self, grammar: GrammarBuilder, branch: Shape, closer: str) -> list[str]:
        padding = grammar.literal(self.padding)
        as_text = f"{markup_rule(grammar, self.text_opener)} {padding}"
        as_json = f"{grammar.either(*(markup_rule(grammar, opener) for opener in self.json_openers))} {padding}"
        if not self.bare_text:
            value = (
                grammar.lark_in_quotes(branch.keywords.lark) if branch.keywords.lark else literal_rule(grammar, branch)
            )
            return [f"({as_text} | {as_json}) {value} {grammar.literal(closer)}"]

        rules = []
        if branch.is_text or not branch.constraints:
            rules.append(f"{as_text} {branch.text_rule(grammar, closer)}")
        elif _is_bare(branch):
            rules += [f"{as_text} {grammar.literal(choice + closer)}" for choice in branch.choices]
        if self.item_key and (branch.is_object or is_plain_list(branch)):
            rules.append(f"{as_json} {self._nested_rule(grammar, branch)} {grammar.literal(closer)}")
        elif self.python_values and (branch.is_object or is_plain_list(branch)):
            rules.append(f"{as_json} {python_rule(grammar, branch)} {grammar.literal(closer)}")
        elif not _is_bare(branch):
            rules.append(f"{as_json} {literal_rule(grammar, branch)} {grammar.literal(closer)}")
        return rules

    def _nested_rule(self, grammar: GrammarBuilder, shape: Shape) -> str:
        def build() -> str:
            if shape.is_object:
                return members_rule(grammar, shape, partial(self._member_rule, grammar))
            item = self._member_rule(grammar, self.item_key, shape.child(shape.keywords.items))
            return items_rule(shape, grammar.either(item))

        return grammar.recursive(f"{id(shape.root)} {to_json(shape.schema)}", build)


def _read_text(reply: Reply, *closers: str) -> Reading[bool]:
    reply.arguments('"')
    closer = yield from reply.until(reply.string_argument, *closers)
    reply.arguments('"' if closer else "")
    return bool(closer)


def _is_bare(branch: Shape) -> bool:
    """Whether a value is a string that stands without quotes.

    One with a pattern or a format keeps its quotes, since llguidance can enforce those only on JSON.
    """
    return branch.is_text or (bool(branch.choices) and all(isinstance(choice, str) for choice in branch.choices))


def _is_meant_as_json(value: object, branches: Sequence[Shape]) -> bool:
    """Whether text that parses as JSON, such as `12`, stands for that value and not for the string."""
    others = [branch for branch in branches if not _is_bare(branch)]
    if isinstance(value, str):
        return any(branch.constraints and branch.keywords.type in ("string", None) for branch in others)
    may_be_text = len(others) < len(branches) or any(branch.keywords.type == "string" for branch in others)
    return not may_be_text or any(branch.keywords.type in (None, *SCHEMA_TYPES[type(value)]) for branch in others)
