"""The GGUF models in the hub's cache and our imports, and how to remove one."""

import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from huggingface_hub import CachedFileInfo, CachedRepoInfo, CacheNotFound, scan_cache_dir

from fitserve.models import names
from fitserve.models.cache import IMPORTS, UNFINISHED, choice_of, downloads_of, headers_of, own_folder
from fitserve.models.errors import ModelError
from fitserve.models.hub.choice import choose_model, remembered_choice, short_name
from fitserve.models.hub.pulls import forget_pulls, read_pulls
from fitserve.models.local.model import entries
from fitserve.models.names import HubName

HUB, IMPORTED = "hub", "imported"


@dataclass(frozen=True)
class Downloaded:
    name: str
    repository: str
    source: str
    path: Path  # of the newest revision
    size: int  # what removing it frees
    file: PurePosixPath | None = None  # in the repository
    problem: str | None = None
    cached: tuple[CachedFileInfo, ...] = ()  # of every revision, with the companions that no other model needs
    loose: tuple[Path, ...] = ()  # files that the hub's client does not know

    @property
    def may_be_shared(self) -> bool:
        """Whether it is in the hub's cache, and fitserve has no record of fetching it."""
        return bool(self.cached) and str(self.file) not in read_pulls(self.repository).downloaded


def downloaded() -> list[Downloaded]:
    try:
        repositories = [each for each in scan_cache_dir().repos if each.repo_type == "model"]
    except CacheNotFound:
        repositories = []
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the hub's cache ({error}); check HF_HOME") from None
    found = [model for repository in repositories for model in _models_of(repository)]
    return sorted([*found, *_imports(), *_unfinished()], key=lambda each: each.name.lower())


def find_downloaded(name: HubName) -> Downloaded | None:
    found = [each for each in downloaded() if each.repository.lower() == name.repository.lower()]
    if not name.wanted:
        if len(whole := [each for each in found if not each.problem] or found) > 1:
            raise ModelError(
                f"{name.repository} has several models here; name one of {', '.join(e.name for e in whole)}"
            )
        return whole[0] if whole else None
    files = {each.file: each for each in found if each.file}
    if name.is_auto:
        return files.get(remembered_choice(name.repository) or PurePosixPath())
    if exact := [each for each in found if each.name.partition(":")[2].lower() == name.wanted.lower()]:
        return exact[0]
    with suppress(ModelError):
        return files[choose_model(name.repository, list(files), name.wanted)]
    return None


def remove(model: Downloaded) -> None:
    try:
        # A link that someone made to a file elsewhere goes alone. The hub's client would take that file with it.
        ours = [each for each in model.cached if each.blob_path.is_relative_to(downloads_of(model.repository))]
        if ours:
            scan_cache_dir().delete_files(*ours).execute()
        for path in (*model.loose, *(each.file_path for each in model.cached)):
            path.unlink(missing_ok=True)
        if model.file and remembered_choice(model.repository) == model.file:
            choice_of(model.repository).unlink()
    except OSError as error:
        raise ModelError(f"cannot remove {error.filename}: {error.strerror}; check its permissions") from None
    if model.file:
        forget_pulls(model.repository, "" if model.source == IMPORTED else str(model.file))
    if model.source == IMPORTED:
        for path in model.loose:
            shutil.rmtree(path.parent, ignore_errors=True)
    if not any(each.repository == model.repository for each in downloaded()):
        shutil.rmtree(headers_of(model.repository), ignore_errors=True)
        with suppress(OSError):
            choice_of(model.repository).unlink()


def safetensors_bytes(repository: str) -> int:
    blobs = {path.resolve() for path in downloads_of(repository).glob("snapshots/*/*.safetensors") if path.exists()}
    return sum(blob.stat().st_size for blob in blobs)


def _models_of(repository: CachedRepoInfo) -> Iterator[Downloaded]:
    copies: dict[PurePosixPath, list[CachedFileInfo]] = defaultdict(list)
    for revision in sorted(repository.revisions, key=lambda each: ("main" not in each.refs, -each.last_modified)):
        for file in revision.files:
            copies[PurePosixPath(file.file_path.relative_to(revision.snapshot_path).as_posix())].append(file)
    models = names.models_among(copies)
    companions = [path for path in copies if names.is_gguf(path) and names.shards(path)[0] not in models]
    for model in models:
        shards = names.shards(model)
        files = [file for path in (*shards, *(companions if len(models) == 1 else ())) for file in copies.get(path, ())]
        size = sum({file.blob_path: file.size_on_disk for file in files}.values())
        name = f"{repository.repo_id}:{short_name(model, models)}"
        problem = None if all(map(copies.get, shards)) else f"parts are missing; run `fitserve pull {name}`"
        yield Downloaded(name, repository.repo_id, HUB, files[0].file_path, size, model, problem, tuple(files))


def _imports() -> Iterator[Downloaded]:
    found: dict[str, list[Path]] = defaultdict(list)
    for path in own_folder(IMPORTS).glob("*/*/*/*.gguf"):  # format, repository, commit
        found[path.parent.parent.name.replace("--", "/", 1)].append(path)
    for repository, paths in found.items():
        newest, size = max(paths, key=lambda path: path.stat().st_mtime), sum(path.stat().st_size for path in paths)
        yield Downloaded(repository, repository, IMPORTED, newest, size, PurePosixPath(newest.name), loose=tuple(paths))


def _unfinished() -> Iterator[Downloaded]:
    for folder in entries(downloads_of("").parent):
        if paths := tuple(folder.glob(f"blobs/*{UNFINISHED}")):
            repository, size = "/".join(folder.name.split("--")[1:]), sum(path.stat().st_size for path in paths)
            problem = "a download that goes on when it is asked for again"
            yield Downloaded(f"{repository}:unfinished", repository, HUB, paths[0], size, None, problem, loose=paths)
