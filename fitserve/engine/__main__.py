"""Start a worker. The front speaks to it over stdin and stdout, and reads the engine's log from stderr."""

import os
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from fitserve.engine.binding import loader
from fitserve.engine.channel import Channel
from fitserve.protocol.errors import BadInputError
from fitserve.protocol.messages import Notice
from fitserve.worker import os_setup
from fitserve.worker.drafting_flag import drafting_flag
from fitserve.worker.visible_gpus import CardView

MAPPED_BLOCK_BYTES = 4 * 2**20  # more than the arrays that sampling makes for each token
THREAD_STACK_BYTES = 8 * 2**20  # what Linux usually gives; compiling a grammar recurses


def main() -> None:
    _set_up_process()
    outgoing = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever the engine prints must not corrupt a message
    try:
        _serve(Channel(sys.stdin.buffer, outgoing))
    except Exception:
        traceback.print_exc()
        os._exit(1)  # a normal exit would wait for threads


def _set_up_process() -> None:
    os_setup.leave_stopping_to_the_front()
    os_setup.die_with_parent()
    with suppress(OSError):  # when memory runs out, the kernel should take this process and leave the front
        Path("/proc/self/oom_score_adj").write_text("1000")
    os_setup.map_blocks_over(MAPPED_BLOCK_BYTES)
    threading.stack_size(THREAD_STACK_BYTES)
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.setswitchinterval(0.001)  # decoding takes the GIL back after each call into the engine
    # The binding's high-level `Llama` class is not used, and its imports would slow every start.
    sys.modules["llama_cpp.llama"] = ModuleType("llama_cpp.llama")


def _serve(channel: Channel) -> None:
    try:
        if folder := _option("--engine"):
            loader.use(Path(folder), warn=lambda text: channel.send(Notice(text)))
        else:
            loader.use_installed()
    except BadInputError as error:
        channel.refuse_all(str(error))

    # These import the binding, so they wait until the loader has chosen its build.
    from fitserve.engine.binding.log import INFO, engine_log
    from fitserve.engine.worker import Worker

    if "--verbose" in sys.argv:
        engine_log.shown_from = INFO
    if cards := _option("--cards"):
        engine_log.view = CardView(tuple(cards.split(",")))
    if descriptors := _option("--drafting-flag"):
        drafting_flag.descriptors = tuple(map(int, descriptors.split(",")))
    engine_log.install()
    Worker(channel).run()


def _option(flag: str) -> str | None:
    for argument in sys.argv:
        if argument.startswith(f"{flag}="):
            return argument.removeprefix(f"{flag}=")
    return None


if __name__ == "__main__":
    main()
