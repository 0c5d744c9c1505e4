"""The slots of the one shared cache: who holds which tokens, and how a new request inherits them.

A plain attention cache can be cut back or shared at any token. A sliding window or a recurrent state can only be
continued from its end or from a checkpoint; anything else gives wrong logits without any error.
"""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import numpy as np

from fitserve.engine.context import PARTIAL_STATE, Context
from fitserve.engine.prefixes import Checkpoint, Prefix, PrefixStore, Saved, Slot, common_length
from fitserve.engine.proof import Findings
from fitserve.request_parts import TokenIds

WORTH_KEEPING = 32  # tokens
COPY_SPEEDUP = 16  # copying a token's state is about this much faster than computing it
WORTH_TIDYING_FOR = 64  # tokens: for fewer, moving idle sequences away costs more than attending past them
CHECKPOINTS_PER_SLOT = 4
SAVED_BYTES_A_SECOND = 2e9  # on the high side, so that in doubt a conversation is kept


class Offer(NamedTuple):
    length: int = 0
    source: Prefix | None = None
    fork: int = 0  # how far the tokens agree with any known prefix, usable or not


class SharedCache:
    def __init__(self, context: Context, findings: Findings) -> None:
        self._context = context
        self.cuts_anywhere = findings.rolls_back and not context.file.window
        self.batch_cost = findings.batch_cost  # the scheduler keeps it up to date
        self.capacity = context.settings.context
        self.slots = [Slot(id=index) for index in range(context.settings.parallel)]
        self.store = PrefixStore(context.settings.prompt_cache, self.slots)
        self._shared = np.zeros((len(self.slots),) * 2, np.int64)  # leading cells that two slots have in common
        self._clock = count(1)

    def cells(self, *, busy_only: bool = False) -> int:
        slots = [slot for slot in self.slots if slot.tokens and (slot.busy or not busy_only)]
        total = sum(len(slot.tokens) for slot in slots)
        if len(slots) > 1 and self._shared.any():
            ids = [slot.id for slot in slots]
            total -= int(np.tril(self._shared[np.ix_(ids, ids)], -1).max(axis=1).sum())
        return total

    def make_room(self, cells: int) -> bool:
        if sum(len(slot.tokens) for slot in self.slots) + cells <= self.capacity:
            return True
        while self.cells() + cells > self.capacity:
            if not self.evict_idle():
                return False
        return True

    def evict_idle(self, spare: Prefix | None = None) -> bool:
        idle = [slot for slot in self.slots if slot.tokens and not slot.busy and slot is not spare]
        if idle:
            oldest = min(idle, key=lambda slot: slot.last_used)
            self._preserve(oldest, spare)
            self.empty(oldest)
        return bool(idle)

    def offer(self, tokens: TokenIds, boundary: Callable[[int], int]) -> Offer:
        """The longest prefix that need not be computed. The last token always is, for its logits."""
        best, fork = Offer(), 0
        for source in [*sorted(self.slots, key=lambda slot: slot.busy), *self.store.saved]:
            common = boundary(min(common_length(source.tokens, tokens), len(tokens) - 1))
            length, fork = self._usable(source, common), max(fork, common)
            must_copy = isinstance(source, Saved) or (not self.cuts_anywhere and _is_busy(source))
            if length - best.length > (max(WORTH_KEEPING // 2, len(source.tokens) // COPY_SPEEDUP) if must_copy else 0):
                best = Offer(length, source)
        return best._replace(fork=fork)

    def claim(self, offer: Offer, position: int, *, work: int) -> Slot:
        """A slot that holds the offered prefix, which ends at `position`; or an empty one, if that fails.

        `work` is the most tokens that the request will compute.
        """
        source = offer.source
        for idle in self.slots if work >= WORTH_TIDYING_FOR else ():
            if idle.tokens and not idle.busy and idle is not source and self._preserve(idle, source):
                self.empty(idle)
        if isinstance(source, Slot) and not source.busy and self._may_take_over(source, offer.length):
            slot = source
        else:
            slot = self._vacant_slot(source)
            if source:
                self._copy(source, slot, offer.length, position)
        slot.busy = True
        if len(slot.tokens) > offer.length:
            self._rewind(slot, offer.length, position)
        return slot

    def release(self, slot: Slot) -> None:
        slot.busy, slot.last_used = False, next(self._clock)

    def cut(self, slot: Slot, length: int, position: int) -> bool:
        if not self._context.cut(slot.id, position):
            self.empty(slot)
            return False
        del slot.tokens[length:]
        slot.checkpoints = [each for each in slot.checkpoints if each.length <= length]
        self._shared[slot.id] = self._shared[:, slot.id] = np.minimum(self._shared[slot.id], length)
        return True

    def empty(self, slot: Slot) -> None:
        self.cut(slot, 0, 0)

    def checkpoint(self, slot: Slot) -> None:
        if len(slot.checkpoints) >= CHECKPOINTS_PER_SLOT:
            del slot.checkpoints[1]  # the first is where conversations part: the end of a system prompt
        size = self._context.state_size(slot.id, PARTIAL_STATE)
        while not self.store.make_room(size):
            holder = max(self.slots, key=lambda each: len(each.checkpoints))
            if not holder.checkpoints or size > self._context.settings.prompt_cache:
                return
            del holder.checkpoints[0]
        if (state := self._context.save(slot.id, size, PARTIAL_STATE)) is not None:
            slot.checkpoints.append(Checkpoint(len(slot.tokens), state))

    def _usable(self, source: Prefix, common: int) -> int:
        if self.cuts_anywhere or common == len(source.tokens) or self._window_is_intact(source, common):
            return common
        checkpoint = source.checkpoint_within(common)
        return checkpoint.length if checkpoint else 0

    def _window_is_intact(self, source: Prefix, length: int) -> bool:
        """Whether an idle sliding window still holds all that a sequence cut to `length` would look at."""
        file = self._context.file
        if not isinstance(source, Slot) or source.busy or not file.window or file.shape.recurrent or not length:
            return False
        return min(source.tokens) >= 0 and self._context.first_position(source.id) <= max(0, length - file.window - 1)

    def _may_take_over(self, source: Slot, length: int) -> bool:
        """Yes, unless that loses a conversation that sharing its cells would keep."""
        if len(source.tokens) - length < WORTH_KEEPING or self._preserve(source, None):
            return True
        return not (self.cuts_anywhere and any(not slot.tokens and not slot.busy for slot in self.slots))

    def _vacant_slot(self, spare: Prefix | None) -> Slot:
        while not (vacant := next((slot for slot in self.slots if not slot.busy and not slot.tokens), None)):
            self.evict_idle(spare)
        return vacant

    def _copy(self, source: Prefix, slot: Slot, length: int, position: int) -> None:
        if isinstance(source, Slot) and self.cuts_anywhere:
            self._context.share(source.id, slot.id, position)
            slot.tokens = source.tokens[:length]
            shared = np.minimum(self._shared[source.id], length)
            shared[source.id], shared[slot.id] = length, 0
            self._shared[slot.id] = self._shared[:, slot.id] = shared
            return
        saved = self._save(source, None) if isinstance(source, Slot) else source
        if not isinstance(saved, Saved):
            return
        while self.cells() + len(saved.tokens) > self.capacity:
            if not self.evict_idle(saved):
                return
        if not self._context.restore(slot.id, saved.state):
            self.empty(slot)
            return
        slot.tokens = saved.tokens[:]
        self.store.saved.remove(saved)
        kept = [each for each in saved.checkpoints if each.length <= length]
        if len(saved.tokens) - length >= WORTH_KEEPING and not _is_busy(source):  # someone else's conversation
            self.store.saved.append(saved)
        slot.checkpoints = kept
        self.store.make_room(0)

    def _rewind(self, slot: Slot, length: int, position: int) -> None:
        checkpoint = slot.checkpoint_within(length)
        at_checkpoint = not self.cuts_anywhere and checkpoint and checkpoint.length == length
        if at_checkpoint and checkpoint and not self._context.restore(slot.id, checkpoint.state, PARTIAL_STATE):
            self.empty(slot)
        else:
            self.cut(slot, length, position)

    def _preserve(self, slot: Slot, spare: Prefix | None) -> bool:
        """Save it on the host, unless it is as good as there or is quicker to compute again. True if it is there."""
        stored = (self._usable(each, common_length(each.tokens, slot.tokens)) for each in self.store.saved)
        covered = max(stored, default=0)
        if covered >= WORTH_KEEPING and len(slot.tokens) - covered < 2 * WORTH_KEEPING:
            return True
        if len(slot.tokens) < WORTH_KEEPING or not self._context.settings.prompt_cache:
            return False
        recomputing = self.batch_cost.seconds(len(slot.tokens) - covered)
        return recomputing > self._context.state_size(slot.id) / SAVED_BYTES_A_SECOND and bool(self._save(slot, spare))

    def _save(self, slot: Slot, spare: Prefix | None) -> Saved | None:
        self.store.saved[:] = [
            each
            for each in self.store.saved
            if each is spare or self._usable(slot, common_length(each.tokens, slot.tokens)) < len(each.tokens)
        ]
        size = self._context.state_size(slot.id)
        if not self.store.make_room(size + slot.checkpoint_bytes, spare=spare):
            return None
        if (state := self._context.save(slot.id, size)) is None:
            return None
        self.store.saved.append(Saved(tokens=slot.tokens[:], checkpoints=slot.checkpoints[:], state=state))
        return self.store.saved[-1]


def _is_busy(source: Prefix) -> bool:
    return isinstance(source, Slot) and source.busy
