"""`<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>`: JSON with bare keys and a token for a quote."""

import re

from fitserve.chat.formats.base import CallFormat, Constraint, MessageDict, content_as_reasoning
from fitserve.chat.formats.json_calls import NOT_JSON, parse_json, to_json
from fitserve.chat.parse.reply import Reading, Reply
from fitserve.chat.schema.grammar import GrammarBuilder
from fitserve.chat.schema.normalize import required_variants
from fitserve.chat.schema.shape import Shape

QUOTE = '<|"|>'
CLOSER = "<tool_call|>"
BARE_KEY = re.compile(r'[^:,{}\[\]<"]*')
BARE_VALUE = re.compile(r"[^,}\]<]*")
KEY = r"/[\w.-]{1,64}:/"
ANY_KIND = ["string", "number", "boolean", "null", "array", "object"]


class Gemma(CallFormat):
    opener = "<|tool_call>"
    json_arguments = False

    def adapt_message(self, message: MessageDict) -> MessageDict:
        # The template would put text that came with a call after its result, and then fail to open the next turn.
        return content_as_reasoning(message, "reasoning_content")

    def read_calls(self, reply: Reply) -> Reading[None]:
        name = (yield from reply.skip_to("call:")) and (yield from reply.name())
        if name and (yield from reply.accept("{")):
            reply.start_call(name)
            yield from _read_object(reply)
            yield from reply.skip_to(CLOSER)

    def calls_rule(self, grammar: GrammarBuilder, constraint: Constraint) -> str:
        calls = [
            f"{grammar.literal(f'call:{name}')} {_value_rule(grammar, Shape(variant, variant))}"
            for name, schema in constraint.tools.items()
            for variant in required_variants(schema)
        ]
        return self.repeated_calls_rule(grammar, constraint, f"{grammar.either(*calls)} {grammar.literal(CLOSER)}")


def _read_object(reply: Reply) -> Reading[None]:
    """Translate the arguments to JSON piece by piece. Plain JSON passes through."""
    reply.arguments("{")
    brackets = ["{"]  # those that are open
    previous = "{"
    while brackets:
        mark = yield from reply.skip_to(QUOTE, '"', "{", "}", "[", "]", ",", ":")
        if mark == QUOTE:
            reply.arguments('"')
            if (yield from reply.until(reply.string_argument, QUOTE)):
                reply.arguments('"')
        elif mark:
            reply.arguments(mark)
            if mark == '"':
                yield from reply.rest_of_string(reply.arguments)
            elif mark in "{[":
                brackets.append(mark)
            elif mark in "}]":
                brackets.pop()
        else:
            is_key = brackets[-1] == "{" and previous in ("{", ",")
            word = (yield from reply.run(BARE_KEY if is_key else BARE_VALUE)).rstrip()
            if not word:
                return
            value = NOT_JSON if is_key else parse_json(word)
            reply.arguments(to_json(word if value is NOT_JSON else value))
        previous = mark


def _value_rule(grammar: GrammarBuilder, shape: Shape) -> str:
    def build() -> str:
        known = shape if shape.constraints else shape.child({"type": ANY_KIND})
        return " | ".join(_branch_rule(grammar, branch) for branch in known.branches() or [known])

    return grammar.recursive(f"{id(shape.root)} {to_json(shape.schema)}", build)


def _branch_rule(grammar: GrammarBuilder, shape: Shape) -> str:
    keywords = shape.keywords
    if not shape.constraints:
        return _value_rule(grammar, shape)
    if shape.is_text:
        return f"{grammar.literal(QUOTE)} {shape.text_rule(grammar, QUOTE)}"
    if shape.choices:
        spelled = [QUOTE + choice + QUOTE if isinstance(choice, str) else to_json(choice) for choice in shape.choices]
        return grammar.either(*map(grammar.literal, spelled))
    if shape.is_object:
        return f'"{{" {_members_rule(grammar, shape)} "}}"'
    if shape.is_plain("array", "items", "minItems", "maxItems") and keywords.max_items != 0:
        return _array_rule(grammar, shape)
    as_json = grammar.json(shape.standalone())
    return f'{as_json} | "None"' if shape.is_plain("null") else as_json


def _array_rule(grammar: GrammarBuilder, shape: Shape) -> str:
    keywords = shape.keywords
    item = _value_rule(grammar, shape.child(keywords.items))
    fewest_more = max(keywords.min_items - 1, 0)
    most_more = "" if keywords.max_items is None else keywords.max_items - 1
    more = "" if most_more == 0 else f'("," {item}){{{fewest_more},{most_more}}}'
    optional = "" if keywords.min_items else "?"
    return f'"[" ({item} {more}){optional} "]"'


def _members_rule(grammar: GrammarBuilder, shape: Shape) -> str:
    keywords = shape.keywords
    if not keywords.properties and keywords.additional_properties is not False:
        member = f"{KEY} {_value_rule(grammar, shape.child(keywords.additional_properties))}"
        return f'({member} ("," {member})*)?'
    # The template sorts keys, so that is the order that the model knows. The rules are built from the last key to the
    # first. Both stand for the keys from here on: `leading` if none came before, and `following` if one did.
    leading = following = '""'
    for key in sorted(keywords.properties, key=str.lower, reverse=True):
        is_bare = key and key == key.strip() and BARE_KEY.fullmatch(key)
        spelled = key if is_bare else to_json(key)
        member = f"{grammar.literal(spelled + ':')} {_value_rule(grammar, shape.child(keywords.properties[key]))}"
        if key in keywords.required:
            leading = grammar.either(f"{member} {following}")
            following = grammar.either(f'"," {member} {following}')
        else:
            leading = grammar.either(f"{member} {following}", leading)
            following = grammar.either(f'"," {member} {following}', following)
    return leading
