"""Start a worker. The front speaks to it over stdin and stdout, and reads the engine's log from stderr."""

import ctypes
import os
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path

PR_SET_PDEATHSIG = 1


def main() -> None:
    # A terminal and Kubernetes signal the whole group, but only the front knows when answers are finished.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        # A frozen worker would not notice that its pipe has closed.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        with suppress(OSError):  # when memory runs out, the kernel should take this process and leave the front
            Path("/proc/self/oom_score_adj").write_text("1000")
    outgoing = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever the engine prints must not corrupt a message
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.setswitchinterval(0.001)  # decoding takes the GIL back after each call into the engine

    try:
        from fitserve.engine.channel import Channel
        from fitserve.engine.library import llama
        from fitserve.engine.log import INFO, engine_log
        from fitserve.engine.worker import Worker

        if "--verbose" in sys.argv:
            engine_log.shown_from = INFO
        llama.llama_log_set(engine_log.callback, None)
        Worker(Channel(sys.stdin.buffer, outgoing)).run()
    except Exception:
        traceback.print_exc()
        os._exit(1)  # a normal exit would wait for threads


if __name__ == "__main__":
    main()
