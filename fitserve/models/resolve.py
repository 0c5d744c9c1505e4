"""From the name that a user gives to a checked model on disk."""

import difflib
import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from fitserve.models import names
from fitserve.models.errors import ModelError
from fitserve.models.header import read_header
from fitserve.models.hub.fetch import Fetched, HubUse, Request, fetch, fetch_offers
from fitserve.models.local import stores
from fitserve.models.local.model import (
    LocalModel,
    entries,
    first_fitting,
    head_beside,
    is_companion,
    is_whole_model,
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
    """Blocks while it downloads or imports. `projector` is a path, a file of the repository, or "none".

    With the folder `stand_ins`, files that are not downloaded are made there from their headers, for dry runs alone.
    """
    if hub := on_hub(name):
        request = _request(hub, revision, projector, with_head, stand_ins, hub_use)
        return _opened(fetch(msgspec.structs.replace(request, most_bytes=most_bytes)), projector)
    if is_address(name) and not _as_path(name) and not names.in_ollama(name):
        raise ModelError(f"{name} is no model on the hub; use org/repo, or download the file and give its path")
    if revision:
        raise ModelError(f"{name} is not a hub repository, so it has no revisions; leave the revision out")
    if path := _as_path(name):
        path = _model_at(path)
        return _checked(path, head_beside(path) if with_head else None, projector, None)
    found = _in_stores(name)
    head = head_beside(found.path) if with_head else None
    model = _checked(found.path, head, projector, [found.projector] if found.projector else None)
    return replace(model, ollama_template=found.read_template())


def resolve_draft(name: str, *, stand_ins: Path | None, hub_use: HubUse) -> LocalModel | Path:
    """A smaller model, or the path of a multi-token prediction head."""
    if hub := on_hub(name):
        path = Path(fetch(_request(hub, None, NO_PROJECTOR, False, stand_ins, hub_use)).model)
    elif local := _as_path(name):
        path = _model_at(local)
    else:
        return resolve(name, projector=NO_PROJECTOR)
    path = names.shards(path)[0]
    return path if read_header(path).role == "head" else open_model(path)


def quantizations_of(
    hub: HubName, *, revision: str | None, projector: str | None, with_head: bool, stand_ins: Path
) -> list[Quantization]:
    """None if there is only one."""

    def opened(fetched: Fetched | str) -> LocalModel | str:
        try:
            return fetched if isinstance(fetched, str) else _opened(fetched, projector)
        except ModelError as error:
            return str(error)

    offers = fetch_offers(_request(hub, revision, projector, with_head, stand_ins, "update"))
    return [Quantization(each.name, each.file, each.usual, opened(each.fetched)) for each in offers]


def _request(
    hub: HubName, revision: str | None, projector: str | None, head: bool, stand_ins: Path | None, hub_use: HubUse
) -> Request:
    if revision and hub.revision and revision != hub.revision:
        raise ModelError(f"the address names the revision {hub.revision}, and --revision {revision}; keep one")
    theirs = projector if projector and projector != NO_PROJECTOR and not _exists(names.expand(projector)) else None
    folder = str(stand_ins) if stand_ins else None
    return Request(hub.repository, hub.wanted, revision or hub.revision, theirs, not projector, head, folder, hub_use)


def _opened(fetched: Fetched, projector: str | None) -> LocalModel:
    offered = [Path(fetched.projector)] if fetched.projector else []
    head = Path(fetched.head) if fetched.head and not is_whole_model(Path(fetched.head)) else None
    return _checked(Path(fetched.model), head, projector and (fetched.projector or projector), offered)


def _checked(path: Path, head: Path | None, projector: str | None, offered: list[Path] | None) -> LocalModel:
    named = names.expand(projector) if projector and projector != NO_PROJECTOR else None
    model = replace(open_model(path, named), head=head)
    if projector:
        return model
    return replace(model, projector=first_fitting(model.path, projectors_beside(path) if offered is None else offered))


def _as_path(name: str) -> Path | None:
    if not names.is_path(name):
        return None
    path = names.expand(name)
    # A folder that happens to be called org/repo, such as a clone, counts only if it holds a GGUF file.
    if hub_name(name) and not names.looks_like_path(name) and entries(path) and not stores.in_folder(path):
        return None
    return path


def _model_at(path: Path) -> Path:
    if not os.path.isdir(path):  # noqa: PTH112 (Path raises for a closed folder)
        if not _exists(path) and names.shards(path) == [path]:
            close = _suggestion(path.name, [other.name for other in entries(path.parent) if names.is_gguf(other)])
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
        advice = (
            _suggestion(name, stores.installed_names()) or "name a .gguf file, or a hub repository as org/repo[:QUANT]"
        )
        raise ModelError(f"{name!r} is not a file, a hub repository, or a model of Ollama or LM Studio; {advice}")
    if found.problem:
        raise ModelError(f"cannot serve {found.source}'s {found.name}: {found.problem}")
    return found


def _suggestion(name: str, known: list[str]) -> str | None:
    close = difflib.get_close_matches(name, known, n=1)
    return f"did you mean {close[0]}?" if close else None


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path raises for a closed folder or an overlong name)
