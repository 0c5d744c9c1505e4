"""The markers that models put around their reasoning."""

from collections.abc import Container

from msgspec import Struct
from msgspec.structs import replace

from fitserve.chat.grammar import Grammar
from fitserve.chat.reader import Reading
from fitserve.chat.reply import Reply


class Thinking(Struct, frozen=True):
    opener: str
    closer: str
    possible: bool = True  # whether a grammar must leave room for it
    opened: bool = False  # by the prompt

    def after(self, prompt_ending: str) -> "Thinking":
        ending = prompt_ending.rstrip()
        if ending.endswith(self.opener):
            return replace(self, opened=True)
        return replace(self, possible=False) if ending.endswith(self.closer) else self

    def read(self, reply: Reply) -> Reading[None]:
        space = yield from reply.space()
        if (yield from reply.accept(self.opener)) or self.opened:
            reply.reasoning.markup()
            yield from reply.until(reply.reasoning.write, self.closer)
            reply.reasoning.markup()
            reply.reasoning.close()
            reply.content.markup()
        else:
            reply.content.write(space)

    def rule(self, grammar: Grammar) -> str:
        if self.opened:
            return f"{grammar.text_through(self.closer)} {grammar.gap}"
        if self.possible:
            return f"({grammar.gap} {grammar.literal(self.opener)} {grammar.text_through(self.closer)})? {grammar.gap}"
        return ""


THINK_TAGS = Thinking("<think>", "</think>")
STYLES = (
    Thinking("<|channel>thought", "<channel|>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<seed:think>", "</seed:think>"),
    Thinking("<mm:think>", "</mm:think>"),
    Thinking("<ifm|think>", "</ifm|think>"),
    Thinking("<|START_THINKING|>", "<|END_THINKING|>"),
    Thinking("<|inner_prefix|>", "<|inner_suffix|>"),
    Thinking("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
    THINK_TAGS,
)


def thinking_of(template_source: str, control_tokens: Container[str]) -> Thinking:
    for place in (template_source, control_tokens):
        for style in STYLES:
            if style.opener in place or style.closer in place:
                return style
    # Fine-tunes often think in these tags under their base model's template.
    return replace(THINK_TAGS, possible=False)
