"""Download one file into the hub's cache, going on from where an earlier run stopped."""

import hashlib
import os
import re
import shutil
import sys
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from fitserve.fit.sizes import MiB, mib
from fitserve.models.cache import UNFINISHED, downloads_of
from fitserve.models.errors import ModelError
from fitserve.models.llama_cache import copies_in_llama_cache
from fitserve.terminal_text import inert


def download(repository: str, commit: str, name: str) -> Path:
    path = downloads_of(repository) / "snapshots" / commit / name
    if path.exists():
        return path
    if name.lower().endswith((".gguf", ".safetensors")):
        _download_blob(repository, commit, name)
    return Path(hf_hub_download(repository, name, revision=commit)).absolute()  # links the blob, if it is there


def missing_bytes(repository: str, commit: str, name: str) -> tuple[int, int]:
    """The file's size, and how much of that no cache holds."""
    if (path := downloads_of(repository) / "snapshots" / commit / name).exists():
        return path.stat().st_size, 0
    etag, size = _checksum_and_size(repository, commit, name)
    blob = downloads_of(repository) / "blobs" / etag
    if etag and (blob.exists() or copies_in_llama_cache(repository, name, etag, size)):
        return size, 0
    partial = blob.with_name(f"{etag}{UNFINISHED}")
    return size, size - (partial.stat().st_size if partial.exists() else 0)


def take_turn(lock_path: Path, what: str) -> FileLock:
    """A lock to enter, with a word to the user if another process holds it."""
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_path)
    try:
        with lock.acquire(timeout=0):
            return lock
    except Timeout:
        say(f"waiting for another process that is {what}")
        return lock


def require_space(folder: Path, size: int, what: str) -> None:
    if size and (free := shutil.disk_usage(next(filter(Path.exists, [folder, *folder.parents]))).free) < size:
        raise ModelError(f"{what} needs {mib(size)} in {folder}, which has {mib(free)}; free some, or set HF_HOME")


def say(message: str) -> None:
    print(inert(message), file=sys.stderr, flush=True)


@cache
def _checksum_and_size(repository: str, commit: str, name: str) -> tuple[str, int]:
    url = hf_hub_url(repository, name, revision=commit)
    remote = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT, retry_on_errors=True)
    return remote.etag if remote.etag and re.fullmatch(r"[0-9a-f]{64}", remote.etag) else "", remote.size or 0


def _is_intact(path: Path, checksum: str) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == checksum


def _link(blob: Path, source: Path) -> None:
    blob.unlink(missing_ok=True)
    try:
        blob.hardlink_to(source.resolve())  # which outlives the other's removal
    except OSError:
        blob.symlink_to(source.resolve())


def _download_blob(repository: str, commit: str, name: str) -> None:
    """`hf_hub_download` drops what it has when it is interrupted, so large files take this way into its cache."""
    url, (etag, size) = hf_hub_url(repository, name, revision=commit), _checksum_and_size(repository, commit, name)
    if not etag or not size:
        return  # nothing to trust a resumed file by

    blob = downloads_of(repository) / "blobs" / etag
    partial = blob.with_name(f"{etag}{UNFINISHED}")
    blob.parent.mkdir(parents=True, exist_ok=True)
    lock_path = Path(constants.HF_HUB_CACHE, ".locks", downloads_of(repository).name, f"{etag}.lock")
    with take_turn(lock_path, f"downloading {name}"):
        if blob.exists() or (downloads_of(repository) / "snapshots" / commit / name).exists():
            return
        for copy in copies_in_llama_cache(repository, name, etag, size):
            if os.access(copy, os.R_OK) and _is_intact(copy, etag):
                say(f"using llama.cpp's copy of {name}")
                _link(blob, copy)
                return
        if size > constants.MAX_HTTP_DOWNLOAD_SIZE:
            return  # too large for plain HTTP
        with partial.open("ab") as file:
            have = file.tell()
            require_space(blob.parent, size - have, name)
            say(f"downloading {repository}/{name}, {mib(size)}" + (f", from {have // MiB:,} MiB on" if have else ""))
            if have < size:
                headers = build_hf_headers()
                http_get(url, file, resume_size=have, headers=headers, expected_size=size, displayed_filename=name)
        if not _is_intact(partial, etag):
            partial.unlink()
            raise ModelError(f"{name} from {repository} arrived damaged (wrong checksum); run the command again")
        partial.replace(blob)
