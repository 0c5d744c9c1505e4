"""What fitserve's processes ask of the system: to die with their parent, and to give freed memory back."""

import ctypes
import gc
import platform
import signal
import sys

PR_SET_PDEATHSIG = 1
STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name))
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KEPT_BYTES = 8 * 2**20  # left alone, glibc keeps up to 64 MiB of freed memory

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def die_with_parent() -> None:
    """Have the kernel end this process with its parent. A frozen one would not notice that its link has closed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def leave_stopping_to_the_front() -> None:
    """Ignore stop signals. They reach the whole group, but only the front knows when answers are finished."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def map_blocks_over(size: int) -> None:
    """Have glibc return such a block as soon as it is freed, at the price of page faults for the next."""
    if _glibc:
        _glibc.mallopt(M_MMAP_THRESHOLD, size)
        _glibc.mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)


def give_back() -> None:
    """Return freed memory to the system, which takes some tens of milliseconds."""
    gc.collect()  # a refusal's traceback holds its request until then
    if _glibc:
        _glibc.malloc_trim(0)
