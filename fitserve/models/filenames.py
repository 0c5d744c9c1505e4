"""What GGUF file names say by convention: shards, quantization, and which projector goes with which model."""

import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import TypeVar

P = TypeVar("P", bound=PurePath)

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_(?:K|\d|X{0,2}[SML]|NL))*|B?FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)(?![A-Z0-9])"
)
_COMPANION = re.compile(r"mmproj|^(?:mtp|eagle3|dflash)-|(?:^|\.)imatrix(?:_[a-z]+)?$", re.IGNORECASE)
_FILLER = {"mmproj", "model", "ggml", "gguf"}
_PROJECTOR_QUANTS = ("F16", "BF16", "Q8_0", "F32")
_HEAD_QUANTS = ("Q8_0", "Q4_K_M", "Q4_0", "F16", "BF16")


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
    """The words of the name that all quantizations of a model, and its projector, have in common."""
    words = re.findall(r"[^\W_]+", _QUANT.sub("", stem(path).upper()).lower())
    return tuple(word for word in words if word not in _FILLER)


def is_utf8(path: PurePath) -> bool:
    return not re.search(r"[\ud800-\udfff]", str(path))  # how Python keeps the bytes that are not


def is_gguf(path: PurePath) -> bool:
    return path.suffix.lower() == ".gguf" and not path.name.startswith(".")


def models_among(paths: Iterable[P]) -> list[P]:
    """One path for each model: its first shard."""
    return sorted({shards(path)[0] for path in paths if is_gguf(path) and not _COMPANION.search(stem(path))})


def projectors_among(paths: Iterable[P]) -> list[P]:
    """Best first."""
    projectors = (path for path in paths if is_gguf(path) and "mmproj" in path.name.lower())
    return sorted(projectors, key=lambda path: _rank(path, _PROJECTOR_QUANTS))


def projectors_for(model: P, neighbours: list[P]) -> list[P]:
    return [path for path in projectors_among(neighbours) if _belongs_to(model, family(path), neighbours)]


def head_for(model: P, neighbours: list[P]) -> P | None:
    """The `mtp-` file whose name fits best. Its guesses are checked, so a small quantization will do."""
    heads = (path for path in neighbours if is_gguf(path) and path.name.lower().startswith("mtp-"))
    fitting = [path for path in heads if _belongs_to(model, family(path)[1:], neighbours)]
    return min(fitting, key=lambda path: _rank(path, _HEAD_QUANTS), default=None)


def _belongs_to(model: P, named: tuple[str, ...], neighbours: list[P]) -> bool:
    """A companion that names no model fits only a model that is alone."""
    if named and (own := family(model)):
        return own[: len(named)] == named
    return all(family(other) == family(model) for other in models_among(neighbours))


def _rank(path: P, quants: tuple[str, ...]) -> tuple[int, int, P]:
    return -len(family(path)), (*quants, quant(path)).index(quant(path)), path
