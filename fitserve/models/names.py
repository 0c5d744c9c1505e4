"""What the names of models say: a hub repository as people type it, and a GGUF file's shards and quantization."""

import os
import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import NamedTuple, TypeVar
from urllib.parse import parse_qs, unquote, urlsplit

AUTO = "auto"

_REPOSITORY = r"(\w[\w.-]*/\w[\w.-]*)"
_NAME = re.compile(rf"{_REPOSITORY}(?::(.+))?", re.ASCII)
_PAGE = re.compile(rf"{_REPOSITORY}/(tree|blob|resolve)/(refs/\w+/[^/]+|[^/]+)(?:/(.+))?", re.ASCII)
_URI = re.compile(rf"hf://(?:models/)?{_REPOSITORY}(?:@([^/:]+))?(?:[/:](.+))?", re.ASCII)
_HOST = r"(?:https?://)?(?:www\.)?(?:hf\.co|huggingface\.co)"


class HubName(NamedTuple):
    repository: str
    wanted: str | None = None  # a quantization, a file, a folder or "auto"
    revision: str | None = None

    @property
    def id(self) -> str:
        return self.repository.partition("/")[2]

    @property
    def is_auto(self) -> bool:
        return (self.wanted or "").lower() == AUTO


def hub_name(name: str) -> HubName | None:
    name = name.strip()
    if uri := _URI.fullmatch(name):
        return HubName(uri[1], uri[3], uri[2] and unquote(uri[2]))
    if (address := _after_host(name)) is None:
        return _plain(name)
    parts = urlsplit(f"/{address.strip('/')}")
    path, shown = parts.path.strip("/"), parse_qs(parts.query).get("show_file_info", [None])[0]
    if page := _PAGE.fullmatch(path):
        revision = unquote(page[3])
        return HubName(page[1], shown or unquote(page[4] or "") or None, None if revision == "main" else revision)
    found = _plain(unquote(path))
    return found and found._replace(wanted=shown or found.wanted)


def is_address(name: str) -> bool:
    return bool(re.match(r"\s*(?:https?|hf)://", name, re.IGNORECASE)) or _after_host(name.strip()) is not None


def _plain(name: str) -> HubName | None:
    match = _NAME.fullmatch(name)
    return match and HubName(match[1], None if match[2] == "latest" else match[2])  # Ollama's word for no tag


def _after_host(name: str) -> str | None:
    mirror = os.environ.get("HF_ENDPOINT", "").rstrip("/")
    match = re.match(rf"(?:{_HOST}{f'|{re.escape(mirror)}' if mirror else ''})/", name, re.IGNORECASE)
    return name[match.end() :] if match else None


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
