"""Saved conversations and all checkpoints, within one bound on the host's memory."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from fitserve.engine.reuse.prefixes import Checkpoint, Prefix, Saved, Slot
from fitserve.engine.reuse.worth import checkpoint_worths, conversation_worth, liveliness

Item = Saved | Checkpoint
Holdings = dict[Prefix, list[Checkpoint]]


class PrefixStore:
    def __init__(self, capacity: int, slots: list[Slot]) -> None:
        self.saved: list[Saved] = []
        self.now = 0  # counts requests
        self.pinned: list[Item] = []  # these stay, and count even if nothing else holds them
        self._capacity, self._slots = capacity, slots

    @property
    def used(self) -> int:
        return self._size(self._holdings())

    def has_room(self, size: int) -> bool:
        return self.used + size <= self._capacity

    @contextmanager
    def pinning(self, *items: Item) -> Iterator[None]:
        self.pinned += items
        try:
            yield
        finally:
            for item in items:
                self.pinned.remove(item)

    def add_conversation(self, saved: Saved) -> bool:
        """False, with nothing changed, unless it is worth more than what would have to go."""
        return self._settle(self._holdings() | {saved: saved.checkpoints}, saved)

    def add_checkpoint(self, slot: Slot, checkpoint: Checkpoint) -> bool:
        in_order = sorted([*slot.checkpoints, checkpoint], key=lambda each: each.length)
        return self._settle(self._holdings() | {slot: in_order}, checkpoint)

    def _settle(self, holdings: Holdings, newcomer: Item) -> bool:
        """What spares the fewest tokens for its bytes goes first. A conversation never goes for a lesser newcomer."""
        credit = math.inf
        while self._size(holdings) > self._capacity:
            worths = self._worths(holdings)
            credit = min(credit, worths[newcomer])
            others = [each for each in worths if each is not newcomer and each not in self.pinned]
            others = [each for each in others if isinstance(each, Checkpoint) or worths[each] <= credit]
            victim = min(others, key=lambda each: worths[each] / max(1, len(each.state)), default=None)
            if victim is None or worths[victim] > credit:
                return False
            credit -= worths[victim] if isinstance(victim, Saved) else 0
            holdings = {
                holder: [each for each in checkpoints if each is not victim]
                for holder, checkpoints in holdings.items()
                if holder is not victim
            }
        for holder, checkpoints in holdings.items():
            holder.checkpoints = checkpoints
        self.saved[:] = [holder for holder in holdings if isinstance(holder, Saved)]
        return True

    def _holdings(self) -> Holdings:
        return {holder: holder.checkpoints for holder in (*self._slots, *self.saved)}

    def _worths(self, holdings: Holdings) -> dict[Item, float]:
        worths: dict[Item, float] = {}
        for holder, checkpoints in holdings.items():
            if isinstance(holder, Saved):
                worths[holder] = conversation_worth(holder, self.now)
            tokens = checkpoint_worths([each.length for each in checkpoints], holder.story.marks) if checkpoints else ()
            for checkpoint, spared in zip(checkpoints, tokens, strict=True):
                worths[checkpoint] = max(worths.get(checkpoint, 0), spared * liveliness(holder, self.now))
        return worths

    def _size(self, holdings: Holdings) -> int:
        """A slot and its saved copy share checkpoints."""
        items: set[Item] = {*self.pinned, *(holder for holder in holdings if isinstance(holder, Saved))}
        return sum(len(each.state) for each in items.union(*holdings.values()))
