"""The record of what fitserve took from a repository.

Other programs share the hub's cache and move its references, so that alone cannot say which copy a name stands for.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec
from filelock import FileLock
from msgspec import Struct

from fitserve.models.cache import pulls_file


class Pull(Struct, frozen=True):
    revision: str
    commit: str
    file: str  # empty for an import


class Pulls(Struct):
    taken: list[Pull] = []  # the latest first, and one for each revision and file
    listings: dict[str, list[str]] = {}  # all the files of each commit
    downloaded: list[str] = []  # the files that no other program had fetched before


def read_pulls(repository: str) -> Pulls:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(pulls_file(repository).read_bytes(), type=Pulls)
    return Pulls()


def record_pull(repository: str, pull: Pull, listing: list[str] | None, *, downloaded: bool) -> None:
    with _changing(repository) as pulls:
        if pull not in pulls.taken:
            others = [other for other in pulls.taken if (other.revision, other.file) != (pull.revision, pull.file)]
            pulls.taken = [pull, *others]
        if listing is not None:
            pulls.listings[pull.commit] = listing
        if downloaded and pull.file not in pulls.downloaded:
            pulls.downloaded.append(pull.file)


def forget_pulls(repository: str, file: str) -> None:
    with _changing(repository) as pulls:
        pulls.taken = [pull for pull in pulls.taken if pull.file != file]
        pulls.downloaded = [name for name in pulls.downloaded if name != file]


@contextmanager
def _changing(repository: str) -> Iterator[Pulls]:
    """Read the record, let the caller change it, and write it back, all under a lock."""
    path = pulls_file(repository)
    lock = FileLock(path.with_suffix(".lock"))
    try:
        lock.acquire()
    except OSError:  # a read-only cache still serves
        yield Pulls()
        return
    try:
        pulls = read_pulls(repository)
        yield pulls
        commits = {pull.commit for pull in pulls.taken}
        pulls.listings = {commit: files for commit, files in pulls.listings.items() if commit in commits}
        with suppress(OSError):
            path.with_suffix(".new").write_bytes(msgspec.json.encode(pulls))
            path.with_suffix(".new").replace(path)
    finally:
        lock.release()
