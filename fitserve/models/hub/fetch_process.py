"""The child process that `fetch` starts. It takes a request as its argument, and writes the answer to stdout."""

import os
import signal
import sys
import threading

import msgspec

from fitserve.models.errors import ModelError
from fitserve.models.hub.fetch import Request


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def answer(request: Request) -> bytes:
    from fitserve.models.hub.repository import get  # slow to import, and Ctrl-C must be quiet meanwhile

    try:
        return msgspec.json.encode(get(request))
    except ModelError as error:
        return msgspec.json.encode(" ".join(str(error).split()))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no traceback: partial files are safe to leave
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    to_parent = sys.stdout.buffer
    sys.stdout = sys.stderr  # whatever a library prints must not mix with the answer
    to_parent.write(answer(msgspec.json.decode(sys.argv[1], type=Request)))
    to_parent.flush()


if __name__ == "__main__":
    main()
