"""Computed prefixes, and the bounded host-side store of those that no slot holds."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fitserve.request_parts import TokenIds


def common_length(first: TokenIds, second: TokenIds) -> int:
    length = min(len(first), len(second))
    if not length:
        return 0
    differs = np.frombuffer(first, np.int32, length) != np.frombuffer(second, np.int32, length)
    index = int(differs.argmax())
    return index if differs[index] else length


class Checkpoint(NamedTuple):
    """The part of a cache that cannot be cut back, as it was after `length` tokens."""

    length: int
    state: NDArray[np.uint8]


@dataclass(eq=False, kw_only=True)
class Prefix:
    tokens: TokenIds = field(default_factory=lambda: array("i"))
    checkpoints: list[Checkpoint] = field(default_factory=list)

    @property
    def checkpoint_bytes(self) -> int:
        return sum(len(checkpoint.state) for checkpoint in self.checkpoints)

    def checkpoint_within(self, length: int) -> Checkpoint | None:
        return next((each for each in reversed(self.checkpoints) if each.length <= length), None)


@dataclass(eq=False, kw_only=True)
class Slot(Prefix):
    id: int
    busy: bool = False
    last_used: int = 0


@dataclass(eq=False, kw_only=True)
class Saved(Prefix):
    state: NDArray[np.uint8]


class PrefixStore:
    """Saved prefixes and the slots' checkpoints share one bound in bytes."""

    def __init__(self, capacity: int, slots: list[Slot]) -> None:
        self.saved: list[Saved] = []  # least recently used first
        self._capacity, self._slots = capacity, slots

    @property
    def used(self) -> int:
        return self._in_slots() + sum(len(each.state) + each.checkpoint_bytes for each in self.saved)

    def make_room(self, size: int, *, spare: Prefix | None = None) -> bool:
        """Forget the oldest prefixes but `spare`, unless that would not be enough."""
        kept = len(spare.state) + spare.checkpoint_bytes if isinstance(spare, Saved) else 0
        if self._in_slots() + kept + size > self._capacity:
            return False
        while self.used + size > self._capacity:
            self.saved.remove(next(each for each in self.saved if each is not spare))
        return True

    def _in_slots(self) -> int:
        return sum(slot.checkpoint_bytes for slot in self._slots)
