"""The GGUF models in the hub's cache and our imports, and how to remove one."""

import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from huggingface_hub import CachedFileInfo, CachedRepoInfo, CacheNotFound, scan_cache_dir

from fitserve.models import names
from fitserve.models.cache import IMPORTS, UNFINISHED, choice_file, headers_folder, hub_cache_folder, own_folder
from fitserve.models.errors import ModelError
from fitserve.models.hub.choice import choose_model, remembered_choice, short_name
from fitserve.models.hub.pulls import forget_pulls, read_pulls
from fitserve.models.local.model import list_folder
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
        repositories = [repository for repository in scan_cache_dir().repos if repository.repo_type == "model"]
    except CacheNotFound:
        repositories = []
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the hub's cache ({error}); check HF_HOME") from None
    from_hub = [model for repository in repositories for model in _models_of(repository)]
    return sorted([*from_hub, *_imports(), *_unfinished()], key=lambda model: model.name.lower())


def find_downloaded(name: HubName) -> Downloaded | None:
    models = [model for model in downloaded() if model.repository.lower() == name.repository.lower()]
    if not name.wanted:
        candidates = [model for model in models if not model.problem] or models
        if len(candidates) > 1:
            listed = ", ".join(model.name for model in candidates)
            raise ModelError(f"{name.repository} has several models here; name one of {listed}")
        return candidates[0] if candidates else None

    by_file = {model.file: model for model in models if model.file}
    if name.is_auto:
        chosen = remembered_choice(name.repository)
        return by_file.get(chosen) if chosen else None
    for model in models:
        if model.name.partition(":")[2].lower() == name.wanted.lower():
            return model
    with suppress(ModelError):
        return by_file[choose_model(name.repository, list(by_file), name.wanted)]
    return None


def remove(model: Downloaded) -> None:
    """Delete a model's files, and what fitserve has recorded about it."""
    repository = model.repository
    try:
        # A link that someone made to a file elsewhere goes alone. The hub's client would take that file with it.
        inside = [file for file in model.cached if file.blob_path.is_relative_to(hub_cache_folder(repository))]
        if inside:
            scan_cache_dir().delete_files(*inside).execute()
        for path in (*model.loose, *(file.file_path for file in model.cached)):
            path.unlink(missing_ok=True)
        if model.file and remembered_choice(repository) == model.file:
            choice_file(repository).unlink()
    except OSError as error:
        raise ModelError(f"cannot remove {error.filename}: {error.strerror}; check its permissions") from None

    if model.source == IMPORTED:
        forget_pulls(repository, "")
        for path in model.loose:
            shutil.rmtree(path.parent, ignore_errors=True)
    elif model.file:
        forget_pulls(repository, str(model.file))

    was_the_last = all(other.repository != repository for other in downloaded())
    if was_the_last:
        shutil.rmtree(headers_folder(repository), ignore_errors=True)
        with suppress(OSError):
            choice_file(repository).unlink()


def safetensors_bytes(repository: str) -> int:
    """The size of the sources that an import leaves in the hub's cache."""
    blobs = {path.resolve() for path in hub_cache_folder(repository).glob("snapshots/*/*.safetensors") if path.exists()}
    return sum(blob.stat().st_size for blob in blobs)


def _models_of(repository: CachedRepoInfo) -> Iterator[Downloaded]:
    copies: dict[PurePosixPath, list[CachedFileInfo]] = defaultdict(list)
    main_then_newest = sorted(repository.revisions, key=lambda info: ("main" not in info.refs, -info.last_modified))
    for revision in main_then_newest:
        for file in revision.files:
            copies[PurePosixPath(file.file_path.relative_to(revision.snapshot_path).as_posix())].append(file)
    models = names.models_among(copies)
    companions = [path for path in copies if names.is_gguf(path) and names.shards(path)[0] not in models]
    for model in models:
        shards = names.shards(model)
        paths = shards + companions if len(models) == 1 else shards  # companions go with the last model
        files = [file for path in paths for file in copies.get(path, ())]
        size = sum({file.blob_path: file.size_on_disk for file in files}.values())
        name = f"{repository.repo_id}:{short_name(model, models)}"
        problem = None if all(map(copies.get, shards)) else f"parts are missing; run `fitserve pull {name}`"
        yield Downloaded(name, repository.repo_id, HUB, files[0].file_path, size, model, problem, tuple(files))


def _imports() -> Iterator[Downloaded]:
    found: dict[str, list[Path]] = defaultdict(list)
    for path in own_folder(IMPORTS).glob("*/*/*/*.gguf"):  # format, repository, commit
        found[path.parent.parent.name.replace("--", "/", 1)].append(path)
    for repository, paths in found.items():
        newest = max(paths, key=lambda path: path.stat().st_mtime)
        size = sum(path.stat().st_size for path in paths)
        yield Downloaded(repository, repository, IMPORTED, newest, size, PurePosixPath(newest.name), loose=tuple(paths))


def _unfinished() -> Iterator[Downloaded]:
    for folder in list_folder(hub_cache_folder("").parent):
        if paths := tuple(folder.glob(f"blobs/*{UNFINISHED}")):
            repository = "/".join(folder.name.split("--")[1:])
            size = sum(path.stat().st_size for path in paths)
            problem = "a download that goes on when it is asked for again"
            yield Downloaded(f"{repository}:unfinished", repository, HUB, paths[0], size, None, problem, loose=paths)
