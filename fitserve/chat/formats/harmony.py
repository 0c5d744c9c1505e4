"""gpt-oss: an answer is a series of messages, whose headers say which are reasoning, content or a call."""

import re

from fitserve.chat.formats.base import Constraint, Format, MessageDict, content_as_reasoning
from fitserve.chat.formats.reasoning import ReasoningTags
from fitserve.chat.parse.reply import Reading, Reply
from fitserve.chat.schema.grammar import GrammarBuilder
from fitserve.protocol.tokens import ReasoningBudget

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.:/-]+)")
HEADER_WORDS = re.compile(r"<\|start\|>\w*|<\|channel\|>\w*")


class Harmony(Format):
    name = "harmony"
    parallel = False  # a call ends the answer

    def adapt_message(self, message: MessageDict) -> MessageDict:
        # Beside a call the template refuses to take both, and writes either as reasoning.
        return content_as_reasoning(message, "thinking")

    def reasoning_budget(self, reasoning: ReasoningTags, tokens: int, message: str) -> ReasoningBudget:
        return ReasoningBudget(tokens, message, f"{CHANNEL}analysis{MESSAGE}", END, next_message=f"{START}assistant")

    def read_answer(self, reply: Reply, reasoning: ReasoningTags) -> Reading[None]:
        while (yield from reply.peek()):
            space = yield from reply.space()
            if opener := (yield from reply.accept(START, CHANNEL, MESSAGE, "to=")):
                yield from _read_message(reply, opener)
            else:
                reply.content.write(space)
                yield from reply.until(reply.content.write, END)

    def answer_rule(self, grammar: GrammarBuilder, constraint: Constraint, reasoning: ReasoningTags) -> str:
        analysis = f"{grammar.literal(f'{CHANNEL}analysis{MESSAGE}')} {grammar.text_through(END)}"
        kind = f'(" "? {grammar.literal(CONSTRAIN)})? " "? "json"'
        body = f"({kind})? {grammar.literal(MESSAGE)}"
        answers = []
        if constraint.schema is not None:
            answers.append(f"{grammar.literal(f'{CHANNEL}final')} {body} {grammar.json(constraint.schema)}")
        if constraint.free_text:
            answers.append(f"{grammar.literal(f'{CHANNEL}final{MESSAGE}')} {grammar.text_without(END)}")
        channel = grammar.literal(f"{CHANNEL}commentary")
        for name, schema in constraint.tools.items():
            recipient = f'" " {grammar.literal(f"to=functions.{name}")}'
            answers.append(f"({recipient} {channel} | {channel} {recipient}) {body} {grammar.json(schema)}")
        return f"({analysis} {grammar.literal(f'{START}assistant')})? {grammar.either(*answers)}"


def _read_message(reply: Reply, opener: str) -> Reading[None]:
    """Read one message: its header, which starts with `opener`, and then its body."""
    header = complete = opener
    if opener != MESSAGE:
        rest, complete = yield from reply.collect(MESSAGE)
        header += rest
    recipient = RECIPIENT.search(header)
    if not complete:
        reply.content.write(header if recipient else HEADER_WORDS.sub("", header))
    elif recipient and reply.tools and recipient[1] != "assistant":
        reply.start_call(recipient[1])
        if (yield from reply.peek()) in ("", "<"):
            reply.arguments("{}")
        yield from reply.until(reply.arguments, END)
    else:
        channel = reply.reasoning if f"{CHANNEL}analysis" in header else reply.content
        yield from reply.until(channel.write, END)
