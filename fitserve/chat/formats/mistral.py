"""`[TOOL_CALLS]f[ARGS]{"a": 1}`, and the older `[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]`."""

import hashlib
import re

from fitserve.chat.formats.base import CallFormat, Demand, Entry
from fitserve.chat.formats.json_calls import json_call_rule, read_arguments, read_json_call
from fitserve.chat.grammar import Grammar
from fitserve.chat.reader import Reading
from fitserve.chat.reply import Reply

CALL_ID = "[a-zA-Z0-9]{9}"


def _acceptable(call_id: str) -> str:
    """The templates refuse any other id. A hash keeps calls and results paired, and the prompt cacheable."""
    return call_id if re.fullmatch(CALL_ID, call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]


class Mistral(CallFormat):
    opener = "[TOOL_CALLS]"

    def __init__(self, *, with_id: bool = False) -> None:
        self._with_id = with_id

    def adapt(self, entry: Entry) -> Entry:
        if "tool_calls" in entry:
            return {**entry, "tool_calls": [{**call, "id": _acceptable(call["id"])} for call in entry["tool_calls"]]}
        return {**entry, "tool_call_id": _acceptable(entry["tool_call_id"])} if entry["role"] == "tool" else entry

    def read_calls(self, reply: Reply) -> Reading[None]:
        yield from reply.space()
        name = yield from reply.name()
        if (yield from reply.accept("[CALL_ID]")):
            yield from reply.name()
        if name and (yield from reply.accept("[ARGS]")):
            reply.start_call(name)
            yield from read_arguments(reply, self.opener)

    def calls_rule(self, grammar: Grammar, demand: Demand) -> str:
        call_id = f"({grammar.literal('[CALL_ID]')} /{CALL_ID}/)?" if self._with_id else ""
        calls = [
            f"{grammar.literal(name)} {call_id} {grammar.literal('[ARGS]')} {grammar.json(schema)}"
            for name, schema in demand.tools.items()
        ]
        return self.each_opened(grammar, demand, grammar.either(*calls))


class MistralList(Mistral):
    def read_calls(self, reply: Reply) -> Reading[None]:
        mark = yield from reply.skip_to("[")
        while mark in ("[", ",") and (yield from read_json_call(reply)):
            reply.not_a_call()
            mark = yield from reply.skip_to(",", "]")
            reply.record()

    def calls_rule(self, grammar: Grammar, demand: Demand) -> str:
        id_key = grammar.spaced(",", '"id":')
        call = json_call_rule(grammar, demand.tools, extra=f'({id_key} {grammar.gap} /"{CALL_ID}"/)?')
        return f'{grammar.gap} "[" {grammar.repeated(call, many=demand.many, separator=",")} "]"'
