"""Decide which requests hold a slot and which wait: first come, first served, with two ways to be overtaken.

- A request waits while another prefills a prefix that it can share. A slot is kept for it meanwhile.
- A request that the cache has no room for is overtaken by those that fit, but only while it would not fit without
  them either. From then on nobody is admitted before it, so it waits at most for those answers to end.
"""

import time
from bisect import insort
from itertools import count

from msgspec.structs import replace

from fitserve.engine.decode.sequence import Sequence
from fitserve.engine.prefix_cache.prefixes import WORTH_KEEPING, Slot, common_length
from fitserve.engine.prefix_cache.slots import PrefixMatch, SlotCache
from fitserve.protocol.tokens import Mark, Place

ROOM_TO_GROW = 64  # cells for each sequence, so that a preempted one does not return only to be preempted again
MOST_OVERTAKEN = 16  # requests that wait for room; the front sends one more for each of them


class Admission:
    """The worker's queue, and the sequences that hold a slot."""

    def __init__(self, cache: SlotCache) -> None:
        self.waiting: list[Sequence] = []  # in order of arrival
        self.running: dict[Sequence, Slot] = {}  # in order of admission
        self.waiting_for_room: set[Sequence] = set()  # those that may be overtaken, until a slot is released
        self._cache = cache
        self._arrivals = count()

    @property
    def may_admit(self) -> bool:
        """Whether a slot is free, and a request waits that may be able to take it."""
        return len(self.waiting) > len(self.waiting_for_room) and len(self.running) < len(self._cache.slots)

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self.waiting.append(sequence)

    def admit(self) -> None:
        """Give the free slots to the waiting requests that can start now."""
        kept_slots = 0
        for sequence in self.waiting[:]:
            if len(self.running) + kept_slots >= len(self._cache.slots):
                return
            if sequence in self.waiting_for_room:
                continue
            if sequence.sampling.lora != self._cache.lora:  # one batch has one set of scales
                if self.running:
                    return
                self._cache.use_adapters(sequence.sampling.lora)

            match = self._cache.match(sequence.tokens, sequence.metadata.scope, sequence.reusable, sequence.fetched)
            if self._awaits_shared_prefix(sequence, match):
                kept_slots += 1
            elif self._fits_beside(self.running, sequence, match):
                self._start(sequence, match)
            elif self._may_be_overtaken(sequence, match):
                self.waiting_for_room.add(sequence)
            else:
                return

    def release(self, sequence: Sequence) -> None:
        """Take a sequence's slot back. Its cells stay, as an idle prefix."""
        self._cache.release(self.running.pop(sequence))
        self.waiting_for_room.clear()

    def cancel(self, request: int) -> None:
        for sequence in list(self.running):
            if sequence.request == request:
                self.release(sequence)
        self.waiting = [sequence for sequence in self.waiting if sequence.request != request]
        self.waiting_for_room.intersection_update(self.waiting)

    def preempt_newest(self) -> bool:
        """Send the running request that came last back to the queue, unless it runs alone.

        Its cells become idle, so they are saved or computed again when it returns.
        """
        if len(self.running) < 2:
            return False
        newest = max(self.running, key=_arrival)
        self.release(newest)
        insort(self.waiting, newest, key=_arrival)
        return True

    def _awaits_shared_prefix(self, sequence: Sequence, match: PrefixMatch) -> bool:
        """Whether a running request is about to prefill a prefix of this one. If so, it will leave it shareable."""
        scope = sequence.metadata.scope
        if scope is None:
            return False
        for leader, slot in self.running.items():
            if len(slot.tokens) >= leader.prompt_length or leader.metadata.scope != scope:
                continue
            common = common_length(leader.tokens, sequence.tokens)
            common = sequence.reusable(min(common, len(sequence.tokens) - 1, leader.prompt_length - 1))
            if common > len(slot.tokens) and common - match.length >= WORTH_KEEPING:
                if not self._cache.truncates_anywhere and common not in leader.checkpoints_due:
                    leader.checkpoints_due.add(common)
                    slot.metadata = replace(slot.metadata, marks=(*slot.metadata.marks, Mark(common, Place.FORK)))
                return True
        return False

    def _fits_beside(self, others: dict[Sequence, Slot], sequence: Sequence, match: PrefixMatch) -> bool:
        """Whether the cache holds this sequence and the others, with all their prompts and some room to grow."""
        if not others:
            return True
        held = self._cache.cells_of(others.values())
        to_prefill = sum(len(other.tokens) - len(slot.tokens) for other, slot in others.items())
        growth = sum(min(ROOM_TO_GROW, other.max_length - len(other.tokens)) for other in (*others, sequence))
        needed = len(sequence.tokens)
        if self._cache.truncates_anywhere and match.source in others.values():  # those cells are shared
            needed -= match.length
        return held + to_prefill + growth + needed <= self._cache.capacity

    def _may_be_overtaken(self, sequence: Sequence, match: PrefixMatch) -> bool:
        """Whether the requests that came before this one are enough to keep it out."""
        earlier = {other: slot for other, slot in self.running.items() if other.arrival < sequence.arrival}
        return len(self.waiting_for_room) < MOST_OVERTAKEN and not self._fits_beside(earlier, sequence, match)

    def _start(self, sequence: Sequence, match: PrefixMatch) -> None:
        slot = self._cache.claim(
            match,
            sequence.metadata,
            sequence.position(match.length),
            size=len(sequence.tokens),
            work=sequence.max_length - match.length,
        )
        self.waiting.remove(sequence)
        self.running[sequence] = slot
        if sequence.cached is None:
            sequence.admitted_at = time.monotonic()
            sequence.cached = min(len(slot.tokens), sequence.prompt_length)
        sequence.checkpoints_due = self._cache.checkpoints_due(slot)
        sequence.fetched = None


def _arrival(sequence: Sequence) -> int:
    return sequence.arrival
