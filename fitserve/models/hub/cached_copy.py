"""Find the commit from which a name can be served without a download."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from fitserve.models import names
from fitserve.models.cache import HEADER_SUFFIX, downloads_of, headers_of, imported_file, imports_of
from fitserve.models.errors import ModelError
from fitserve.models.hub.choice import choose_model, file_named, is_named_exactly, remembered_choice
from fitserve.models.hub.fetch import Request
from fitserve.models.hub.pulls import Pulls, read_pulls
from fitserve.models.hub.snapshot import Snapshot
from fitserve.models.local.model import entries

COMMIT = re.compile(r"[0-9a-f]{40}")


def chosen_file(request: Request, files: list[PurePosixPath]) -> PurePosixPath | None:
    """The file that a name means among a commit's GGUF files. None if `auto` has yet to be chosen."""
    models = names.models_among(files)
    if not request.is_auto:
        return file_named(files, request.quant) or choose_model(request.repository, models, request.quant)
    if len(models) == 1:
        return models[0]
    remembered = remembered_choice(request.repository)
    return remembered if remembered in models else None


def is_import(request: Request, files: list[PurePosixPath]) -> bool:
    return not names.models_among(files) and not file_named(files, request.quant)


def exact_copy(request: Request) -> Snapshot | None:
    """A commit whose cached files are surely what was named."""
    pulls = read_pulls(request.repository)
    for pull in pulls.taken:
        if pull.revision == (request.revision or "main"):
            snapshot = _snapshot(request, pull.commit, pulls)
            if _file_in(request, snapshot) == pull.file:
                return snapshot
    for commit in _commits_of_revision(request):
        snapshot = _snapshot(request, commit, pulls)
        if _file_in(request, snapshot) is not None:
            return snapshot
    return None


def likely_copies(request: Request) -> Iterator[Snapshot]:
    """For a hub that cannot be asked: commits that nobody recorded, with the files that are here, newest first."""
    pulls, folder = read_pulls(request.repository), downloads_of(request.repository)
    commits = list(_commits_of_revision(request))
    if not request.revision:
        found = [*entries(folder / "snapshots"), *entries(imports_of(request.repository))]
        found += entries(headers_of(request.repository)) if request.stand_ins else []
        pinned = {pull.commit for pull in pulls.taken if pull.revision != "main"}
        pinned |= {_read_reference(path) for path in folder.glob("refs/**/*")}
        newest_first = sorted(found, key=lambda path: -path.stat().st_mtime)
        commits += [path.name for path in newest_first if path.name not in pinned]
    for commit in dict.fromkeys(commits):
        snapshot = _snapshot(request, commit, pulls)
        if request.stand_ins and not snapshot.is_listed:
            headers = _files_in(headers_of(request.repository) / commit)
            snapshot.files += [file.with_suffix("") for file in headers if file.suffix == HEADER_SUFFIX]
        yield snapshot


def _file_in(request: Request, snapshot: Snapshot) -> str | None:
    """The named file, if all of it is in the cache. That of an import is empty."""
    if is_import(request, snapshot.files):
        return "" if imported_file(request.repository, snapshot.commit).exists() else None
    try:
        file = chosen_file(request, snapshot.files)
    except ModelError:
        return None
    if not file or not all(map(snapshot.is_downloaded, names.shards(file))):
        return None
    if request.is_auto:
        is_sure = file == remembered_choice(request.repository)
    else:
        is_sure = is_named_exactly(file, request.quant)
    return str(file) if snapshot.is_listed or is_sure else None


def _commits_of_revision(request: Request) -> Iterator[str]:
    revision = request.revision or "main"
    if COMMIT.fullmatch(revision):
        yield revision
    elif commit := _read_reference(downloads_of(request.repository) / "refs" / revision):
        yield commit


def _read_reference(path: Path) -> str:
    with suppress(OSError, ValueError):
        if COMMIT.fullmatch(commit := path.read_text().strip()):
            return commit
    return ""


def _snapshot(request: Request, commit: str, pulls: Pulls) -> Snapshot:
    stand_ins = Path(request.stand_ins) if request.stand_ins else None
    if commit in pulls.listings:
        return Snapshot(request.repository, commit, list(map(PurePosixPath, pulls.listings[commit])), stand_ins)
    files = _files_in(downloads_of(request.repository) / "snapshots" / commit)
    whole = sorted(file for file in files if files.issuperset(names.shards(file)))
    return Snapshot(request.repository, commit, whole, stand_ins, is_listed=False)


def _files_in(folder: Path) -> set[PurePosixPath]:
    return {PurePosixPath(path.relative_to(folder).as_posix()) for path in folder.rglob("*") if path.is_file()}
