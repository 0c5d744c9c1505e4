"""The slots of the one shared cache: who holds which tokens, and how a new request inherits them.

A plain attention cache can be cut back or shared at any token. A sliding window or a recurrent state can only be
continued from its end or from a checkpoint; anything else gives wrong logits without any error.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from fitserve.engine.context import PARTIAL_STATE, Context
from fitserve.engine.findings import Findings
from fitserve.engine.reuse.prefixes import WORTH_KEEPING, Checkpoint, Fetched, Prefix, Saved, Slot, Story
from fitserve.engine.reuse.store import PrefixStore
from fitserve.engine.reuse.worth import conversation_worth, liveliness, thinned
from fitserve.protocol.tokens import Mark, Place, TokenIds

COPY_SPEEDUP = 16  # copying a token's state is about this much faster than computing it
WORTH_TIDYING_FOR = 64  # tokens: for fewer, moving idle sequences away costs more than attending past them
CHECKPOINTS_PER_SLOT = 8
SAVED_BYTES_A_SECOND = 2e9  # on the high side, so that in doubt a conversation is kept


class Offer(NamedTuple):
    length: int = 0
    source: Prefix | None = None
    common: int = 0  # how far the tokens agree with the source's
    fork: int = 0  # and with any known prefix, usable or not

    @property
    def costs_its_source(self) -> bool:
        """Whether taking the source over would lose what another request may want."""
        if not self.source or len(self.source.tokens) - self.length < WORTH_KEEPING:
            return False
        return not (self.source.story.is_chat and self.source.story.is_continued_by(self.common))


class SharedCache:
    def __init__(self, context: Context, findings: Findings) -> None:
        self._context = context
        self.cuts_anywhere = findings.rolls_back and not context.file.window
        self.batch_cost = findings.batch_cost  # the scheduler keeps it up to date
        self.capacity = context.settings.context
        self.slots = [Slot(id=index) for index in range(context.settings.parallel)]
        self.store = PrefixStore(context.settings.prompt_cache, self.slots)
        self._shared = np.zeros((len(self.slots),) * 2, np.int64)  # leading cells that two slots have in common
        self.lora: tuple[float, ...] | None = None  # the scales under which all that it holds was computed

    def use_adapters(self, scales: tuple[float, ...] | None) -> None:
        """While no slot is busy."""
        for slot in self.slots:
            self.empty(slot)
        self.store.saved.clear()
        self._context.scale_adapters(scales)
        self.lora = scales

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
            least = min(idle, key=lambda slot: conversation_worth(slot, self.store.now))
            self._preserve(least, or_lose_it=True)
            self.empty(least)
        return bool(idle)

    def offer(
        self, tokens: TokenIds, scope: str | None, boundary: Callable[[int], int], fetched: Fetched | None = None
    ) -> Offer:
        """The longest prefix that need not be computed. The last token always is, for its logits."""
        best, fork = Offer(), 0
        for source in [*sorted(self.slots, key=lambda slot: slot.busy), *self.store.saved, *filter(None, [fetched])]:
            common = boundary(min(source.common_with(tokens, scope), len(tokens) - 1))
            length, fork = self._usable(source, common), max(fork, common)
            must_copy = isinstance(source, Saved) or (not self.cuts_anywhere and _is_busy(source))
            if length - best.length > (least_gain_of_a_copy(source) if must_copy else 0):
                best = Offer(length, source, common)
        return best._replace(fork=fork)

    def claim(self, offer: Offer, story: Story, position: int, *, size: int, work: int) -> Slot:
        """A slot that holds the offered prefix, which ends at `position`; or an empty one, if that fails.

        The request has `size` tokens, and will compute at most `work`.
        """
        source, self.store.now = offer.source, self.store.now + 1
        before = source.story if source else Story()
        needed = [source, source.checkpoint_within(offer.length)] if source and not isinstance(source, Fetched) else []
        with self.store.pinning(*(each for each in needed if isinstance(each, Saved | Checkpoint))):
            for idle in self.slots if work >= WORTH_TIDYING_FOR else ():
                if idle.tokens and not idle.busy and idle is not source and self._preserve(idle, or_lose_it=False):
                    self.empty(idle)
            if isinstance(source, Slot) and not source.busy and self._may_take_over(source, offer, size):
                slot = source
            else:
                slot = self._vacant_slot(source)
                self._copy(offer, slot, position)
        if len(slot.tokens) > offer.length:
            self._rewind(slot, offer.length, position)
        forks = {mark for mark in before.marks if mark.place is Place.FORK and mark.length <= offer.common}
        if offer.fork > offer.common or not before.is_continued_by(offer.common):
            forks.add(Mark(offer.fork, Place.FORK))
        marks = (*story.marks, *sorted(forks, key=lambda mark: mark.length)[-CHECKPOINTS_PER_SLOT:])
        slot.story = replace(story, marks=marks, was_continued=before.is_continued_by(offer.common))
        slot.busy, slot.last_used = True, self.store.now
        if isinstance(source, Fetched):
            self._copy_checkpoints_from_disk(slot)
        return slot

    def release(self, slot: Slot) -> None:
        slot.busy, slot.last_used = False, self.store.now
        if slot.story.scope is None:
            self.empty(slot)

    def cut(self, slot: Slot, length: int, position: int) -> bool:
        if not self._context.cut(slot.id, position):
            self.empty(slot)
            return False
        del slot.tokens[length:]
        slot.archived = min(slot.archived, length)
        slot.checkpoints = [each for each in slot.checkpoints if each.length <= length]
        self._shared[slot.id] = self._shared[:, slot.id] = np.minimum(self._shared[slot.id], length)
        return True

    def empty(self, slot: Slot) -> None:
        self.cut(slot, 0, 0)

    def checkpoints_due(self, slot: Slot) -> set[int]:
        """Of the marks that the slot has yet to reach, those that would outlast thinning."""
        if self.cuts_anywhere or slot.story.scope is None:
            return set()
        ahead = {mark.length for mark in slot.story.marks if mark.length > len(slot.tokens)}
        held = [each.length for each in slot.checkpoints]
        return ahead.intersection(thinned([*held, *ahead], slot.story.marks, CHECKPOINTS_PER_SLOT))

    def checkpoint(self, slot: Slot) -> None:
        if len(slot.checkpoints) >= CHECKPOINTS_PER_SLOT:
            lengths = [*(each.length for each in slot.checkpoints), len(slot.tokens)]
            kept = [each for each in thinned(lengths, slot.story.marks, CHECKPOINTS_PER_SLOT) if each < lengths[-1]]
            slot.checkpoints = [each for each in slot.checkpoints if each.length in kept[: CHECKPOINTS_PER_SLOT - 1]]
        new = Checkpoint(len(slot.tokens), self._context.empty_state(slot.id, PARTIAL_STATE))
        if self.store.add_checkpoint(slot, new) and not self._context.save(slot.id, new.state, PARTIAL_STATE):
            slot.checkpoints.remove(new)

    def _copy_checkpoints_from_disk(self, slot: Slot) -> None:
        views, slot.checkpoints = slot.checkpoints, []
        for view in reversed(views):
            if self.store.add_checkpoint(slot, own := Checkpoint(view.length, np.empty_like(view.state))):
                own.state[:] = view.state

    def _usable(self, source: Prefix, common: int) -> int:
        intact = not self.cuts_anywhere and self._window_is_intact(source, common)
        return source.usable(common, cuts_anywhere=self.cuts_anywhere or intact)

    def _window_is_intact(self, source: Prefix, length: int) -> bool:
        """Whether an idle sliding window still holds all that a sequence cut to `length` would look at."""
        file = self._context.file
        if not isinstance(source, Slot) or source.busy or not file.window or file.shape.recurrent or not length:
            return False
        return min(source.tokens) >= 0 and self._context.first_position(source.id) <= max(0, length - file.window - 1)

    def _may_take_over(self, source: Slot, offer: Offer, size: int) -> bool:
        """Yes, unless that loses more than starting in another slot would."""
        if not offer.costs_its_source or self._preserve(source, or_lose_it=True):
            return True
        now, unshared = self.store.now, 0 if self.cuts_anywhere else offer.length
        others = [conversation_worth(slot, now) for slot in self.slots if not slot.busy and slot is not source]
        if (
            not others
            or self.cells(busy_only=True) + len(source.tokens) + size - offer.length + unshared > self.capacity
        ):
            return True
        return (len(source.tokens) - offer.length) * liveliness(source, now) <= min(others) + unshared

    def _vacant_slot(self, spare: Prefix | None) -> Slot:
        while not (vacant := next((slot for slot in self.slots if not slot.busy and not slot.tokens), None)):
            self.evict_idle(spare)
        return vacant

    def _copy(self, offer: Offer, slot: Slot, position: int) -> None:
        source, length = offer.source, offer.length
        if isinstance(source, Slot) and self.cuts_anywhere:
            self._context.share(source.id, slot.id, position)
            slot.tokens, slot.archived = source.tokens[:length], min(source.archived, length)
            shared = np.minimum(self._shared[source.id], length)
            shared[source.id], shared[slot.id] = length, 0
            self._shared[slot.id] = self._shared[:, slot.id] = shared
            return
        saved = self._save(source) if isinstance(source, Slot) else source
        if not isinstance(saved, Saved) or not self._restore(saved, slot):
            return
        slot.tokens, slot.archived = saved.tokens[:], saved.archived
        slot.checkpoints = [each for each in saved.checkpoints if each.length <= length]
        if saved in self.store.saved and (saved is not source or not offer.costs_its_source):
            self.store.saved.remove(saved)

    def _restore(self, saved: Saved, slot: Slot) -> bool:
        with self.store.pinning(*[saved] * (not isinstance(saved, Fetched))):
            while self.cells() + len(saved.tokens) > self.capacity:
                if not self.evict_idle():
                    return False
        if self._context.restore(slot.id, saved.state):
            return True
        self.empty(slot)
        if isinstance(saved, Fetched):
            saved.discard()
        return False

    def _rewind(self, slot: Slot, length: int, position: int) -> None:
        checkpoint = slot.checkpoint_within(length)
        if checkpoint and checkpoint.length == length:
            can_cut = self._context.restore(slot.id, checkpoint.state, PARTIAL_STATE)
        else:
            can_cut = self._usable(slot, length) == length
        self.cut(slot, *((length, position) if can_cut else (0, 0)))

    def _preserve(self, slot: Slot, *, or_lose_it: bool) -> bool:
        """Save it on the host, unless it is as good as there or is quicker to compute again. True if it is there."""
        stored = (self._usable(each, each.common_with(slot.tokens, slot.story.scope)) for each in self.store.saved)
        covered = max(stored, default=0)
        if covered >= WORTH_KEEPING and len(slot.tokens) - covered < 2 * WORTH_KEEPING:
            return True
        if len(slot.tokens) < WORTH_KEEPING or not self._context.settings.prompt_cache:
            return False
        recomputing = self.batch_cost.seconds(len(slot.tokens) - covered)
        pays = recomputing > self._context.state_size(slot.id) / SAVED_BYTES_A_SECOND
        # A chat's checkpoints would be lost with it, and the estimate is from a shallow cache.
        return (pays or (or_lose_it and slot.story.is_chat)) and bool(self._save(slot))

    def _save(self, slot: Slot) -> Saved | None:
        self.store.saved[:] = [
            each
            for each in self.store.saved
            if each in self.store.pinned
            or self._usable(slot, each.common_with(slot.tokens, slot.story.scope)) < len(each.tokens)
        ]
        saved = slot.saved_in(self._context.empty_state(slot.id))
        if not self.store.add_conversation(saved):
            return None
        if not self._context.save(slot.id, saved.state):
            self.store.saved.remove(saved)
            return None
        return saved


def least_gain_of_a_copy(source: Prefix) -> int:
    return max(WORTH_KEEPING // 2, len(source.tokens) // COPY_SPEEDUP)


def _is_busy(source: Prefix) -> bool:
    return isinstance(source, Slot) and source.busy
