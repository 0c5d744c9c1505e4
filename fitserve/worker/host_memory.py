"""The host memory in which a model's workers keep its conversations. The front owns it, so it outlives each of them.

It is one sparse file without a name, which lies in RAM and ends with the server. The front only measures and empties
it. `engine/prefix_cache/kept.py` lays out what is in it.
"""

import mmap
import os
import sys
from contextlib import suppress

BLOCK_BYTES = 512  # the unit of `st_blocks`


class HostMemory:
    def __init__(self) -> None:
        self.descriptor: int | None = None

    @property
    def size(self) -> int:
        return 0 if self.descriptor is None else os.fstat(self.descriptor).st_blocks * BLOCK_BYTES

    def open(self) -> None:
        """Only Linux has such files. Elsewhere a worker uses memory of its own, which ends with it."""
        if self.descriptor is None and sys.platform == "linux":
            with suppress(OSError):
                _free_a_page()
                self.descriptor = os.memfd_create("fitserve conversations")

    def drop(self) -> None:
        """Forget every conversation. The memory is free once no worker has the file open."""
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None


def _free_a_page() -> None:
    """Raises `OSError` in a sandbox that cannot free a part of such a file. There it would only ever grow."""
    if sys.platform == "linux":
        with os.fdopen(os.memfd_create("trial"), "r+b") as file:
            file.truncate(mmap.PAGESIZE)
            with mmap.mmap(file.fileno(), mmap.PAGESIZE) as page:
                page.madvise(mmap.MADV_REMOVE)
