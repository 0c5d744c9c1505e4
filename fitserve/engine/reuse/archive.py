"""Which conversations go to disk and when, and which are worth reading back.

Only the decode thread may copy a state out of the engine, so it does that in pauses. Another thread writes the copy.
"""

import hashlib
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from fitserve.engine.context import Context
from fitserve.engine.reuse.disk import Disk, Entry
from fitserve.engine.reuse.prefixes import WORTH_KEEPING, Saved, Slot
from fitserve.engine.reuse.shared_cache import SAVED_BYTES_A_SECOND, SharedCache, least_gain_of_a_copy
from fitserve.engine.reuse.store import Item
from fitserve.engine.reuse.worth import conversation_worth
from fitserve.protocol.messages import DiskCache, Generate
from fitserve.protocol.tokens import TokenIds

# An entry is written whole, so a conversation must have grown by this share. That bounds the wear on the disk.
GROWTH, GROWTH_AT_THE_END = 0.05, 0.01
SHAPE_A_STATE = ("kv_type", "flash_attn", "swa_full", "rope_scaling", "rope_scale")
SHORTEST_PAUSE = 0.05

_writer = ThreadPoolExecutor(1)


class Archive:
    def __init__(
        self,
        context: Context,
        cache: SharedCache,
        wanted: DiskCache,
        warn: Callable[[str], None],
        wake: Callable[[], None],
    ) -> None:
        """`wake` is called, from another thread, when a write ends."""
        layout = [getattr(context.settings, name) for name in SHAPE_A_STATE]
        key = hashlib.sha256(repr((wanted.identity, layout)).encode()).hexdigest()[:24]
        self.disk = Disk(Path(wanted.folder), wanted.capacity, key, wanted.weights, warn)
        self._context, self._cache, self._wake = context, cache, wake
        self._writing: Future[None] | None = None
        self._pinned: list[Item] = []
        self._idle_since: float | None = None

    def better_entry(self, order: Generate) -> Entry | None:
        """One that spares more of its tokens than anything in memory does."""
        if not order.sampling.cache_prompt or order.sampling.lora is not None:
            return None
        tokens, scope = order.prompt.ids + order.answer, order.sampling.cache_scope
        entry, length = self._best_entry(tokens[:-1], scope)
        gain = length - self._cache.offer(tokens, scope, int).length if entry else 0
        return entry if entry and gain > least_gain_of_a_copy(entry) else None

    def tend(self, *, busy: bool) -> float | None:
        """Start a write if one is due. Returns the seconds until one will be, if the worker stays idle."""
        self._idle_since = None if busy else self._idle_since or time.monotonic()
        while not self._is_writing() and (due := self._due(GROWTH, with_slots=not busy)):
            if isinstance(due, Slot) and self._idle_since:
                # An agent's next turn may come at once, and would wait for the copy.
                pause = max(SHORTEST_PAUSE, self._context.state_size(due.id) / SAVED_BYTES_A_SECOND)
                if (left := self._idle_since + pause - time.monotonic()) > 0:
                    return left
            self._write(due)
        return None

    def catch_up(self) -> Future[None] | None:
        """Before the cache is freed. Returns the write to wait for, until there is none."""
        while not self._is_writing() and (due := self._due(GROWTH_AT_THE_END, with_slots=True)):
            self._write(due)
        return self._writing

    def _is_writing(self) -> bool:
        if self._writing and self._writing.done():
            self._writing.result()
            for item in self._pinned:
                self._cache.store.pinned.remove(item)
            self._writing, self._pinned = None, []
        return bool(self._writing)

    def _due(self, growth: float, *, with_slots: bool) -> Slot | Saved | None:
        if self._cache.lora is not None:  # the key stands for the configured scales
            return None
        store = self._cache.store
        held: list[Slot | Saved] = [*store.saved, *(self._cache.slots if with_slots else ())]
        held = [prefix for prefix in held if prefix.story.scope is not None]
        due = [
            each for each in held if len(each.tokens) - each.archived >= max(WORTH_KEEPING, growth * len(each.tokens))
        ]
        return max(due, key=lambda each: conversation_worth(each, store.now), default=None)

    def _write(self, prefix: Slot | Saved) -> None:
        prefix.archived = len(prefix.tokens)  # whatever happens, it is not tried again until it has grown
        if len(prefix.tokens) - self._best_entry(prefix.tokens, prefix.story.scope)[1] < WORTH_KEEPING:
            return
        saved = prefix.saved_in(self._context.empty_state(prefix.id)) if isinstance(prefix, Slot) else prefix
        if not (trimmed := self.disk.trimmed(saved)):
            return
        pinned: list[Item] = [saved, *trimmed.checkpoints]
        if isinstance(prefix, Slot):
            if not self._cache.store.has_room(len(saved.state)):
                if (scratch := self.disk.scratch(len(saved.state))) is None:
                    return
                trimmed.state, pinned = scratch, pinned[1:]
            if not self._context.save(prefix.id, trimmed.state):
                return
        self._pinned = pinned
        self._cache.store.pinned += pinned
        outdated = [each for each in self.disk.entries if _is_outdated(each, saved)]
        self._writing = _writer.submit(self.disk.write, trimmed, outdated)
        self._writing.add_done_callback(lambda _: self._wake())

    def _best_entry(self, tokens: TokenIds, scope: str | None) -> tuple[Entry | None, int]:
        usable = (
            (each, each.usable(each.common_with(tokens, scope), cuts_anywhere=self._cache.cuts_anywhere))
            for each in self.disk.entries
            if len(each.tokens) <= self._cache.capacity
        )
        return max(usable, key=lambda pair: (pair[1], -len(pair[0].tokens)), default=(None, 0))


def _is_outdated(entry: Entry, saved: Saved) -> bool:
    common = entry.common_with(saved.tokens, saved.story.scope)
    return common == len(entry.tokens) or (entry.story.is_chat and entry.story.is_continued_by(common))
