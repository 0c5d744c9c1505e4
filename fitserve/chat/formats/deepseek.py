"""DeepSeek's three formats. Each wraps all of an answer's calls in one section."""

from abc import abstractmethod

from fitserve.chat.conversation import Schema
from fitserve.chat.formats.base import CallFormat, Constraint
from fitserve.chat.formats.json_calls import read_arguments
from fitserve.chat.formats.tagged import Tags
from fitserve.chat.parse.reply import Reading, Reply
from fitserve.chat.schema.grammar import GrammarBuilder

BAR = "\N{FULLWIDTH VERTICAL LINE}"
DSML = f"{BAR}DSML{BAR}"
CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END, SEPARATOR = (
    f"<{BAR}tool▁{word}{BAR}>" for word in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)
TAGS = Tags(
    key_opener=f'<{DSML}parameter name="',
    key_closer='"',
    text_opener='string="true">',
    json_opener='string="false">',
    value_closer=f"</{DSML}parameter>",
)


class Section(CallFormat):
    """Between `opener` and `closer` stand the calls: `before_name`, a name, `after_name` and the arguments."""

    closer: str
    before_name: str
    after_name: str

    @abstractmethod
    def read_arguments(self, reply: Reply, name: str) -> Reading[None]:
        """Read from after `after_name` to the end of the call."""

    @abstractmethod
    def arguments_rule(self, grammar: GrammarBuilder, name: str, schema: Schema) -> str:
        """The grammar of what `read_arguments` reads."""

    def read_calls(self, reply: Reply) -> Reading[None]:
        while (mark := (yield from reply.skip_to(self.before_name, self.closer))) == self.before_name:
            name = yield from reply.name()
            if not name or not (yield from reply.accept(self.after_name)):
                return
            reply.start_call(name)
            yield from self.read_arguments(reply, name)
            reply.record()
        if mark and reply.calls:
            reply.stop_recording()

    def calls_rule(self, grammar: GrammarBuilder, constraint: Constraint) -> str:
        calls = [
            f"{grammar.literal(self.before_name + name + self.after_name)} {self.arguments_rule(grammar, name, schema)}"
            for name, schema in constraint.tools.items()
        ]
        repeated = grammar.repeated(grammar.either(*calls), many=constraint.parallel)
        return f"{grammar.gap} {repeated} {grammar.gap} {grammar.literal(self.closer)}"


class DeepSeek(Section):
    """V3.1 has the name, a separator and JSON. R1 and V3 put the JSON in a Markdown fence."""

    opener = CALLS_BEGIN
    closer = CALLS_END

    def __init__(self, *, fenced: bool) -> None:
        self.before_name = f"{CALL_BEGIN}function{SEPARATOR}" if fenced else CALL_BEGIN
        self.after_name = "\n```json\n" if fenced else SEPARATOR
        self._closers = ("```", CALL_END) if fenced else (CALL_END,)
        arguments = '{"parameter": "value"}' + ("\n```" if fenced else "")
        self.example = f"{CALLS_BEGIN}{self.before_name}tool_name{self.after_name}{arguments}{CALL_END}{CALLS_END}"

    def read_arguments(self, reply: Reply, name: str) -> Reading[None]:
        yield from read_arguments(reply, *self._closers)
        for closer in self._closers:
            yield from reply.skip_to(closer)

    def arguments_rule(self, grammar: GrammarBuilder, name: str, schema: Schema) -> str:
        return f"{grammar.json(schema)} {grammar.gap} {grammar.spaced(*self._closers)}"


class DeepSeekMarkup(Section):
    """V3.2 and V4 have `invoke` and `parameter` tags, and differ in the name of the section."""

    before_name = f'<{DSML}invoke name="'
    after_name = '">'
    call_closer = f"</{DSML}invoke>"

    json_arguments = False

    def __init__(self, section: str) -> None:
        self.opener = f"<{DSML}{section}>"
        self.closer = f"</{DSML}{section}>"

    def read_arguments(self, reply: Reply, name: str) -> Reading[None]:
        return TAGS.read(reply, name, self.call_closer)

    def arguments_rule(self, grammar: GrammarBuilder, name: str, schema: Schema) -> str:
        return f"{TAGS.rule(grammar, name, schema)} {grammar.literal(self.call_closer)}"
