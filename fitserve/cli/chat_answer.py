"""One conversation with a server, and how its answers are shown."""

import os
import sys
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import TextIO

from fitserve.client.chat_stream import Chunk, Usage
from fitserve.client.client import Client, ModelFacts
from fitserve.client.errors import LaunchError, TooLongError
from fitserve.fit.planner.reasons import transition
from fitserve.fit.planner.speed import rate
from fitserve.terminal_text import inert

DIM, PLAIN = "\x1b[2m", "\x1b[0m"


class Screen:
    """The answer goes to stdout. Reasoning and remarks go to stderr, and are dim on a terminal."""

    def __init__(self, *, shows_reasoning: bool) -> None:
        self._shows_reasoning = shows_reasoning
        self._part: str | None = None
        self._open_line: TextIO | None = None

    def reasoning(self, text: str) -> None:
        if self._shows_reasoning and (text := text if self._part else text.lstrip()):
            self._write(sys.stderr, text if self._part else f"Thinking: {text}")
            self._part = "reasoning"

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
        if self._open_line:
            print(file=self._open_line, flush=True)
        self._open_line = self._part = None

    def _write(self, stream: TextIO, text: str) -> None:
        styled = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        self._open_line = None if text.endswith("\n") else stream
        stream.write(f"{DIM}{inert(text)}{PLAIN}" if styled and stream is sys.stderr and text.strip() else inert(text))
        stream.flush()


class Conversation:
    def __init__(self, client: Client, model: ModelFacts, system: str | None, sampling: Mapping[str, float]) -> None:
        self._client, self.model, self._sampling = client, model, sampling
        self._system = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []

    def clear(self) -> None:
        self._turns = []

    def ask(self, question: str, screen: Screen) -> str:
        """Returns the answer's figures. What was said before a Ctrl-C stays in the conversation."""
        answer, asked, turns = _Answer(screen), {"role": "user", "content": question}, self._turns
        try:
            while not self._fits([*turns, asked], answer, may_shorten=bool(turns)):
                turns = turns[2 * max(1, len(turns) // 4) :]
                screen.remark(f"The context is full, so the model sees only the last {len(turns)} earlier messages.")
        finally:
            screen.end_line()
            if answer.text:
                self._turns = [*turns, asked, {"role": "assistant", "content": "".join(answer.text)}]
            self._tell_of_fallbacks(screen)
        if answer.finish == "length" and not answer.filled(self._context):
            screen.remark("The answer was cut off at its limit on tokens; --max-tokens raises that.")
        elif answer.finish == "length":
            screen.remark("The answer was cut off where the context ends.")
        return answer.figures(self._context)

    @property
    def _context(self) -> int:
        return self.model.effective.context if self.model.effective else 0

    def _fits(self, turns: list[dict[str, str]], answer: "_Answer", *, may_shorten: bool) -> bool:
        body = {"model": self.model.id, "messages": [*self._system, *turns], **self._sampling}
        try:
            with closing(self._client.chat(body)) as stream:
                for chunk in stream:
                    answer.add(chunk)
        except TooLongError:
            if not may_shorten:
                raise
            return False
        return True

    def _tell_of_fallbacks(self, screen: Screen) -> None:
        with suppress(LaunchError):
            known = {each.started for each in self.model.attempts}
            self.model = next((each for each in self._client.models() if each.id == self.model.id), self.model)
            for changes in (each.fallbacks for each in self.model.attempts if each.started not in known):
                if changes:
                    listed = ", ".join(transition(each.setting, each.before, each.after) for each in changes)
                    screen.remark(f"fallback ({changes[0].cause}): {listed}")


class _Answer:
    def __init__(self, screen: Screen) -> None:
        self.text: list[str] = []
        self.finish: str | None = None
        self._screen = screen
        self._usage: Usage | None = None
        self._first = self._last = 0.0

    def add(self, chunk: Chunk) -> None:
        self._usage = chunk.usage or self._usage
        for choice in chunk.choices:
            delta, self.finish, self._last = choice.delta, choice.finish_reason, time.monotonic()
            if delta.content or delta.reasoning_content:
                self._first = self._first or self._last
            if delta.reasoning_content:
                self._screen.reasoning(delta.reasoning_content)
            if delta.content:
                self.text.append(delta.content)
                self._screen.answer(delta.content)

    def filled(self, context: int) -> bool:
        return self._usage is not None and self._usage.total_tokens >= context

    def figures(self, context: int) -> str:
        if not self._usage:
            return ""
        later_tokens, seconds = self._usage.completion_tokens - 1, self._last - self._first
        speed = f"{rate(later_tokens / seconds)} tokens a second, " if self._first and later_tokens and seconds else ""
        return f"{speed}{self._usage.total_tokens:,} of {context:,} tokens of context"
