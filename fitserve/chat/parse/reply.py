"""Parse the model's text into deltas as it arrives.

The reading methods are generators, which pause whenever their answer could depend on text that is still to come. So a
parser written with `yield from` reads top to bottom, and cannot see where the text was cut.
"""

import json
import re
import secrets
from collections.abc import Callable, Generator, Mapping
from functools import lru_cache
from itertools import groupby
from typing import Any, TypeVar

from msgspec.structs import replace

from fitserve.chat.conversation import CallArguments, CallStart, Content, Delta, Reasoning, Schema
from fitserve.chat.parse.markers import MarkerRemover, Markers

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = re.compile(r"\s*")
BARE_WORD = re.compile(r"[\w.+-]*")
NAME = re.compile(r"[\w.:/-]*")


@lru_cache(maxsize=1024)
def _markers(markers: tuple[str, ...]) -> Markers:
    return Markers(markers)


class Reader:
    """Reads text that arrives in pieces as if it were whole."""

    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._position = 0
        self._recorded: list[str] | None = None

    def add(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    def record(self) -> None:
        """Keep what is read from now on, in case it turns out to be ordinary text."""
        self._recorded = []

    def stop_recording(self) -> str:
        recorded, self._recorded = self._recorded, None
        return "".join(recorded or ())

    def attempt(self, reading: Reading[T | None], *, keep: bool = True) -> Reading[T | None]:
        """Run a reading that emits nothing. Its text is unread if it returns None, or if it only looks ahead."""
        outer, self._recorded = self._recorded, []
        result = yield from reading
        taken = self.stop_recording()
        if outer is not None:
            outer.append(taken)
        self._recorded = outer
        if result is None or not keep:
            self.unread(taken)
        return result

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._position == len(self._text) and not self.ended:
            yield
        return self._text[self._position : self._position + 1]

    def character(self) -> Reading[str]:
        character = yield from self.peek()
        return self._take(len(character))

    def accept(self, *markers: str) -> Reading[str]:
        """Read one of the markers if it comes next. Otherwise read nothing and return ""."""
        while (marker := _markers(markers).match(self._text, self._position, final=self.ended)) is None:
            yield
        return self._take(len(marker))

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Read as far as a pattern of the form `[...]*` goes."""
        pieces = []
        while True:
            match = characters.match(self._text, self._position)
            pieces.append(self._take(len(match[0]) if match else 0))
            if self._position < len(self._text) or self.ended:
                return "".join(pieces)
            yield

    def space(self) -> Reading[str]:
        return self.run(SPACE)

    def name(self) -> Reading[str]:
        return self.run(NAME)

    def skip_to(self, *markers: str) -> Reading[str]:
        """Like `accept`, after any whitespace."""
        yield from self.space()
        return (yield from self.accept(*markers))

    def until(self, sink: Sink, *markers: str) -> Reading[str]:
        """Pass text on up to the first marker, and return that marker, or "" at the end."""
        wanted = _markers(markers)
        while True:
            start, marker = wanted.find(self._text, self._position, final=self.ended)
            if start > self._position:
                sink(self._take(start - self._position))
            if marker or self.ended:
                return self._take(len(marker or ""))
            yield

    def collect(self, *markers: str) -> Reading[tuple[str, str]]:
        """The text up to the first marker, and that marker."""
        pieces: list[str] = []
        marker = yield from self.until(pieces.append, *markers)
        return "".join(pieces), marker

    def json(self, sink: Sink, *closers: str) -> Reading[None]:
        """Pass one JSON value on unchecked. One of `closers` outside a string ends a value that was left open."""
        if (yield from self.peek()) not in '{["':
            sink((yield from self.run(BARE_WORD)))
            return
        depth = 0
        while True:
            mark = yield from self.until(sink, "{", "}", "[", "]", '"', *closers)
            if not mark or mark in closers:
                self.unread(mark)
                return
            sink(mark)
            if mark == '"':
                yield from self.rest_of_string(sink)
            elif mark in "{[":
                depth += 1
            else:
                depth -= 1
            if depth == 0:
                return

    def rest_of_string(self, sink: Sink, quote: str = '"') -> Reading[None]:
        """Pass a string with escapes on, from after its opening quote through its closing one."""
        while (mark := (yield from self.until(sink, quote, "\\"))) == "\\":
            sink(mark + (yield from self.character()))
        sink(mark)

    def unread(self, last_taken: str) -> None:
        if len(last_taken) <= self._position:
            self._position -= len(last_taken)
        else:  # its start came in an earlier piece
            self._text = last_taken + self._text[self._position :]
            self._position = 0
        excess = len(last_taken)
        while self._recorded and excess > 0:
            excess -= len(self._recorded.pop())

    def _take(self, length: int) -> str:
        text = self._text[self._position : self._position + length]
        self._position += length
        if self._recorded is not None:
            self._recorded.append(text)
        return text


class Channel:
    """Emits content or reasoning, without control tokens and without the whitespace that only pads markup."""

    def __init__(self, emit: Callable[[str], None], control_tokens: Markers, *, may_end_in_markup: bool) -> None:
        self._emit = emit
        self._remover = MarkerRemover(control_tokens)
        self._may_end_in_markup = may_end_in_markup
        self._space: list[str] = []  # held back until it is known whether markup follows
        self._after_markup = False
        self._started = False

    def write(self, text: str) -> None:
        if self._after_markup and not self._started:
            text = text.lstrip()
        words = text.rstrip() if self._may_end_in_markup else text
        if words:
            self._emit(self._remover.push("".join(self._space) + words))
            self._space = []
            self._after_markup = False
            self._started = True
        self._space.append(text[len(words) :])

    def markup(self) -> None:
        """Note that markup stands here. Whitespace next to it is dropped, unless it has prose on both sides."""
        self._after_markup = True
        if not self._started:
            self._space = []

    def close(self) -> None:
        trailing_space = "" if self._after_markup else "".join(self._space)
        self._emit(self._remover.push(trailing_space, final=True))
        self._space = []


class Reply(Reader):
    """What a format's parser reads from and writes to."""

    def __init__(self, tools: Mapping[str, Schema]) -> None:
        super().__init__()
        self.control_tokens = control_tokens = Markers()  # those that this answer has used so far
        self.tools = tools
        self.deltas: list[Delta] = []
        self.calls = 0  # how many have started
        self.content = Channel(lambda text: self._emit(Content(text)), control_tokens, may_end_in_markup=bool(tools))
        self.reasoning = Channel(lambda text: self._emit(Reasoning(text)), control_tokens, may_end_in_markup=True)

    def start_call(self, name: str) -> None:
        self.stop_recording()
        self.content.markup()
        self.deltas.append(CallStart(self.calls, f"call_{secrets.token_hex(12)}", name))
        self.calls += 1

    def arguments(self, text: str) -> None:
        """Emit a piece of the latest call's JSON arguments."""
        self._emit(CallArguments(self.calls - 1, text))

    def not_a_call(self, opener: str = "") -> None:
        """Emit what was recorded as content, since it was not a part of a call after all."""
        self.content.write(opener + self.stop_recording())

    def string_argument(self, text: str) -> None:
        """Emit bare text as the inside of a JSON string."""
        self.arguments(json.dumps(text, ensure_ascii=False)[1:-1])

    def _emit(self, delta: Content | Reasoning | CallArguments) -> None:
        if delta.text:
            self.deltas.append(delta)


class ReplyParser:
    """Parses one answer. Joined up, its deltas are the same however the text was cut."""

    def __init__(self, reply: Reply, reading: Reading[None]) -> None:
        self._reply = reply
        self._reading = reading

    def note_control_token(self, text: str) -> None:
        """Call this before feeding a control token. Text that only spells one, such as HTML's `<s>`, is kept."""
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
    """Join neighbouring deltas of one kind, since every delta becomes an event on the wire."""
    joined: list[Delta] = []
    for kind, run in groupby(deltas, type):
        same: list[Any] = list(run)
        if kind is CallStart:
            joined += same
        else:
            joined.append(replace(same[0], text="".join(delta.text for delta in same)))
    return joined
