"""Guess the next tokens with a smaller model."""

from array import array
from collections.abc import Sequence

import numpy as np

from fitserve.engine.context import Context, Piece
from fitserve.engine.guessing.source import MOST_GUESSED, Ask
from fitserve.engine.model_file import ModelFile
from fitserve.engine.reuse.prefixes import common_length
from fitserve.engine.sampling import BadLogitsError, log_normalizer
from fitserve.protocol.errors import BadInputError
from fitserve.protocol.tokens import TokenIds

CONFIDENT = np.log(0.6)
SIZES_MAY_DIFFER_BY = 128  # models of one family pad their vocabularies differently


def check_draft(main: ModelFile, draft: ModelFile) -> None:
    ours, theirs = main.vocabulary, draft.vocabulary
    advice = "name a smaller model of the same family as the draft"
    if draft.shape.recurrent or draft.shape.embedding:
        raise BadInputError(f"the draft model {draft.path} cannot take back a wrong guess; {advice}")
    if abs(ours.size - theirs.size) > SIZES_MAY_DIFFER_BY:
        raise BadInputError(f"the draft model's vocabulary has {theirs.size:,} tokens, not {ours.size:,}; {advice}")
    for token in range(min(ours.size, theirs.size)):
        if ours.read_piece(token) != theirs.read_piece(token) and token not in ours.control_ids:
            raise BadInputError(f"the draft model's vocabulary differs from the model's at token {token}; {advice}")


class DraftGuesser:
    """Mirrors each slot of the main model in a slot of its own."""

    name = "draft"

    def __init__(self, context: Context, main_vocabulary: int) -> None:
        self._context = context
        self._usable = min(context.file.vocabulary.size, main_vocabulary)
        self._held: list[TokenIds] = [array("i") for _ in range(context.settings.parallel)]
        self._owners: dict[int, Ask] = {}

    def guess(self, asks: Sequence[Ask], count: int) -> list[list[int]] | None:
        for ask in asks:
            self._forget_other_scope(ask)
        guesses = [self._guess(ask.slot, ask.tokens, count) for ask in asks]
        return guesses if any(len(self._held[ask.slot]) >= len(ask.tokens) for ask in asks) else None

    def _forget_other_scope(self, ask: Ask) -> None:
        """How soon it has caught up would tell of another's prompt."""
        before, self._owners[ask.slot] = self._owners.get(ask.slot, ask), ask
        if before.tokens is not ask.tokens and (ask.scope is None or ask.scope != before.scope):
            del self._held[ask.slot][:]

    def _guess(self, slot: int, tokens: TokenIds, most: int) -> list[int]:
        held, context = self._held[slot], self._context
        keep = min(common_length(held, tokens), len(tokens) - 1)
        if context.file.window and len(held) - keep > MOST_GUESSED:  # the window has moved on
            keep = 0
        if not context.cut(slot, keep):
            return self._start_over()
        del held[keep:]
        # A long prompt is caught up with one batch in each step, so that nobody waits for all of it.
        unread = tokens[keep : keep + context.largest_batch].tolist()
        guess: list[int] = []
        while len(guess) < most and min(unread) >= 0 and max(unread) < self._usable:
            if not context.decode([Piece(slot, len(held), unread, 1)]):
                return self._start_over()
            held.extend(unread)
            if len(held) < len(tokens):
                break
            logits = context.logits(len(unread) - 1)[: self._usable]
            unread = [int(logits.argmax())]
            try:
                if logits[unread[0]] - log_normalizer(logits) < CONFIDENT:
                    break
            except BadLogitsError:
                break
            guess += unread
        return guess

    def _start_over(self) -> list[int]:
        self._context.clear()
        for held in self._held:
            del held[:]
        return []
