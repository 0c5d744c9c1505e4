"""Decide whether an answer needs a grammar, and build it from the request's tools, schema or GBNF."""

from collections.abc import Callable, Mapping

from fitserve.chat.conversation import ChatError, Conversation, NamedTool, Schema
from fitserve.chat.formats import GENERIC
from fitserve.chat.formats.base import Constraint, Format
from fitserve.chat.formats.reasoning import ReasoningTags
from fitserve.chat.schema.grammar import GrammarBuilder, grammar_error, json_grammar
from fitserve.chat.schema.normalize import normalize, without
from fitserve.chat.schema.shape import ANY_OBJECT, CONSTRAINING_KEYWORDS, OBJECT_KEYWORDS
from fitserve.chat.schema.supported import Dropped, supported_subset


def answer_grammar(source: Schema | str, *, strict: bool) -> tuple[str, set[str]]:
    """The grammar of a raw completion, from a schema or from GBNF, and the keywords that it does not enforce."""
    if isinstance(source, str):
        return _lark_from_gbnf(source), set()
    schema, unenforced = _response_schema(source, strict=strict)
    return json_grammar(schema), unenforced


class TurnGrammar:
    """Builds the grammar of one chat answer, in the model's own format for reasoning and tool calls."""

    def __init__(self, format: Format, reasoning: ReasoningTags, new_builder: Callable[[], GrammarBuilder]) -> None:
        self.unenforced: set[str] = set()  # the keywords that had to be left out
        self._format = format
        self._reasoning = reasoning
        self._new_builder = new_builder

    def build(self, conversation: Conversation, tools: Mapping[str, Schema]) -> str | None:
        """The grammar, or None if the model may write anything."""
        has_schema = conversation.schema is not None
        if conversation.continues and (conversation.gbnf or has_schema):
            raise ChatError("An answer that has begun cannot be held to a schema or a grammar. Leave one out.")
        if conversation.gbnf:
            if tools or has_schema:
                raise ChatError("`grammar` cannot go with tools or a schema. Leave one out.")
            return self._from_gbnf(conversation.gbnf)
        constraint = self._constraint(conversation, tools)
        return self._from_constraint(constraint) if constraint else None

    def _from_gbnf(self, source: str) -> str:
        lark = _lark_from_gbnf(source)
        if not self._reasoning.opened:
            return lark
        grammar = self._new_builder()
        return grammar.finish(f"{self._reasoning.rule(grammar)} {grammar.nested(lark)}")

    def _from_constraint(self, constraint: Constraint) -> str:
        grammar = self._new_builder()
        return grammar.finish(self._format.answer_rule(grammar, constraint, self._reasoning))

    def _constraint(self, conversation: Conversation, tools: Mapping[str, Schema]) -> Constraint | None:
        choice = conversation.tool_choice
        parallel = conversation.parallel_tool_calls and self._format.parallel
        strict = {tool.name for tool in conversation.tools if tool.strict}

        def enforced(name: str) -> Schema:
            return self._enforceable_arguments(name, tools[name], strict=name in strict)

        if isinstance(choice, NamedTool):
            return Constraint({choice.name: enforced(choice.name)})
        if choice == "required":
            return Constraint({name: enforced(name) for name in tools}, parallel=parallel)

        # A model that was trained on its format writes better arguments unaided, in the order that it likes.
        needs_guidance = self._format is GENERIC
        forbids_parallel = self._format.parallel and not parallel
        constrains_calls = tools and (strict or needs_guidance or forbids_parallel)
        schema = conversation.schema
        if schema is None and not constrains_calls:
            return None
        if schema is not None:
            schema, unenforced = _response_schema(schema, strict=conversation.strict_schema)
            self.unenforced |= unenforced
        calls = {name: enforced(name) if needs_guidance or name in strict else ANY_OBJECT for name in tools}
        return Constraint(calls, parallel=parallel, schema=schema, free_text=schema is None)

    def _enforceable_arguments(self, tool: str, schema: Schema, *, strict: bool) -> Schema:
        """As much of a tool's schema as llguidance and the format can enforce. A strict tool must lose nothing."""
        schema, dropped = supported_subset(schema)
        if not self._format.json_arguments and "$ref" not in schema:
            unsupported = sorted((schema.keys() & CONSTRAINING_KEYWORDS) - OBJECT_KEYWORDS - {"anyOf"})
            dropped += [Dropped(keyword, "") for keyword in unsupported]
            schema = _declare_required_properties(without(schema, *unsupported))
        if strict and dropped:
            raise _cannot_enforce(f"The schema of the tool {tool!r}", dropped[0], strict=True)
        self.unenforced |= _loggable_keywords(dropped)
        if strict or self._compiles(tool, schema):
            return schema
        self.unenforced.add("a tool's parameters")
        return ANY_OBJECT

    def _compiles(self, tool: str, schema: Schema) -> bool:
        try:
            return not grammar_error(self._from_constraint(Constraint({tool: schema})))
        except ChatError:
            return False


def _response_schema(schema: Schema, *, strict: bool) -> tuple[Schema, set[str]]:
    """The part of a response's schema that can be enforced, and the keywords that cannot."""
    supported, dropped = supported_subset(normalize(schema))
    for item in dropped:
        if strict or item.keyword == "type":  # an unknown type is a mistake in the schema
            raise _cannot_enforce("The answer's schema", item, strict=strict)
    return supported, _loggable_keywords(dropped)


def _lark_from_gbnf(source: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        return gbnf_to_lark(source)
    except Exception as error:  # it raises nothing narrower
        reason = " ".join(str(error).split())[:200]
        raise ChatError(f"`grammar` is not GBNF with a `root` rule: {reason}") from None


def _declare_required_properties(schema: Schema) -> Schema:
    """Add a property of any type for every name that is required but not described."""
    declared = schema.get("properties", {})
    required = [name for variant in (schema, *schema.get("anyOf", ())) for name in variant.get("required", ())]
    missing: Schema = {name: {} for name in required if name not in declared}
    return schema | {"properties": declared | missing} if missing else schema


def _cannot_enforce(subject: str, dropped: Dropped, *, strict: bool) -> ChatError:
    where = f"of the property {dropped.path[:200]!r}" if dropped.path else "at its top"
    advice = "Change that, or leave `strict` out to have the rest enforced." if strict else "Correct it."
    return ChatError(f"{subject} cannot be enforced, because of `{dropped.keyword[:60]}` {where}. {advice}")


def _loggable_keywords(dropped: list[Dropped]) -> set[str]:
    """Only known keywords are named, since a client's own words must stay out of the log."""
    return {item.keyword if item.keyword in CONSTRAINING_KEYWORDS else "another keyword" for item in dropped}
