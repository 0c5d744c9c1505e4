"""Get a model from the hub in a child process, so that the hub's client and the importer leave no memory behind."""

import subprocess
import sys

import msgspec

from fitserve.models.errors import ModelError


class Request(msgspec.Struct, frozen=True):
    repository: str
    quant: str | None
    revision: str | None
    projector: str | None  # a file of the repository
    find_projector: bool
    find_head: bool = False


class Fetched(msgspec.Struct, frozen=True):
    model: str
    projector: str | None = None
    head: str | None = None


def fetch(request: Request) -> Fetched:
    """Progress goes to our stderr. The child ends when this process does."""
    command = [sys.executable, "-P", "-m", "fitserve.models.fetch_process", msgspec.json.encode(request).decode()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout
        output = child.stdout.read()
    if not output:
        killed = child.returncode == -9
        cause = "was killed, most likely for lack of memory" if killed else f"stopped with status {child.returncode}"
        raise ModelError(f"getting {request.repository} {cause}; run the command again to go on from where it was")
    answer: Fetched | str = msgspec.json.decode(output, type=Fetched | str)
    if isinstance(answer, str):
        raise ModelError(answer)
    return answer
