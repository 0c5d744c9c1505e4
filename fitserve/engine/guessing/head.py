"""Guess with a multi-token prediction head, which takes each token with the model's hidden row of the one before.

The head keeps only what the slot itself computed. After a reused prefix it sees less, which can cost only guesses.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fitserve.engine.context import Context, Piece
from fitserve.engine.guessing.source import Ask
from fitserve.engine.reuse.prefixes import common_length
from fitserve.engine.sampling import Floats
from fitserve.protocol.tokens import TokenIds

LONGEST_BACKLOG = 32


@dataclass
class _Track:
    """The head's cache is right up to `start`. What the model has computed since is its backlog."""

    last_row: Floats
    owner: TokenIds = field(default_factory=lambda: array("i"))
    start: int = 0
    has_gap: bool = False  # so its cache is of no use
    tokens: list[int] = field(default_factory=list)
    rows: list[Floats] = field(default_factory=list)

    def go_to(self, position: int) -> None:
        kept = position - self.start
        if kept != len(self.tokens):
            self.last_row = np.zeros_like(self.last_row)
        if kept > len(self.tokens):
            self.restart_at(position)
        else:
            del self.tokens[max(0, kept) :], self.rows[max(0, kept) :]
            self.start = min(self.start, position)

    def restart_at(self, position: int) -> None:
        self.start, self.has_gap, self.tokens, self.rows = position, True, [], []


class HeadGuesser:
    name = "mtp"

    def __init__(self, head: Context, model: Context) -> None:
        self._head, self._model, self._shares_cache = head, model, head.shares_cache
        self._tracks = [_Track(np.zeros(model.file.hidden_size, np.float32)) for _ in range(model.settings.parallel)]
        head.keep_hidden(of_outputs_only=True)
        self.read_prompts(True)

    def read_prompts(self, wanted: bool) -> None:
        self._reads_prompts = wanted and not self._shares_cache
        self._model.keep_hidden(of_outputs_only=not self._reads_prompts)

    def follow(self, piece: Piece, owner: TokenIds, *, index: int, row: int, kept: int) -> None:
        """Note the first `kept` tokens of a piece, which are at `index` in `owner` and at `row` in the last batch."""
        track = self._tracks[piece.slot]
        if track.owner is not owner and common_length(track.owner, owner) < index:
            track.restart_at(piece.position)
        track.owner = owner
        track.go_to(piece.position)
        if self._shares_cache or not (self._reads_prompts or piece.outputs == len(piece.tokens)):
            track.restart_at(piece.position + kept)
            if piece.outputs:
                track.last_row = self._model.hidden(row + kept - 1, 1)[0]
            return
        *earlier, last = self._model.hidden(row, kept)
        track.tokens += piece.tokens[:kept]
        track.rows, track.last_row = [*track.rows, track.last_row, *earlier], last.copy()
        if (excess := len(track.tokens) - LONGEST_BACKLOG) > 0 and self._reads_prompts:
            self._catch_up(piece.slot)
        elif excess > 0:
            del track.tokens[:excess], track.rows[:excess]
            track.start, track.has_gap = track.start + excess, True

    def guess(self, asks: Sequence[Ask], count: int) -> list[list[int]] | None:
        tracks = [self._tracks[ask.slot] for ask in asks]
        for ask, track in zip(asks, tracks, strict=True):
            track.go_to(ask.position)
        # A short backlog shares the first pass. All its tokens are outputs, or some heads would return the wrong row.
        is_short = sum(len(track.tokens) + 1 for track in tracks) <= self._head.settings.outputs
        pieces, rows = [], []
        for ask, track in zip(asks, tracks, strict=True):
            self._cut_back(ask.slot) if is_short else self._catch_up(ask.slot)
            pieces.append(Piece(ask.slot, track.start, [*track.tokens, ask.tokens[-1]], len(track.tokens) + 1))
            rows += [*track.rows, track.last_row]
            track.start, track.tokens, track.rows = ask.position, [], []
        guesses: list[list[int]] = [[] for _ in asks]
        for step in range(1, count + 1):
            if not self._decode(pieces, rows):
                return None
            ends = np.cumsum([len(piece.tokens) for piece in pieces]).tolist()
            for guess, end in zip(guesses, ends, strict=True):
                guess.append(int(self._head.logits(end - 1).argmax()))
            rows, ahead = [self._head.hidden(end - 1, 1)[0] for end in ends], 0 if self._shares_cache else step
            pieces = [Piece(a.slot, a.position + ahead, g[-1:], 1) for a, g in zip(asks, guesses, strict=True)]
        return guesses

    def _catch_up(self, slot: int) -> None:
        track, size = self._tracks[slot], self._head.settings.batch
        self._cut_back(slot)
        for first in range(0, len(track.tokens), size):
            piece = Piece(slot, track.start + first, track.tokens[first : first + size], 0)
            self._decode([piece], track.rows[first : first + size])
        track.start, track.tokens, track.rows = track.start + len(track.tokens), [], []

    def _cut_back(self, slot: int) -> None:
        """Earlier guesses go too. A shared cache is the model's, and the head writes nothing to it."""
        track = self._tracks[slot]
        if not self._shares_cache and (track.has_gap or not self._head.cut(slot, track.start)):
            self._head.cut(slot, 0)
        track.has_gap = False

    def _decode(self, pieces: Sequence[Piece], rows: list[Floats]) -> bool:
        """A full cache first loses the other slots, whose conversations may be long gone, and then these."""
        hidden, own = np.stack(rows), {piece.slot for piece in pieces}
        if self._head.decode(pieces, hidden):
            return True
        for slots in () if self._shares_cache else (set(range(len(self._tracks))) - own, own):
            for slot in slots:
                self._head.cut(slot, 0)
            if self._head.decode(pieces, hidden):
                return True
        return False
