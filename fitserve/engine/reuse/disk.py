"""The folder of conversations, which all models share. Trouble with it costs time, and never an answer."""

import errno
import os
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import psutil

from fitserve.engine.context import State
from fitserve.engine.reuse.entry_file import FORMAT, DamagedEntryError, Header, read_entry, read_header, write_entry
from fitserve.engine.reuse.prefixes import Checkpoint, Fetched, Prefix, Saved
from fitserve.engine.reuse.worth import thinned
from fitserve.fit.sizes import MiB, mib

ENTRY, PARTIAL = ".conversation", ".partial"
LEFT_FREE = 256 * MiB  # of the disk, for the ledger and other programs
CHECKPOINTS_KEPT = 3
HALF_LIFE_SECONDS = 3600
NO_STATE = np.empty(0, np.uint8)


@dataclass(eq=False, kw_only=True)
class Entry(Prefix):
    """Its checkpoints have only their lengths."""

    path: Path


class Disk:
    """Any thread may use it, but only one may write."""

    def __init__(self, folder: Path, capacity: int, key: str, weights: str, warn: Callable[[str], None]) -> None:
        self._folder, self._capacity, self._key, self._warn = folder, capacity, f"{FORMAT}-{key}", warn
        self._weights = weights
        self._entries: dict[Path, Entry] = {}
        try:
            self._make_folder()
            self._make_room(0, ())
            for path in folder.glob(f"{self._key}-*{ENTRY}"):
                self._index(path)
        except OSError as error:
            warn(f"the disk cache in {folder} cannot be used: {error.strerror}")

    @property
    def entries(self) -> list[Entry]:
        return list(self._entries.values())

    def read(self, entry: Entry) -> Fetched | None:
        try:
            header, (state, *others) = read_entry(entry.path, self._key)
            os.utime(entry.path)
        except (OSError, DamagedEntryError) as error:
            self._drop(entry.path, error)
            return None
        return Fetched(
            tokens=header.ids,
            checkpoints=list(map(Checkpoint, header.checkpoints, others)),
            story=header.story,
            archived=len(header.ids),
            state=state,
            discard=lambda: self._drop(entry.path, DamagedEntryError("the engine refused it")),
        )

    def trimmed(self, saved: Saved) -> Saved | None:
        """With its worthiest checkpoints, as far as they fit."""
        for count in range(CHECKPOINTS_KEPT, -1, -1):
            kept = thinned((each.length for each in saved.checkpoints), saved.story.marks, count)
            trimmed = replace(saved, checkpoints=[each for each in saved.checkpoints if each.length in kept])
            if _size_on_disk(trimmed) <= self._capacity:
                return trimmed
        self._warn("a conversation is larger than --disk-cache, and is not kept; raise that")
        return None

    def write(self, saved: Saved, outdated: Collection[Entry]) -> None:
        partial, path = (
            self._folder / f"{os.getpid()}{PARTIAL}",
            self._folder / f"{self._key}-{secrets.token_hex(8)}{ENTRY}",
        )
        try:
            self._make_folder()
            if not self._make_room(_size_on_disk(saved), [each.path for each in outdated]):
                return
            self._check_space(_size_on_disk(saved))
            with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                header = write_entry(file, self._key, self._weights, saved)
                file.flush()
                os.fsync(file.fileno())
            self._entries[path] = _entry(partial.replace(path), header)
            for each in outdated:
                self._remove(each.path)
        except OSError as error:
            self._failed(error)
            self._remove(partial)

    def scratch(self, size: int) -> State | None:
        """Room for a state that the prompt cache cannot hold, in a file without a name."""
        if sys.platform != "linux":  # elsewhere its blocks cannot be reserved, and a full disk would kill the worker
            return None
        try:
            self._make_folder()
            self._check_space(2 * size)
            with tempfile.TemporaryFile(dir=self._folder) as file:
                os.posix_fallocate(file.fileno(), 0, size)
                return np.memmap(file, np.uint8, "r+", shape=size)
        except OSError as error:
            self._failed(error)
            return None

    def _make_folder(self) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.chmod(0o700)

    def _check_space(self, size: int) -> None:
        if shutil.disk_usage(self._folder).free < size + LEFT_FREE:
            raise OSError(errno.ENOSPC, f"it would leave under {mib(LEFT_FREE)} of the disk free")

    def _make_room(self, size: int, outdated: Collection[Path]) -> bool:
        """What the newcomer replaces goes first, and then the least recently used, unless those are worth more."""
        files = {}
        for path in self._folder.iterdir():
            if path.suffix == PARTIAL and path.stem.isdecimal() and not psutil.pid_exists(int(path.stem)):
                self._remove(path)
            elif path.suffix in (ENTRY, PARTIAL):
                with suppress(FileNotFoundError):
                    files[path] = path.stat()
        for path in self._entries.keys() - files.keys():
            self._entries.pop(path, None)
        excess, victims, worth = sum(each.st_size for each in files.values()) + size - self._capacity, [], 0.0
        for path in sorted(files, key=lambda path: (path not in outdated, files[path].st_mtime)):
            if excess > 0:
                victims.append(path)
                excess -= files[path].st_size
                age = max(0.0, time.time() - files[path].st_mtime)
                worth += (path not in outdated) * files[path].st_size * 0.5 ** (age / HALF_LIFE_SECONDS)
        if size and worth > 2 * size:  # so that a title never takes the place of the conversation that it names
            return False
        for path in victims:
            self._remove(path)
        return True

    def _index(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                header = read_header(file, self._key)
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

    def _failed(self, error: OSError) -> None:
        self._warn(f"a conversation could not be written to {self._folder}: {error.strerror}")


def _size_on_disk(saved: Saved) -> int:
    header = saved.tokens.itemsize * len(saved.tokens) + 16 * len(saved.story.marks) + 512
    return header + len(saved.state) + sum(len(each.state) for each in saved.checkpoints)


def _entry(path: Path, header: Header) -> Entry:
    checkpoints = [Checkpoint(length, NO_STATE) for length in header.checkpoints]
    return Entry(tokens=header.ids, checkpoints=checkpoints, story=header.story, path=path)
