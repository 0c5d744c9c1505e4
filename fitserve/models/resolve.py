"""From the name that a user gives to a checked model on disk."""

import difflib
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from fitserve.models import names
from fitserve.models.errors import ModelError
from fitserve.models.gguf import read_header
from fitserve.models.hub.fetch import Fetched, HubUse, Request, fetch, fetch_offers
from fitserve.models.local import stores
from fitserve.models.local.model import (
    LocalModel,
    first_matching_projector,
    head_beside,
    is_companion,
    is_whole_model,
    list_folder,
    open_model,
    projectors_beside,
)
from fitserve.models.names import HubName, hub_name, is_address

NO_PROJECTOR = "none"


class Quantization(NamedTuple):
    name: str  # after the colon
    file: str
    usual: bool  # what the repository's name alone means
    model: LocalModel | str  # or why it cannot be had


def on_hub(name: str) -> HubName | None:
    """The hub repository that a name means. A path and a model of Ollama's come first."""
    return None if _as_path(name) or names.in_ollama(name) else hub_name(name)


def check_local(name: str, draft: str | None = None) -> None:
    """Raise now for whatever can be found wrong without the network."""
    if not on_hub(name):
        resolve(name, projector=NO_PROJECTOR)
    if draft and not on_hub(draft):
        resolve_draft(draft, stand_ins=None, hub_use="never")


def resolve(
    name: str,
    *,
    revision: str | None = None,
    projector: str | None = None,
    with_head: bool = False,
    stand_ins: Path | None = None,
    most_bytes: int | None = None,
    hub_use: HubUse = "if needed",
) -> LocalModel:
    """Find a model and check it. This blocks while it downloads or imports.

    `projector` is a path, a file of the repository, or "none". With the folder `stand_ins`, files that are not
    downloaded are made there from their headers, for dry runs alone.
    """
    if hub := on_hub(name):
        request = _request(
            hub, revision=revision, projector=projector, with_head=with_head, stand_ins=stand_ins, hub_use=hub_use
        )
        return _open_fetched(fetch(msgspec.structs.replace(request, most_bytes=most_bytes)), projector)

    path = _as_path(name)
    if not path and is_address(name) and not names.in_ollama(name):
        raise ModelError(f"{name} is no model on the hub; use org/repo, or download the file and give its path")
    if revision:
        raise ModelError(f"{name} is not a hub repository, so it has no revisions; leave the revision out")

    stored = None
    if path:
        path = _model_at(path)
    else:
        stored = _in_stores(name)
        path = stored.path
    model = _open(
        path, projector, lambda: [stored.projector] if stored and stored.projector else projectors_beside(path)
    )
    head = head_beside(path) if with_head else None
    return replace(model, head=head, ollama_template=stored.read_template() if stored else None)


def resolve_draft(name: str, *, stand_ins: Path | None, hub_use: HubUse) -> LocalModel | Path:
    """Find a draft model, or the path of an MTP head, EAGLE3 or block draft."""
    if hub := on_hub(name):
        request = _request(hub, projector=NO_PROJECTOR, stand_ins=stand_ins, hub_use=hub_use)
        path = Path(fetch(msgspec.structs.replace(request, is_draft=True)).model)
    elif local := _as_path(name):
        path = _model_at(local)
    else:
        return resolve(name, projector=NO_PROJECTOR)
    path = names.shards(path)[0]
    return path if read_header(path).role in ("head", "block draft") else open_model(path)


def quantizations_of(
    hub: HubName, *, revision: str | None, projector: str | None, with_head: bool, stand_ins: Path
) -> list[Quantization]:
    """All the quantizations in a repository, as stand-ins. The list is empty if it has only one."""

    def model_or_problem(fetched: Fetched | str) -> LocalModel | str:
        try:
            return fetched if isinstance(fetched, str) else _open_fetched(fetched, projector)
        except ModelError as error:
            return str(error)

    request = _request(
        hub, revision=revision, projector=projector, with_head=with_head, stand_ins=stand_ins, hub_use="update"
    )
    offers = fetch_offers(request)
    return [Quantization(offer.name, offer.file, offer.usual, model_or_problem(offer.fetched)) for offer in offers]


def _request(
    hub: HubName,
    *,
    revision: str | None = None,
    projector: str | None,
    with_head: bool = False,
    stand_ins: Path | None,
    hub_use: HubUse,
) -> Request:
    if revision and hub.revision and revision != hub.revision:
        raise ModelError(f"the address names the revision {hub.revision}, and --revision {revision}; keep one")
    is_in_repository = projector and projector != NO_PROJECTOR and not _exists(names.expand(projector))
    return Request(
        repository=hub.repository,
        quant=hub.wanted,
        revision=revision or hub.revision,
        projector=projector if is_in_repository else None,
        find_projector=not projector,
        find_head=with_head,
        stand_ins=str(stand_ins) if stand_ins else None,
        hub_use=hub_use,
    )


def _open_fetched(fetched: Fetched, projector: str | None) -> LocalModel:
    if projector and fetched.projector:
        projector = fetched.projector  # the user named a file of the repository, and this is where it now is
    model = _open(Path(fetched.model), projector, lambda: [Path(fetched.projector)] if fetched.projector else [])
    if fetched.head and not is_whole_model(Path(fetched.head)):
        return replace(model, head=Path(fetched.head))
    return model


def _open(path: Path, projector: str | None, find_projectors: Callable[[], list[Path]]) -> LocalModel:
    """Open a model with the projector that the user named, or else with the first found that fits."""
    if projector == NO_PROJECTOR:
        return open_model(path)
    if projector:
        return open_model(path, names.expand(projector))
    model = open_model(path)
    return replace(model, projector=first_matching_projector(model.path, find_projectors()))


def _as_path(name: str) -> Path | None:
    if not names.is_path(name):
        return None
    path = names.expand(name)
    # A folder that happens to be called org/repo, such as a clone, counts only if it holds a GGUF file.
    if hub_name(name) and not names.looks_like_path(name) and list_folder(path) and not stores.in_folder(path):
        return None
    return path


def _model_at(path: Path) -> Path:
    """The file itself, or the one model in a folder."""
    if not os.path.isdir(path):  # noqa: PTH112 (Path raises for a closed folder)
        if not _exists(path) and names.shards(path) == [path]:
            close = _suggestion(path.name, [other.name for other in list_folder(path.parent) if names.is_gguf(other)])
            raise ModelError(f"{path} does not exist or cannot be reached; {close or 'check the path'}")
        return path
    models = [model for model in stores.in_folder(path) if not is_companion(model)]
    if not models:
        raise ModelError(f"{path} is a folder with no GGUF model; name a .gguf file, or a hub repository as org/repo")
    if len(models) > 1:
        raise ModelError(f"{path} holds {len(models)} models; name one of them, such as {models[0]}")
    return models[0]


def _in_stores(name: str) -> stores.Found:
    found = stores.find(name)
    if not found:
        close = _suggestion(name, stores.installed_names())
        advice = close or "name a .gguf file, or a hub repository as org/repo[:QUANT]"
        raise ModelError(f"{name!r} is not a file, a hub repository, or a model of Ollama or LM Studio; {advice}")
    if found.problem:
        raise ModelError(f"cannot serve {found.source}'s {found.name}: {found.problem}")
    return found


def _suggestion(name: str, known: list[str]) -> str | None:
    close = difflib.get_close_matches(name, known, n=1)
    return f"did you mean {close[0]}?" if close else None


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path raises for a closed folder or an overlong name)
