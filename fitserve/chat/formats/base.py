"""The interface of a tool-call format: a parser for its answers, and a grammar for them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from fitserve.chat.conversation import Schema
from fitserve.chat.formats.reasoning import ReasoningTags
from fitserve.chat.parse.reply import Reading, Reply
from fitserve.chat.schema.grammar import GrammarBuilder
from fitserve.protocol.tokens import ReasoningBudget

MessageDict = dict[str, Any]  # a message as templates take it


def content_as_reasoning(message: MessageDict, field: str) -> MessageDict:
    """Move the text beside a call into the reasoning, for templates that have no place for it."""
    if "tool_calls" not in message:
        return message
    reasoning = "\n\n".join(filter(None, [message.get("reasoning_content"), message["content"]]))
    return {**message, "content": "", field: reasoning} if reasoning else message


class Constraint(Struct, frozen=True):
    """What an answer may be: calls to `tools`, JSON that matches `schema`, or free text that may end in calls."""

    tools: Mapping[str, Schema]
    parallel: bool = False
    schema: Schema | None = None
    free_text: bool = False


class Format(ABC):
    """How a family of models writes its answers."""

    name: str  # users see it
    parallel = True  # whether an answer can hold several calls
    json_arguments = True  # otherwise it writes them one by one, so they must be the properties of one object
    example = ""  # shown to the model where its template cannot describe tools

    @abstractmethod
    def read_answer(self, reply: Reply, reasoning: ReasoningTags) -> Reading[None]:
        """Parse a whole answer, to the end of its text."""

    @abstractmethod
    def answer_rule(self, grammar: GrammarBuilder, constraint: Constraint, reasoning: ReasoningTags) -> str:
        """The grammar of a whole answer."""

    def reasoning_budget(self, reasoning: ReasoningTags, tokens: int, message: str) -> ReasoningBudget:
        opener, closer, header = reasoning.opener, reasoning.closer, reasoning.header
        return ReasoningBudget(tokens, message, opener, closer, opened=reasoning.opened, next_message=header)

    def after_prompt(self, prompt_ending: str, *, continues: bool) -> "Format":
        """The format of what is left of an answer that the prompt may have begun."""
        return self

    def adapt_message(self, message: MessageDict) -> MessageDict:
        """Change a message of the history as this family's templates need it."""
        return message


class CallFormat(Format):
    """A hand-written format with reasoning first, and then text in which a marker opens calls."""

    opener: str

    @abstractmethod
    def read_calls(self, reply: Reply) -> Reading[None]:
        """Read what follows the opener. Whatever is still recorded on return becomes content."""

    @abstractmethod
    def calls_rule(self, grammar: GrammarBuilder, constraint: Constraint) -> str:
        """The grammar of what follows the opener."""

    def read_answer(self, reply: Reply, reasoning: ReasoningTags) -> Reading[None]:
        yield from reasoning.read(reply)
        yield from self.read_text_and_calls(reply)

    def read_text_and_calls(self, reply: Reply) -> Reading[None]:
        openers = [self.opener] if reply.tools else []
        while opener := (yield from reply.until(reply.content.write, *openers)):
            calls_before = reply.calls
            reply.record()
            yield from self.read_calls(reply)
            reply.not_a_call(opener if reply.calls == calls_before else "")

    def answer_rule(self, grammar: GrammarBuilder, constraint: Constraint, reasoning: ReasoningTags) -> str:
        answers = [] if constraint.schema is None else [grammar.json(constraint.schema)]
        if constraint.free_text:
            answers.append(grammar.text_without(self.opener))
        if constraint.tools:
            opening = grammar.text_through(self.opener) if constraint.free_text else self.opening_rule(grammar)
            answers.append(f"{opening} {self.calls_rule(grammar, constraint)}")
        return f"{reasoning.rule(grammar)} {grammar.either(*answers)}"

    def opening_rule(self, grammar: GrammarBuilder) -> str:
        return f"{grammar.gap} {grammar.literal(self.opener)}"
