"""Keep a record of each running server in the state folder, with its address and the files that it uses.

A record counts only while its server holds a lock on it, which the kernel frees when the server dies. So none leads to
a port that another program has taken since.
"""

import logging
import os
import socket
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import msgspec
from msgspec import Struct

if sys.platform != "win32":  # where commands can only call a server elsewhere
    import fcntl

logger = logging.getLogger("fitserve")

FOLDER = "servers"
FILES = ".files"
TEMPORARY_VARIABLE = "_FITSERVE_TEMPORARY"  # set for a server that ends with the chat or agent that started it


class Record(Struct, frozen=True):
    url: str
    hostname: str
    network: str
    files: tuple[str, ...] = ()  # of its models; they are listed in a file of their own, since they change
    temporary: bool = False
    cert_file: bytes | None = None  # the path, if it serves TLS

    @property
    def is_local(self) -> bool:
        """Whether its address is ours to call. Containers and machines can share a state folder, but no loopback."""
        return self.network == _this_network()


def url_of(host: str, port: int, *, tls: bool = False) -> str:
    """Return the URL by which this machine reaches what listens on that host and port."""
    host = host.strip("[]")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    scheme = "https" if tls else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


@contextmanager
def recorded(
    state_dir: Path, url: str, cert_file: Path | None = None
) -> Iterator[Callable[[str, Iterable[str]], None]]:
    """Keep this server on record, and give the function by which it says which files a model uses."""
    folder = state_dir / FOLDER
    draft = folder / uuid.uuid4().hex
    noted: dict[str, list[str]] = {}

    def note_files(model: str, paths: Iterable[str]) -> None:
        needed = list(paths)
        if needed == noted.get(model, []):
            return
        noted[model] = needed
        with suppress(OSError):
            listing = b"".join(
                os.fsencode(os.path.realpath(path)) + b"\0" for paths in noted.values() for path in paths
            )
            draft.with_suffix(".new").write_bytes(listing)
            draft.with_suffix(".new").replace(draft.with_suffix(FILES))

    with ExitStack() as stack:
        stack.callback(_remove, draft.with_suffix(FILES))
        try:
            folder.mkdir(parents=True, exist_ok=True)
            running_servers(state_dir)  # clears away stale records
            file = stack.enter_context(draft.open("wb", buffering=0))
            stack.callback(_remove, draft)
            _lock(file, alone=True)
            record = Record(
                url,
                socket.gethostname(),
                _this_network(),
                temporary=TEMPORARY_VARIABLE in os.environ,
                cert_file=os.fsencode(cert_file) if cert_file else None,
            )
            file.write(msgspec.json.encode(record))
            stack.callback(_remove, draft.rename(draft.with_suffix(".json")))  # only now may others see it
        except OSError as error:
            logger.warning("cannot write to %s (%s); commands need --url to find this server", folder, error.strerror)
        yield note_files


def running_servers(state_dir: Path) -> list[Record]:
    """List the servers that are running, and clear away the records of those that were killed."""
    records = []
    with suppress(OSError):
        for path in (state_dir / FOLDER).glob("*.json"):
            with suppress(OSError, msgspec.DecodeError), path.open("rb") as file:
                try:
                    _lock(file, alone=False)
                except BlockingIOError:
                    record = msgspec.json.decode(file.read(), type=Record)
                    records.append(msgspec.structs.replace(record, files=_files_of(path)))
                else:
                    _remove(path.with_suffix(FILES))
                    path.unlink()
    return sorted(records, key=lambda record: record.url)


def _files_of(record: Path) -> tuple[str, ...]:
    with suppress(OSError):
        return tuple(map(os.fsdecode, record.with_suffix(FILES).read_bytes().split(b"\0")[:-1]))
    return ()


def _lock(file: IO[bytes], *, alone: bool) -> None:
    """Lock without waiting. Readers share their lock, or one would take another for the server; `filelock` cannot."""
    fcntl.flock(file, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _this_network() -> str:
    """Name the network namespace, which is the same for processes that share a loopback. Only Linux can tell."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/net').readlink()}"
    return ""
