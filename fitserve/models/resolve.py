"""From the name that a user gives to a checked model on disk."""

import difflib
import os
import re
from dataclasses import replace
from pathlib import Path

from fitserve.models import filenames, stores
from fitserve.models.errors import ModelError
from fitserve.models.local import LocalModel, entries, first_fitting, open_model, projectors_beside

__all__ = ["NO_PROJECTOR", "LocalModel", "check_local", "model_id", "resolve"]

NO_PROJECTOR = "none"

_REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?", re.ASCII)


def model_id(name: str) -> str:
    if path := _as_path(name):
        return filenames.stem(path)
    if hub := _as_repository(name):
        return hub[1].partition("/")[2]
    return name


def is_on_hub(name: str) -> bool:
    return not _as_path(name) and _as_repository(name) is not None


def check_local(name: str) -> None:
    """Raise now for whatever can be found wrong without the network."""
    if not is_on_hub(name):
        resolve(name, projector=NO_PROJECTOR)


def resolve(
    name: str, *, revision: str | None = None, projector: str | None = None, with_head: bool = False
) -> LocalModel:
    """Blocks while it downloads or imports. `projector` is a path, a file of the repository, or "none"."""
    path = _as_path(name)
    hub = None if path else _as_repository(name)
    if revision and not hub:
        raise ModelError(f"{name} is not a hub repository, so it has no revisions; leave the revision out")
    named = _expand(projector) if projector and projector != NO_PROJECTOR else None

    if hub:
        from fitserve.models.fetch import Request, fetch  # a local model should not pay for these imports

        in_repository = projector if named and not _exists(named) else None
        fetched = fetch(Request(hub[1], hub[2], revision, in_repository, not projector, with_head))
        path, offered = Path(fetched.model), [Path(fetched.projector)] if fetched.projector else []
        head = Path(fetched.head) if fetched.head else None
        named = offered[0] if in_repository else named
    elif path:
        path, offered = _model_at(path), None
    else:
        found = _in_stores(name)
        path, offered = found.path, [found.projector] if found.projector else None

    if not hub:
        head = filenames.head_for(path, entries(path.parent)) if with_head else None
    model = replace(open_model(path, named), head=head)
    if projector:
        return model
    return replace(model, projector=first_fitting(model.path, projectors_beside(path) if offered is None else offered))


def _as_path(name: str) -> Path | None:
    path = _expand(name)
    looks_like_one = name.startswith((".", "~", "/", "\\")) or (name.lower().endswith(".gguf") and ":" not in name[2:])
    # A folder that happens to be called org/repo, such as a clone, counts only if it holds a GGUF file.
    if _REPOSITORY.fullmatch(name) and not looks_like_one and entries(path):
        return path if stores.in_folder(path) else None
    return path if name and (looks_like_one or _exists(path)) else None


def _as_repository(name: str) -> re.Match[str] | None:
    match = _REPOSITORY.fullmatch(name)
    return match if match and not stores.in_ollama(name) else None


def _model_at(path: Path) -> Path:
    if not os.path.isdir(path):  # noqa: PTH112 (Path raises for a closed folder)
        if not _exists(path) and filenames.shards(path) == [path]:
            close = _suggestion(path.name, [other.name for other in entries(path.parent) if filenames.is_gguf(other)])
            raise ModelError(f"{path} does not exist or cannot be reached; {close or 'check the path'}")
        return path
    models = stores.in_folder(path)
    if not models:
        raise ModelError(f"{path} is a folder with no GGUF model; name a .gguf file, or a hub repository as org/repo")
    if len(models) > 1:
        raise ModelError(f"{path} holds {len(models)} models; name one of them, such as {models[0]}")
    return models[0]


def _in_stores(name: str) -> stores.Found:
    found = stores.find(name)
    if not found:
        advice = _suggestion(name, stores.names()) or "name a .gguf file, or a hub repository as org/repo[:QUANT]"
        raise ModelError(f"{name!r} is not a file, a hub repository, or a model of Ollama or LM Studio; {advice}")
    if found.problem:
        raise ModelError(f"cannot serve {found.source}'s {found.name}: {found.problem}")
    return found


def _suggestion(name: str, known: list[str]) -> str | None:
    close = difflib.get_close_matches(name, known, n=1)
    return f"did you mean {close[0]}?" if close else None


def _expand(name: str) -> Path:
    """Symbolic links stay: in the hub's cache they carry the names that shards and projectors are found by."""
    return Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 (Path raises for an unknown user)


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path raises for a closed folder or an overlong name)
