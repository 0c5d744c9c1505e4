"""Which requests hold a slot, and which wait for one."""

from collections import deque

from msgspec.structs import replace

from fitserve.engine.reuse.prefixes import WORTH_KEEPING, Slot, common_length
from fitserve.engine.reuse.shared_cache import Offer, SharedCache
from fitserve.engine.sequence import Sequence
from fitserve.protocol.tokens import Mark, Place

ROOM_TO_GROW = 64  # cells for each sequence, so that one set aside does not return only to be set aside again


class Admission:
    def __init__(self, cache: SharedCache) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, Slot] = {}  # oldest first
        self._cache = cache

    def admit(self) -> None:
        """In order of arrival, but a request lets others by while it waits for a prefix being computed."""
        index = 0
        while index < min(len(self.waiting), len(self._cache.slots) - len(self.running)):
            sequence = self.waiting[index]
            if sequence.sampling.lora != self._cache.lora:  # one batch has one set of scales
                if self.running:
                    return
                self._cache.use_adapters(sequence.sampling.lora)
            offer = self._cache.offer(sequence.tokens, sequence.story.scope, sequence.boundary, sequence.fetched)
            if sequence.story.scope is not None and self._follows_another(sequence, offer):
                index += 1
            elif self._has_room(sequence, offer):
                del self.waiting[index]
                self._start(sequence, offer)
            else:
                return

    def remove(self, sequence: Sequence) -> None:
        self._cache.release(self.running.pop(sequence))

    def cancel(self, request: int) -> None:
        for sequence in [each for each in self.running if each.request == request]:
            self.remove(sequence)
        self.waiting = deque(each for each in self.waiting if each.request != request)

    def set_aside_newest(self) -> bool:
        """Its cells become idle, so they are saved or recomputed when it returns."""
        if len(self.running) < 2:
            return False
        newest = next(reversed(self.running))
        self.remove(newest)
        self.waiting.appendleft(newest)
        return True

    def _follows_another(self, sequence: Sequence, offer: Offer) -> bool:
        for leader, slot in self.running.items():
            if len(slot.tokens) >= leader.prompt_length or leader.story.scope != sequence.story.scope:
                continue
            common = min(common_length(leader.tokens, sequence.tokens), len(sequence.tokens) - 1)
            common = sequence.boundary(min(common, leader.prompt_length - 1))
            if common > len(slot.tokens) and common - offer.length >= WORTH_KEEPING:
                if not self._cache.cuts_anywhere and common not in leader.checkpoints_due:
                    leader.checkpoints_due.add(common)
                    slot.story = replace(slot.story, marks=(*slot.story.marks, Mark(common, Place.FORK)))
                return True
        return False

    def _has_room(self, sequence: Sequence, offer: Offer) -> bool:
        if not self.running:
            return True
        shares = self._cache.cuts_anywhere and isinstance(offer.source, Slot) and offer.source.busy
        unread = sum(len(each.tokens) - len(slot.tokens) for each, slot in self.running.items())
        growth = sum(min(ROOM_TO_GROW, each.limit - len(each.tokens)) for each in (*self.running, sequence))
        needed = len(sequence.tokens) - (offer.length if shares else 0)
        return self._cache.cells(busy_only=True) + unread + growth + needed <= self._cache.capacity

    def _start(self, sequence: Sequence, offer: Offer) -> None:
        position, size, work = sequence.position(offer.length), len(sequence.tokens), sequence.limit - offer.length
        slot = self.running[sequence] = self._cache.claim(offer, sequence.story, position, size=size, work=work)
        if sequence.cached is None:
            sequence.cached = min(len(slot.tokens), sequence.prompt_length)
        sequence.checkpoints_due, sequence.fetched = self._cache.checkpoints_due(slot), None
