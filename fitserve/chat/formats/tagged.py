"""Arguments that are written one by one between tags, with strings bare and other values as JSON."""

from collections.abc import Sequence

from msgspec import Struct

from fitserve.chat.conversation import ChatError, Schema
from fitserve.chat.formats.json_calls import NOT_JSON, parse_json, to_json
from fitserve.chat.parse.reply import Reading, Reply
from fitserve.chat.schema.grammar import GrammarBuilder
from fitserve.chat.schema.normalize import required_variants
from fitserve.chat.schema.shape import OBJECT_KEYWORDS, Shape

KEY = r"/[\w.-]{1,64}/"
PYTHON_RULES = {"boolean": ('"True"', '"False"'), "null": ('"None"',)}
SCHEMA_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


class Tags(Struct, frozen=True, kw_only=True):
    """The markers around one argument's key and value."""

    key_opener: str
    key_closer: str
    text_opener: str = ""
    json_opener: str = ""  # differs from `text_opener` where the format says which values are strings
    value_closer: str
    padding: str = ""  # on both sides of a value, and no part of it

    def read(self, reply: Reply, tool: str, *closers: str) -> Reading[None]:
        """Stream a call's arguments as a JSON object, and read the closers after them."""
        parameters = _parameters(reply.tools.get(tool, {}))
        reply.arguments("{")
        separator = ""
        while (yield from reply.skip_to(self.key_opener)):
            reply.record()
            key, closed = yield from reply.collect(self.key_closer)
            opener = (yield from reply.skip_to(self.text_opener, self.json_opener)) if self.text_opener else ""
            if not closed or (self.text_opener and not opener):
                reply.not_a_call(self.key_opener)
                break
            reply.stop_recording()
            reply.arguments(f"{separator}{to_json(key)}: ")
            separator = ", "
            shape = parameters.child(parameters.keywords.properties.get(key, parameters.keywords.additional_properties))
            if not (yield from self._read_value(reply, shape.branches(), opener)):
                return  # cut short, so the arguments must not look complete
        closed_call = ""
        for closer in closers:
            closed_call += yield from reply.skip_to(closer)
        if closed_call or (yield from reply.peek()):
            reply.arguments("}")

    def _read_value(self, reply: Reply, branches: Sequence[Shape], opener: str) -> Reading[str]:
        """Emit one value as JSON, and return its closer, or "" if the text ends first."""
        yield from reply.accept(self.padding)
        closers = (self.padding + self.value_closer, self.value_closer)
        tag_gives_type = self.text_opener != self.json_opener
        schema_says_text = bool(branches) and all(map(_is_bare, branches))
        is_text = opener == self.text_opener if tag_gives_type else schema_says_text
        if is_text:
            reply.arguments('"')
            closer = yield from reply.until(reply.string_argument, *closers)
            reply.arguments('"' if closer else "")
            return closer
        text, closer = yield from reply.collect(*closers)
        if not closer:
            reply.arguments(text)
            return ""
        value = parse_json(text.strip())
        is_json = value is not NOT_JSON and (tag_gives_type or _is_meant_as_json(value, branches))
        reply.arguments(to_json(value if is_json else text))
        return closer

    def rule(self, grammar: GrammarBuilder, tool: str, schema: Schema) -> str:
        """The grammar of a call's arguments."""
        return grammar.either(*(self._members_rule(grammar, tool, variant) for variant in required_variants(schema)))

    def _members_rule(self, grammar: GrammarBuilder, tool: str, schema: Schema) -> str:
        parameters = _parameters(schema)
        if not parameters.is_object:
            cause = ", ".join(sorted(parameters.constraints - OBJECT_KEYWORDS)) or "type or required"
            raise ChatError(
                f"This model writes a tool's arguments one by one, so a call to {tool!r} cannot be held to {cause} "
                "at the top of its parameters. Describe them as an object with properties, or leave `strict` out."
            )
        keywords = parameters.keywords
        members = []
        for key, value in keywords.properties.items():
            opening = grammar.literal(self.key_opener + key + self.key_closer)
            member = grammar.either(f"{opening} {self._value_rule(grammar, parameters.child(value))} {grammar.gap}")
            members.append(member if key in keywords.required else member + "?")
        if not members and keywords.additional_properties is not False:
            value_rule = self._value_rule(grammar, parameters.child(keywords.additional_properties))
            opening = f"{grammar.literal(self.key_opener)} {KEY} {grammar.literal(self.key_closer)}"
            members.append(f"({opening} {value_rule} {grammar.gap})*")
        return " ".join([grammar.gap, *members])

    def _value_rule(self, grammar: GrammarBuilder, shape: Shape) -> str:
        closer = self.padding + self.value_closer
        as_text = grammar.literal(self.text_opener + self.padding)
        as_json = grammar.literal(self.json_opener + self.padding)
        options = []
        for branch in shape.branches() or [shape]:
            if branch.is_text or not branch.constraints:
                options.append(f"{as_text} {branch.text_rule(grammar, closer)}")
            elif _is_bare(branch):
                options += [f"{as_text} {grammar.literal(choice + closer)}" for choice in branch.choices]
            if not _is_bare(branch):
                in_python = [rule for kind, rules in PYTHON_RULES.items() if branch.is_plain(kind) for rule in rules]
                value = grammar.either(grammar.json(branch.standalone()), *in_python)
                options.append(f"{as_json} {value} {grammar.literal(closer)}")
        return f"{grammar.gap if self.text_opener else ''} {grammar.either(*options)}"


def _parameters(schema: Schema) -> Shape:
    whole = Shape(schema, schema)
    branches = whole.branches()
    return branches[0] if len(branches) == 1 else whole


def _is_bare(branch: Shape) -> bool:
    """Whether a value is a string that stands without quotes.

    One with a pattern or a format keeps its quotes, since llguidance can enforce those only on JSON.
    """
    return branch.is_text or (bool(branch.choices) and all(isinstance(choice, str) for choice in branch.choices))


def _is_meant_as_json(value: object, branches: Sequence[Shape]) -> bool:
    """Whether text that parses as JSON, such as `12`, stands for that value and not for the string."""
    others = [branch for branch in branches if not _is_bare(branch)]
    if isinstance(value, str):
        return any(branch.constraints and branch.keywords.type in ("string", None) for branch in others)
    may_be_text = len(others) < len(branches) or any(branch.keywords.type == "string" for branch in others)
    return not may_be_text or any(branch.keywords.type in (None, *SCHEMA_TYPES[type(value)]) for branch in others)
