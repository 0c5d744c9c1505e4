"""`fitserve chat`: talk to a model in the terminal."""

import json
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Literal, TextIO

import click
from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.output import create_output
from rich.style import Style

from fitserve.cli.flags import ModelCommand, config_flags, configure, model_argument
from fitserve.cli.local_server import client_for, own_server, running_model
from fitserve.cli.output import console
from fitserve.client.errors import ClientError, PromptTooLongError
from fitserve.client.http import ChatChunk, Client, Usage
from fitserve.config.load import Flags
from fitserve.config.options import OPTIONS
from fitserve.fit.budget import Limits
from fitserve.fit.planner.reasons import transition
from fitserve.fit.planner.speed import rate
from fitserve.fit.settings import RequestedSettings
from fitserve.fit.sizes import MiB, mib
from fitserve.protocol.status import ModelStatus
from fitserve.terminal_text import inert

Message = dict[str, str]

MAX_INPUT_BYTES = 32 * MiB
KEYS_HELP = "Ctrl-C stops an answer, /clear starts over, and Ctrl-D or /exit leaves."
SHOWN_FLAGS = (
    *("chat_template_kwargs", "context", "gpu_layers", "kv_type", "max_vram"),
    *("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "seed", "max_tokens", "reasoning_budget"),
    *("state_dir", "host", "port", "api_key"),
)


@click.command(cls=ModelCommand, epilog="The other flags of `fitserve serve` work too.")
@model_argument
@click.option("--system", metavar="TEXT", help="the system prompt")
@config_flags(OPTIONS.values(), SHOWN_FLAGS)
def chat_command(model: str | None, system: str | None, flags: Flags) -> None:
    """Talk to a model in the terminal. Piped input is one question, and gets a plain answer.

    It uses the server on --host and --port if that has MODEL, and otherwise starts one. MODEL is a GGUF path,
    org/repo[:QUANT], or a name from `fitserve list`. The default is the running server's.
    """
    config = configure(flags, model)
    question = None if sys.stdin and sys.stdin.isatty() else _read_piped_question()
    wanted = config.models[0] if config.models else config.model_defaults
    screen = Screen(shows_reasoning=question is None or sys.stderr.isatty())

    with ExitStack() as stack:
        client = client_for(config)
        status = running_model(client, config)
        if status is None:
            server = stack.enter_context(own_server(flags, model, config, log_name="chat"))
            server.quiet.set()
            client, status = server.client, server.model
        elif wanted.requested != RequestedSettings() or config.limits != Limits():
            screen.remark(f"The server at {client.url} keeps its own settings and limits.")
        if status.embedding:
            raise click.ClickException(f"{status.id} writes no text; name a chat model")

        conversation = Conversation(client, status, system, wanted.sampling, screen)
        if question is None:
            _talk(conversation, screen, config.state_dir / "chat-history")
        else:
            conversation.ask(question)


def _read_piped_question() -> str:
    data = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1) if sys.stdin else b""
    if len(data) > MAX_INPUT_BYTES:
        raise click.ClickException(
            f"the input is over {mib(MAX_INPUT_BYTES)}, which no context holds; send a part of it"
        )
    text = data.decode(json.detect_encoding(data), errors="replace").replace("\r\n", "\n").strip()
    if "\0" in text:
        raise click.ClickException("the input is not text; pipe in a question")
    if not text:
        raise click.ClickException("the input is empty; pipe in a question, or run this in a terminal")
    return text


def _talk(conversation: "Conversation", screen: "Screen", history_path: Path) -> None:
    session = PromptSession[str](history=_open_history(history_path), output=create_output(sys.stderr))
    screen.remark(f"Talking to {conversation.model.id}. {KEYS_HELP}")
    while True:
        try:
            line = session.prompt("\n> ").strip()
            if line in ("/exit", "/quit", "/bye"):
                return
            if line == "/clear":
                conversation.clear()
                screen.remark("The conversation starts over.")
            elif line in ("/help", "/?"):
                screen.remark(KEYS_HELP)
            elif line:
                answer = conversation.ask(line)
                screen.remark(answer.figures(conversation.context))
        except KeyboardInterrupt:
            screen.end_line()
        except EOFError:
            return
        except ClientError as error:
            screen.remark(f"error: {error}")


def _open_history(path: Path) -> History:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)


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


class Conversation:
    def __init__(
        self, client: Client, model: ModelStatus, system: str | None, sampling: Mapping[str, float], screen: Screen
    ) -> None:
        self.model = model
        self._client = client
        self._system = [{"role": "system", "content": system}] if system else []
        self._sampling = sampling
        self._screen = screen
        self._history: list[Message] = []

    @property
    def context(self) -> int:
        return self.model.effective.context if self.model.effective else 0

    def clear(self) -> None:
        self._history = []

    def ask(self, question: str) -> Answer:
        """Show the answer as it comes. What was said before a Ctrl-C stays in the conversation."""
        answer = Answer(self._screen)
        asked = {"role": "user", "content": question}
        history = self._history
        try:
            while True:
                try:
                    self._stream([*history, asked], answer)
                    break
                except PromptTooLongError:
                    if not history:
                        raise
                    history = self._drop_older_half(history)
        finally:
            self._screen.end_line()
            if answer.pieces:
                self._history = [*history, asked, {"role": "assistant", "content": "".join(answer.pieces)}]
            self._report_new_fallbacks()

        if answer.finish_reason == "length":
            if answer.usage and answer.usage.total_tokens >= self.context:
                self._screen.remark("The answer was cut off where the context ends.")
            else:
                self._screen.remark("The answer was cut off at its limit on tokens; --max-tokens raises that.")
        return answer

    def _stream(self, messages: list[Message], answer: Answer) -> None:
        body = {"model": self.model.id, "messages": [*self._system, *messages], **self._sampling}
        with closing(self._client.chat(body)) as chunks:
            for chunk in chunks:
                answer.add(chunk)

    def _drop_older_half(self, history: list[Message]) -> list[Message]:
        exchanges = len(history) // 2
        kept = history[2 * max(1, exchanges // 2) :]
        self._screen.remark(f"The context is full, so the model sees only the last {len(kept)} earlier messages.")
        return kept

    def _report_new_fallbacks(self) -> None:
        reported = {attempt.started for attempt in self.model.attempts}
        with suppress(ClientError):
            self.model = self._client.model_status(self.model.id)
        for attempt in self.model.attempts:
            if attempt.fallbacks and attempt.started not in reported:
                changes = [transition(step.setting, step.before, step.after) for step in attempt.fallbacks]
                self._screen.remark(f"fallback ({attempt.fallbacks[0].cause}): {', '.join(changes)}")
