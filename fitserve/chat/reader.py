"""Read text that arrives in pieces as if it were whole.

Each method is a generator that pauses whenever its answer could depend on text still to come. So a parser
written with `yield from` reads top to bottom, never goes back, and cannot see where the pieces were cut.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

from fitserve.chat.markers import Markers

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = re.compile(r"\s*")
BARE_WORD = re.compile(r"[\w.+-]*")
NAME = re.compile(r"[\w.:/-]*")


@cache
def _markers(markers: tuple[str, ...]) -> Markers:
    return Markers(markers)


class Reader:
    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._position = 0
        self._recorded: list[str] | None = None

    def add(self, text: str) -> None:
        self._text, self._position = self._text[self._position :] + text, 0

    def record(self) -> None:
        """Keep what is read from now on, in case it turns out to be ordinary text."""
        self._recorded = []

    def stop_recording(self) -> str:
        recorded, self._recorded = self._recorded, None
        return "".join(recorded or ())

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._position == len(self._text) and not self.ended:
            yield
        return self._text[self._position : self._position + 1]

    def character(self) -> Reading[str]:
        return self._take(len((yield from self.peek())))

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
        while True:
            start, marker = _markers(markers).find(self._text, self._position, final=self.ended)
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
        while (mark := (yield from self.until(sink, "{", "}", "[", "]", '"', *closers))) and mark not in closers:
            sink(mark)
            if mark == '"':
                yield from self.rest_of_string(sink)
            depth += (mark in "{[") - (mark in "}]")
            if depth == 0:
                return
        self._unread(mark)

    def rest_of_string(self, sink: Sink) -> Reading[None]:
        while (mark := (yield from self.until(sink, '"', "\\"))) == "\\":
            sink(mark + (yield from self.character()))
        sink(mark)

    def _take(self, length: int) -> str:
        text = self._text[self._position : self._position + length]
        self._position += length
        if self._recorded is not None:
            self._recorded.append(text)
        return text

    def _unread(self, last_taken: str) -> None:
        self._position -= len(last_taken)
        if self._recorded:
            self._recorded.pop()
