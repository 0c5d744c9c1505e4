"""Measured speeds, kept in the state folder so that each is measured once. Losing them costs only that."""

import asyncio
import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")

HOLDS_SECONDS = 30 * 86400


class SpeedBook:
    """One small file for each key, so that servers which share the folder lose nothing of each other's."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    async def read(self, key: object, kind: type[T]) -> T | None:
        def load(path: Path) -> T | None:
            with suppress(OSError, msgspec.DecodeError):
                if time.time() - path.stat().st_mtime < HOLDS_SECONDS:
                    return msgspec.json.decode(path.read_bytes(), type=kind)
            return None

        return await asyncio.to_thread(load, path) if (path := self._path(key)) else None

    def write(self, key: object, value: object) -> None:
        def save(path: Path) -> None:
            with suppress(OSError):  # the ledger warns of a folder that cannot be written
                path.parent.mkdir(parents=True, exist_ok=True)
                (partial := path.with_suffix(f".{os.getpid()}")).write_bytes(msgspec.json.encode(value))
                partial.replace(path)

        if path := self._path(key):
            asyncio.get_running_loop().run_in_executor(None, save, path)

    def _path(self, key: object) -> Path | None:
        return self._folder and self._folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.json"
