"""What every tool-call format does alike."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from fitserve.chat.conversation import Schema
from fitserve.chat.grammar import Grammar
from fitserve.chat.reader import Reading
from fitserve.chat.reply import Reply
from fitserve.chat.thinking import Thinking
from fitserve.protocol.tokens import ReasoningBudget

Entry = dict[str, Any]  # a message as templates take it


def content_as_reasoning(entry: Entry, field: str) -> Entry:
    """For templates that have no place for content beside a call."""
    reasoning = "\n\n".join(filter(None, [entry.get("reasoning_content"), entry["content"]]))
    return {**entry, "content": "", field: reasoning} if reasoning and "tool_calls" in entry else entry


class Demand(Struct, frozen=True):
    """What an answer may be: calls to `tools`, JSON that matches `schema`, or free text that may end in calls."""

    tools: Mapping[str, Schema]
    many: bool
    schema: Schema | None
    free_text: bool


class Format(ABC):
    """How a family of models writes its answers."""

    parallel = True  # whether an answer can hold several calls
    writes_one_by_one = False  # its arguments, which must then be the properties of one object
    example = ""  # shown to the model where its template cannot describe tools

    @property
    def name(self) -> str:
        return re.sub(r"(?<!^)(?=[A-Z])", "_", type(self).__name__).lower()

    @abstractmethod
    def read_answer(self, reply: Reply, thinking: Thinking) -> Reading[None]:
        """Read to the end of the text."""

    @abstractmethod
    def answer_rule(self, grammar: Grammar, demand: Demand, thinking: Thinking) -> str:
        """The grammar of a whole answer."""

    def reasoning_budget(self, thinking: Thinking, tokens: int, message: str) -> ReasoningBudget:
        return ReasoningBudget(tokens, message, thinking.opener, thinking.closer, opened=thinking.opened)

    def adapt(self, entry: Entry) -> Entry:
        """A message of the history, as this family's templates need it."""
        return entry


class CallFormat(Format):
    """Reasoning first, then text in which a marker opens calls."""

    opener: str

    @abstractmethod
    def read_calls(self, reply: Reply) -> Reading[None]:
        """Read what follows the opener. Whatever is still recorded on return becomes content."""

    @abstractmethod
    def calls_rule(self, grammar: Grammar, demand: Demand) -> str:
        """The grammar of what follows the opener."""

    def read_answer(self, reply: Reply, thinking: Thinking) -> Reading[None]:
        yield from thinking.read(reply)
        yield from self.read_text_and_calls(reply)

    def read_text_and_calls(self, reply: Reply) -> Reading[None]:
        openers = [self.opener] if reply.tools else []
        while opener := (yield from reply.until(reply.content.write, *openers)):
            calls_before = reply.calls
            reply.record()
            yield from self.read_calls(reply)
            reply.not_a_call(opener if reply.calls == calls_before else "")

    def answer_rule(self, grammar: Grammar, demand: Demand, thinking: Thinking) -> str:
        answers = [] if demand.schema is None else [grammar.json(demand.schema)]
        if demand.free_text:
            answers.append(grammar.text_without(self.opener))
        if demand.tools:
            opening = grammar.text_through(self.opener) if demand.free_text else self.opening_rule(grammar)
            answers.append(f"{opening} {self.calls_rule(grammar, demand)}")
        return f"{thinking.rule(grammar)} {grammar.either(*answers)}"

    def opening_rule(self, grammar: Grammar) -> str:
        return f"{grammar.gap} {grammar.literal(self.opener)}"

    def each_opened(self, grammar: Grammar, demand: Demand, call: str) -> str:
        """For formats in which every call has an opener of its own."""
        call = grammar.either(call)
        more = f"({grammar.gap} {grammar.literal(self.opener)} {call})*" if demand.many else ""
        return f"{call} {more} {grammar.gap}"
