"""Computed prefixes, wherever they are kept, and what each is worth: the tokens that it may spare a later request."""

from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from msgspec import Struct

from fitserve.engine.binding.context import State
from fitserve.protocol.tokens import Mark, Place, TokenIds

WORTH_KEEPING = 32  # tokens
HALF_LIFE = 48  # requests; a subagent makes dozens while its parent waits
FIRST_TURN_CHANCE = 0.3  # of a next turn; titles, summaries and one-off questions have none
# Rough chances that the next request of a conversation starts from any such place. Only their order matters.
CHANCES = {Place.END: 1.0, Place.OPENING: 0.3, Place.QUESTION: 0.3, Place.FORK: 0.2, Place.TURN: 0.03}
UNMARKED_CHANCE = 0.005


def common_length(first: TokenIds, second: TokenIds) -> int:
    """Count the leading tokens that two lists have in common."""
    length = min(len(first), len(second))
    if not length:
        return 0
    differs = np.frombuffer(first, np.int32, length) != np.frombuffer(second, np.int32, length)
    index = int(differs.argmax())
    return index if differs[index] else length


@dataclass(eq=False, frozen=True)
class Checkpoint:
    """The part of a cache that cannot be truncated, as it was after `length` tokens."""

    length: int
    state: State


class PrefixMetadata(Struct, frozen=True):
    """What is known of the requests that made a prefix. The disk cache stores these fields by name."""

    marks: tuple[Mark, ...] = ()
    is_chat: bool = False
    was_continued: bool = False
    scope: str | None = ""  # stands for an API key and a cache_salt; with None, nothing is shared or kept

    def is_continued_by(self, common: int) -> bool:
        """Whether a prompt that shares so many tokens is the next turn: only the answer's wording differs."""
        return any(mark.place is Place.END and WORTH_KEEPING <= mark.length <= common for mark in self.marks)

    def is_chat_continued_by(self, common: int) -> bool:
        return self.is_chat and self.is_continued_by(common)


@dataclass(eq=False, kw_only=True)
class Prefix:
    """Tokens whose KV cache has been computed."""

    tokens: TokenIds = field(default_factory=lambda: array("i"))
    checkpoints: list[Checkpoint] = field(default_factory=list)  # the shortest first
    metadata: PrefixMetadata = field(default_factory=PrefixMetadata)
    last_used: int = 0  # on a clock that counts requests
    archived: int = 0  # how many of the tokens need no writing to disk

    def common_with(self, tokens: TokenIds, scope: str | None) -> int:
        """Count the leading tokens that a request may share. Another scope shares none: even its speed would tell."""
        if scope is None or scope != self.metadata.scope:
            return 0
        return common_length(self.tokens, tokens)

    def checkpoints_within(self, length: int) -> list[Checkpoint]:
        return [checkpoint for checkpoint in self.checkpoints if checkpoint.length <= length]

    def last_checkpoint_within(self, length: int) -> Checkpoint | None:
        within = self.checkpoints_within(length)
        return within[-1] if within else None

    def keep_checkpoints(self, lengths: Sequence[int]) -> None:
        self.checkpoints = [checkpoint for checkpoint in self.checkpoints if checkpoint.length in lengths]

    @property
    def checkpoint_lengths(self) -> list[int]:
        return [checkpoint.length for checkpoint in self.checkpoints]

    def usable(self, common: int, *, truncates_anywhere: bool) -> int:
        """How many tokens a prompt can take over that agrees with the first `common`."""
        if truncates_anywhere or common == len(self.tokens):
            return common
        checkpoint = self.last_checkpoint_within(common)
        return checkpoint.length if checkpoint else 0

    def reuse_chance(self, now: int) -> float:
        """A rough chance that another request will want this prefix, which falls as it lies unused."""
        chance = 1 if self.metadata.was_continued else FIRST_TURN_CHANCE
        age = now - self.last_used
        return chance * float(0.5 ** (age / HALF_LIFE))

    def worth(self, now: int) -> float:
        return len(self.tokens) * self.reuse_chance(now)


@dataclass(eq=False, kw_only=True)
class Slot(Prefix):
    """A prefix in the engine's KV cache, under one of its sequence ids."""

    id: int
    busy: bool = False

    def saved_in(self, state: State) -> "Saved":
        return Saved(
            tokens=self.tokens[:],
            checkpoints=self.checkpoints[:],
            metadata=self.metadata,
            last_used=self.last_used,
            archived=self.archived,
            state=state,
        )


@dataclass(eq=False, kw_only=True)
class Saved(Prefix):
    """A prefix whose state has been copied to the host."""

    state: State
    record: State | None = None  # by which the next worker finds it


@dataclass(eq=False, kw_only=True)
class Fetched(Saved):
    """A prefix from the disk cache, whose states are views of its file."""

    discard: Callable[[], None]


def checkpoint_worths(lengths: Sequence[int], marks: Sequence[Mark]) -> list[float]:
    """Estimate the tokens that each checkpoint spares. Without it, its requests would start from the one before."""
    chances = [UNMARKED_CHANCE] * len(lengths)
    marks_of_a_place = Counter(mark.place for mark in marks)
    for mark in marks:
        serving = bisect_right(lengths, mark.length) - 1
        if serving >= 0:
            chances[serving] += CHANCES[mark.place] / marks_of_a_place[mark.place]
    gaps = [end - start for start, end in pairwise([0, *lengths])]
    return [chance * gap for chance, gap in zip(chances, gaps, strict=True)]


def best_checkpoints(lengths: Iterable[int], marks: Sequence[Mark], most: int) -> list[int]:
    """Choose up to `most` of these checkpoints by their worth, none of them just after another."""
    kept: list[int] = []
    previous = 0
    for length in sorted(lengths):
        if length - previous >= WORTH_KEEPING:
            kept.append(length)
            previous = length
    while len(kept) > most:
        worths = checkpoint_worths(kept, marks)
        del kept[worths.index(min(worths))]
    return kept
