"""Computed prefixes, wherever they are kept."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from msgspec import Struct

from fitserve.engine.context import State
from fitserve.protocol.tokens import Mark, Place, TokenIds

WORTH_KEEPING = 32  # tokens


def common_length(first: TokenIds, second: TokenIds) -> int:
    length = min(len(first), len(second))
    if not length:
        return 0
    differs = np.frombuffer(first, np.int32, length) != np.frombuffer(second, np.int32, length)
    index = int(differs.argmax())
    return index if differs[index] else length


@dataclass(eq=False, frozen=True)
class Checkpoint:
    """The part of a cache that cannot be cut back, as it was after `length` tokens."""

    length: int
    state: State


class Story(Struct, frozen=True):
    """What is known of the requests that made a prefix, and so of the next."""

    marks: tuple[Mark, ...] = ()
    is_chat: bool = False
    was_continued: bool = False
    scope: str | None = ""  # stands for an API key and a cache_salt; with None, nothing is shared or kept

    def is_continued_by(self, common: int) -> bool:
        """By a prompt that agrees with so many tokens: all that differs is the answer, as a template writes it."""
        return any(mark.place is Place.END and WORTH_KEEPING <= mark.length <= common for mark in self.marks)


@dataclass(eq=False, kw_only=True)
class Prefix:
    tokens: TokenIds = field(default_factory=lambda: array("i"))
    checkpoints: list[Checkpoint] = field(default_factory=list)  # the shortest first
    story: Story = field(default_factory=Story)
    last_used: int = 0  # on a clock that counts requests
    archived: int = 0  # how many of the tokens need no writing to disk

    def common_with(self, tokens: TokenIds, scope: str | None) -> int:
        """How many leading tokens a request of that scope may share. Even a quicker answer would tell of another's."""
        if scope is None or scope != self.story.scope:
            return 0
        return common_length(self.tokens, tokens)

    def checkpoint_within(self, length: int) -> Checkpoint | None:
        return next((each for each in reversed(self.checkpoints) if each.length <= length), None)

    def usable(self, common: int, *, cuts_anywhere: bool) -> int:
        """How much of it a prompt can take over that agrees with its first `common` tokens."""
        if cuts_anywhere or common == len(self.tokens):
            return common
        checkpoint = self.checkpoint_within(common)
        return checkpoint.length if checkpoint else 0


@dataclass(eq=False, kw_only=True)
class Slot(Prefix):
    id: int
    busy: bool = False

    def saved_in(self, state: State) -> "Saved":
        return Saved(
            tokens=self.tokens[:],
            checkpoints=self.checkpoints[:],
            story=self.story,
            last_used=self.last_used,
            archived=self.archived,
            state=state,
        )


@dataclass(eq=False, kw_only=True)
class Saved(Prefix):
    state: State


@dataclass(eq=False, kw_only=True)
class Fetched(Saved):
    """Its states are views of a file."""

    discard: Callable[[], None]
