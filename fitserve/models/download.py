"""Download one file into the hub's cache, going on from where an earlier run stopped."""

import hashlib
import re
import shutil
import sys
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from fitserve.fit.sizes import MiB, mib
from fitserve.models.cache import downloads_of
from fitserve.models.errors import ModelError


def download(repository: str, commit: str, name: str) -> Path:
    path = downloads_of(repository) / "snapshots" / commit / name
    if path.exists():
        return path
    if name.lower().endswith((".gguf", ".safetensors")):
        _download_blob(repository, commit, name)
    return Path(hf_hub_download(repository, name, revision=commit)).absolute()  # links the blob, if it is there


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
    if (free := shutil.disk_usage(folder).free) < size:
        raise ModelError(f"{what} needs {mib(size)} in {folder}, which has {mib(free)}; free some, or set HF_HOME")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _download_blob(repository: str, commit: str, name: str) -> None:
    """`hf_hub_download` drops what it has when it is interrupted, so large files take this way into its cache."""
    url = hf_hub_url(repository, name, revision=commit)
    remote = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    etag, size = remote.etag or "", remote.size
    if not re.fullmatch(r"[0-9a-f]{64}", etag) or not size or size > constants.MAX_HTTP_DOWNLOAD_SIZE:
        return  # no checksum to trust a resumed file by, or too large for plain HTTP

    blob = downloads_of(repository) / "blobs" / etag
    partial = blob.with_name(f"{etag}.fitserve.incomplete")
    blob.parent.mkdir(parents=True, exist_ok=True)
    lock_path = Path(constants.HF_HUB_CACHE, ".locks", downloads_of(repository).name, f"{etag}.lock")
    with take_turn(lock_path, f"downloading {name}"):
        if blob.exists() or (downloads_of(repository) / "snapshots" / commit / name).exists():
            return
        with partial.open("ab") as file:
            have = file.tell()
            require_space(blob.parent, size - have, name)
            say(f"downloading {repository}/{name}, {mib(size)}" + (f", from {have // MiB:,} MiB on" if have else ""))
            if have < size:
                headers = build_hf_headers()
                http_get(url, file, resume_size=have, headers=headers, expected_size=size, displayed_filename=name)
        with partial.open("rb") as file:
            intact = hashlib.file_digest(file, "sha256").hexdigest() == etag
        if not intact:
            partial.unlink()
            raise ModelError(f"{name} from {repository} arrived damaged (wrong checksum); run the command again")
        partial.replace(blob)
