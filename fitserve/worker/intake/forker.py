"""The worker's side: a copy of it, made before any load, that forks an intake process whenever the front asks.

So an intake process starts in milliseconds, shares the vocabulary's memory with the worker, and holds no GPU memory.
"""

import gc
import os
import pickle
import resource
import signal
import socket
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from fitserve.protocol.errors import ServeError
from fitserve.protocol.messages import LENGTH_BYTES, ModelInfo
from fitserve.worker.os_setup import die_with_parent

if TYPE_CHECKING:
    from fitserve.worker.intake.calls import Tokenizer

PLAIN, WITH_GRAMMARS = b".", b"g"  # what the front asks for
ANY_GRAMMAR = "start: /./"


def start_forker(control: int, info: ModelInfo, tokenizer: "Tokenizer", check_grammar: Callable[[str], None]) -> None:
    """`control` is the descriptor of a socket, on which the front sends one more socket for each process."""

    def fork_on_request() -> None:
        _let_go_of_files(keep=control)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for them
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        gc.freeze()  # collecting would copy the pages that are shared
        front = socket.socket(fileno=control)
        while (request := socket.recv_fds(front, 1, 1))[1]:
            wanted, (link,), *_ = request
            if wanted == WITH_GRAMMARS:
                with suppress(ServeError):  # the call then says what is wrong
                    check_grammar(ANY_GRAMMAR)  # which builds its tokenizer, once for all forks
            # Imported once for all forks, and neither in the worker nor at its start.
            import_module("fitserve.worker.intake.calls")
            if info.shape.hears_audio:  # FFmpeg's libraries alone would fill a quick call's memory
                import_module("fitserve.worker.intake.audio")
            _fork(partial(answer_calls, front, link))
            os.close(link)

    def answer_calls(front: socket.socket, link: int) -> None:
        front.close()
        _answer_calls(socket.socket(fileno=link), info, tokenizer, check_grammar)

    _fork(fork_on_request)
    os.close(control)


def _fork(life: Callable[[], None]) -> None:
    if os.fork() == 0:
        try:
            die_with_parent()
            life()
        finally:
            os._exit(0)


def _let_go_of_files(keep: int) -> None:
    """The front takes the closing of the worker's pipes for its death, and a driver's files would pin its memory."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for name in os.listdir("/dev/fd"):  # noqa: PTH208
        if int(name) not in (keep, nowhere):
            os.dup2(nowhere, int(name))  # closing would hand the number to a new file, under its old owner's feet


def _answer_calls(
    link: socket.socket, info: ModelInfo, tokenizer: "Tokenizer", check_grammar: Callable[[str], None]
) -> None:
    link.sendall(os.getpid().to_bytes(LENGTH_BYTES, "little"))
    from fitserve.chat import ChatError
    from fitserve.worker.intake.calls import Tools, TooManyTokensError

    tools, incoming = Tools(info, tokenizer, check_grammar), link.makefile("rb")
    while incoming.peek(1):
        try:
            result = pickle.load(incoming).run(tools)
        except (ServeError, ChatError, TooManyTokensError) as error:
            if isinstance(error.__cause__, MemoryError):
                raise
            result = error
        except MemoryError:  # the front takes this, like a crash, for a reason to try with more
            raise
        except Exception:
            result = RuntimeError(traceback.format_exc())
        data = pickle.dumps(result, pickle.HIGHEST_PROTOCOL)
        link.sendall(len(data).to_bytes(LENGTH_BYTES, "little"))
        link.sendall(data)
        del result, data
