"""`{"name": "f", "parameters": {"a": 1}}` as the whole answer, or after `<|python_tag|>`."""

from fitserve.chat.conversation import ChatError, Schema
from fitserve.chat.formats.base import CallFormat, Constraint
from fitserve.chat.formats.json_calls import JsonCall
from fitserve.chat.formats.reasoning import ReasoningTags
from fitserve.chat.parse.reply import Reading, Reply
from fitserve.chat.schema.grammar import LARK_KEYWORD, GrammarBuilder
from fitserve.chat.schema.shape import ANY_OBJECT, with_definitions

PROSE = r"/\s*[^{\s](?s:.*)/"  # anything that cannot be taken for a call
OPENER = "<|python_tag|>"
CALL = JsonCall(arguments_key='"parameters"', stops=(OPENER,))


class Llama3(CallFormat):
    name = "llama3"
    opener = OPENER
    parallel = False

    def read_answer(self, reply: Reply, reasoning: ReasoningTags) -> Reading[None]:
        yield from reasoning.read(reply)
        if reply.tools:
            yield from CALL.read_call(reply, unmarked=True)
        yield from self.read_text_and_calls(reply)

    def read_calls(self, reply: Reply) -> Reading[None]:
        yield from CALL.read_call(reply)

    def answer_rule(self, grammar: GrammarBuilder, constraint: Constraint, reasoning: ReasoningTags) -> str:
        if constraint.free_text:
            call = self.calls_rule(grammar, constraint)
            return f"{reasoning.rule(grammar)} ({PROSE} | {PROSE}? {grammar.literal(self.opener)} {call} | {call})"
        if constraint.schema is None or not constraint.tools:
            return super().answer_rule(grammar, constraint, reasoning)
        return self._schema_or_call_rule(grammar, constraint, constraint.schema, reasoning)

    def _schema_or_call_rule(
        self, grammar: GrammarBuilder, constraint: Constraint, response: Schema, reasoning: ReasoningTags
    ) -> str:
        """An answer and a call both begin with a brace, and llguidance can keep both open only within one schema."""
        if any(LARK_KEYWORD in schema for schema in constraint.tools.values()):
            raise ChatError("With this model a tool's grammar cannot go with a response schema. Leave one out.")
        options: list[Schema] = [{"$ref": "#/$defs/answer"}]
        definitions = {"answer": response}
        for index, (name, schema) in enumerate(constraint.tools.items()):
            definitions[f"tool{index}"] = schema
            fields = {"name": {"const": name}, "parameters": {"$ref": f"#/$defs/tool{index}"}}
            options.append(
                {**ANY_OBJECT, "properties": fields, "required": list(fields), "additionalProperties": False}
            )
        either = grammar.json(with_definitions({"anyOf": options}, definitions))
        marked = f"{grammar.literal(self.opener)} {self.calls_rule(grammar, constraint)}"
        return f"{reasoning.rule(grammar)} ({either} | {marked})"

    def opening_rule(self, grammar: GrammarBuilder) -> str:
        return f"({grammar.literal(self.opener)})?"

    def calls_rule(self, grammar: GrammarBuilder, constraint: Constraint) -> str:
        return grammar.either(*(CALL.rule(grammar, name, schema) for name, schema in constraint.tools.items()))
