"""How the importer gets a repository's files, and how it says no."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")

Files = Callable[[str], Path | None]  # fetches a file by name; None if the repository has none


class Unsupported(Exception):
    """Why a checkpoint cannot be imported."""


def require(files: Files, name: str) -> Path:
    if not (path := files(name)):
        raise Unsupported(f"it has no {name}")
    return path


def read_json(files: Files, name: str, shape: type[T], *, optional: bool = False) -> T:
    path = files(name) if optional else require(files, name)
    try:
        text = path.read_text(encoding="utf-8") if path else "{}"
        return msgspec.convert(json.loads(text), shape)  # json also takes the Infinity that Python tools write
    except (ValueError, msgspec.ValidationError) as error:
        raise Unsupported(f"its {name} is not as expected ({error})") from error
