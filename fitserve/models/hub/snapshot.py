"""One commit of a repository: getting its files, and finding a commit in the cache that needs no download."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from fitserve.models import names
from fitserve.models.cache import (
    HEADER_SUFFIX,
    header_file,
    headers_folder,
    hub_cache_folder,
    imported_file,
    imports_folder,
    snapshot_folder,
)
from fitserve.models.errors import ModelError
from fitserve.models.hub.choice import choose_model, file_named, is_named_exactly, remembered_choice
from fitserve.models.hub.download import WEIGHTS, download, missing_bytes
from fitserve.models.hub.fetch import Request
from fitserve.models.hub.pulls import Pulls, read_pulls
from fitserve.models.hub.stand_in import write_stand_in
from fitserve.models.local.model import list_folder

AT_ONCE = 8  # headers that are read side by side
COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass
class Snapshot:
    repository: str
    commit: str
    files: list[PurePosixPath]
    stand_ins: Path | None = None  # a folder in which to make stand-ins for weights, in place of downloads
    is_listed: bool = True  # otherwise `files` are only those in the cache

    def get(self, file: PurePosixPath | str) -> Path:
        return self.get_all([PurePosixPath(file)])[0]

    def get_if_present(self, file: str) -> Path | None:
        return self.get(file) if PurePosixPath(file) in self.files else None

    def get_all(self, files: list[PurePosixPath]) -> list[Path]:
        """Download these or make stand-ins for them. Never some of both, since shards must lie in one folder."""
        if missing := [file for file in files if file not in self.files]:
            raise ModelError(f"{self.repository} has no file {missing[0]}; check the name, or use another repository")
        are_weights = files[0].suffix.lower() in WEIGHTS
        if self.stand_ins and are_weights and not all(map(self.is_downloaded, files)):
            with ThreadPoolExecutor(AT_ONCE) as pool:
                return list(pool.map(self._stand_in, files))
        return [download(self.repository, self.commit, str(file)) for file in files]

    def is_downloaded(self, file: PurePosixPath) -> bool:
        return (snapshot_folder(self.repository, self.commit) / file).exists()

    def needs_no_hub(self, file: PurePosixPath) -> bool:
        if self.is_downloaded(file):
            return True
        return self.stand_ins is not None and header_file(self.repository, self.commit, str(file)).exists()

    def sizes(self, files: list[PurePosixPath]) -> tuple[int, int]:
        """The size of these files together, and how much of that has yet to be downloaded."""
        found = [missing_bytes(self.repository, self.commit, str(file)) for file in files]
        return sum(size for size, _ in found), sum(missing for _, missing in found)

    def _stand_in(self, file: PurePosixPath) -> Path:
        assert self.stand_ins
        path = self.stand_ins / self.repository / self.commit / file
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            return path
        if self.is_downloaded(file):
            path.symlink_to(download(self.repository, self.commit, str(file)))
        else:
            write_stand_in(self.repository, self.commit, str(file), path)
        return path


def chosen_file(request: Request, files: list[PurePosixPath]) -> PurePosixPath | None:
    """The file that a name means among a commit's GGUF files. None if `auto` has yet to be chosen."""
    models = _candidates(request, files)
    if not request.is_auto:
        return file_named(files, request.quant) or choose_model(request.repository, models, request.quant)
    if len(models) == 1:
        return models[0]
    remembered = remembered_choice(request.repository)
    return remembered if remembered in models else None


def needs_import(request: Request, files: list[PurePosixPath]) -> bool:
    return not _candidates(request, files) and not file_named(files, request.quant)


def _candidates(request: Request, files: list[PurePosixPath]) -> list[PurePosixPath]:
    return names.models_among(files) or (names.drafts_among(files) if request.is_draft else [])


def find_cached(request: Request) -> Snapshot | None:
    """A commit whose cached files are surely what was named. What fitserve pulled itself comes first."""
    pulls = read_pulls(request.repository)
    for pull in pulls.taken:
        if pull.revision == (request.revision or "main"):
            snapshot = _cached_snapshot(request, pull.commit, pulls)
            if _cached_file(request, snapshot) == pull.file:
                return snapshot
    for commit in _commits_of_revision(request):
        snapshot = _cached_snapshot(request, commit, pulls)
        if _cached_file(request, snapshot) is not None:
            return snapshot
    return None


def offline_candidates(request: Request) -> Iterator[Snapshot]:
    """The cached commits that may serve when the hub cannot be asked, the likeliest first."""
    pulls = read_pulls(request.repository)
    commits = list(_commits_of_revision(request))
    if not request.revision:
        commits += _unclaimed_commits(request, pulls)
    for commit in dict.fromkeys(commits):
        snapshot = _cached_snapshot(request, commit, pulls)
        if request.stand_ins and not snapshot.is_listed:
            headers = _files_under(headers_folder(request.repository) / commit)
            snapshot.files += [file.with_suffix("") for file in headers if file.suffix == HEADER_SUFFIX]
        yield snapshot


def _unclaimed_commits(request: Request, pulls: Pulls) -> list[str]:
    """The cached commits that no revision is known to mean, the newest first."""
    cache = hub_cache_folder(request.repository)
    folders = [*list_folder(cache / "snapshots"), *list_folder(imports_folder(request.repository))]
    if request.stand_ins:
        folders += list_folder(headers_folder(request.repository))
    folders.sort(key=lambda folder: -folder.stat().st_mtime)
    claimed = {pull.commit for pull in pulls.taken if pull.revision != "main"}
    claimed |= {_read_reference(path) for path in cache.glob("refs/**/*")}
    return [folder.name for folder in folders if folder.name not in claimed]


def _cached_file(request: Request, snapshot: Snapshot) -> str | None:
    """The name of the wanted file if all of it is in the cache, "" for an import that is there, and otherwise None."""
    if needs_import(request, snapshot.files):
        return "" if imported_file(request.repository, snapshot.commit).exists() else None
    try:
        file = chosen_file(request, snapshot.files)
    except ModelError:
        return None
    if not file or not all(map(snapshot.is_downloaded, names.shards(file))):
        return None
    # Without the commit's listing, a file that is not in the cache could be a better match.
    if request.is_auto:
        is_sure = file == remembered_choice(request.repository)
    else:
        is_sure = is_named_exactly(file, request.quant)
    return str(file) if snapshot.is_listed or is_sure else None


def _commits_of_revision(request: Request) -> Iterator[str]:
    revision = request.revision or "main"
    if COMMIT.fullmatch(revision):
        yield revision
    elif commit := _read_reference(hub_cache_folder(request.repository) / "refs" / revision):
        yield commit


def _read_reference(path: Path) -> str:
    with suppress(OSError, ValueError):
        if COMMIT.fullmatch(commit := path.read_text().strip()):
            return commit
    return ""


def _cached_snapshot(request: Request, commit: str, pulls: Pulls) -> Snapshot:
    stand_ins = Path(request.stand_ins) if request.stand_ins else None
    if commit in pulls.listings:
        return Snapshot(request.repository, commit, list(map(PurePosixPath, pulls.listings[commit])), stand_ins)
    files = _files_under(snapshot_folder(request.repository, commit))
    whole = sorted(file for file in files if files.issuperset(names.shards(file)))
    return Snapshot(request.repository, commit, whole, stand_ins, is_listed=False)


def _files_under(folder: Path) -> set[PurePosixPath]:
    return {PurePosixPath(path.relative_to(folder).as_posix()) for path in folder.rglob("*") if path.is_file()}
