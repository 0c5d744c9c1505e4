"""`<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>`, which is also the generic format."""

from fitserve.chat.formats.base import CallFormat, Constraint
from fitserve.chat.formats.json_calls import json_call_rule, read_json_call
from fitserve.chat.parse.reply import Reading, Reply
from fitserve.chat.schema.grammar import GrammarBuilder

MOST_CALLS = 8  # in one answer of the generic format


class Hermes(CallFormat):
    opener = "<tool_call>"
    closer = "</tool_call>"
    example = '<tool_call>\n{"name": "tool_name", "arguments": {"parameter": "value"}}\n</tool_call>'

    def read_calls(self, reply: Reply) -> Reading[None]:
        if (yield from read_json_call(reply, self.closer)):
            reply.not_a_call()
            yield from reply.skip_to(self.closer)

    def calls_rule(self, grammar: GrammarBuilder, constraint: Constraint) -> str:
        call = json_call_rule(grammar, constraint.tools)
        return self.repeated_calls_rule(
            grammar, constraint, f"{grammar.gap} {call} {grammar.gap} {grammar.literal(self.closer)}"
        )


class Generic(Hermes):
    """For templates that have no tools, or none that we can read. Calls are written into ordinary messages."""

    def repeated_calls_rule(self, grammar: GrammarBuilder, constraint: Constraint, call: str) -> str:
        """Allow no whitespace after a call: given a new line, an untrained model repeats the call without end."""
        call = grammar.either(call)
        return f"{call} ({grammar.literal(self.opener)} {call}){{0,{MOST_CALLS - 1}}}" if constraint.parallel else call
