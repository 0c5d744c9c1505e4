"""`{"name": "f", "parameters": {"a": 1}}` as the whole answer, or after `<|python_tag|>`."""

from fitserve.chat.conversation import ChatError, Schema
from fitserve.chat.formats.base import CallFormat, Demand
from fitserve.chat.formats.json_calls import json_call_rule, read_json_call
from fitserve.chat.grammar import LARK, Grammar
from fitserve.chat.reader import Reading
from fitserve.chat.reply import Reply
from fitserve.chat.schemas import ANY_OBJECT, combined
from fitserve.chat.thinking import Thinking

PROSE = r"/\s*[^{\s](?s:.*)/"  # anything that cannot be taken for a call


class Llama3(CallFormat):
    opener = "<|python_tag|>"
    parallel = False

    def read_answer(self, reply: Reply, thinking: Thinking) -> Reading[None]:
        yield from thinking.read(reply)
        if reply.tools:
            reply.record()
            yield from read_json_call(reply, unmarked=True)
            reply.not_a_call()
        yield from self.read_text_and_calls(reply)

    def read_calls(self, reply: Reply) -> Reading[None]:
        yield from read_json_call(reply)

    def answer_rule(self, grammar: Grammar, demand: Demand, thinking: Thinking) -> str:
        if demand.free_text:
            call = self.calls_rule(grammar, demand)
            return f"{thinking.rule(grammar)} ({PROSE} | {PROSE}? {grammar.literal(self.opener)} {call} | {call})"
        if demand.schema is None or not demand.tools:
            return super().answer_rule(grammar, demand, thinking)
        # An answer and a call both begin with a brace, and llguidance can only keep both open within one schema.
        if any(LARK in schema for schema in demand.tools.values()):
            raise ChatError("With this model a tool's grammar cannot go with a response schema. Leave one out.")
        options: list[Schema] = [{"$ref": "#/$defs/answer"}]
        definitions = {"answer": demand.schema}
        for index, (name, schema) in enumerate(demand.tools.items()):
            definitions[f"tool{index}"] = schema
            fields = {"name": {"const": name}, "parameters": {"$ref": f"#/$defs/tool{index}"}}
            options.append(
                {**ANY_OBJECT, "properties": fields, "required": list(fields), "additionalProperties": False}
            )
        either = grammar.json(combined({"anyOf": options}, definitions))
        marked = f"{grammar.literal(self.opener)} {self.calls_rule(grammar, demand)}"
        return f"{thinking.rule(grammar)} ({either} | {marked})"

    def opening_rule(self, grammar: Grammar) -> str:
        return f"({grammar.literal(self.opener)})?"

    def calls_rule(self, grammar: Grammar, demand: Demand) -> str:
        return json_call_rule(grammar, demand.tools, key="parameters")
