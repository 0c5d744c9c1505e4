"""The tags that models put around their reasoning: which a model uses, how to parse them, and their grammar."""

import re
from collections.abc import Container

from msgspec import Struct
from msgspec.structs import replace

from fitserve.chat.parse.reply import Reading, Reply
from fitserve.chat.schema.grammar import GrammarBuilder


class ReasoningTags(Struct, frozen=True):
    opener: str
    closer: str
    header: str = ""  # of the next message, where reasoning is a message of its own
    possible: bool = True  # whether a grammar must leave room for it
    opened: bool = False  # the prompt ends with the opener

    def after_prompt(self, prompt_ending: str) -> "ReasoningTags":
        """The tags as the prompt leaves them. Its end may open the reasoning, or close it before it begins."""
        ending = prompt_ending.rstrip()
        if ending.endswith(self.opener):
            return replace(self, opened=True)
        closed = self.opener + self.closer if self.header else self.closer  # any message ends as reasoning does
        return replace(self, possible=False) if ending.endswith(closed) else self

    def read(self, reply: Reply) -> Reading[None]:
        """Read the reasoning at the start of an answer, if there is any."""
        yield from reply.accept(self.header)
        space = yield from reply.space()
        if (yield from reply.accept(self.opener)) or self.opened:
            reply.reasoning.markup()
            yield from reply.until(reply.reasoning.write, self.closer)
            reply.reasoning.markup()
            reply.reasoning.close()
            reply.content.markup()
            yield from reply.accept(self.header)
        elif self.possible and not self.header and (yield from reply.accept(self.closer)):  # it declines to reason
            reply.content.markup()
        else:
            reply.unread(space)

    def rule(self, grammar: GrammarBuilder) -> str:
        header = grammar.literal(self.header) if self.header else ""
        start = f"({header})?" if header else ""
        if not self.opened and not self.possible:
            return start
        rest = f"{grammar.text_through(self.closer)} {header}"
        if self.opened:
            return f"{rest} {grammar.gap}"
        declined = "" if header else f"| {grammar.literal(self.closer)}"
        return f"{start} ({grammar.gap} ({grammar.literal(self.opener)} {rest} {declined}))? {grammar.gap}"


THINK_TAGS = ReasoningTags("<think>", "</think>")
KNOWN_TAGS = (
    ReasoningTags("<|channel>thought", "<channel|>"),
    ReasoningTags("[THINK]", "[/THINK]"),
    ReasoningTags("<seed:think>", "</seed:think>"),
    ReasoningTags("<mm:think>", "</mm:think>"),
    ReasoningTags("<ifm|think>", "</ifm|think>"),
    ReasoningTags("<|START_THINKING|>", "<|END_THINKING|>"),
    ReasoningTags("<|inner_prefix|>", "<|inner_suffix|>"),
    ReasoningTags("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
    ReasoningTags("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    THINK_TAGS,
)
KNOWN_MESSAGES = (
    ReasoningTags("to=self<|message|>", "<|eom|>", header="<|start|>assistant"),
    ReasoningTags("<|content_thinking|>", "<|end_message|>", header="<|message_model|>"),
    ReasoningTags("<|think|>", "<|end|>", header="<|begin|>assistant"),
)
# Fine-tunes often think in these tags under their base model's template.
NO_TAGS = replace(THINK_TAGS, possible=False)


def known_tags_in(place: Container[str]) -> ReasoningTags | None:
    """The tags that a template's source, a prompt or a vocabulary shows."""
    for tags in KNOWN_TAGS:
        if tags.opener in place or tags.closer in place:
            return tags
    for tags in KNOWN_MESSAGES:
        if tags.opener in place and tags.header in place:
            return tags
    return None


def tags_around(thought: str, prompt: str) -> ReasoningTags | None:
    """The pair of tags, such as `<x>` and `</x>`, that a template has put around this thought."""
    pair = re.search(rf"(([<\[])([^<>\[\]]+[>\]]))\s*{thought}\s*(\2/\3)", prompt)
    return ReasoningTags(str.__str__(pair[1]), str.__str__(pair[4])) if pair else None
