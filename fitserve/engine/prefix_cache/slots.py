"""The slots of the one KV cache: which tokens each holds, and how a new request inherits them.

A plain attention cache can be truncated or shared at any token. A sliding window or a recurrent state can only be
continued from its end or from a checkpoint; anything else gives wrong logits without any error.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from fitserve.engine.batch_cost import BatchCost
from fitserve.engine.binding.context import PARTIAL_STATE, Context, State
from fitserve.engine.prefix_cache.kept import KeptConversations, prefault
from fitserve.engine.prefix_cache.prefixes import (
    WORTH_KEEPING,
    Checkpoint,
    Fetched,
    Prefix,
    PrefixMetadata,
    Saved,
    Slot,
    best_checkpoints,
)
from fitserve.engine.prefix_cache.store import Item, PrefixStore
from fitserve.protocol.tokens import Mark, Place, TokenIds

COPY_SPEEDUP = 16  # copying a token's state is about this much faster than computing it
WORTH_TIDYING_FOR = 64  # tokens: for fewer, moving idle sequences away costs more than attending past them
CHECKPOINTS_PER_SLOT = 8
SAVED_BYTES_A_SECOND = 2e9  # on the high side, so that in doubt a conversation is kept


class PrefixMatch(NamedTuple):
    """The best known prefix of a prompt."""

    length: int = 0  # how many tokens need no prefill
    source: Prefix | None = None
    common: int = 0  # how far the prompt agrees with the source
    fork: int = 0  # and with any known prefix, usable or not

    @property
    def truncates_source(self) -> bool:
        """Whether taking the source over would lose tokens that another request may want."""
        if self.source is None or len(self.source.tokens) - self.length < WORTH_KEEPING:
            return False
        return not self.source.metadata.is_chat_continued_by(self.common)


class SlotCache:
    """Mirrors the engine's KV cache, and moves prefixes between its slots and the host's store."""

    def __init__(self, context: Context, batch_cost: BatchCost, kept: KeptConversations, *, can_truncate: bool) -> None:
        self.truncates_anywhere = can_truncate and not context.file.window
        self.batch_cost = batch_cost  # the scheduler keeps it up to date
        self.capacity = context.settings.context
        self.slots = [Slot(id=index) for index in range(context.settings.parallel)]
        self.store = PrefixStore(context.settings.prompt_cache, self.slots, kept.saved)
        self._kept = kept
        self._context = context
        self._shared = np.zeros((len(self.slots), len(self.slots)), np.int64)  # leading cells that two slots share

    @property
    def lora(self) -> tuple[float, ...] | None:
        """The scales under which all that it holds was computed."""
        return self._kept.lora

    def use_adapters(self, scales: tuple[float, ...] | None) -> None:
        """Switch to other LoRA scales, which drops every prefix. No slot may be busy."""
        for slot in self.slots:
            self._empty(slot)
        self.store.saved.clear()
        self._context.scale_adapters(scales)
        self._kept.lora = scales

    # Room

    def cells(self) -> int:
        return self.cells_of(self.slots)

    def busy_cells(self) -> int:
        return self.cells_of(slot for slot in self.slots if slot.busy)

    def cells_of(self, slots: Iterable[Slot]) -> int:
        """Count the cells that these slots hold. Those that they share count once."""
        filled = [slot for slot in slots if slot.tokens]
        total = sum(len(slot.tokens) for slot in filled)
        if len(filled) > 1 and self._shared.any():
            ids = [slot.id for slot in filled]
            shared_with_earlier = np.tril(self._shared[np.ix_(ids, ids)], -1)
            total -= int(shared_with_earlier.max(axis=1).sum())
        return total

    def make_room(self, cells: int) -> bool:
        """Evict idle prefixes until so many cells are free. Returns False if that is not enough."""
        if sum(len(slot.tokens) for slot in self.slots) + cells <= self.capacity:  # quicker to count
            return True
        while self.cells() + cells > self.capacity:
            if not self.evict_idle():
                return False
        return True

    def evict_idle(self, spare: Prefix | None = None) -> bool:
        """Empty the idle slot that is worth least, after saving it if that pays. Returns False if there is none."""
        idle = self._idle_slots(spare)
        if not idle:
            return False
        victim = min(idle, key=lambda slot: slot.worth(self.store.now))
        self._preserve(victim, or_lose_it=True)
        self._empty(victim)
        return True

    def _idle_slots(self, spare: Prefix | None) -> list[Slot]:
        return [slot for slot in self.slots if slot.tokens and not slot.busy and slot is not spare]

    # A request's way through a slot

    def match(
        self, tokens: TokenIds, scope: str | None, boundary: Callable[[int], int], fetched: Fetched | None = None
    ) -> PrefixMatch:
        """Find the longest prefix that need not be computed. The last token always is, for its logits."""
        idle_first = sorted(self.slots, key=lambda slot: slot.busy)
        restorable = [saved for saved in self.store.saved if len(saved.tokens) <= self.capacity]
        sources: list[Prefix] = [*idle_first, *restorable]
        if fetched:
            sources.append(fetched)

        best = PrefixMatch()
        fork = 0
        for source in sources:
            common = boundary(min(source.common_with(tokens, scope), len(tokens) - 1))
            fork = max(fork, common)
            length = self._usable(source, common)
            least_gain = least_gain_of_a_copy(source) if self._must_be_copied(source) else 0
            if length - best.length > least_gain:
                best = PrefixMatch(length, source, common)
        return best._replace(fork=fork)

    def claim(self, match: PrefixMatch, metadata: PrefixMetadata, position: int, *, size: int, work: int) -> Slot:
        """Give a request a slot that holds the matched prefix, or an empty one if that fails.

        The prefix ends at `position`. The request has `size` tokens, and will compute at most `work`.
        """
        self.store.now += 1
        source = match.source
        metadata = _inherit_metadata(metadata, match)
        with self.store.pinning(_items_needed_by(match)):
            if work >= WORTH_TIDYING_FOR:
                self._move_idle_to_host(spare=source)
            if isinstance(source, Slot) and not source.busy and self._may_take_over(source, match, size):
                slot = source
            else:
                slot = self._vacant_slot(spare=source)
                self._copy(match, slot, position)
        if len(slot.tokens) > match.length:
            self._rewind(slot, match.length, position)
        slot.metadata = metadata
        slot.busy = True
        slot.last_used = self.store.now
        if isinstance(source, Fetched):
            self._copy_checkpoints_from_disk(slot)
        return slot

    def release(self, slot: Slot) -> None:
        slot.busy = False
        slot.last_used = self.store.now
        if slot.metadata.scope is None:
            self._empty(slot)

    def truncate(self, slot: Slot, length: int, position: int) -> bool:
        """Keep a slot's first `length` tokens. If the engine cannot, empty the slot and return False."""
        if not self._context.truncate(slot.id, position):
            self._empty(slot)
            return False
        del slot.tokens[length:]
        slot.archived = min(slot.archived, length)
        slot.checkpoints = slot.checkpoints_within(length)
        self._set_shared(slot, np.minimum(self._shared[slot.id], length))
        return True

    def _empty(self, slot: Slot) -> None:
        self.truncate(slot, 0, 0)

    def _set_shared(self, slot: Slot, cells_by_slot: np.ndarray) -> None:
        self._shared[slot.id, :] = cells_by_slot
        self._shared[:, slot.id] = cells_by_slot

    # Checkpoints

    def checkpoints_due(self, slot: Slot) -> set[int]:
        """Choose the lengths at which to save a checkpoint, among the marks that the slot has yet to reach."""
        if self.truncates_anywhere or slot.metadata.scope is None:
            return set()
        marks = slot.metadata.marks
        ahead = {mark.length for mark in marks if mark.length > len(slot.tokens)}
        return ahead.intersection(best_checkpoints([*slot.checkpoint_lengths, *ahead], marks, CHECKPOINTS_PER_SLOT))

    def checkpoint(self, slot: Slot) -> None:
        """Save a checkpoint at the slot's end, if the store takes it."""
        length = len(slot.tokens)
        if len(slot.checkpoints) >= CHECKPOINTS_PER_SLOT:
            best = best_checkpoints([*slot.checkpoint_lengths, length], slot.metadata.marks, CHECKPOINTS_PER_SLOT)
            earlier = [kept for kept in best if kept < length]
            slot.keep_checkpoints(earlier[: CHECKPOINTS_PER_SLOT - 1])
        state = self._kept.allocate(self._context.state_size(slot.id, PARTIAL_STATE))
        if state is None:
            return
        new = Checkpoint(length, state)
        if self.store.add_checkpoint(slot, new) and not self._copy_out(slot, state, PARTIAL_STATE):
            slot.checkpoints.remove(new)

    def _copy_checkpoints_from_disk(self, slot: Slot) -> None:
        views = slot.checkpoints
        slot.checkpoints = []
        for view in reversed(views):
            state = self._kept.allocate(len(view.state))
            if state is not None and self.store.add_checkpoint(slot, Checkpoint(view.length, state)):
                state[:] = view.state

    # Taking a prefix over

    def _usable(self, source: Prefix, common: int) -> int:
        can_truncate = self.truncates_anywhere or self._window_is_intact(source, common)
        return source.usable(common, truncates_anywhere=can_truncate)

    def _window_is_intact(self, source: Prefix, length: int) -> bool:
        """Whether an idle sliding window still holds all that a sequence truncated to `length` would look at."""
        file = self._context.file
        if not file.window or file.shape.recurrent or not length:
            return False
        if not isinstance(source, Slot) or source.busy:
            return False
        has_pictures = min(source.tokens) < 0
        return not has_pictures and self._context.first_position(source.id) <= max(0, length - file.window - 1)

    def _must_be_copied(self, source: Prefix) -> bool:
        if isinstance(source, Slot):
            return source.busy and not self.truncates_anywhere
        return True

    def _may_take_over(self, source: Slot, match: PrefixMatch, size: int) -> bool:
        """Whether to continue in the source's own slot, which is so unless starting in another would lose less."""
        if not match.truncates_source or self._preserve(source, or_lose_it=True):
            return True
        other_slots = [slot for slot in self.slots if not slot.busy and slot is not source]
        unshared = 0 if self.truncates_anywhere else match.length
        cells_for_both = self.busy_cells() + len(source.tokens) + (size - match.length) + unshared
        if not other_slots or cells_for_both > self.capacity:
            return True
        now = self.store.now
        loss_here = (len(source.tokens) - match.length) * source.reuse_chance(now)
        loss_elsewhere = min(slot.worth(now) for slot in other_slots) + unshared
        return loss_here <= loss_elsewhere

    def _vacant_slot(self, spare: Prefix | None) -> Slot:
        while True:
            for slot in self.slots:
                if not slot.busy and not slot.tokens:
                    return slot
            self.evict_idle(spare)

    def _copy(self, match: PrefixMatch, slot: Slot, position: int) -> None:
        """Bring the matched prefix into an empty slot: by sharing cells if possible, or else through the host."""
        source = match.source
        if isinstance(source, Slot) and self.truncates_anywhere:
            self._share(source, slot, match.length, position)
            return
        saved = self._save(source) if isinstance(source, Slot) else source
        if not isinstance(saved, Saved) or not self._restore(saved, slot):
            return
        slot.tokens = saved.tokens[:]
        slot.archived = saved.archived
        slot.checkpoints = saved.checkpoints_within(match.length)
        is_still_wanted = saved is source and match.truncates_source
        if saved in self.store.saved and not is_still_wanted:
            self.store.saved.remove(saved)

    def _share(self, source: Slot, slot: Slot, length: int, position: int) -> None:
        self._context.share_prefix(source.id, slot.id, position)
        slot.tokens = source.tokens[:length]
        slot.archived = min(source.archived, length)
        shared = np.minimum(self._shared[source.id], length)
        shared[source.id] = length
        shared[slot.id] = 0
        self._set_shared(slot, shared)

    def _restore(self, saved: Saved, slot: Slot) -> bool:
        with self.store.pinning([] if isinstance(saved, Fetched) else [saved]):
            if not self.make_room(len(saved.tokens)):
                return False
        if self._context.restore(slot.id, saved.state):
            return True
        self._empty(slot)
        if isinstance(saved, Fetched):
            saved.discard()
        elif saved in self.store.saved:
            self.store.saved.remove(saved)
        return False

    def _rewind(self, slot: Slot, length: int, position: int) -> None:
        """Take a slot back to `length` tokens, through a checkpoint if it has one there. Empty it if that fails."""
        checkpoint = slot.last_checkpoint_within(length)
        if checkpoint and checkpoint.length == length:
            can_truncate = self._context.restore(slot.id, checkpoint.state, PARTIAL_STATE)
        else:
            can_truncate = self._usable(slot, length) == length
        if can_truncate:
            self.truncate(slot, length, position)
        else:
            self._empty(slot)

    # Saving to the host

    def save_all(self) -> None:
        """Save every conversation that the host has room for, since the KV cache is about to be freed."""
        for slot in self.slots:
            if slot.busy:  # its answer is sure to go on
                slot.metadata = replace(slot.metadata, was_continued=True)
                slot.last_used = self.store.now
        for slot in sorted(self.slots, key=lambda slot: (slot.busy, slot.worth(self.store.now)), reverse=True):
            is_worth_keeping = slot.metadata.scope is not None and len(slot.tokens) >= WORTH_KEEPING
            if is_worth_keeping and not self._is_as_good_as_saved(slot):
                self._save(slot)
            self._empty(slot)  # which frees the checkpoints that were not saved with it

    def _move_idle_to_host(self, spare: Prefix | None) -> None:
        """Empty the idle slots that the host can keep, since attention runs over every used cell."""
        for slot in self._idle_slots(spare):
            if self._preserve(slot, or_lose_it=False):
                self._empty(slot)

    def _preserve(self, slot: Slot, *, or_lose_it: bool) -> bool:
        """Save a slot unless it is as good as saved, or quicker to compute again. Returns whether the host has it."""
        if self._is_as_good_as_saved(slot):
            return True
        if len(slot.tokens) < WORTH_KEEPING or not self._context.settings.prompt_cache:
            return False
        copy_seconds = self._context.state_size(slot.id) / SAVED_BYTES_A_SECOND
        copying_pays = copy_seconds < self.batch_cost.seconds(len(slot.tokens) - self._saved_length(slot))
        # A chat's checkpoints would be lost with it, and the estimate is from a shallow cache.
        if copying_pays or (or_lose_it and slot.metadata.is_chat):
            return self._save(slot) is not None
        return False

    def _is_as_good_as_saved(self, slot: Slot) -> bool:
        saved = self._saved_length(slot)
        return saved >= WORTH_KEEPING and len(slot.tokens) - saved < 2 * WORTH_KEEPING

    def _saved_length(self, slot: Slot) -> int:
        """How many of a slot's tokens the host could bring back."""
        scope = slot.metadata.scope
        lengths = (self._usable(saved, saved.common_with(slot.tokens, scope)) for saved in self.store.saved)
        return max(lengths, default=0)

    def _save(self, slot: Slot) -> Saved | None:
        """Copy a slot to the host, in place of the saved conversations that it has outgrown."""
        self.store.saved[:] = [older for older in self.store.saved if not self._replaces(slot, older)]
        state = self._kept.allocate(self._context.state_size(slot.id))
        if state is None or not self.store.add_conversation(saved := slot.saved_in(state)):
            return None
        if not self._copy_out(slot, state):
            self.store.saved.remove(saved)
            return None
        self._kept.record(saved)
        return saved

    def _replaces(self, slot: Slot, older: Saved) -> bool:
        common = older.common_with(slot.tokens, slot.metadata.scope)
        return older not in self.store.pinned and self._usable(slot, common) >= len(older.tokens)

    def _copy_out(self, slot: Slot, state: State, flags: int = 0) -> bool:
        prefault(state)
        return self._context.save(slot.id, state, flags)


def least_gain_of_a_copy(source: Prefix) -> int:
    """How many tokens of prefill a prefix must spare to be worth copying whole."""
    return max(WORTH_KEEPING // 2, len(source.tokens) // COPY_SPEEDUP)


def _items_needed_by(match: PrefixMatch) -> list[Item]:
    """What the store must not evict while a slot is prepared for this match."""
    source = match.source
    items: list[Item] = []
    if source is None or isinstance(source, Fetched):
        return items
    if isinstance(source, Saved):
        items.append(source)
    if checkpoint := source.last_checkpoint_within(match.length):
        items.append(checkpoint)
    return items


def _inherit_metadata(metadata: PrefixMetadata, match: PrefixMatch) -> PrefixMetadata:
    """Add to a request's metadata whether it continues its source, and where prompts have forked on its way."""
    inherited = match.source.metadata if match.source else PrefixMetadata()
    is_next_turn = inherited.is_continued_by(match.common)
    forks = {mark for mark in inherited.marks if mark.place is Place.FORK and mark.length <= match.common}
    if match.fork > match.common or not is_next_turn:
        forks.add(Mark(match.fork, Place.FORK))
    latest_forks = sorted(forks, key=lambda mark: mark.length)[-CHECKPOINTS_PER_SLOT:]
    return replace(metadata, marks=(*metadata.marks, *latest_forks), was_continued=is_next_turn)
