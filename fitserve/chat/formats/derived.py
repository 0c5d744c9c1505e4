"""The parser and the grammar of a format that `derive.py` has found in a template."""

import re
from copy import copy
from dataclasses import dataclass

from msgspec.structs import replace

from fitserve.chat.formats.base import Constraint, Format, MessageDict, content_as_reasoning
from fitserve.chat.formats.json_calls import CallHead, JsonArguments, JsonCall
from fitserve.chat.formats.markup import (
    HOLES,
    NAME,
    TAG,
    first_word,
    is_marked,
    markup_rule,
    optional_closers_rule,
    read_markup,
    skip_closers,
    words,
)
from fitserve.chat.formats.python_calls import PythonArguments
from fitserve.chat.formats.reasoning import ReasoningTags
from fitserve.chat.formats.tagged import Tags
from fitserve.chat.parse.reply import Reading, Reply
from fitserve.chat.schema.grammar import GrammarBuilder
from fitserve.chat.schema.tool_grammar import literal_pattern

Arguments = JsonCall | JsonArguments | Tags | PythonArguments


def marker_of(markup: str) -> str:
    """The start of the markup to look for in free text, or "" if all of it could as well be prose or JSON."""
    fixed = re.split(f"[{HOLES}]", markup.lstrip())[0]
    if tag := TAG.match(fixed):
        return tag[0]
    marker = first_word(fixed)
    if not re.search(r"[<>\[]", marker):  # a plain word, such as `Action:`
        marker = "".join(words(fixed)[:3]).rstrip()
    return marker if is_marked(marker) or re.search(r">|\w\[|```", marker) else ""


@dataclass(kw_only=True)
class Derived(Format):
    """An answer is reasoning, text, and then calls: an opening, arguments, `between`, arguments, and the closing."""

    name: str = "derived"
    arguments: Arguments
    opening: str  # at the start of an answer. Like the next two, it runs up to the arguments.
    opening_after_text: str  # "" if calls cannot follow text
    between: str  # "" if an answer has only one call
    closing: str
    ending: str = ""  # follows the closing, and holds the token that ends the answer

    # Some templates put markup around plain text too.
    text_opening: str = ""
    text_ending: str = ""

    example: str = ""
    text_field: str = ""  # of the reasoning, where the template would drop text that comes with a call

    def __post_init__(self) -> None:
        self.parallel = bool(self.between)
        self.json_arguments = isinstance(self.arguments, JsonCall | JsonArguments)

    def adapt_message(self, message: MessageDict) -> MessageDict:
        return content_as_reasoning(message, self.text_field) if self.text_field else message

    def after_prompt(self, prompt_ending: str, *, continues: bool) -> Format:
        is_in_text = continues or prompt_ending.rstrip().endswith(self.text_opening.strip())
        if not self.text_opening or not is_in_text:
            return self
        begun = copy(self)
        begun.text_opening = ""
        begun.opening = self.opening_after_text or self.opening
        return begun

    def read_answer(self, reply: Reply, reasoning: ReasoningTags) -> Reading[None]:
        while (yield from self._read_message(reply, reasoning)):
            reasoning = replace(reasoning, opened=False)

    def _read_message(self, reply: Reply, reasoning: ReasoningTags) -> Reading[bool]:
        """Read to the end of the answer or, where an answer is several messages, of one. Says if more may follow."""
        yield from reasoning.read(reply)
        has_called = yield from self._read_calls(reply, self.opening)
        if not has_called:
            yield from read_markup(reply, self.text_opening)

        call_marker = marker_of(self.opening_after_text) if reply.tools else ""
        endings = (marker_of(self.text_ending), reasoning.closer if reasoning.header else "")
        while marker := (yield from reply.until(reply.content.write, call_marker, *endings)):
            reply.unread(marker)
            if marker == call_marker and (yield from self._read_calls(reply, self.opening_after_text)):
                continue
            if marker in endings:
                yield from skip_closers(reply, self.text_ending)
                yield from reply.accept(marker)
                return True
            reply.content.write((yield from reply.accept(marker)))
        return False

    def _read_calls(self, reply: Reply, opening: str) -> Reading[bool]:
        """Read the calls that come next, and say whether there were any."""
        head = (yield from reply.attempt(self._read_head(reply, opening))) if reply.tools else None
        if not head:
            return False
        while head:
            reply.start_call(head.name)
            if isinstance(self.arguments, JsonCall):
                yield from self.arguments.read_rest(reply, head)
            else:
                yield from self.arguments.read(reply, head.name)
            head = (yield from reply.attempt(self._read_head(reply, self.between))) if self.between else None
        yield from skip_closers(reply, self.closing)
        yield from skip_closers(reply, self.ending)
        return True

    def _read_head(self, reply: Reply, markup: str) -> Reading[CallHead | None]:
        """Read up to a call's arguments. Where no tag marks it, a call must name a known tool."""
        unmarked = not is_marked(self.opening)
        name = yield from read_markup(reply, markup)
        if name is None:
            return None
        if isinstance(self.arguments, JsonCall):
            return (yield from self.arguments.read_head(reply, unmarked=unmarked))
        if unmarked and name not in reply.tools:
            return None
        if markup.rstrip().endswith(NAME):  # only what follows shows that the name is whole, and is no prose
            yield from reply.space()
            if (yield from reply.peek()) not in ("<", "[", "{"):
                return None
        return CallHead(name)

    def answer_rule(self, grammar: GrammarBuilder, constraint: Constraint, reasoning: ReasoningTags) -> str:
        text_opening = markup_rule(grammar, self.text_opening)
        answers = []
        if constraint.schema is not None:
            ending = optional_closers_rule(grammar, self.text_ending)
            answers.append(f"{text_opening} {grammar.json(constraint.schema)} {ending}")
        if constraint.free_text:
            answers.append(f"{text_opening} {self._text_rule(grammar, constraint)}")
        # Where nothing sets the two apart, free text that ends in calls has already allowed these.
        if constraint.tools and not (constraint.free_text and self._starts_like_text):
            answers.append(self._calls_rule(grammar, constraint, " " + self.opening.lstrip()))
        return f"{reasoning.rule(grammar)} {grammar.either(*answers)}"

    @property
    def _starts_like_text(self) -> bool:
        return not self.text_opening and bool(marker_of(self.opening_after_text))

    def _text_rule(self, grammar: GrammarBuilder, constraint: Constraint) -> str:
        """The grammar of free text, and of the calls or the markup that may end it."""
        marker, end_marker = marker_of(self.opening_after_text), marker_of(self.text_ending)
        if not marker and not self.text_opening:  # a call is told from text only by how it starts
            return rf"/\s*[^\s{literal_pattern(self.opening.lstrip()[:1] or '{')}](?s:.*)/"
        rules = [grammar.text_without(marker or end_marker) if marker or end_marker else "/(?s:.+)/"]
        if marker:
            rest = self.opening_after_text.lstrip().removeprefix(marker)
            rules.append(f"{grammar.text_through(marker)} {self._calls_rule(grammar, constraint, rest)}")
        if end_marker:
            rest = self.text_ending.lstrip().removeprefix(end_marker)
            rules.append(f"{grammar.text_through(end_marker)} {optional_closers_rule(grammar, rest)}")
        return grammar.either(*rules)

    def _calls_rule(self, grammar: GrammarBuilder, constraint: Constraint, opening: str) -> str:
        tools = constraint.tools
        arguments = {name: grammar.either(self.arguments.rule(grammar, name, tools[name])) for name in tools}

        def call_after(markup: str) -> str:
            if NAME not in markup:
                return f"{markup_rule(grammar, markup)} {grammar.either(*arguments.values())}"
            return grammar.either(*(f"{markup_rule(grammar, markup, name)} {arguments[name]}" for name in tools))

        more = f"({call_after(self.between)})*" if constraint.parallel else ""
        closing = markup_rule(grammar, self.closing)
        return f"{call_after(opening)} {more} {closing} {grammar.gap} {optional_closers_rule(grammar, self.ending)}"
