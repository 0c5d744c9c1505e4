"""`<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>`"""

from fitserve.chat.formats.base import CallFormat, Constraint
from fitserve.chat.formats.tagged import Tags
from fitserve.chat.parse.reply import Reading, Reply
from fitserve.chat.schema.grammar import GrammarBuilder

TAGS = Tags(
    key_opener="<arg_key>",
    key_closer="</arg_key>",
    text_opener="<arg_value>",
    json_opener="<arg_value>",
    value_closer="</arg_value>",
)
CLOSER = "</tool_call>"


class Glm(CallFormat):
    opener = "<tool_call>"
    json_arguments = False

    def read_calls(self, reply: Reply) -> Reading[None]:
        yield from reply.space()
        name = yield from reply.name()
        yield from reply.space()
        if name and (yield from reply.peek()) == "<":
            reply.start_call(name)
            yield from TAGS.read(reply, name, CLOSER)

    def calls_rule(self, grammar: GrammarBuilder, constraint: Constraint) -> str:
        calls = [
            f"{grammar.literal(name)} {TAGS.rule(grammar, name, schema)}" for name, schema in constraint.tools.items()
        ]
        return self.repeated_calls_rule(grammar, constraint, f"{grammar.either(*calls)} {grammar.literal(CLOSER)}")
