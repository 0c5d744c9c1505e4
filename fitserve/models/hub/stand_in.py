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
from fitserve.models.cache import header_file, headers_folder
from fitserve.models.errors import ModelError
from fitserve.models.gguf import MAX_HEADER_BYTES, header_length
from fitserve.models.local.model import list_folder

FIRST_RANGE = MiB // 8
LARGEST_RANGE = 2 * MiB  # and so the most that is fetched past a header's end
SIZE_BYTES = 8


def write_stand_in(repository: str, commit: str, name: str, path: Path) -> None:
    """Write a sparse file that has the real one's header and size.

    Only a record of the size and the header is cached. It is compressed, so that nothing can take it for a model.
    """
    cached = header_file(repository, commit, name)
    try:
        record = zlib.decompress(cached.read_bytes())
    except (OSError, zlib.error):
        record = _RangeReader(repository, commit, name).record()
        _cache_record(record, cached, repository, commit)
    with path.open("wb") as file:
        file.write(record[SIZE_BYTES:])
        file.truncate(int.from_bytes(record[:SIZE_BYTES], "little"))


def _cache_record(record: bytes, path: Path, repository: str, commit: str) -> None:
    with suppress(OSError):  # a read-only cache still plans
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=".")
        with os.fdopen(descriptor, "wb") as file:
            file.write(zlib.compress(record, 1))
        Path(partial).replace(path)
    for folder in list_folder(headers_folder(repository)):
        if folder.name != commit:
            shutil.rmtree(folder, ignore_errors=True)


class _RangeReader:
    """Reads the start of a remote file, in ranges that grow."""

    def __init__(self, repository: str, commit: str, name: str) -> None:
        self._url = hf_hub_url(repository, name, revision=commit)
        self._name = f"{repository}/{name}"
        self._start = bytearray()  # what has been read
        self._size = 0  # of the whole file

    def record(self) -> bytes:
        """The file's size, then its header."""
        self._fetch(FIRST_RANGE)
        if self._name.endswith(".safetensors"):
            length = SIZE_BYTES + int.from_bytes(self._start[:SIZE_BYTES], "little")
            self._reach(length)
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
            content_range = re.fullmatch(rf"bytes {offset}-\d+/(\d+)", response.headers.get("Content-Range", ""))
            length = response.headers.get("Content-Length", "")
            is_whole_small_file = offset == 0 and length.isdigit() and int(length) <= count
            if not content_range and not is_whole_small_file:
                raise ModelError(
                    f"{constants.ENDPOINT} does not answer range requests, so the header of {self._name} cannot be "
                    "read alone; set HF_ENDPOINT to a mirror that does, or `fitserve pull` the model first"
                )
            self._size = int(content_range[1] if content_range else length)
            for piece in response.iter_bytes():
                self._start += piece
                if len(self._start) > offset + count:
                    break
        if len(self._start) < min(offset + count, self._size):
            raise ConnectionError("the connection closed in the middle of a header")
