"""Which models a server offers: those that are configured, those in its folder of models, and its library.

An id stays with its model for as long as that is there. Models that are found together under one name each get a
longer id, since an earlier run may have given the short one to either.
"""

import logging
import os
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fitserve.config.options import ModelConfig
from fitserve.config.parsers import ConfigError
from fitserve.models import names, spellings
from fitserve.models.errors import ModelError
from fitserve.models.library import LibraryModel, installed_models, pulled_models
from fitserve.models.local.folder import ModelFolder
from fitserve.models.resolve import NO_PROJECTOR, check_local, on_hub
from fitserve.planning.locator import Locator
from fitserve.planning.spec import ModelSpec, Policy
from fitserve.protocol.file_stamps import stamps_of

logger = logging.getLogger("fitserve")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class _Find(NamedTuple):
    """A model that nobody configured, before it has an id."""

    key: Hashable  # the same at every reading
    name: str
    long_name: str
    model: Path | LibraryModel


class Discovery:
    def __init__(self, policy: Policy, before: "Discovery | None" = None) -> None:
        """`before` is that of the configuration which this one replaces."""
        self.policy = policy
        self._folder = ModelFolder(policy.models_dir) if policy.models_dir else None
        self._ids: dict[Hashable, str] = dict(before._ids) if before else {}  # in the order in which they were given
        self._said: set[str] = before._said if before else set()
        self._pulled: list[LibraryModel] = []

    def initial_models(self) -> list[ModelSpec]:
        """List the models to start with. Raises `ConfigError` or `ModelError` for a mistake to correct now."""
        policy = self.policy
        if len(policy.models) == 1:  # among several, one bad file must not stop the others
            check_local(policy.models[0].model, policy.models[0].draft)
        specs = self.read()
        self.check_default_model(specs)
        return specs

    def check_default_model(self, specs: Sequence[ModelSpec]) -> None:
        name = self.policy.default_model
        if not name or any(spec.answers_to(name) for spec in specs):
            return
        if self.policy.library:
            self._say_once(logging.WARNING, f"--default-model is {name}, which the library lacks; pull it")
            return
        known = ", ".join(name for spec in specs for name in (spec.id, *spec.aliases)) or "the files that you add"
        raise ConfigError(f"--default-model names no model of this server; choose one of {known}")

    def read(self) -> list[ModelSpec]:
        """List the models as they are now, the configured ones first. It blocks."""
        policy = self.policy
        models = policy.models if policy.names_models else (policy.model_config(DEFAULT_MODEL),)
        serves_installed = policy.library or policy.installed_models
        names_installed = any(not names.is_path(model.model) and not on_hub(model.model) for model in models)
        installed = installed_models() if serves_installed or names_installed else []
        pulled = self._read_pulled() if policy.library else []

        configured: list[ModelSpec] = []
        library = [*installed, *pulled] if serves_installed else []
        for model in models:
            found = _in_library(model, installed, pulled)
            spec = self._library_spec(model, found) if found else self._spec(model)
            if found in library and (model.id is None or spellings.folded(model.id) == spellings.folded(found.name)):
                library.remove(found)  # the entry configures that model, and is no second one
                spec = _also_called(spec, found)
            configured.append(replace(spec, stands_alone=self._repeats(spec, configured)))
        return [*configured, *self._discovered(library, configured)]

    def _read_pulled(self) -> list[LibraryModel]:
        try:
            self._pulled = pulled_models()
        except FileNotFoundError:  # a pull or an rm was under way, so the next reading will do
            pass
        except (ModelError, OSError) as error:  # which must not unload what is there
            self._say_once(logging.WARNING, str(error))
        return self._pulled

    def _repeats(self, spec: ModelSpec, earlier: Sequence[ModelSpec]) -> bool:
        """Whether an entry with no preset of its own lists a model again, which asks for a second copy."""
        plain = self.policy.model_defaults.preset
        return spec.preset == plain and any(other.preset == plain and other.loads_as(spec) for other in earlier)

    # Ids

    def _discovered(self, library: Sequence[LibraryModel], configured: Sequence[ModelSpec]) -> list[ModelSpec]:
        # A file that is served under its name already is not added a second time.
        served = {(spec.id, os.path.realpath(spec.model)) for spec in configured}
        finds = []
        for model in library:
            if (identity := (model.name, os.path.realpath(model.path))) not in served:
                served.add(identity)
                long_name = f"{model.source.lower().replace(' ', '-')}/{model.name}"
                finds.append(_Find((model.source, model.name), model.name, long_name, model))
        for path in self._folder.models() if self._folder else []:
            if (names.stem(path), os.path.realpath(path)) not in served:
                finds.append(_Find(path, names.stem(path), f"{path.parent.name}/{names.stem(path)}", path))

        by_key = {find.key: find for find in reversed(finds)}  # of two alike in Ollama's folders, the first counts
        finds = [find for find in finds if by_key[find.key] is find]
        self._give_ids(finds, reserved={name for spec in configured for name in (spec.id, *spec.aliases)})
        return [self._discovered_spec(by_key[key].model, id) for key, id in self._ids.items() if key in by_key]

    def _give_ids(self, finds: Sequence[_Find], reserved: set[str]) -> None:
        keys = {find.key for find in finds}

        def is_there(key: Hashable) -> bool:
            is_being_written = isinstance(key, Path) and self.policy.models_dir in key.parents and os.path.lexists(key)
            return key in keys or is_being_written

        ids = {key: id for key, id in self._ids.items() if is_there(key) and id not in reserved}
        taken = reserved | set(ids.values())
        newcomers = [find for find in finds if find.key not in ids]
        uses = Counter([*taken, *(find.name for find in newcomers)])
        for find in newcomers:
            id = find.name if uses[find.name] == 1 else find.long_name
            if id in taken:
                self._say_once(
                    logging.WARNING, f"not adding {find.name}: there is already a model called {id}; rename one"
                )
            else:
                taken.add(id)
                ids[find.key] = id
        self._ids = ids

    # Specs

    def _spec(self, model: ModelConfig) -> ModelSpec:
        spec = Locator(model, self.policy).spec
        if hub := on_hub(model.model):
            return replace(spec, files=(hub.repository.lower(), (hub.wanted or "").lower(), hub.revision))
        return replace(spec, files=(Path(os.path.normpath(names.expand(model.model))),))

    def _library_spec(self, model: ModelConfig, found: LibraryModel) -> ModelSpec:
        local = replace(model, model=found.local_name, id=model.id or names.model_id(model.model))
        spec = Locator(local, self.policy, hub_use="if needed" if model.draft else "never").spec
        if left_out := ", ".join(found.modelfile.left_out):
            self._say_once(logging.INFO, f"{found.name}: not applying {left_out} from its Modelfile")
        return replace(
            spec,
            model=model.model,
            files=found.files,
            found_at=found.path,
            watched=found.watched,
            modelfile=found.modelfile.preset,
        )

    def _discovered_spec(self, found: Path | LibraryModel, id: str) -> ModelSpec:
        model = replace(self.policy.model_defaults, load="demand", id=id, aliases=(), revision=None)
        if isinstance(found, Path):
            spec = self._spec(replace(model, model=str(found)))
            return replace(spec, discovered=True, found_at=found, watched=stamps_of([str(found)]))
        spec = self._library_spec(replace(model, model=found.name), found)
        spec = replace(spec, discovered=True, may_be_removed=True, problem=found.problem)
        return _also_called(spec, found)

    def _say_once(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.log(level, "%s", message)


def _in_library(
    model: ModelConfig, installed: Sequence[LibraryModel], pulled: Sequence[LibraryModel]
) -> LibraryModel | None:
    """The library's model that a configured one names, if that is all the files that it needs of the hub."""
    if names.is_path(model.model) or model.revision:
        return None
    candidates = installed
    if on_hub(model.model):
        names_a_remote_file = model.projector not in (None, NO_PROJECTOR) and not os.path.lexists(model.projector or "")
        candidates = [] if names_a_remote_file else [found for found in pulled if not found.problem]
    return next((found for found in candidates if found.is_called(model.model)), None)


def _also_called(spec: ModelSpec, found: LibraryModel) -> ModelSpec:
    """Let the spec answer to all the names of a model of the library."""
    every_spelling = found.spellings | {spellings.folded(found.name)}
    if spec.discovered and spec.id != found.name:  # another model has or had that name
        every_spelling -= {spellings.folded(found.name)}
    return replace(spec, spellings=every_spelling, short_names=frozenset(spellings.shorter(found.name)))
