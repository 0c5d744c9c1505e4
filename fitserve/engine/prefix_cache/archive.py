"""Decide which conversations go to the disk cache and when, and which are worth reading back.

Only the decode thread may copy a state out of the engine, so it does that in pauses. Another thread writes the copy.
"""

import hashlib
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from fitserve.engine.binding.context import Context
from fitserve.engine.prefix_cache.disk import Disk, Entry
from fitserve.engine.prefix_cache.prefixes import WORTH_KEEPING, Saved, Slot
from fitserve.engine.prefix_cache.slots import SAVED_BYTES_A_SECOND, SlotCache, least_gain_of_a_copy
from fitserve.engine.prefix_cache.store import Item
from fitserve.protocol.messages import DiskCache, Generate
from fitserve.protocol.tokens import TokenIds

# A saved state serves only loads that agree in these settings.
STATE_SETTINGS = ("kv_type", "flash_attn", "swa_full", "rope_scaling", "rope_scale")
# An entry is written whole, so a conversation must have grown by this share. That bounds the wear on the disk.
GROWTH = 0.05
GROWTH_AT_THE_END = 0.01
SHORTEST_PAUSE = 0.05  # seconds

_writer = ThreadPoolExecutor(1)


class Archive:
    """The disk cache of one load. `wake` is called, from another thread, when a write ends."""

    def __init__(
        self,
        context: Context,
        cache: SlotCache,
        wanted: DiskCache,
        warn: Callable[[str], None],
        wake: Callable[[], None],
    ) -> None:
        layout = [getattr(context.settings, name) for name in STATE_SETTINGS]
        if context.settings.yarn_orig_ctx:  # only if set, so that stored entries keep their key
            layout.append(context.settings.yarn_orig_ctx)
        key = hashlib.sha256(repr((wanted.identity, layout)).encode()).hexdigest()[:24]
        self.disk = Disk(Path(wanted.folder), wanted.capacity, key, wanted.weights, warn)
        self._context = context
        self._cache = cache
        self._wake = wake
        self._writing: Future[None] | None = None
        self._pinned: list[Item] = []  # what that write reads
        self._idle_since: float | None = None

    def better_entry(self, order: Generate) -> Entry | None:
        """Find an entry that spares a request enough more prefill than anything in memory does."""
        if not order.sampling.cache_prompt or order.sampling.lora is not None:
            return None
        tokens = order.prompt.ids + order.answer
        if order.sampling.scores_prompt and order.scored < len(order.prompt.ids):
            tokens = tokens[: order.scored]  # the rest is computed for its logits
        scope = order.sampling.cache_scope
        entry, length = self._best_entry(tokens[:-1], scope)
        if entry is None:
            return None
        in_memory = self._cache.match(tokens, scope, boundary=lambda index: index)
        return entry if length - in_memory.length > least_gain_of_a_copy(entry) else None

    def write_when_due(self, *, busy: bool) -> float | None:
        """Start a write if one is due. Returns the seconds until one will be, if the worker stays idle."""
        if busy:
            self._idle_since = None
        elif self._idle_since is None:
            self._idle_since = time.monotonic()
        while not self._is_writing() and (due := self._most_due(GROWTH, with_slots=not busy)):
            if isinstance(due, Slot) and self._idle_since is not None:
                # An agent's next turn may come at once, and would wait for the copy.
                pause = max(SHORTEST_PAUSE, self._context.state_size(due.id) / SAVED_BYTES_A_SECOND)
                seconds_left = self._idle_since + pause - time.monotonic()
                if seconds_left > 0:
                    return seconds_left
            self._start_write(due)
        return None

    def catch_up(self) -> Future[None] | None:
        """Write what the disk lacks, before the cache is freed. Returns the write to wait for, until there is none."""
        while not self._is_writing() and (due := self._most_due(GROWTH_AT_THE_END, with_slots=True)):
            self._start_write(due)
        return self._writing

    def _is_writing(self) -> bool:
        """Whether a write is under way. One that has ended is cleared away."""
        if self._writing and self._writing.done():
            self._writing.result()
            self._cache.store.unpin(self._pinned)
            self._writing = None
            self._pinned = []
        return self._writing is not None

    def _most_due(self, growth: float, *, with_slots: bool) -> Slot | Saved | None:
        """Find the worthiest prefix that has grown by this share since it was written."""
        if self._cache.lora is not None:  # the key stands for the configured scales
            return None
        store = self._cache.store
        held: list[Slot | Saved] = list(store.saved)
        if with_slots:
            held += self._cache.slots
        due = []
        for prefix in held:
            unwritten = len(prefix.tokens) - prefix.archived
            if prefix.metadata.scope is not None and unwritten >= max(WORTH_KEEPING, growth * len(prefix.tokens)):
                due.append(prefix)
        return max(due, key=lambda prefix: prefix.worth(store.now), default=None)

    def _start_write(self, prefix: Slot | Saved) -> None:
        prefix.archived = len(prefix.tokens)  # whatever happens, it is not tried again until it has grown
        _, on_disk = self._best_entry(prefix.tokens, prefix.metadata.scope)
        if len(prefix.tokens) - on_disk < WORTH_KEEPING:
            return
        saved = prefix.saved_in(self._context.empty_state(prefix.id)) if isinstance(prefix, Slot) else prefix
        trimmed = self.disk.trimmed(saved)
        if trimmed is None:
            return

        pinned: list[Item] = list(trimmed.checkpoints)
        if isinstance(prefix, Saved) or self._cache.store.has_room(len(saved.state)):
            pinned.append(saved)
        else:
            scratch = self.disk.scratch(len(saved.state))
            if scratch is None:
                return
            trimmed.state = scratch
        if isinstance(prefix, Slot) and not self._context.save(prefix.id, trimmed.state):
            return

        self._pinned = pinned
        self._cache.store.pinned += pinned
        outdated = [entry for entry in self.disk.entries if _is_outdated(entry, saved)]
        self._writing = _writer.submit(self.disk.write, trimmed, outdated)
        self._writing.add_done_callback(lambda _: self._wake())

    def _best_entry(self, tokens: TokenIds, scope: str | None) -> tuple[Entry | None, int]:
        """Find the entry that covers most of these tokens, and how many. Of two that cover as many, the shorter."""
        covered = {
            entry: entry.usable(entry.common_with(tokens, scope), truncates_anywhere=self._cache.truncates_anywhere)
            for entry in self.disk.entries
            if len(entry.tokens) <= self._cache.capacity
        }
        if not covered:
            return None, 0
        best = max(covered, key=lambda entry: (covered[entry], -len(entry.tokens)))
        return best, covered[best]


def _is_outdated(entry: Entry, saved: Saved) -> bool:
    common = entry.common_with(saved.tokens, saved.metadata.scope)
    return common == len(entry.tokens) or entry.metadata.is_chat_continued_by(common)
