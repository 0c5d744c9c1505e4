"""Have glibc give freed memory back. Left alone it keeps up to 64 MiB, and whatever lies below a block in use."""

import ctypes
import gc
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KEPT_BYTES = 8 * 2**20

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def map_blocks_over(size: int) -> None:
    """Such a block goes back as soon as it is freed, at the price of page faults for the next."""
    if _glibc:
        _glibc.mallopt(M_MMAP_THRESHOLD, size)
        _glibc.mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)


def give_back() -> None:
    """It takes some tens of milliseconds. A refusal's traceback holds its request until a collection."""
    gc.collect()
    if _glibc:
        _glibc.malloc_trim(0)
