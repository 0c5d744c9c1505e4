"""Read a remote file's header by range requests, and make a stand-in of it that the engine can dry-run."""

import os
import re
import shutil
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff  # type: ignore[attr-defined]

from fitserve.fit.sizes import MiB
from fitserve.models.cache import HEADER_SUFFIX, headers_of
from fitserve.models.errors import ModelError
from fitserve.models.header import MAX_HEADER_BYTES, header_length
from fitserve.models.local.model import entries

FIRST_RANGE, LARGEST_RANGE = MiB // 8, 2 * MiB
SIZE_BYTES = 8


def write_stand_in(repository: str, commit: str, name: str, path: Path) -> None:
    """A sparse file of the real size. Only the header is cached, packed, so nothing can take that for a model."""
    cached = headers_of(repository) / commit / f"{name}{HEADER_SUFFIX}"
    try:
        record = zlib.decompress(cached.read_bytes())
    except (OSError, zlib.error):
        record = _Ranges(repository, commit, name).record()
        _keep(record, cached, repository, commit)
    with path.open("wb") as file:
        file.write(record[SIZE_BYTES:])
        file.truncate(int.from_bytes(record[:SIZE_BYTES], "little"))


def _keep(record: bytes, path: Path, repository: str, commit: str) -> None:
    with suppress(OSError):  # a read-only cache still plans
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=".")
        with os.fdopen(descriptor, "wb") as file:
            file.write(zlib.compress(record, 1))
        Path(partial).replace(path)
    for older in (each for each in entries(headers_of(repository)) if each.name != commit):
        shutil.rmtree(older, ignore_errors=True)


class _Ranges:
    def __init__(self, repository: str, commit: str, name: str) -> None:
        self._url, self._name = hf_hub_url(repository, name, revision=commit), f"{repository}/{name}"
        self._start, self._size = bytearray(), 0

    def record(self) -> bytes:
        """The file's size, then its header."""
        self._fetch(FIRST_RANGE)
        if self._name.endswith(".safetensors"):
            self._reach(length := SIZE_BYTES + int.from_bytes(self._start[:SIZE_BYTES], "little"))
        else:
            length = header_length(self._name, self._start, self._reach, self._size)
        return self._size.to_bytes(SIZE_BYTES, "little") + self._start[:length]

    def _reach(self, end: int) -> None:
        while len(self._start) < end <= min(self._size, MAX_HEADER_BYTES):
            self._fetch(min(len(self._start), LARGEST_RANGE, self._size - len(self._start)))

    def _fetch(self, count: int) -> None:
        offset = len(self._start)
        # A CDN that compresses a response ignores its range.
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + count - 1}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with http_stream_backoff("GET", self._url, headers=headers, timeout=timeout) as response:
            hf_raise_for_status(response)
            sent = re.fullmatch(rf"bytes {offset}-\d+/(\d+)", response.headers.get("Content-Range", ""))
            length = response.headers.get("Content-Length", "")
            if not sent and (offset or not length.isdigit() or int(length) > count):
                raise ModelError(
                    f"{constants.ENDPOINT} does not answer range requests, so the header of {self._name} cannot be "
                    "read alone; set HF_ENDPOINT to a mirror that does, or `fitserve pull` the model first"
                )
            self._size = int(sent[1] if sent else length)
            for piece in response.iter_bytes():
                self._start += piece
                if len(self._start) > offset + count:
                    break
        if len(self._start) < min(offset + count, self._size):
            raise ConnectionError("the connection closed in the middle of a header")
