"""Render a conversation with a template, in the first form that the template accepts."""

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fitserve.chat.conversation import ChatError, Conversation, Tool
from fitserve.chat.dialect import Dialect
from fitserve.chat.formats.base import Entry
from fitserve.chat.history import ASSISTANT, TOOL, USER, entries_for, in_strictest_form, plain_entries, plainer
from fitserve.chat.listing import listed
from fitserve.chat.pictures import Pictures
from fitserve.chat.repairs import Quotes, with_a_question, without_stray_results
from fitserve.chat.sandbox import SANDBOX
from fitserve.chat.traced import concat
from fitserve.protocol.tokens import Mark, Part, Place, visible_bytes

RESERVED = {"messages", "tools", "custom_tools", "bos_token", "eos_token", "add_generation_prompt", *SANDBOX.globals}
MARKED_TURNS = 32  # the latest; far more than a conversation keeps checkpoints for


class Form(NamedTuple):
    entries: Sequence[Entry]
    tools: Sequence[Entry]


class RenderedPrompt:
    def __init__(self, dialect: Dialect, conversation: Conversation, tools: Sequence[Tool]) -> None:
        if not conversation.messages:
            raise ChatError("messages is empty. Send at least one message.")
        self._dialect, self._variables, self._continues = dialect, _variables(conversation), conversation.continues
        self._pictures = Pictures()
        self._stem = f"mark{secrets.token_hex(16)}"  # a word that no request can forge and no escaping changes
        self._opens = conversation.opens_a_turn
        tools = [tool for tool in tools if tool.listed] or tools
        entries = list(plain_entries(conversation.messages, self._pictures))
        self._quotes = Quotes(entries)
        entries = self._quotes.hidden()
        if not dialect.shows_stray_results:
            entries = list(without_stray_results(entries))
        refusals = []
        for form in _forms(dialect, entries, tools):
            try:
                self._text, self._form = self._render(form), form
                return
            except ChatError as error:
                refusals.append(error)
        raise refusals[0]

    def parts(self) -> list[Part]:
        return self._pictures.parts(self._text)

    def marks(self) -> list[Mark]:
        """Where a later request is likely to part from this one, in visible bytes of the text.

        They come from a second rendering, since a word in the first could change what the template does.
        """
        entries, places = list(self._form.entries), _places(self._form.entries)
        for index, ends in places.items():
            start, end = (f"{self._stem}{place}" if place else "" for place in ends)
            entries[index] = {**entries[index], "content": concat([start, entries[index]["content"], end])}
        try:
            *pieces, _ = re.split(rf"{self._stem}(\d)", self._render(self._form._replace(entries=entries)))
        except ChatError:
            return []
        marks, length = [], 0
        for text, place in zip(pieces[::2], pieces[1::2], strict=True):
            length += visible_bytes(self._pictures.without(text).encode())
            marks.append(Mark(length, Place(int(place))))
        return [*marks[:-1], Mark(length, Place.END)] if marks else []

    def _render(self, form: Form) -> str:
        if not self._continues:
            return self._quotes.restored(self._dialect.render(*form, self._variables, opens=self._opens))
        *earlier, last = form.entries
        end = f"{self._stem}end"
        begun = {**last, "content": concat([last["content"], end])}
        text = self._dialect.render([*earlier, begun], form.tools, self._variables, opens=False)
        if end not in text:
            raise ChatError("The model's chat template cannot continue an assistant's turn. End with a user's.")
        return self._quotes.restored(text[: text.index(end)])


def _forms(dialect: Dialect, plain: list[Entry], tools: Sequence[Tool]) -> Iterator[Form]:
    """The tools change last, since they stand at the start of the prompt."""
    entries, listing = entries_for(dialect, plain, tools), [listed(dialect, t) for t in tools if dialect.lists_tools]
    yield Form(entries, listing)
    yield Form(in_strictest_form(entries), listing)
    repaired = in_strictest_form(entries_for(dialect, list(without_stray_results(plain)), tools))
    for shown in (listing, *[plainer(listing)] * bool(listing)):
        yield Form(repaired, shown)
        yield Form(with_a_question(repaired), shown)


def _places(entries: Sequence[Entry]) -> dict[int, tuple[Place | None, Place]]:
    """What the start and the end of each entry are, by its index."""
    roles = [entry["role"] for entry in entries]
    questions = [index for index, role in enumerate(roles) if role == USER]
    last_results = [
        index for index, role in enumerate(roles) if role == TOOL and roles[index + 1 : index + 2] != [TOOL]
    ]
    first_answer = roles.index(ASSISTANT) if ASSISTANT in roles else len(roles)
    # Some agents put a message about the project before the task.
    openings = {*questions[:1], *[index for index in questions if index < first_answer][-1:]}
    return {
        index: (
            Place.OPENING if index in openings else Place.TURN if roles[index] == USER else None,
            Place.QUESTION if [index] == questions[-1:] else Place.TURN,
        )
        for index in {*openings, *questions[-1:], *sorted(questions + last_results)[-MARKED_TURNS:]}
    }


def _variables(conversation: Conversation) -> Mapping[str, Any]:
    if reserved := sorted(RESERVED & conversation.template_kwargs.keys()):
        raise ChatError(f"chat_template_kwargs cannot set {', '.join(reserved)}: the server does. Leave that out.")
    effort = conversation.reasoning_effort
    implied = {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return {**implied, **conversation.template_kwargs}
