"""Get a repository's model: from the hub, or from the cache when the hub cannot be reached."""

import contextlib
import errno
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi, constants, errors

from fitserve.models import filenames
from fitserve.models.cache import downloads_of, imported_file, imports_of
from fitserve.models.choice import choose_model, choose_projector
from fitserve.models.download import download, say, take_turn
from fitserve.models.errors import ModelError
from fitserve.models.fetch import Fetched, Request
from fitserve.models.local import entries

COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Snapshot:
    repository: str
    commit: str
    files: list[PurePosixPath]

    def file(self, name: PurePosixPath | str) -> Path:
        if PurePosixPath(name) not in self.files:
            raise ModelError(f"{self.repository} has no file {name}; check the name, or use another repository")
        return download(self.repository, self.commit, str(name))

    def optional(self, name: str) -> Path | None:
        return self.file(name) if PurePosixPath(name) in self.files else None


def get(request: Request) -> Fetched:
    if request.revision and not re.fullmatch(r"\w[\w.+-]*(/\w[\w.+-]*)*", request.revision):
        raise ModelError(f"{request.revision!r} is not a revision; give a branch, a tag or a commit")
    try:
        snapshot = _ask_hub(request)
        fetched = _take(request, snapshot)
    except ModelError:
        raise
    except Exception as error:  # the client's transport errors have no stable base class
        problem, advice = _explain(request, error)
        if isinstance(error, errors.RevisionNotFoundError) or not (cached := _from_cache(request)):
            raise ModelError(f"{problem}; {advice}") from error
        say(f"{problem}; using the copy in the cache")
        return cached
    _remember(snapshot, request.revision or "main")
    return fetched


def _ask_hub(request: Request) -> Snapshot:
    timeout = min(constants.HF_HUB_ETAG_TIMEOUT, 600)
    info = HfApi().model_info(request.repository, revision=request.revision, timeout=timeout)
    if not info.sha or not COMMIT.fullmatch(info.sha):
        raise ValueError("its answer names no commit")
    files = [PurePosixPath(file.rfilename) for file in info.siblings or ()]
    return Snapshot(request.repository, info.sha, [f for f in files if not f.is_absolute() and ".." not in f.parts])


def _take(request: Request, snapshot: Snapshot) -> Fetched:
    projector = PurePosixPath(request.projector) if request.projector else None
    if projector and projector not in snapshot.files:
        raise ModelError(f"the projector {projector} is neither on disk nor in {request.repository}; check the name")

    if models := filenames.models_among(snapshot.files):
        chosen = choose_model(request.repository, models, request.quant)
        if missing := [shard for shard in filenames.shards(chosen) if shard not in snapshot.files]:
            raise ModelError(f"{request.repository} lacks {missing[0]}; name another quantization")
        model, *_ = [snapshot.file(shard) for shard in filenames.shards(chosen)]
        if request.find_projector:
            projector = choose_projector(chosen, snapshot.files)
        head = filenames.head_for(chosen, snapshot.files) if request.find_head else None
    else:
        model, head = _imported(snapshot, request.quant), None
    return Fetched(str(model), *(str(snapshot.file(each)) if each else None for each in (projector, head)))


def _imported(snapshot: Snapshot, quant: str | None) -> Path:
    repository, target = snapshot.repository, imported_file(snapshot.repository, snapshot.commit)
    advice = f"use a GGUF repository, often named like {repository.partition('/')[2]}-GGUF"
    if not target.exists() and not any(file.suffix == ".safetensors" for file in snapshot.files):
        raise ModelError(f"{repository} has neither GGUF nor safetensors weights; {advice}")
    if quant and quant.upper() != "Q8_0":
        raise ModelError(f"{repository} has no GGUF files and can be imported only as Q8_0; drop :{quant}, or {advice}")
    if not target.exists():
        from fitserve.models.importer.convert import import_model  # numpy and gguf are slow to import
        from fitserve.models.importer.sources import Unsupported

        with take_turn(target.with_name(".lock"), f"importing {repository}"):
            try:
                if not target.exists():
                    import_model(snapshot.optional, target)
            except Unsupported as reason:
                raise ModelError(f"cannot import {repository}: {reason}; {advice}") from reason
    return target


def _from_cache(request: Request) -> Fetched | None:
    for commit in _cached_commits(request):
        folder = downloads_of(request.repository) / "snapshots" / commit
        files = [PurePosixPath(path.relative_to(folder).as_posix()) for path in folder.rglob("*") if path.is_file()]
        whole = [file for file in files if all(shard in files for shard in filenames.shards(file))]
        with contextlib.suppress(ModelError):
            return _take(request, Snapshot(request.repository, commit, whole))
    return None


def _cached_commits(request: Request) -> Iterator[str]:
    """The revision's last known commit and, unless it was pinned, all the others, newest first."""
    folder, revision = downloads_of(request.repository), request.revision or "main"
    if COMMIT.fullmatch(revision):
        yield revision
    with contextlib.suppress(OSError):
        yield (folder / "refs" / revision).read_text().strip()
    if not request.revision:
        commits = [*entries(folder / "snapshots"), *entries(imports_of(request.repository))]
        yield from (path.name for path in sorted(commits, key=lambda path: -path.stat().st_mtime))


def _remember(snapshot: Snapshot, revision: str) -> None:
    """Only once the model is whole, so that a broken-off update leaves the last good commit in use."""
    reference = downloads_of(snapshot.repository) / "refs" / revision
    with contextlib.suppress(OSError):  # a read-only cache still serves
        if revision != snapshot.commit:
            reference.parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(snapshot.commit)


def _explain(request: Request, error: Exception) -> tuple[str, str]:
    name = request.repository
    match error:
        case errors.HFValidationError():
            return f"{name} is not a valid repository name", "write it as org/repo[:QUANT]"
        case errors.GatedRepoError():
            return f"{name} is gated", "accept its terms on its hub page and set HF_TOKEN"
        case errors.RevisionNotFoundError():
            return f"{name} has no revision {request.revision or 'main'}", "give one of its branches, tags or commits"
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403, 404):
            return (
                f"{name} is neither a file nor a repository open to you",
                "check the name; a private one needs HF_TOKEN",
            )
        case errors.OfflineModeIsEnabled():
            return f"HF_HUB_OFFLINE keeps {name} from being downloaded", "it is not in the cache, so unset that once"
        case OSError(filename=filename, strerror=reason, errno=number) if filename or number == errno.ENOSPC:
            return f"cannot store {name}: {reason} ({filename or constants.HF_HOME})", "set HF_HOME to another folder"
    words = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
    return f"cannot get {name} from the hub ({words})", "check the network and run the command again"
