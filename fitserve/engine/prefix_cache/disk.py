"""The disk cache's folder, which all models share, and the format of its files.

A file is one conversation: a fixed start, a MessagePack header, its state, and each checkpoint's state.
Trouble with the disk costs time, and never an answer.
"""

import errno
import mmap
import os
import secrets
import shutil
import struct
import sys
import tempfile
import time
import zlib
from array import array
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
import psutil

from fitserve.engine.binding.context import State
from fitserve.engine.prefix_cache.prefixes import Checkpoint, Fetched, Prefix, PrefixMetadata, Saved, best_checkpoints
from fitserve.fit.sizes import MiB, mib

ENTRY_SUFFIX = ".conversation"
PARTIAL_SUFFIX = ".partial"
LEFT_FREE = 256 * MiB  # of the disk, for the ledger and other programs
CHECKPOINTS_KEPT = 3
HALF_LIFE_SECONDS = 3600
NO_STATE = np.empty(0, np.uint8)

MAGIC = b"fitserve"
FORMAT = 1
START = struct.Struct("<8sIII")  # the magic, the format, and the header's length and CRC-32
LONGEST_HEADER = 64 * MiB
READ_CHUNK = 4 * MiB


class DamagedEntryError(Exception):
    """A file of the disk cache cannot be trusted."""


class Header(msgspec.Struct):
    key: str  # stands for the model, the engine and the kind of cache
    tokens: bytes
    metadata: PrefixMetadata = msgspec.field(name="story")
    checkpoints: list[int]  # their lengths
    sizes: list[int]  # of the states that follow
    checksum: int  # CRC-32 of them all
    weights: str = ""  # tells apart files that the key does not; empty where that was not recorded


@dataclass(eq=False, kw_only=True)
class Entry(Prefix):
    """A prefix on disk, as its header tells of it. Its checkpoints have only their lengths."""

    path: Path


class Disk:
    """One model's entries in the folder. Any thread may use it, but only one may write."""

    def __init__(self, folder: Path, capacity: int, key: str, weights: str, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._capacity = capacity
        self._key = f"{FORMAT}-{key}"
        self._weights = weights
        self._warn = warn
        self._entries: dict[Path, Entry] = {}
        try:
            self._make_folder()
            self._make_room(0, outdated=())
            for path in folder.glob(f"{self._key}-*{ENTRY_SUFFIX}"):
                self._index(path)
        except OSError as error:
            warn(f"the disk cache in {folder} cannot be used: {error.strerror}")

    @property
    def entries(self) -> list[Entry]:
        return list(self._entries.values())

    def read(self, entry: Entry) -> Fetched | None:
        """Check an entry and map its states. A damaged one is dropped."""
        try:
            header, (state, *checkpoint_states) = _read_file(entry.path, self._key)
            os.utime(entry.path)
        except (OSError, DamagedEntryError) as error:
            self._drop(entry.path, error)
            return None
        tokens = array("i", header.tokens)
        return Fetched(
            tokens=tokens,
            checkpoints=list(map(Checkpoint, header.checkpoints, checkpoint_states)),
            metadata=header.metadata,
            archived=len(tokens),
            state=state,
            discard=lambda: self._drop(entry.path, DamagedEntryError("the engine refused it")),
        )

    def trimmed(self, saved: Saved) -> Saved | None:
        """Make a copy with only the best checkpoints, as far as they fit. Returns None if it fits with none."""
        for count in range(CHECKPOINTS_KEPT, -1, -1):
            trimmed = replace(saved)
            trimmed.keep_checkpoints(best_checkpoints(saved.checkpoint_lengths, saved.metadata.marks, count))
            if _size_on_disk(trimmed) <= self._capacity:
                return trimmed
        self._warn("a conversation is larger than --disk-cache, and is not kept; raise that")
        return None

    def write(self, saved: Saved, outdated: Collection[Entry]) -> None:
        """Write a conversation, and then remove the entries that it replaces."""
        partial = self._folder / f"{os.getpid()}{PARTIAL_SUFFIX}"
        path = self._folder / f"{self._key}-{secrets.token_hex(8)}{ENTRY_SUFFIX}"
        size = _size_on_disk(saved)
        try:
            self._make_folder()
            if not self._make_room(size, [entry.path for entry in outdated]):
                return
            self._check_space(size)
            with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                header = _write_file(file, self._key, self._weights, saved)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
            self._entries[path] = _entry(path, header)
            for entry in outdated:
                self._remove(entry.path)
        except OSError as error:
            self._warn_of_write(error)
            self._remove(partial)

    def scratch(self, size: int) -> State | None:
        """Map a file without a name, as room for a state that the prompt cache cannot hold."""
        if sys.platform != "linux":  # elsewhere its blocks cannot be reserved, and a full disk would kill the worker
            return None
        try:
            self._make_folder()
            self._check_space(2 * size)
            with tempfile.TemporaryFile(dir=self._folder) as file:
                os.posix_fallocate(file.fileno(), 0, size)
                return np.memmap(file, np.uint8, "r+", shape=size)
        except OSError as error:
            self._warn_of_write(error)
            return None

    def _make_folder(self) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.chmod(0o700)

    def _check_space(self, size: int) -> None:
        if shutil.disk_usage(self._folder).free < size + LEFT_FREE:
            raise OSError(errno.ENOSPC, f"it would leave under {mib(LEFT_FREE)} of the disk free")

    def _make_room(self, size: int, outdated: Collection[Path]) -> bool:
        """Remove files until `size` more bytes fit: the outdated first, and then the least recently used.

        Returns False, and removes none, if they are worth much more than the newcomer.
        """
        files = self._scan()
        excess = sum(status.st_size for status in files.values()) + size - self._capacity
        victims = []
        lost_worth = 0.0
        for path in sorted(files, key=lambda path: (path not in outdated, files[path].st_mtime)):
            if excess <= 0:
                break
            victims.append(path)
            excess -= files[path].st_size
            if path not in outdated:
                age = max(0.0, time.time() - files[path].st_mtime)
                lost_worth += files[path].st_size * 0.5 ** (age / HALF_LIFE_SECONDS)
        if size and lost_worth > 2 * size:  # so that a title never takes the place of the conversation that it names
            return False
        for path in victims:
            self._remove(path)
        return True

    def _scan(self) -> dict[Path, os.stat_result]:
        """List every model's files. It removes what a dead writer left, and forgets the entries that are gone."""
        files = {}
        for path in self._folder.iterdir():
            is_partial = path.suffix == PARTIAL_SUFFIX
            if is_partial and path.stem.isdecimal() and not psutil.pid_exists(int(path.stem)):
                self._remove(path)
            elif is_partial or path.suffix == ENTRY_SUFFIX:
                with suppress(FileNotFoundError):
                    files[path] = path.stat()
        for path in self._entries.keys() - files.keys():
            self._entries.pop(path, None)
        return files

    def _index(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                header = _read_header(file, self._key)
            if header.weights in ("", self._weights):
                self._entries[path] = _entry(path, header)
        except (OSError, DamagedEntryError) as error:
            self._drop(path, error)

    def _drop(self, path: Path, error: Exception) -> None:
        if not isinstance(error, FileNotFoundError):
            self._warn(f"dropped an entry of the disk cache: {getattr(error, 'strerror', error)}")
        self._remove(path)

    def _remove(self, path: Path) -> None:
        self._entries.pop(path, None)
        with suppress(OSError):
            path.unlink()

    def _warn_of_write(self, error: OSError) -> None:
        self._warn(f"a conversation could not be written to {self._folder}: {error.strerror}")


def _entry(path: Path, header: Header) -> Entry:
    checkpoints = [Checkpoint(length, NO_STATE) for length in header.checkpoints]
    return Entry(tokens=array("i", header.tokens), checkpoints=checkpoints, metadata=header.metadata, path=path)


def _states_of(saved: Saved) -> list[memoryview]:
    return [saved.state.data, *(checkpoint.state.data for checkpoint in saved.checkpoints)]


def _size_on_disk(saved: Saved) -> int:
    header_at_most = saved.tokens.itemsize * len(saved.tokens) + 16 * len(saved.metadata.marks) + 512
    return header_at_most + sum(map(len, _states_of(saved)))


def _write_file(file: BinaryIO, key: str, weights: str, saved: Saved) -> Header:
    states = _states_of(saved)
    header = Header(
        key=key,
        tokens=saved.tokens.tobytes(),
        metadata=saved.metadata,
        checkpoints=saved.checkpoint_lengths,
        sizes=[len(state) for state in states],
        checksum=_checksum(states),
        weights=weights,
    )
    encoded = msgspec.msgpack.encode(header)
    file.writelines([START.pack(MAGIC, FORMAT, len(encoded), zlib.crc32(encoded)), encoded, *states])
    return header


def _read_header(file: BinaryIO, key: str) -> Header:
    with suppress(struct.error, msgspec.DecodeError):
        magic, version, length, checksum = START.unpack(file.read(START.size))
        encoded = file.read(min(length, LONGEST_HEADER))
        if magic == MAGIC and version == FORMAT and checksum == zlib.crc32(encoded):
            header = msgspec.msgpack.decode(encoded, type=Header)
            if header.key == key:
                return header
    raise DamagedEntryError("its header is damaged")


def _read_file(path: Path, key: str) -> tuple[Header, list[State]]:
    """Check a file, and return its states as views of it. The check has just brought them into the page cache."""
    with path.open("rb") as file:
        header = _read_header(file, key)
        start = file.tell()
        # Read, not mapped: a bad sector is then an error, and not a signal that kills the worker.
        checksum = _checksum(iter(lambda: file.read(READ_CHUNK), b""))
        if checksum != header.checksum or file.tell() - start != sum(header.sizes):
            raise DamagedEntryError("its checksum is wrong")
        whole = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    offsets = accumulate(header.sizes, initial=start)
    return header, [whole[first:last] for first, last in pairwise(offsets)]


def _checksum(chunks: Iterable[bytes | memoryview]) -> int:
    checksum = 0
    for chunk in chunks:
        checksum = zlib.crc32(chunk, checksum)
    return checksum
