"""`<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>`, for templates that show no calls that we can read."""

from fitserve.chat.formats.base import CallFormat, Constraint
from fitserve.chat.formats.json_calls import JsonCall
from fitserve.chat.formats.markup import read_markup
from fitserve.chat.parse.reply import Reading, Reply
from fitserve.chat.schema.grammar import GrammarBuilder

OPENER, CLOSER = "<tool_call>", "</tool_call>"
CALL = JsonCall(stops=(OPENER, CLOSER))
MOST_CALLS = 8  # in one answer


class Generic(CallFormat):
    """Calls are written into ordinary messages."""

    name = "generic"
    opener = OPENER
    closer = CLOSER
    example = '<tool_call>\n{"name": "tool_name", "arguments": {"parameter": "value"}}\n</tool_call>'

    def read_calls(self, reply: Reply) -> Reading[None]:
        if (yield from CALL.read_call(reply)):
            yield from read_markup(reply, CLOSER)

    def calls_rule(self, grammar: GrammarBuilder, constraint: Constraint) -> str:
        """Allow no whitespace after a call: given a new line, an untrained model repeats the call without end."""
        any_tool = grammar.either(*(CALL.rule(grammar, name, schema) for name, schema in constraint.tools.items()))
        call = grammar.either(f"{grammar.gap} {any_tool} {grammar.gap} {grammar.literal(CLOSER)}")
        return f"{call} ({grammar.literal(OPENER)} {call}){{0,{MOST_CALLS - 1}}}" if constraint.parallel else call
