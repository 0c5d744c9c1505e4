"""What a process below the front does first."""

import ctypes
import signal
import sys

PR_SET_PDEATHSIG = 1
STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name))


def die_with_parent() -> None:
    """A frozen or busy process would not notice that its link has closed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def leave_stopping_to_the_front() -> None:
    """A terminal and Kubernetes signal the whole group, but only the front knows when answers are finished."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
