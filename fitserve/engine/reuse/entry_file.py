"""One conversation as a file: a fixed start, a MessagePack header, its state, and each checkpoint's."""

import mmap
import struct
import zlib
from array import array
from collections.abc import Iterable
from functools import partial, reduce
from itertools import accumulate, pairwise
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
from msgspec import Struct

from fitserve.engine.context import State
from fitserve.engine.reuse.prefixes import Saved, Story

MAGIC, FORMAT = b"fitserve", 1
START = struct.Struct("<8sIII")  # the magic, the format, and the header's length and CRC-32
LONGEST_HEADER = 64 * 2**20
CHUNK = 4 * 2**20


class DamagedEntryError(Exception):
    pass


class Header(Struct):
    key: str  # stands for the model, the engine and the kind of cache
    tokens: bytes
    story: Story
    checkpoints: list[int]  # their lengths
    sizes: list[int]  # of the states that follow
    checksum: int  # CRC-32 of them all
    weights: str = ""  # tells apart files that the key does not; empty where that was not recorded

    @property
    def ids(self) -> "array[int]":
        return array("i", self.tokens)


def write_entry(file: BinaryIO, key: str, weights: str, saved: Saved) -> Header:
    states = [saved.state.data, *(each.state.data for each in saved.checkpoints)]
    lengths, sizes = [each.length for each in saved.checkpoints], list(map(len, states))
    header = Header(key, saved.tokens.tobytes(), saved.story, lengths, sizes, _checksum(states), weights)
    encoded = msgspec.msgpack.encode(header)
    file.writelines([START.pack(MAGIC, FORMAT, len(encoded), zlib.crc32(encoded)), encoded, *states])
    return header


def read_header(file: BinaryIO, key: str) -> Header:
    try:
        magic, version, length, checksum = START.unpack(file.read(START.size))
        encoded = file.read(min(length, LONGEST_HEADER))
        if (magic, version, checksum) == (MAGIC, FORMAT, zlib.crc32(encoded)):
            header = msgspec.msgpack.decode(encoded, type=Header)
            if header.key == key:
                return header
    except (struct.error, msgspec.DecodeError):
        pass
    raise DamagedEntryError("its header is damaged")


def read_entry(path: Path, key: str) -> tuple[Header, list[State]]:
    """The states are views of the file, which the check has just brought into the page cache."""
    with path.open("rb") as file:
        header, start = read_header(file, key), file.tell()
        # Read, not mapped: a bad sector is then an error, and not a signal that kills the worker.
        if _checksum(iter(partial(file.read, CHUNK), b"")) != header.checksum or file.tell() - start != sum(
            header.sizes
        ):
            raise DamagedEntryError("its checksum is wrong")
        whole = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    return header, [whole[first:last] for first, last in pairwise(accumulate(header.sizes, initial=start))]


def _checksum(pieces: Iterable[bytes | memoryview]) -> int:
    return reduce(lambda sofar, piece: zlib.crc32(piece, sofar), pieces, 0)
