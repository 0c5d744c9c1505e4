"""Shows answers as they come, with their reasoning and speed."""

import sys
import time
from typing import Literal, TextIO

from rich.style import Style

from fitserve.cli.output import console
from fitserve.client.http import ChatChunk, Usage
from fitserve.fit.planner.speed import rate
from fitserve.terminal_text import inert


class Screen:
    """Writes the answer to stdout. Reasoning and remarks go to stderr, and are dim on a terminal."""

    def __init__(self, *, shows_reasoning: bool) -> None:
        self._shows_reasoning = shows_reasoning
        self._dims = console(sys.stderr).color_system is not None
        self._part: Literal["reasoning", "answer"] | None = None
        self._unfinished_line: TextIO | None = None  # the stream that it is on

    def reasoning(self, text: str) -> None:
        if not self._shows_reasoning:
            return
        if self._part is None:
            if not text.strip():
                return
            text = f"Thinking: {text.lstrip()}"
        self._part = "reasoning"
        self._write(sys.stderr, text)

    def answer(self, text: str) -> None:
        if self._part == "reasoning":
            self.end_line()
            self._write(sys.stderr, "\n")
        self._part = "answer"
        self._write(sys.stdout, text)

    def remark(self, text: str) -> None:
        self.end_line()
        self._write(sys.stderr, text)
        self.end_line()

    def end_line(self) -> None:
        if self._unfinished_line:
            print(file=self._unfinished_line, flush=True)
        self._unfinished_line = None
        self._part = None

    def _write(self, stream: TextIO, text: str) -> None:
        self._unfinished_line = None if text.endswith("\n") else stream
        shown = inert(text)
        if stream is sys.stderr and self._dims and text.strip():
            shown = Style(dim=True).render(shown)
        stream.write(shown)
        stream.flush()


class Answer:
    """Collects one answer from its chunks, and shows them as they come."""

    def __init__(self, screen: Screen) -> None:
        self.pieces: list[str] = []
        self.finish_reason: str | None = None
        self.usage: Usage | None = None
        self._screen = screen
        self._first_token_at: float | None = None
        self._last_token_at = 0.0

    def add(self, chunk: ChatChunk) -> None:
        self.usage = chunk.usage or self.usage
        for choice in chunk.choices:
            delta = choice.delta
            self.finish_reason = choice.finish_reason
            self._last_token_at = time.monotonic()
            if self._first_token_at is None and (delta.content or delta.reasoning_content):
                self._first_token_at = self._last_token_at
            if delta.reasoning_content:
                self._screen.reasoning(delta.reasoning_content)
            if delta.content:
                self.pieces.append(delta.content)
                self._screen.answer(delta.content)

    def figures(self, context: int) -> str:
        if not self.usage:
            return ""
        fill = f"{self.usage.total_tokens:,} of {context:,} tokens of context"
        tokens_after_first = self.usage.completion_tokens - 1
        seconds = self._last_token_at - (self._first_token_at or self._last_token_at)
        if tokens_after_first and seconds:
            return f"{rate(tokens_after_first / seconds)} tokens a second, {fill}"
        return fill
