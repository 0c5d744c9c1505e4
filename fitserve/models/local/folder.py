"""A folder of models that people add to and take from while it is served."""

import logging
import time
from pathlib import Path

from fitserve.models import names
from fitserve.models.errors import ModelError
from fitserve.models.local import stores
from fitserve.models.local.model import is_companion, read_shards

logger = logging.getLogger(__name__)

QUIET_SECONDS = 0.5

Version = tuple[tuple[int, float], ...]  # of each part: its size, and when it last changed


class ModelFolder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offered: dict[Path, Version] = {}
        self._warned_about: set[Path] = set()

    def models(self) -> list[Path]:
        """The models that are whole. This blocks, and waits a moment for a file that has only just been written."""
        versions = {path: _version(path) for path in stores.in_folder(self._path) if not is_companion(path)}
        unchanged = {path for path, version in versions.items() if version == self._offered.get(path)}
        complete = [path for path in versions if path not in unchanged and self._has_all_its_bytes(path)]

        # Some programs give a file its full length first, and fill it afterwards.
        last_change = max((changed for path in complete for _, changed in versions[path]), default=0)
        time.sleep(max(0, QUIET_SECONDS - abs(time.time() - last_change)))
        settled = {path for path in complete if _version(path) == versions[path]}

        self._offered = {path: version for path, version in versions.items() if path in unchanged or path in settled}
        self._warned_about &= versions.keys() - self._offered.keys()
        return list(self._offered)

    def _has_all_its_bytes(self, path: Path) -> bool:
        try:
            read_shards(names.shards(path))
        except ModelError as error:
            if path not in self._warned_about:
                self._warned_about.add(path)
                logger.warning("not offering a model that is still being copied, or is broken: %s", error)
            return False
        return True


def _version(path: Path) -> Version:
    try:
        return tuple((status.st_size, status.st_mtime) for status in map(Path.stat, names.shards(path)))
    except (OSError, ModelError):
        return ()
