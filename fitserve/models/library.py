"""The library: the models that `fitserve list` shows, as a server needs to know them.

A server reads it for every listing. So it reads only the first bytes of each file, and leaves the rest to the load.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from fitserve.models import names, spellings
from fitserve.models.cache import choice_file, imported_file, pulls_file, snapshot_folder
from fitserve.models.errors import ModelError
from fitserve.models.hub.choice import choose_model, is_named_exactly, remembered_choice
from fitserve.models.local import stores
from fitserve.models.local.modelfile import Modelfile
from fitserve.protocol.file_stamps import Stamps, stamps_of

if TYPE_CHECKING:
    from fitserve.models.hub.downloaded import Downloaded
    from fitserve.models.hub.pulls import Pulls


@dataclass(frozen=True, kw_only=True)
class LibraryModel:
    name: str
    source: str
    path: Path
    local_name: str  # by which `resolve` finds it without the hub
    files: tuple[Path, ...]  # the same for models that load the same, as copies in Ollama's store do
    watched: Stamps  # one of these changes when the model is removed or updated, or gets a namesake
    spellings: frozenset[str] = frozenset()  # the other names by which `pull` means just this model
    modelfile: Modelfile = field(default_factory=Modelfile)
    problem: str | None = None

    def is_called(self, name: str) -> bool:
        return any(reading in (spellings.folded(self.name), *self.spellings) for reading in spellings.readings(name))


def installed_models() -> list[LibraryModel]:
    """Those of Ollama and LM Studio."""
    models = []
    for found in stores.listed():
        if not names.is_utf8(PurePosixPath(found.name)):  # no client could ask for it, and no listing hold it
            continue
        watched = [found.manifest, found.manifest.parent] if found.manifest else [found.path, found.path.parent]
        model = LibraryModel(
            name=found.name,
            source=found.source,
            path=found.path,
            local_name=found.name,
            files=tuple(path for path in (found.path, found.projector, found.template) if path),
            watched=stamps_of(map(str, watched)),
            modelfile=found.modelfile,
            problem=found.problem or stores.problem_at_a_glance(found.path, found.source),
        )
        models.append(model)
    return models


def pulled_models() -> list[LibraryModel]:
    """Those in the hub's cache, and imports. Raises `ModelError` if the cache cannot be read."""
    # These are slow to import, and only a server with --library needs them.
    from fitserve.models.hub.downloaded import downloaded
    from fitserve.models.hub.pulls import read_pulls

    records = stamps_of([str(pulls_file("").parent), str(choice_file("").absolute())])  # every pull touches these
    return [_pulled_model(model, read_pulls(model.repository), records) for model in downloaded()]


def _pulled_model(model: "Downloaded", pulls: "Pulls", records: Stamps) -> LibraryModel:
    path, listing = _copy_in_use(model, pulls)
    repository = model.repository
    return LibraryModel(
        name=model.name,
        source=model.source,
        path=path,
        local_name=str(path),
        files=(path,),
        watched={**records, **stamps_of([str(path)])},
        spellings=frozenset(spellings.folded(f"{repository}:{tag}") for tag in _tags(model, listing)),
        problem=model.problem or stores.problem_at_a_glance(path, model.source),
    )


def _copy_in_use(model: "Downloaded", pulls: "Pulls") -> tuple[Path, Sequence[str] | None]:
    """The copy that `serve` would take by its name, and all the files of that commit if they are on record."""
    is_import = model.name == model.repository
    for pull in pulls.taken:
        if pull.revision == "main" and pull.file == ("" if is_import else str(model.file)):
            in_snapshot = snapshot_folder(model.repository, pull.commit) / pull.file
            path = imported_file(model.repository, pull.commit) if is_import else in_snapshot
            if os.path.exists(path):  # noqa: PTH110 (Path raises for a closed folder)
                return path, pulls.listings.get(pull.commit)
    return model.path, None


def _tags(model: "Downloaded", listing: Sequence[str] | None) -> list[str]:
    """What may follow `org/repo:` to mean this model. `latest` stands for the bare name."""
    if model.name == model.repository:
        return [names.AUTO, "Q8_0"]
    if not model.file:
        return []
    tags = [str(model.file), model.file.name, names.stem(model.file)]
    is_usual, is_alone = is_named_exactly(model.file, None), False
    if listing:
        usual, count = _usual_file(model.repository, tuple(listing))
        is_usual, is_alone = usual == model.file, count == 1
    if is_usual:
        tags.append("latest")
    if is_alone or remembered_choice(model.repository) == model.file:
        tags.append(names.AUTO)
    return tags


@lru_cache(maxsize=1024)
def _usual_file(repository: str, listing: tuple[str, ...]) -> tuple[PurePosixPath | None, int]:
    """The file that the bare name means, and how many models the repository has."""
    models = names.models_among(map(PurePosixPath, listing))
    with suppress(ModelError):
        return choose_model(repository, models, None), len(models)
    return None, len(models)
