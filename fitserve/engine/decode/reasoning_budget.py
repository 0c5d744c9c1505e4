"""End an answer's reasoning at its budget, by forcing the tokens that close it."""

import codecs
from collections.abc import Iterable
from typing import Literal

from fitserve.engine.binding.vocabulary import Vocabulary
from fitserve.protocol.tokens import ReasoningBudget, Text


class ReasoningLimiter:
    """Counts one answer's reasoning. Its state follows from the tokens alone, so a replay forces the same ones."""

    def __init__(self, budget: ReasoningBudget, vocabulary: Vocabulary, answer: Iterable[int]) -> None:
        self._budget = budget
        self._vocabulary = vocabulary
        ending = [Text(budget.message, trusted=False), Text(budget.closer + budget.next_message, trusted=True)]
        self._ending = vocabulary.tokenize(ending)
        self._phase: Literal["before", "reasoning", "after"] = "reasoning" if budget.opened else "before"
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._text = ""  # as much as the next marker needs
        self._spent = 0
        self._forced: list[int] = []
        self._force_if_spent()
        for token in answer:
            self.accept(token)

    @property
    def forced_token(self) -> int | None:
        return self._forced[0] if self._forced else None

    def accept(self, token: int) -> None:
        self._forced = self._forced[1:] if token == self.forced_token else []
        if self._phase == "after":
            return
        self._text += self._characters.decode(self._vocabulary.piece(token))
        if self._phase == "before":
            self._look_for_opener()
        else:
            self._spent += 1
        if self._phase == "reasoning":
            self._look_for_closer()
        self._force_if_spent()

    def _look_for_opener(self) -> None:
        """Start reasoning if the message opens with the marker, and stop looking once it cannot."""
        opener = self._budget.opener
        header = self._budget.next_message
        self._text = self._text.lstrip()
        text = self._text.removeprefix(header)
        if text.startswith(opener):
            self._phase = "reasoning"
            self._text = text.removeprefix(opener)
        elif not opener.startswith(text) and not header.startswith(text):
            self._phase = "after"

    def _look_for_closer(self) -> None:
        _, closer, rest = self._text.partition(self._budget.closer)
        if closer:
            self._phase = "before" if self._budget.next_message else "after"  # the next message may reason again
            self._text = rest
        else:
            self._text = self._text[-len(self._budget.closer) :]

    def _force_if_spent(self) -> None:
        is_inside_a_character = bool(self._characters.getstate()[0])
        is_spent = self._phase == "reasoning" and self._spent >= self._budget.tokens
        if is_spent and not self._forced and not is_inside_a_character:
            self._forced = self._ending[:]
