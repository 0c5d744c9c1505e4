"""Start a worker. The front speaks to it over stdin and stdout, and reads the engine's log from stderr."""

import os
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

from fitserve.engine import other_build
from fitserve.protocol.errors import BadInputError
from fitserve.worker import os_setup
from fitserve.worker.os_setup import die_with_parent, leave_stopping_to_the_front
from fitserve.worker.visible_gpus import CardView

MAPPED_BLOCK_BYTES = 4 * 2**20  # more than the arrays that sampling makes for each token
THREAD_STACK_BYTES = 8 * 2**20  # what Linux usually gives; compiling a grammar recurses


def main() -> None:
    leave_stopping_to_the_front()
    die_with_parent()
    with suppress(OSError):  # when memory runs out, the kernel should take this process and leave the front
        Path("/proc/self/oom_score_adj").write_text("1000")
    os_setup.map_blocks_over(MAPPED_BLOCK_BYTES)
    threading.stack_size(THREAD_STACK_BYTES)
    outgoing = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever the engine prints must not corrupt a message
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.setswitchinterval(0.001)  # decoding takes the GIL back after each call into the engine

    try:
        from fitserve.engine.channel import Channel
        from fitserve.protocol.messages import Notice

        channel = Channel(sys.stdin.buffer, outgoing)
        try:
            if folder := _option("--engine"):
                other_build.use(Path(folder), warn=lambda text: channel.send(Notice(text)))
            else:
                other_build.use_installed()
        except BadInputError as error:
            channel.refuse_all(str(error))

        from fitserve.engine.binding.library import llama
        from fitserve.engine.log import INFO, engine_log
        from fitserve.engine.worker import Worker

        if "--verbose" in sys.argv:
            engine_log.shown_from = INFO
        if cards := _option("--cards"):
            engine_log.view = CardView(tuple(cards.split(",")))
        llama.llama_log_set(engine_log.callback, None)
        Worker(channel).run()
    except Exception:
        traceback.print_exc()
        os._exit(1)  # a normal exit would wait for threads


def _option(flag: str) -> str | None:
    return next((word.partition("=")[2] for word in sys.argv if word.startswith(f"{flag}=")), None)


if __name__ == "__main__":
    main()
