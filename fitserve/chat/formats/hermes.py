"""`<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>`"""

from fitserve.chat.formats.base import CallFormat, Demand
from fitserve.chat.formats.json_calls import json_call_rule, read_json_call
from fitserve.chat.grammar import Grammar
from fitserve.chat.reader import Reading
from fitserve.chat.reply import Reply


class Hermes(CallFormat):
    opener = "<tool_call>"
    closer = "</tool_call>"
    example = '<tool_call>\n{"name": "tool_name", "arguments": {"parameter": "value"}}\n</tool_call>'

    def read_calls(self, reply: Reply) -> Reading[None]:
        if (yield from read_json_call(reply, self.closer)):
            reply.not_a_call()
            yield from reply.skip_to(self.closer)

    def calls_rule(self, grammar: Grammar, demand: Demand) -> str:
        call = json_call_rule(grammar, demand.tools)
        return self.each_opened(grammar, demand, f"{grammar.gap} {call} {grammar.gap} {grammar.literal(self.closer)}")
