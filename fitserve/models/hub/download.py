"""Download one file into the hub's cache, going on from where an earlier run stopped.

`hf_hub_download` drops what it has when it is interrupted. So large files are fetched here, into the blob that it would
make, and it only links them.
"""

import hashlib
import os
import re
import shutil
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from platformdirs import user_cache_path

from fitserve.fit.sizes import MiB, mib
from fitserve.models.cache import UNFINISHED, hub_cache_folder, snapshot_folder
from fitserve.models.errors import ModelError
from fitserve.terminal_text import inert

WEIGHTS = (".gguf", ".safetensors")


class RemoteFile(NamedTuple):
    repository: str
    name: str
    url: str
    checksum: str  # SHA-256, or "" if the hub gives none
    size: int

    @property
    def blob(self) -> Path:
        return hub_cache_folder(self.repository) / "blobs" / self.checksum

    @property
    def partial(self) -> Path:
        return self.blob.with_name(f"{self.checksum}{UNFINISHED}")


def download(repository: str, commit: str, name: str) -> Path:
    path = snapshot_folder(repository, commit) / name
    if path.exists():
        return path
    if name.lower().endswith(WEIGHTS):
        _get_blob(_remote_file(repository, commit, name), path)
    return Path(hf_hub_download(repository, name, revision=commit)).absolute()


def missing_bytes(repository: str, commit: str, name: str) -> tuple[int, int]:
    """The file's size, and how much of that no cache holds."""
    path = snapshot_folder(repository, commit) / name
    if path.exists():
        return path.stat().st_size, 0
    remote = _remote_file(repository, commit, name)
    if remote.checksum and (remote.blob.exists() or _copies_in_llama_cache(remote)):
        return remote.size, 0
    present = remote.partial.stat().st_size if remote.partial.exists() else 0
    return remote.size, remote.size - present


@cache
def _remote_file(repository: str, commit: str, name: str) -> RemoteFile:
    url = hf_hub_url(repository, name, revision=commit)
    metadata = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT, retry_on_errors=True)
    etag = metadata.etag or ""
    checksum = etag if re.fullmatch(r"[0-9a-f]{64}", etag) else ""
    return RemoteFile(repository, name, url, checksum, metadata.size or 0)


def _get_blob(remote: RemoteFile, link: Path) -> None:
    """Where this returns without the blob, the hub's own client downloads the file."""
    if not remote.checksum or not remote.size:
        return  # nothing to trust a resumed file by
    remote.blob.parent.mkdir(parents=True, exist_ok=True)
    locks = Path(constants.HF_HUB_CACHE, ".locks", hub_cache_folder(remote.repository).name)
    with announced_lock(locks / f"{remote.checksum}.lock", f"downloading {remote.name}"):
        if remote.blob.exists() or link.exists():
            return
        for copy in _copies_in_llama_cache(remote):
            if os.access(copy, os.R_OK) and _has_checksum(copy, remote.checksum):
                tell_user(f"using llama.cpp's copy of {remote.name}")
                _link(remote.blob, copy)
                return
        if remote.size <= constants.MAX_HTTP_DOWNLOAD_SIZE:  # 50 GB; the hub's client starts a larger one over
            _resume_download(remote)


def _resume_download(remote: RemoteFile) -> None:
    with remote.partial.open("ab") as file:
        present = file.tell()
        require_space(remote.blob.parent, remote.size - present, remote.name)
        resumed = f", from {present // MiB:,} MiB on" if present else ""
        tell_user(f"downloading {remote.repository}/{remote.name}, {mib(remote.size)}{resumed}")
        if present < remote.size:
            http_get(
                remote.url,
                file,
                resume_size=present,
                headers=build_hf_headers(),
                expected_size=remote.size,
                displayed_filename=remote.name,
            )
    if not _has_checksum(remote.partial, remote.checksum):
        remote.partial.unlink()
        raise ModelError(
            f"{remote.name} from {remote.repository} arrived damaged (wrong checksum); run the command again"
        )
    remote.partial.replace(remote.blob)


def _copies_in_llama_cache(remote: RemoteFile) -> list[Path]:
    """Files of the right size that llama.cpp has downloaded. The caller must still check their content."""
    root = Path(os.environ.get("LLAMA_CACHE") or user_cache_path("llama.cpp")).expanduser()
    from_hub = root / hub_cache_folder(remote.repository).name / "blobs" / remote.checksum
    from_url = root / remote.name.rpartition("/")[2]
    files = filter(os.path.isfile, (from_hub, from_url))  # Path.is_file raises for a closed folder
    return [path for path in files if path.stat().st_size == remote.size]


def _has_checksum(path: Path, checksum: str) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == checksum


def _link(blob: Path, source: Path) -> None:
    blob.unlink(missing_ok=True)
    try:
        blob.hardlink_to(source.resolve())  # which outlives the other's removal
    except OSError:  # it is on another file system
        blob.symlink_to(source.resolve())


def announced_lock(path: Path, activity: str) -> FileLock:
    """A lock to enter. If another process holds it, the user is told what the wait is for."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        lock.acquire(timeout=0)
        lock.release()
    except Timeout:
        tell_user(f"waiting for another process that is {activity}")
    return lock


def require_space(folder: Path, size: int, what: str) -> None:
    if not size:
        return
    nearest_existing = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(nearest_existing).free
    if free < size:
        raise ModelError(f"{what} needs {mib(size)} in {folder}, which has {mib(free)}; free some, or set HF_HOME")


def tell_user(message: str) -> None:
    print(inert(message), file=sys.stderr, flush=True)
