"""Keep the saved conversations from one load to the next, and from one worker to the next.

Their states lie in the front's file of host memory (`worker/host_memory.py`), each in a region of its own. A region is
never used twice, and becomes a hole when its last array goes. A conversation also has a record, which is written last
and names its regions. So whenever a worker dies, the next one finds only conversations that are whole.
"""

import mmap
import os
import struct
import sys
from array import array
from collections.abc import Iterator
from contextlib import suppress

import msgspec
import numpy as np

from fitserve.engine.binding.context import State
from fitserve.engine.prefix_cache.prefixes import Checkpoint, PrefixMetadata, Saved
from fitserve.engine.prefix_cache.store import PrefixStore
from fitserve.fit.settings import Settings

START = struct.Struct("<8sQ")  # of a region: what it holds, and how many bytes follow
STATE, RECORD = b"a state\0", b"a record"
MADV_POPULATE_WRITE = 23

# A state serves only loads that agree in these settings.
LAYOUT_SETTINGS = ("kv_type", "flash_attn", "rope_scaling", "rope_scale", "yarn_orig_ctx")

Scales = tuple[float, ...] | None  # of the LoRA adapters


class _Record(msgspec.Struct):
    layout: str
    lora: Scales
    tokens: bytes
    metadata: PrefixMetadata
    last_used: int
    archived: int
    state: int  # the offset of its region
    checkpoints: dict[int, int]  # the same, by their lengths


class _Region(mmap.mmap):
    offset: int

    def __del__(self) -> None:
        if sys.platform == "linux" and not self.closed:
            self.madvise(mmap.MADV_REMOVE)


class KeptConversations:
    """All of them were computed in one layout and under one set of LoRA scales."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.saved: list[Saved] = []  # each load's store works on this very list
        self.lora: Scales = None
        self._layout = ""
        self._descriptor = descriptor
        if descriptor is not None:
            import resource  # not on Windows, where a worker only plans

            _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each mapping holds one
            self._adopt(dict(_regions(descriptor)))

    def shrink_to(self, capacity: int) -> None:
        """Do this before a load, whose plan has counted on no more."""
        PrefixStore(capacity, [], self.saved).shrink()

    def keep_for(self, settings: Settings) -> None:
        """Drop the conversations if these settings cannot use them. Do this once they have loaded."""
        layout = repr([getattr(settings, name) for name in LAYOUT_SETTINGS])
        if layout != self._layout:
            self.saved.clear()
        if not self.saved:
            self.lora = None
        self._layout = layout

    def allocate(self, size: int) -> State | None:
        """Room for a state, which takes no memory until it is written."""
        if self._descriptor is None:
            return np.empty(size, np.uint8)
        try:
            offset = os.fstat(self._descriptor).st_size
            os.ftruncate(self._descriptor, offset + _region_bytes(size))
            region = _map(self._descriptor, offset, size)
        except OSError:  # past a limit on the size or the number of files
            return None
        START.pack_into(region, 0, STATE, size)
        return _contents(region, size)

    def record(self, saved: Saved) -> None:
        """Let the next worker find a conversation, whose states have been written."""
        if self._descriptor is None:
            return
        record = _Record(
            layout=self._layout,
            lora=self.lora,
            tokens=saved.tokens.tobytes(),
            metadata=saved.metadata,
            last_used=saved.last_used,
            archived=saved.archived,
            state=_region_of(saved.state).offset,
            checkpoints={checkpoint.length: _region_of(checkpoint.state).offset for checkpoint in saved.checkpoints},
        )
        encoded = msgspec.msgpack.encode(record)
        saved.record = self.allocate(len(encoded))
        if saved.record is not None:
            saved.record.data[:] = encoded
            START.pack_into(_region_of(saved.record), 0, RECORD, len(encoded))

    def _adopt(self, regions: dict[int, State]) -> None:
        """Take over an earlier worker's conversations. The regions that none of them names are freed."""
        for contents in regions.values():
            if _region_of(contents)[: len(RECORD)] != RECORD:
                continue
            record = msgspec.msgpack.decode(contents.data, type=_Record)
            if record.state not in regions:
                continue
            if (record.layout, record.lora) != (self._layout, self.lora):  # the latest record decides
                self.saved.clear()
                self._layout, self.lora = record.layout, record.lora
            places = record.checkpoints.items()
            saved = Saved(
                tokens=array("i", record.tokens),
                checkpoints=[Checkpoint(length, regions[offset]) for length, offset in places if offset in regions],
                metadata=record.metadata,
                last_used=record.last_used,
                archived=record.archived,
                state=regions[record.state],
                record=contents,
            )
            self.saved.append(saved)


def prefault(state: State) -> None:
    """Take a state's pages in one call, which is about a third quicker than one fault for each."""
    if isinstance(state.base, _Region):
        with suppress(OSError):  # before Linux 5.14
            state.base.madvise(MADV_POPULATE_WRITE)


def _regions(descriptor: int) -> Iterator[tuple[int, State]]:
    """Each region that has not been freed, by its offset."""
    offset = 0
    while True:
        try:
            offset = os.lseek(descriptor, offset, os.SEEK_DATA)
        except OSError:  # only holes are left
            return
        kind, size = START.unpack(os.pread(descriptor, START.size, offset))
        if kind in (STATE, RECORD):
            yield offset, _contents(_map(descriptor, offset, size), size)
        offset += _region_bytes(size)  # where huge pages are in use, a small hole is a page of zeros


def _region_bytes(size: int) -> int:
    return -(-(START.size + size) // mmap.PAGESIZE) * mmap.PAGESIZE


def _map(descriptor: int, offset: int, size: int) -> _Region:
    region = _Region(descriptor, _region_bytes(size), offset=offset)
    region.offset = offset
    return region


def _contents(region: _Region, size: int) -> State:
    return np.ndarray(size, np.uint8, region, START.size)


def _region_of(state: State) -> _Region:
    assert isinstance(state.base, _Region), "it was allocated here"
    return state.base
