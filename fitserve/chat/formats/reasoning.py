"""The tags that models put around their reasoning: which a model uses, how to parse them, and their grammar."""

from collections.abc import Container

from msgspec import Struct
from msgspec.structs import replace

from fitserve.chat.parse.reply import Reading, Reply
from fitserve.chat.schema.grammar import GrammarBuilder


class ReasoningTags(Struct, frozen=True):
    opener: str
    closer: str
    possible: bool = True  # whether a grammar must leave room for it
    opened: bool = False  # the prompt ends with the opener

    def after_prompt(self, prompt_ending: str) -> "ReasoningTags":
        """The tags as the prompt leaves them. Its end may open the reasoning, or close it before it begins."""
        ending = prompt_ending.rstrip()
        if ending.endswith(self.opener):
            return replace(self, opened=True)
        return replace(self, possible=False) if ending.endswith(self.closer) else self

    def read(self, reply: Reply) -> Reading[None]:
        """Read the reasoning at the start of an answer, if there is any."""
        space = yield from reply.space()
        if (yield from reply.accept(self.opener)) or self.opened:
            reply.reasoning.markup()
            yield from reply.until(reply.reasoning.write, self.closer)
            reply.reasoning.markup()
            reply.reasoning.close()
            reply.content.markup()
        else:
            reply.content.write(space)

    def rule(self, grammar: GrammarBuilder) -> str:
        if self.opened:
            return f"{grammar.text_through(self.closer)} {grammar.gap}"
        if self.possible:
            return f"({grammar.gap} {grammar.literal(self.opener)} {grammar.text_through(self.closer)})? {grammar.gap}"
        return ""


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
    THINK_TAGS,
)


def find_reasoning_tags(template_source: str, control_tokens: Container[str]) -> ReasoningTags:
    for place in (template_source, control_tokens):
        for tags in KNOWN_TAGS:
            if tags.opener in place or tags.closer in place:
                return tags
    # Fine-tunes often think in these tags under their base model's template.
    return replace(THINK_TAGS, possible=False)
