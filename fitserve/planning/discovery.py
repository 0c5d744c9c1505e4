"""Which models a server offers: those that are configured, those in its folder of models, and Ollama's and LM Studio's.

An id stays with its file for as long as that is there. Files that are found together under one name each get a longer
id, since an earlier run may have given the short one to either.
"""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fitserve.config.parsers import ConfigError
from fitserve.models import names
from fitserve.models.local import stores
from fitserve.models.local.folder import ModelFolder
from fitserve.models.resolve import check_local
from fitserve.planning.locator import Locator
from fitserve.planning.spec import ModelSpec, Policy

logger = logging.getLogger("fitserve")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Discovery:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._folder = ModelFolder(policy.models_dir) if policy.models_dir else None
        self._configured = [Locator(model, policy).spec for model in policy.models]
        self._reserved_names = {name for spec in self._configured for name in (spec.id, *spec.aliases)}
        # What is served under its own name already is not added a second time.
        self._served = {(spec.id, os.path.realpath(spec.model)) for spec in self._configured}
        self._in_folder: dict[Path, ModelSpec] = {}
        self._left_out: set[Path] = set()
        self._installed = self._find_installed() if policy.installed_models else []

    def initial_models(self) -> list[ModelSpec]:
        """List the models to start with. Raises `ConfigError` or `ModelError` for a mistake to correct now."""
        policy = self._policy
        configured = self._configured
        found = [*self.read_folder(), *self._installed]
        if not configured and not found:
            if policy.models_dir or policy.installed_models:
                raise ConfigError("found no model to serve; check --models-dir, or see `fitserve list`")
            configured = [Locator(policy.model_config(DEFAULT_MODEL), policy).spec]

        if len(configured) == 1:  # among several, one bad file must not stop the others
            check_local(configured[0].model, configured[0].draft)

        specs = [*configured, *found]
        known = [name for spec in specs for name in (spec.id, *spec.aliases)]
        for name, uses in Counter(known).items():
            if uses > 1:
                raise ConfigError(f"two models are called {name!r}; give one another `id` in the configuration file")
        if policy.default_model and policy.default_model not in known:
            raise ConfigError(f"--default-model names no model of this server; choose one of {', '.join(known)}")
        return specs

    def read_folder(self) -> list[ModelSpec]:
        """List the models that are in the folder of models now. It blocks."""
        paths = self._not_yet_served(self._folder.models()) if self._folder else []
        self._in_folder = {path: spec for path, spec in self._in_folder.items() if os.path.lexists(path)}
        taken_names = self._reserved_names | {spec.id for spec in self._in_folder.values()}
        new_paths = [path for path in paths if path not in self._in_folder]
        uses = Counter([*taken_names, *map(names.stem, new_paths)])
        for path in new_paths:
            stem = names.stem(path)
            id = stem if uses[stem] == 1 else f"{path.parent.name}/{stem}"
            if id not in taken_names:
                taken_names.add(id)
                self._in_folder[path] = self._spec(str(path), id, found_at=path)
            elif path not in self._left_out:
                self._left_out.add(path)
                logger.warning("not adding %s: there is already a model called %s; rename one", path, id)
        return [self._in_folder[path] for path in paths if path in self._in_folder]

    def _find_installed(self) -> list[ModelSpec]:
        """List Ollama's and LM Studio's models, and reserve their names."""
        configured = {spec.model for spec in self._configured}
        usable = []
        for found in stores.installed():
            is_served = found.name in configured or (found.name, os.path.realpath(found.path)) in self._served
            if not found.problem and not is_served:
                usable.append(found)
        self._served |= {(found.name, os.path.realpath(found.path)) for found in usable}

        folder = self._policy.models_dir
        in_folder = self._not_yet_served(stores.in_folder(folder)) if folder else []
        taken_names = self._reserved_names | set(map(names.stem, in_folder))
        specs: dict[str, ModelSpec] = {}
        for found in usable:
            source = found.source.lower().replace(" ", "-")
            id = f"{source}/{found.name}" if found.name in taken_names else found.name
            specs.setdefault(id, self._spec(found.name, id, found_at=None))
            self._reserved_names |= {found.name, id}
        return list(specs.values())

    def _not_yet_served(self, paths: Sequence[Path]) -> list[Path]:
        return [path for path in paths if (names.stem(path), os.path.realpath(path)) not in self._served]

    def _spec(self, name: str, id: str, found_at: Path | None) -> ModelSpec:
        model = replace(self._policy.model_config(name), load="demand", id=id, aliases=())
        return replace(Locator(model, self._policy).spec, discovered=True, found_at=found_at)
