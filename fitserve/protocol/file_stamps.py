"""Tell whether a file is still the one that was opened."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from fitserve.protocol.messages import Stamp

Stamps = Mapping[str, Stamp | None]  # by path; None where there is no file
SAMPLES, SAMPLE_BYTES = 128, 4096


def stamps_of(paths: Iterable[str]) -> dict[str, Stamp | None]:
    return {path: _stamp(path) for path in paths}


def changed(stamps: Stamps) -> list[str]:
    """The paths that are gone, or that now hold something else."""
    return [path for path, stamp in stamps.items() if _stamp(path) != stamp]


def overwritten(stamps: Stamps) -> list[str]:
    """Those that were written to in place. Unlike a replacement, that changes weights which are already mapped."""
    return [
        path
        for path, then in stamps.items()
        if then and (now := _stamp(path)) and then != now and then.inode == now.inode
    ]


def sampled_digest(paths: Iterable[str]) -> str:
    """Of pieces from all over each file, in their order. Training changes nearly every piece of a file of weights."""
    digest = hashlib.sha256()
    for path in paths:
        with suppress(OSError), Path(path).open("rb", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            for index in range(SAMPLES):
                file.seek(size * index // SAMPLES)
                digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()[:24]


def _stamp(path: str) -> Stamp | None:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns)
