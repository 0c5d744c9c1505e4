"""What GGUF file names say by convention: shards, quantization, and whether a file is a model at all."""

import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import TypeVar

P = TypeVar("P", bound=PurePath)

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-|I1-)?"  # Unsloth's dynamic quantizations, and mradermacher's with an importance matrix
    r"(?:[IT]?Q\d(?:_(?:K|\d|X{0,2}[SML]|NL))*|B?FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)(?![A-Z0-9])"
)
_COPY_NUMBER = re.compile(r" ?\(\d+\)$")  # which a browser adds to a second download
_PROJECTOR = re.compile(r"mmproj|(?<![a-z])projectors?(?![a-z])", re.IGNORECASE)
_IMATRIX = re.compile(r"(?:^|\.)imatrix(?:_[a-z]+)?$", re.IGNORECASE)
_DRAFT_KIND = re.compile(r"mtp|eagle3|dflash\d?|dspark")
_FILLER = {"mmproj", "projector", "mtp", "model", "ggml", "gguf"}


def stem(path: PurePath) -> str:
    name = _SHARD.sub("", path.name)
    return name[:-5] if is_gguf(path) else name


def shards(path: P) -> list[P]:
    """All the files of the model that `path` is a part of."""
    match = _SHARD.search(path.name)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        return [path]
    return [path.with_name(_SHARD.sub(f"-{n:05}-of-{match[2]}", path.name)) for n in range(1, int(match[2]) + 1)]


def quant(path: PurePath) -> str | None:
    """As in Q4_K_M. Large models carry it on their folder instead."""
    found: list[str] = _QUANT.findall(stem(path).upper()) or _QUANT.findall(path.parent.name.upper())
    return found[-1].replace("FP16", "F16").replace("FP32", "F32") if found else None


def family(path: PurePath) -> tuple[str, ...]:
    """The words of the name that all quantizations of a model, and its companions, have in common."""
    return tuple(word for word in _words(_QUANT.sub("", stem(path).upper())) if word not in _FILLER)


def is_utf8(path: PurePath) -> bool:
    return not re.search(r"[\ud800-\udfff]", str(path))  # how Python keeps the bytes that are not


def is_gguf(path: PurePath) -> bool:
    return path.suffix.lower() == ".gguf" and not path.name.startswith(".")


def is_projector(path: PurePath) -> bool:
    return bool(_PROJECTOR.search(stem(path)) or _PROJECTOR.fullmatch(path.parent.name))


def draft_kind(path: PurePath) -> str | None:
    """As in "mtp" for a multi-token prediction head: the name's first or last word, or the folder's name."""
    words = _words(stem(path))
    for word in (*words[:1], *words[-1:], path.parent.name.lower()):
        if _DRAFT_KIND.fullmatch(word):
            return word
    return None


def may_be_whole(path: PurePath) -> bool:
    """Some publishers end a whole model's name in -MTP too, to say that it has a head."""
    words = _words(stem(path))
    return words[-1:] == ["mtp"] and not draft_kind(path.with_name(f"{words[0]}.gguf"))


def is_companion_folder(name: str) -> bool:
    return bool(_PROJECTOR.fullmatch(name) or _DRAFT_KIND.fullmatch(name.lower()))


def is_quant_folder(name: str) -> bool:
    """One that holds a quantization of its repository's model, as `Q4_K_M` or `Model-Q4_K_M`."""
    return bool(_QUANT.search(name.upper()))


def models_among(paths: Iterable[P]) -> list[P]:
    """One path for each model: its first shard. The paths are relative to a repository or a folder."""
    firsts = {shards(path)[0] for path in paths if is_gguf(path)}
    candidates = sorted(path for path in firsts if not is_projector(path) and not _IMATRIX.search(stem(path)))
    return [path for path in candidates if not draft_kind(path)] or list(filter(may_be_whole, candidates))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", _COPY_NUMBER.sub("", name).lower())
