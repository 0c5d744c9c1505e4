"""The models that a server finds by itself: those in its folder of models, and Ollama's and LM Studio's.

An id stays with its file for as long as that is there. Files that are found together under one name each get a longer
id, since an earlier run may have given the short one to either.
"""

import dataclasses
import logging
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from fitserve.cli.locator import Locator
from fitserve.config import Config, ModelConfig
from fitserve.models import names
from fitserve.models.local import stores
from fitserve.models.local.folder import ModelFolder
from fitserve.models.names import model_id
from fitserve.planning.spec import ModelSpec, Policy

logger = logging.getLogger("fitserve")


class Discovery:
    def __init__(self, config: Config, policy: Policy) -> None:
        self._config, self._policy = config, policy
        self._folder = ModelFolder(config.models_dir) if config.models_dir else None
        self._reserved = {name for model in config.models for name in (_id_of(model), *model.aliases)}
        # What is served under its own name already is not added a second time.
        self._served = {(_id_of(model), os.path.realpath(model.model)) for model in config.models}
        self._in_folder: dict[Path, ModelSpec] = {}
        self._left_out: set[Path] = set()
        self.installed = self._installed() if config.installed_models else []

    def read_folder(self) -> list[ModelSpec]:
        """It blocks."""
        paths = self._unserved(self._folder.models()) if self._folder else []
        self._in_folder = {path: spec for path, spec in self._in_folder.items() if os.path.lexists(path)}
        taken = self._reserved | {spec.id for spec in self._in_folder.values()}
        new = [path for path in paths if path not in self._in_folder]
        uses = Counter([*taken, *map(names.stem, new)])
        for path in new:
            name = names.stem(path)
            id = name if uses[name] == 1 else f"{path.parent.name}/{name}"
            if id not in taken:
                taken.add(id)
                self._in_folder[path] = self._spec(str(path), id, found_at=path)
            elif path not in self._left_out:
                self._left_out.add(path)
                logger.warning("not adding %s: there is already a model called %s; rename one", path, id)
        return [self._in_folder[path] for path in paths if path in self._in_folder]

    def _installed(self) -> list[ModelSpec]:
        named = {model.model for model in self._config.models}
        usable = [found for found in stores.installed() if not found.problem and found.name not in named]
        usable = [found for found in usable if (found.name, os.path.realpath(found.path)) not in self._served]
        self._served |= {(found.name, os.path.realpath(found.path)) for found in usable}
        in_folder = self._unserved(stores.in_folder(self._config.models_dir)) if self._config.models_dir else []
        rivals = self._reserved | set(map(names.stem, in_folder))
        specs: dict[str, ModelSpec] = {}
        for found in usable:
            source = found.source.lower().replace(" ", "-")
            id = f"{source}/{found.name}" if found.name in rivals else found.name
            specs.setdefault(id, self._spec(found.name, id, found_at=None))
            self._reserved |= {found.name, id}
        return list(specs.values())

    def _unserved(self, paths: Sequence[Path]) -> list[Path]:
        return [path for path in paths if (names.stem(path), os.path.realpath(path)) not in self._served]

    def _spec(self, name: str, id: str, found_at: Path | None) -> ModelSpec:
        model = replace(self._config.model_config(name), load="demand", id=id, aliases=())
        return dataclasses.replace(Locator(model, self._policy).spec, discovered=True, found_at=found_at)


def _id_of(model: ModelConfig) -> str:
    return model.id or model_id(model.model)
