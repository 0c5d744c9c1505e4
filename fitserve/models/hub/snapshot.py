"""One commit of a repository, whose files are had by download or as stand-ins."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from fitserve.models.cache import HEADER_SUFFIX, downloads_of, headers_of
from fitserve.models.download import download, missing_bytes
from fitserve.models.errors import ModelError
from fitserve.models.hub.remote_header import write_stand_in

WEIGHTS = (".gguf", ".safetensors")
AT_ONCE = 8


@dataclass
class Snapshot:
    repository: str
    commit: str
    files: list[PurePosixPath]
    stand_ins: Path | None = None
    is_listed: bool = True  # otherwise `files` are only those in the cache

    def file(self, name: PurePosixPath | str) -> Path:
        return self.together([PurePosixPath(name)])

    def optional(self, name: str) -> Path | None:
        return self.file(name) if PurePosixPath(name) in self.files else None

    def together(self, names: list[PurePosixPath]) -> Path:
        """The first, with the others in the same folder."""
        if missing := [name for name in names if name not in self.files]:
            raise ModelError(f"{self.repository} has no file {missing[0]}; check the name, or use another repository")
        if not self.stand_ins or names[0].suffix.lower() not in WEIGHTS or all(map(self.is_downloaded, names)):
            paths = [download(self.repository, self.commit, str(name)) for name in names]
        else:
            with ThreadPoolExecutor(AT_ONCE) as pool:
                paths = list(pool.map(self._stand_in, names))
        return paths[0]

    def is_downloaded(self, name: PurePosixPath) -> bool:
        return (downloads_of(self.repository) / "snapshots" / self.commit / name).exists()

    def needs_no_hub(self, name: PurePosixPath) -> bool:
        header = headers_of(self.repository) / self.commit / f"{name}{HEADER_SUFFIX}"
        return self.is_downloaded(name) or (self.stand_ins is not None and header.exists())

    def sizes(self, names: list[PurePosixPath]) -> tuple[int, int]:
        """In all, and what has yet to be fetched."""
        found = [missing_bytes(self.repository, self.commit, str(name)) for name in names]
        return sum(size for size, _ in found), sum(due for _, due in found)

    def _stand_in(self, name: PurePosixPath) -> Path:
        assert self.stand_ins
        path = self.stand_ins / self.repository / self.commit / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            return path
        if self.is_downloaded(name):
            path.symlink_to(download(self.repository, self.commit, str(name)))
        else:
            write_stand_in(self.repository, self.commit, str(name), path)
        return path
