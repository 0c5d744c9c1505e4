"""`<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>`: JSON with bare keys and a token for a quote."""

import re
from functools import partial

from fitserve.chat.formats.base import CallFormat, Constraint, MessageDict, content_as_reasoning
from fitserve.chat.formats.json_calls import NOT_JSON, parse_json, to_json
from fitserve.chat.formats.one_by_one import any_branch_rule, is_plain_list, items_rule, members_rule
from fitserve.chat.parse.reply import Reading, Reply
from fitserve.chat.schema.grammar import GrammarBuilder
from fitserve.chat.schema.normalize import required_variants
from fitserve.chat.schema.shape import Shape

QUOTE = '<|"|>'
CLOSER = "<tool_call|>"
BARE_KEY = re.compile(r'[^:,{}\[\]<"]*')
BARE_VALUE = re.compile(r"[^,}\]<]*")
KEY = r"/[\w.-]{1,64}:/"
COMMA = '","'


class Gemma(CallFormat):
    name = "gemma"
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
        call = grammar.either(f"{grammar.either(*calls)} {grammar.literal(CLOSER)}")
        more = f"({grammar.gap} {grammar.literal(self.opener)} {call})*" if constraint.parallel else ""
        return f"{call} {more} {grammar.gap}"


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
    return any_branch_rule(grammar, shape, "gemma", _branch_rule)


def _branch_rule(grammar: GrammarBuilder, shape: Shape) -> str:
    if not shape.constraints:
        return _value_rule(grammar, shape)
    if shape.is_text:
        return f"{grammar.literal(QUOTE)} {shape.text_rule(grammar, QUOTE)}"
    if shape.choices:
        spelled = [QUOTE + choice + QUOTE if isinstance(choice, str) else to_json(choice) for choice in shape.choices]
        return grammar.either(*map(grammar.literal, spelled))
    if shape.is_object:
        # The template sorts keys, so that is the order that the model knows.
        members = members_rule(grammar, shape, partial(_member_rule, grammar), COMMA, sort=True)
        return f'"{{" {members} "}}"'
    if is_plain_list(shape):
        item = _value_rule(grammar, shape.child(shape.keywords.items))
        return f'"[" {items_rule(shape, item, COMMA)} "]"'
    as_json = grammar.json(shape.standalone())
    return f'{as_json} | "None"' if shape.is_plain("null") else as_json


def _member_rule(grammar: GrammarBuilder, key: str | None, shape: Shape) -> str:
    if key is None:
        return f"{KEY} {_value_rule(grammar, shape)}"
    is_bare = key and key == key.strip() and BARE_KEY.fullmatch(key)
    spelled = key if is_bare else to_json(key)
    return f"{grammar.literal(spelled + ':')} {_value_rule(grammar, shape)}"
