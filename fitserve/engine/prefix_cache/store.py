"""Hold saved conversations and all checkpoints on the host, within the bound of `--prompt-cache`."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from fitserve.engine.prefix_cache.prefixes import Checkpoint, Prefix, Saved, Slot, checkpoint_worths

Item = Saved | Checkpoint
Holdings = dict[Prefix, list[Checkpoint]]  # each slot and saved conversation, with its checkpoints


class PrefixStore:
    """Decides what the host keeps. A state's memory is taken only after the store has agreed to it."""

    def __init__(self, capacity: int, slots: list[Slot], saved: list[Saved]) -> None:
        self.saved = saved
        self.now = max((conversation.last_used for conversation in saved), default=0)  # counts requests
        self.pinned: list[Item] = []  # these stay, and count even if nothing else holds them
        self._capacity = capacity
        self._slots = slots

    @property
    def used(self) -> int:
        return self._size(self._holdings())

    def has_room(self, size: int) -> bool:
        return self.used + size <= self._capacity

    @contextmanager
    def pinning(self, items: Iterable[Item]) -> Iterator[None]:
        """Keep these items from being evicted for a while."""
        items = list(items)
        self.pinned += items
        try:
            yield
        finally:
            self.unpin(items)

    def unpin(self, items: Iterable[Item]) -> None:
        for item in items:
            self.pinned.remove(item)

    def add_conversation(self, saved: Saved) -> bool:
        """Add it if it is worth more than what would have to go. Otherwise return False, with nothing changed."""
        return self._evict_for(saved, self._holdings() | {saved: saved.checkpoints})

    def add_checkpoint(self, slot: Slot, new: Checkpoint) -> bool:
        """Add it to the slot, on the same terms as a conversation."""
        in_order = sorted([*slot.checkpoints, new], key=lambda checkpoint: checkpoint.length)
        return self._evict_for(new, self._holdings() | {slot: in_order})

    def shrink(self) -> None:
        """Evict until it is within its capacity, which may be less than that of the load before."""
        holdings = self._holdings()
        while self._size(holdings) > self._capacity:
            victim = self._cheapest(self._worths(holdings), newcomer=None, allowance=math.inf)
            assert victim, "nothing is pinned"
            holdings = _without(holdings, victim)
        self._adopt(holdings)

    def _evict_for(self, newcomer: Item, holdings: Holdings) -> bool:
        """Shrink the holdings until they fit, and adopt them. What spares the fewest tokens for its bytes goes first.

        The conversations that go must together be worth no more than the newcomer.
        """
        allowance = math.inf
        while self._size(holdings) > self._capacity:
            worths = self._worths(holdings)
            allowance = min(allowance, worths[newcomer])
            victim = self._cheapest(worths, newcomer, allowance)
            if victim is None or worths[victim] > allowance:
                return False
            if isinstance(victim, Saved):
                allowance -= worths[victim]
            holdings = _without(holdings, victim)
        self._adopt(holdings)
        return True

    def _adopt(self, holdings: Holdings) -> None:
        for holder, checkpoints in holdings.items():
            holder.checkpoints = checkpoints
        self.saved[:] = [holder for holder in holdings if isinstance(holder, Saved)]

    def _cheapest(self, worths: dict[Item, float], newcomer: Item | None, allowance: float) -> Item | None:
        candidates = []
        for item, worth in worths.items():
            is_too_dear = isinstance(item, Saved) and worth > allowance
            if item is not newcomer and item not in self.pinned and not is_too_dear:
                candidates.append(item)
        return min(candidates, key=lambda item: worths[item] / max(1, len(item.state)), default=None)

    def _holdings(self) -> Holdings:
        return {holder: holder.checkpoints for holder in (*self._slots, *self.saved)}

    def _worths(self, holdings: Holdings) -> dict[Item, float]:
        worths: dict[Item, float] = {}
        for holder, checkpoints in holdings.items():
            if isinstance(holder, Saved):
                worths[holder] = holder.worth(self.now)
            lengths = [checkpoint.length for checkpoint in checkpoints]
            spared = checkpoint_worths(lengths, holder.metadata.marks)
            for checkpoint, tokens in zip(checkpoints, spared, strict=True):
                worths[checkpoint] = max(worths.get(checkpoint, 0), tokens * holder.reuse_chance(self.now))
        return worths

    def _size(self, holdings: Holdings) -> int:
        """Add up the bytes, counting once a checkpoint that a slot shares with its saved copy."""
        items: set[Item] = set(self.pinned)
        for holder, checkpoints in holdings.items():
            items.update(checkpoints)
            if isinstance(holder, Saved):
                items.add(holder)
        return sum(len(item.state) for item in items)


def _without(holdings: Holdings, victim: Item) -> Holdings:
    return {
        holder: [checkpoint for checkpoint in checkpoints if checkpoint is not victim]
        for holder, checkpoints in holdings.items()
        if holder is not victim
    }
