"""The child process that `fetch` starts. It takes a request as its argument, and writes the answer to stdout."""

import os
import signal
import sys
import threading

import msgspec

from fitserve.models.errors import ModelError
from fitserve.models.hub.fetch import Answer, Request


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _answer(request: Request) -> Answer:
    from fitserve.models.hub.repository import get  # slow to import, and Ctrl-C must be quiet meanwhile

    try:
        return get(request)
    except ModelError as error:
        return " ".join(str(error).split())


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no traceback: partial files are safe to leave
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    answers.write(msgspec.json.encode(_answer(msgspec.json.decode(sys.argv[1], type=Request))))
    answers.flush()
