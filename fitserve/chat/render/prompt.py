"""Render a conversation as a prompt, trying repairs of its history until the template accepts it."""

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fitserve.chat.conversation import ChatError, Conversation, Tool
from fitserve.chat.formats.base import MessageDict
from fitserve.chat.formats.reasoning import KNOWN_TAGS
from fitserve.chat.render import history
from fitserve.chat.render.capabilities import ProbedTemplate, ToolDict
from fitserve.chat.render.history import ASSISTANT, TOOL, USER
from fitserve.chat.render.sandbox import SANDBOX
from fitserve.chat.render.tools import simplify_types, tool_for_template
from fitserve.chat.render.trusted_text import concat, mask_of, split_by_trust, with_mask
from fitserve.protocol.tokens import Mark, Media, Part, Place, visible_bytes

RESERVED = {"messages", "tools", "custom_tools", "bos_token", "eos_token", "add_generation_prompt", *SANDBOX.globals}
MARKED_TURNS = 32  # the latest; far more than a conversation keeps checkpoints for


class TemplateInput(NamedTuple):
    messages: Sequence[MessageDict]
    tools: Sequence[ToolDict]


class RenderedPrompt:
    def __init__(self, template: ProbedTemplate, conversation: Conversation, tools: Sequence[Tool]) -> None:
        if not conversation.messages:
            raise ChatError("messages is empty. Send at least one message.")
        self._template = template
        self._conversation = conversation
        self._variables = _template_variables(conversation)
        self._sentinel = _sentinel("mark")
        self._media = MediaPlaceholders()

        messages = history.to_message_dicts(conversation.messages, self._media.flatten)
        self._markup = QuotedMarkup(messages)
        listed_tools = [tool for tool in tools if tool.listed] or tools
        self._input, self._text = self._render_first_accepted(self._markup.hide(), listed_tools)

    def parts(self) -> list[Part]:
        """The prompt as trusted text, untrusted text, pictures and clips."""
        return self._media.split(self._text)

    def checkpoint_marks(self) -> list[Mark]:
        """Where a later request is likely to part from this one, in visible bytes of the text.

        They come from a second rendering, since a sentinel in the first could change what the template does.
        """
        messages = list(self._input.messages)
        for index, (start, end) in _places_to_mark(messages).items():
            before = f"{self._sentinel}{start}" if start else ""
            content = concat([before, messages[index]["content"], f"{self._sentinel}{end}"])
            messages[index] = {**messages[index], "content": content}
        try:
            marked = self._render(TemplateInput(messages, self._input.tools))
        except ChatError:
            return []

        marks = []
        length = position = 0
        for sentinel in re.finditer(rf"{self._sentinel}(\d)", marked):
            text = self._media.remove_from(marked[position : sentinel.start()])
            length += visible_bytes(text.encode())
            position = sentinel.end()
            marks.append(Mark(length, Place(int(sentinel[1]))))
        if marks:
            marks[-1] = Mark(length, Place.END)
        return marks

    def _render_first_accepted(self, messages: list[MessageDict], tools: Sequence[Tool]) -> tuple[TemplateInput, str]:
        refusals = []
        for candidate in _inputs_to_try(self._template, messages, tools):
            try:
                return candidate, self._render(candidate)
            except ChatError as error:
                refusals.append(error)
        if not self._template.shows_a_question:
            raise ChatError(f"{refusals[0]} If it needs variables of its own, send them in chat_template_kwargs.")
        raise refusals[0]

    def _render(self, given: TemplateInput) -> str:
        if self._conversation.continues:
            text = self._render_unfinished(given)
        else:
            text = self._template.render(*given, self._variables, add_generation_prompt=self._conversation.opens_a_turn)
        return self._markup.restore(text)

    def _render_unfinished(self, given: TemplateInput) -> str:
        """Cut the prompt where the last message's text ends, so that the model goes on with it."""
        *earlier, last = given.messages
        end = f"{self._sentinel}end"
        begun = {**last, "content": concat([last["content"], end])}
        text = self._template.render([*earlier, begun], given.tools, self._variables, add_generation_prompt=False)
        if end not in text:
            raise ChatError("The model's chat template cannot continue an assistant's turn. End with a user's.")
        return text[: text.index(end)]


def _inputs_to_try(
    template: ProbedTemplate, messages: list[MessageDict], tools: Sequence[Tool]
) -> Iterator[TemplateInput]:
    """The conversation with more and more repairs. The tools change last, since they start the prompt."""
    if not template.supports_orphan_results:
        messages = history.without_orphan_results(messages)
    fitted = history.fit_to_template(template, messages, tools)
    described = [tool_for_template(template, tool) for tool in tools] if template.supports_tools else []
    yield TemplateInput(fitted, described)
    yield TemplateInput(history.with_alternating_roles(fitted), described)

    repaired = history.fit_to_template(template, history.without_orphan_results(messages), tools)
    repaired = history.with_alternating_roles(repaired)
    yield TemplateInput(repaired, described)
    yield TemplateInput(history.with_a_user_turn(repaired), described)

    if described:
        simplified = simplify_types(described)
        yield TemplateInput(repaired, simplified)
        yield TemplateInput(history.with_a_user_turn(repaired), simplified)


def _template_variables(conversation: Conversation) -> Mapping[str, Any]:
    if reserved := sorted(RESERVED & conversation.template_kwargs.keys()):
        raise ChatError(f"chat_template_kwargs cannot set {', '.join(reserved)}: the server does. Leave that out.")
    effort = conversation.reasoning_effort
    implied = {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return {**implied, **conversation.template_kwargs}


def _places_to_mark(messages: Sequence[MessageDict]) -> dict[int, tuple[Place | None, Place]]:
    """By the index of a message: which kind of place its start is, if any, and which its end is."""
    roles = [message["role"] for message in messages]
    questions = [index for index, role in enumerate(roles) if role == USER]
    last_results = [
        index for index, role in enumerate(roles) if role == TOOL and roles[index + 1 : index + 2] != [TOOL]
    ]
    first_answer = roles.index(ASSISTANT) if ASSISTANT in roles else len(roles)
    before_first_answer = [index for index in questions if index < first_answer]
    # Some agents put a message about the project before the task.
    openings = {*questions[:1], *before_first_answer[-1:]}
    last_question = questions[-1:]
    latest_turns = sorted(questions + last_results)[-MARKED_TURNS:]

    places = {}
    for index in {*openings, *last_question, *latest_turns}:
        start = None
        if index in openings:
            start = Place.OPENING
        elif roles[index] == USER:
            start = Place.TURN
        places[index] = start, Place.QUESTION if index in last_question else Place.TURN
    return places


def _sentinel(prefix: str) -> str:
    """A random word, which no request can forge and no escaping changes."""
    return prefix + secrets.token_hex(16)


class MediaPlaceholders:
    """Carries pictures and clips through a template, which handles only text, as numbered sentinels."""

    def __init__(self) -> None:
        self._sentinel = _sentinel("media")
        self._media: list[Media] = []

    def flatten(self, content: str | list[str | Media] | None) -> str:
        """A message's parts as one string."""
        if not isinstance(content, list):
            return content or ""
        pieces = []
        follows_text = False
        for part in content:
            if isinstance(part, Media):
                pieces.append(f"{self._sentinel}{len(self._media)}x")
                self._media.append(part)
            else:
                pieces += ["\n", part] if follows_text else [part]
            follows_text = isinstance(part, str)
        return "".join(pieces)

    def remove_from(self, text: str) -> str:
        return re.sub(rf"{self._sentinel}\d+x", "", text) if self._media else text

    def split(self, prompt: str) -> list[Part]:
        """Cut the prompt at the placeholders, and put the media back."""
        if not self._media:
            return list(split_by_trust(prompt))
        parts: list[Part] = []
        shown = set()
        position = 0
        for placeholder in re.finditer(rf"{self._sentinel}(\d+)x", prompt):
            number = int(placeholder[1])
            parts += [*split_by_trust(prompt[position : placeholder.start()]), self._media[number]]
            shown.add(number)
            position = placeholder.end()
        if len(shown) < len(self._media):
            raise ChatError("The model's chat template leaves out a message with media. Put it in a user message.")
        return [*parts, *split_by_trust(prompt[position:])]


TEXT_FIELDS = ("content", "reasoning_content", "thinking")
NONCHARACTERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]  # Unicode keeps these for a program's own use
_OPENERS = "|".join(re.escape(tags.opener) for tags in KNOWN_TAGS)
_CLOSERS = "|".join(re.escape(tags.closer) for tags in KNOWN_TAGS)
MARKUP = re.compile(rf"<\||{_CLOSERS}")
INLINE_REASONING = re.compile(rf"\A\s*(?:{_OPENERS})|^(?:{_CLOSERS})\s*$", re.MULTILINE)


class QuotedMarkup:
    """Hides markup that an earlier answer quotes, such as `</think>`, at which a template would cut or refuse it.

    While the template runs, a noncharacter stands in for the markup's first character.
    """

    def __init__(self, messages: Sequence[MessageDict]) -> None:
        self._messages = messages
        self._stand_ins: dict[str, str] = {}
        self._unused: list[str] | None = None  # found only once markup turns up

    def hide(self) -> list[MessageDict]:
        return [self._hide_in(message) if message["role"] == ASSISTANT else message for message in self._messages]

    def restore(self, prompt: str) -> str:
        if not self._stand_ins:
            return prompt
        originals = {ord(stand_in): character for character, stand_in in self._stand_ins.items()}
        return with_mask(str.translate(prompt, originals), mask_of(prompt))

    def _hide_in(self, answer: MessageDict) -> MessageDict:
        hidden = dict(answer)
        for field in TEXT_FIELDS:
            text = answer.get(field) or ""
            if not MARKUP.search(text):
                continue
            if field == "content" and INLINE_REASONING.search(text):
                continue  # some clients send reasoning inside the content, which a template is right to take apart
            hidden[field] = with_mask(MARKUP.sub(self._disguise, text), mask_of(text))
        return hidden

    def _disguise(self, markup: re.Match[str]) -> str:
        if self._unused is None:
            everything = "".join(message.get(field) or "" for message in self._messages for field in TEXT_FIELDS)
            self._unused = [character for character in NONCHARACTERS if character not in everything]
        first, rest = markup[0][0], markup[0][1:]
        if first not in self._stand_ins and self._unused:
            self._stand_ins[first] = self._unused.pop()
        return self._stand_ins.get(first, first) + rest
