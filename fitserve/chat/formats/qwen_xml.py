"""`<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`, with each tag on its own line."""

from fitserve.chat.formats.base import CallFormat, Constraint
from fitserve.chat.formats.tagged import Tags
from fitserve.chat.parse.reply import Reading, Reply
from fitserve.chat.schema.grammar import GrammarBuilder

TAGS = Tags(key_opener="<parameter=", key_closer=">", value_closer="</parameter>", padding="\n")
CLOSERS = ("</function>", "</tool_call>")


class QwenXml(CallFormat):
    opener = "<tool_call>"
    json_arguments = False

    def read_calls(self, reply: Reply) -> Reading[None]:
        name = (yield from reply.skip_to("<function=")) and (yield from reply.name())
        if name and (yield from reply.accept(">")):
            reply.start_call(name)
            yield from TAGS.read(reply, name, *CLOSERS)

    def calls_rule(self, grammar: GrammarBuilder, constraint: Constraint) -> str:
        calls = [
            f"{grammar.literal(f'<function={name}>')} {TAGS.rule(grammar, name, schema)}"
            for name, schema in constraint.tools.items()
        ]
        return self.repeated_calls_rule(
            grammar, constraint, f"{grammar.gap} {grammar.either(*calls)} {grammar.spaced(*CLOSERS)}"
        )
