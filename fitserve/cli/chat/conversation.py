"""A conversation with a model: its history, and what each request asks for."""

from contextlib import closing, suppress
from typing import Any

from fitserve.cli.chat.connection import Connection
from fitserve.cli.chat.screen import Answer, Screen
from fitserve.client.errors import ClientError, PromptTooLongError
from fitserve.fit.planner.reasons import transition

Message = dict[str, str]


class Conversation:
    def __init__(self, connection: Connection, screen: Screen, system: str | None, fields: dict[str, Any]) -> None:
        self.connection = connection
        self.system = system
        self.fields = fields  # of every request
        self._screen = screen
        self._history: list[Message] = []

    @property
    def context(self) -> int:
        return self.connection.model.reachable_context or 0

    def clear(self) -> None:
        self._history = []

    def ask(self, question: str) -> Answer:
        """Show the answer as it comes. What was said before a Ctrl-C stays in the conversation."""
        self.connection.open()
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
        system = [{"role": "system", "content": self.system}] if self.system else []
        body = {"model": self.connection.model.id, "messages": [*system, *messages], **self.fields}
        with closing(self.connection.client.chat(body)) as chunks:
            for chunk in chunks:
                answer.add(chunk)

    def _drop_older_half(self, history: list[Message]) -> list[Message]:
        exchanges = len(history) // 2
        kept = history[2 * max(1, exchanges // 2) :]
        self._screen.remark(f"The context is full, so the model sees only the last {len(kept)} earlier messages.")
        return kept

    def _report_new_fallbacks(self) -> None:
        reported = {attempt.started for attempt in self.connection.model.attempts}
        with suppress(ClientError):
            self.connection.model = self.connection.client.model_status(self.connection.model.id)
        for attempt in self.connection.model.attempts:
            if attempt.fallbacks and attempt.started not in reported:
                changes = [transition(step.setting, step.before, step.after) for step in attempt.fallbacks]
                self._screen.remark(f"fallback ({attempt.fallbacks[0].cause}): {', '.join(changes)}")
