"""Get a model from the hub in a child process, so that the hub's client and the importer leave no memory behind."""

import signal
import subprocess
import sys
from typing import Literal

import msgspec

from fitserve.models.errors import ChoiceNeededError, LargeDownloadError, ModelError
from fitserve.models.names import AUTO

HubUse = Literal["never", "if needed", "update"]  # the last asks the hub even for what the cache has


class Request(msgspec.Struct, frozen=True):
    """What the child process is asked for."""

    repository: str
    quant: str | None  # or a file, a folder or "auto"
    revision: str | None
    projector: str | None  # a file of the repository
    find_projector: bool
    find_head: bool = False
    is_draft: bool = False  # so a repository that holds only heads will do
    stand_ins: str | None = None  # a folder for stand-ins, to make in place of downloads
    hub_use: HubUse = "if needed"
    most_bytes: int | None = None  # a model that is larger is reported, and not downloaded
    every_quant: bool = False  # answer with an `Offer` for every quantization

    @property
    def is_auto(self) -> bool:
        return (self.quant or "").lower() == AUTO


class Fetched(msgspec.Struct, frozen=True, tag=True):
    """The paths of the files on this machine."""

    model: str
    projector: str | None = None
    head: str | None = None


class Offer(msgspec.Struct, frozen=True):
    name: str  # after the colon
    file: str
    usual: bool  # what the repository's name alone means
    fetched: Fetched | str  # or why not


class Undecided(msgspec.Struct, frozen=True, tag=True):
    """`auto` has yet to be chosen."""


class TooLarge(msgspec.Struct, frozen=True, tag=True):
    file: str
    size: int


Answer = Fetched | list[Offer] | Undecided | TooLarge | str  # a string is the message of an error


def fetch(request: Request) -> Fetched:
    answer = _ask(request)
    if isinstance(answer, Undecided):
        raise ChoiceNeededError(f"{request.repository}:auto is only for a model itself; name a quantization here")
    if isinstance(answer, TooLarge):
        raise LargeDownloadError(answer.file, answer.size)
    assert isinstance(answer, Fetched)
    return answer


def fetch_offers(request: Request) -> list[Offer]:
    answer = _ask(msgspec.structs.replace(request, every_quant=True))
    assert isinstance(answer, list)
    return answer


def _ask(request: Request) -> Answer:
    answer: Answer = msgspec.json.decode(_run_child(request), type=Answer)
    if isinstance(answer, str):
        raise ModelError(answer)
    return answer


def _run_child(request: Request) -> bytes:
    """The child's progress goes to our stderr. It ends when its stdin closes, and so when this process does."""
    command = [sys.executable, "-P", "-m", "fitserve.models.hub.fetch_process", msgspec.json.encode(request).decode()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout
        output = child.stdout.read()
    if not output:
        killed = child.returncode == -signal.SIGKILL
        cause = "was killed, most likely for lack of memory" if killed else f"stopped with status {child.returncode}"
        raise ModelError(f"getting {request.repository} {cause}; run the command again to go on from where it was")
    return output
