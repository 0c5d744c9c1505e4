"""`[TOOL_CALLS]f[ARGS]{"a": 1}`, and the older `[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]`."""

import hashlib
import re

from fitserve.chat.formats.base import CallFormat, Constraint, MessageDict
from fitserve.chat.formats.json_calls import json_call_rule, read_arguments, read_json_call
from fitserve.chat.parse.reply import Reading, Reply
from fitserve.chat.schema.grammar import GrammarBuilder

CALL_ID = "[a-zA-Z0-9]{9}"


def _valid_id(call_id: str) -> str:
    """An id of the one form that templates take. A hash keeps calls and results paired, and the prompt cacheable."""
    return call_id if re.fullmatch(CALL_ID, call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]


class Mistral(CallFormat):
    opener = "[TOOL_CALLS]"

    def __init__(self, *, with_id: bool = False) -> None:
        self._with_id = with_id

    def adapt_message(self, message: MessageDict) -> MessageDict:
        if "tool_calls" in message:
            return {**message, "tool_calls": [{**call, "id": _valid_id(call["id"])} for call in message["tool_calls"]]}
        if message["role"] == "tool":
            return {**message, "tool_call_id": _valid_id(message["tool_call_id"])}
        return message

    def read_calls(self, reply: Reply) -> Reading[None]:
        yield from reply.space()
        name = yield from reply.name()
        if (yield from reply.accept("[CALL_ID]")):
            yield from reply.name()
        if name and (yield from reply.accept("[ARGS]")):
            reply.start_call(name)
            yield from read_arguments(reply, self.opener)

    def calls_rule(self, grammar: GrammarBuilder, constraint: Constraint) -> str:
        call_id = f"({grammar.literal('[CALL_ID]')} /{CALL_ID}/)?" if self._with_id else ""
        calls = [
            f"{grammar.literal(name)} {call_id} {grammar.literal('[ARGS]')} {grammar.json(schema)}"
            for name, schema in constraint.tools.items()
        ]
        return self.repeated_calls_rule(grammar, constraint, grammar.either(*calls))


class MistralList(Mistral):
    """The older format, in which one opener is followed by a JSON list of calls."""

    def read_calls(self, reply: Reply) -> Reading[None]:
        mark = yield from reply.skip_to("[")
        while mark in ("[", ",") and (yield from read_json_call(reply)):
            reply.not_a_call()
            mark = yield from reply.skip_to(",", "]")
            reply.record()

    def calls_rule(self, grammar: GrammarBuilder, constraint: Constraint) -> str:
        id_key = grammar.spaced(",", '"id":')
        call = json_call_rule(grammar, constraint.tools, extra=f'({id_key} {grammar.gap} /"{CALL_ID}"/)?')
        return f'{grammar.gap} "[" {grammar.repeated(call, many=constraint.parallel, separator=",")} "]"'
