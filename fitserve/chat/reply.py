"""Turn the model's text into deltas, as it arrives."""

import secrets
from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from fitserve.chat.conversation import CallArguments, CallStart, Content, Delta, Reasoning, Schema
from fitserve.chat.markers import MarkerRemover, Markers
from fitserve.chat.reader import Reader, Reading


class Channel:
    """Prose on its way out, without control tokens and without the whitespace that only pads markup."""

    def __init__(self, emit: Callable[[str], None], control_tokens: Markers, *, may_end_in_markup: bool) -> None:
        self._emit = emit
        self._remover = MarkerRemover(control_tokens)
        self._may_end_in_markup = may_end_in_markup
        self._space: list[str] = []
        self._after_markup = False
        self._started = False

    def write(self, text: str) -> None:
        if self._after_markup and not self._started:
            text = text.lstrip()
        words = text.rstrip() if self._may_end_in_markup else text
        if words:
            self._emit(self._remover.push("".join(self._space) + words))
            self._space, self._after_markup, self._started = [], False, True
        self._space.append(text[len(words) :])

    def markup(self) -> None:
        """Whitespace next to this point is dropped, unless it has prose on both sides."""
        self._after_markup = True
        if not self._started:
            self._space = []

    def close(self) -> None:
        self._emit(self._remover.push("" if self._after_markup else "".join(self._space), final=True))
        self._space = []


class Reply(Reader):
    """What a format's parser reads from and writes to."""

    def __init__(self, tools: Mapping[str, Schema]) -> None:
        super().__init__()
        self.control_tokens = control_tokens = Markers()  # those that this answer has used so far
        self.tools = tools
        self.deltas: list[Delta] = []
        self.calls = 0
        self.content = Channel(lambda text: self._emit(Content(text)), control_tokens, may_end_in_markup=bool(tools))
        self.reasoning = Channel(lambda text: self._emit(Reasoning(text)), control_tokens, may_end_in_markup=True)

    def start_call(self, name: str) -> None:
        self.stop_recording()
        self.content.markup()
        self.deltas.append(CallStart(self.calls, f"call_{secrets.token_hex(12)}", name))
        self.calls += 1

    def arguments(self, text: str) -> None:
        self._emit(CallArguments(self.calls - 1, text))

    def not_a_call(self, opener: str = "") -> None:
        """What was recorded is content after all."""
        self.content.write(opener + self.stop_recording())

    def _emit(self, delta: Content | Reasoning | CallArguments) -> None:
        if delta.text:
            self.deltas.append(delta)


class ReplyParser:
    """Parses one answer. Joined up, its deltas are the same however the text was cut."""

    def __init__(self, reply: Reply, reading: Reading[None]) -> None:
        self._reply = reply
        self._reading = reading

    def note_control_token(self, text: str) -> None:
        """Call this before feeding one. Text that only spells a control token, such as HTML's `<s>`, is kept."""
        self._reply.control_tokens.add([text])

    def feed(self, text: str) -> list[Delta]:
        self._reply.add(text)
        next(self._reading, None)
        return self._drain()

    def finish(self) -> list[Delta]:
        self._reply.ended = True
        next(self._reading, None)
        self._reply.reasoning.close()
        self._reply.content.close()
        return self._drain()

    def _drain(self) -> list[Delta]:
        deltas, self._reply.deltas = self._reply.deltas, []
        return deltas if len(deltas) < 2 else _joined(deltas)


def _joined(deltas: list[Delta]) -> list[Delta]:
    """One delta for each run of a kind, since each becomes an event on the wire."""
    joined: list[Delta] = []
    for kind, run in groupby(deltas, type):
        same: list[Any] = list(run)
        joined += same if kind is CallStart else [replace(same[0], text="".join(delta.text for delta in same))]
    return joined
