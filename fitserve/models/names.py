"""What names say about models.

The first half reads the name that a user types: a path, a hub repository or a model of Ollama's. The second half reads
the names of GGUF files: their shards, their quantization, and whether they hold a model, a projector or a draft.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import NamedTuple, TypeVar
from urllib.parse import parse_qs, unquote, urlsplit

# The name that a user types

AUTO = "auto"

OLLAMA_REGISTRY = "registry.ollama.ai"
OLLAMA_SERVICE_FOLDERS = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama")

_REPOSITORY = r"(\w[\w.-]*/\w[\w.-]*)"
_SHORT_NAME = re.compile(rf"{_REPOSITORY}(?::(.+))?", re.ASCII)
_PAGE = re.compile(rf"{_REPOSITORY}/(?:tree|blob|resolve)/(refs/\w+/[^/]+|[^/]+)(?:/(.+))?", re.ASCII)
_URI = re.compile(rf"hf://(?:models/)?{_REPOSITORY}(?:@([^/:]+))?(?:[/:](.+))?", re.ASCII)
_HUB_HOST = r"(?:https?://)?(?:www\.)?(?:hf\.co|huggingface\.co)"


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


def model_id(name: str) -> str:
    """The id that a model is served under, unless the configuration gives it another."""
    if is_path(name):
        return stem(expand(name))
    hub = hub_name(name)
    return hub.id if hub and not in_ollama(name) else name


def hub_name(name: str) -> HubName | None:
    """Parse `org/repo[:QUANT]`, an `hf://` URI, or the address of a page on the hub."""
    name = name.strip()
    if uri := _URI.fullmatch(name):
        repository, revision, wanted = uri.groups()
        return HubName(repository, wanted, revision and unquote(revision))
    address = _after_hub_host(name)
    return _parse_short_name(name) if address is None else _parse_page(address)


def is_address(name: str) -> bool:
    has_scheme = re.match(r"\s*(?:https?|hf)://", name, re.IGNORECASE)
    return bool(has_scheme) or _after_hub_host(name.strip()) is not None


def is_path(name: str) -> bool:
    """Whether the name is that of a file or folder here, or is written like one."""
    if name and os.path.exists(expand(name)):  # noqa: PTH110 (Path raises for a closed folder or an overlong name)
        return True
    return looks_like_path(name) and not is_address(name)


def looks_like_path(name: str) -> bool:
    names_a_gguf_file = name.lower().endswith(".gguf") and ":" not in name[2:]  # unlike org/repo:FILE
    return name.startswith((".", "~", "/", "\\")) or names_a_gguf_file


def expand(name: str) -> Path:
    """Make a path absolute. Links stay: in the hub's cache, shards and projectors are found by the links' names."""
    return Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 (Path raises for an unknown user)


def in_ollama(name: str) -> bool:
    """Whether Ollama has a model of this name. `user/model:tag` and `hf.co/org/repo:tag` could also be on the hub."""
    model, _, tag = name.partition(":")
    if not model[:1].isalnum():
        return False
    registry = OLLAMA_REGISTRY if model.count("/") < 2 else ""
    manifest = Path("manifests", registry, model, tag or "latest")
    return any(os.path.isfile(root / manifest) for root in ollama_folders())  # noqa: PTH113 (Path raises if closed)


def ollama_folders() -> list[Path]:
    if named := os.environ.get("OLLAMA_MODELS"):
        return [Path(named).expanduser().absolute()]
    return [Path.home() / ".ollama" / "models", *map(Path, OLLAMA_SERVICE_FOLDERS)]


def _parse_short_name(name: str) -> HubName | None:
    match = _SHORT_NAME.fullmatch(name)
    if not match:
        return None
    repository, tag = match.groups()
    return HubName(repository, None if tag == "latest" else tag)  # "latest" is Ollama's word for no tag


def _parse_page(address: str) -> HubName | None:
    parts = urlsplit(f"/{address.strip('/')}")
    path = parts.path.strip("/")
    file_shown = parse_qs(parts.query).get("show_file_info", [None])[0]
    if page := _PAGE.fullmatch(path):
        repository, revision, file = page[1], unquote(page[2]), unquote(page[3] or "")
        return HubName(repository, file_shown or file or None, None if revision == "main" else revision)
    name = _parse_short_name(unquote(path))
    return name._replace(wanted=file_shown) if name and file_shown else name


def _after_hub_host(name: str) -> str | None:
    hosts = [_HUB_HOST]
    if mirror := os.environ.get("HF_ENDPOINT", "").rstrip("/"):
        hosts.append(re.escape(mirror))
    match = re.match(rf"(?:{'|'.join(hosts)})/", name, re.IGNORECASE)
    return name[match.end() :] if match else None


# The names of GGUF files

P = TypeVar("P", bound=PurePath)

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-|I1-)?"  # Unsloth's dynamic quantizations, and mradermacher's with an importance matrix
    r"(?:[IT]?Q\d(?:_(?:K|\d|X{0,2}[SML]|NL))*|B?FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)(?![A-Z0-9])"
)
_COPY_NUMBER = re.compile(r" ?\(\d+\)$")  # which a browser adds to a second download
_PROJECTOR = re.compile(r"mmproj|(?<![a-z])projectors?(?![a-z])", re.IGNORECASE)
_IMATRIX = re.compile(r"(?:^|\.)imatrix(?:_[a-z]+)?$", re.IGNORECASE)
DRAFT_KINDS = ("mtp", "dspark", "dflash2", "dflash", "eagle3")  # of several beside a model, the first is taken
_FILLER = {"mmproj", "projector", *DRAFT_KINDS, "speculator", "model", "ggml", "gguf"}


def models_among(paths: Iterable[P]) -> list[P]:
    """The first shard of every model among these paths, which are relative to a repository or a folder."""
    first_shards = {shards(path)[0] for path in paths if is_gguf(path)}
    candidates = sorted(path for path in first_shards if not is_projector(path) and not _IMATRIX.search(stem(path)))
    models = [path for path in candidates if not draft_kind(path)]
    return models or [path for path in candidates if may_be_whole(path)]


def drafts_among(paths: Iterable[P]) -> list[P]:
    """The heads, EAGLE3 and block drafts among these paths."""
    return [path for path in paths if is_gguf(path) and draft_kind(path)]


def stem(path: PurePath) -> str:
    """The file's name without its shard number and `.gguf`."""
    name = _SHARD.sub("", path.name)
    return name[: -len(".gguf")] if is_gguf(path) else name


def shards(path: P) -> list[P]:
    """All the files of the model that `path` is a part of."""
    match = _SHARD.search(path.name)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        return [path]
    numbers = range(1, int(match[2]) + 1)
    return [path.with_name(_SHARD.sub(f"-{number:05}-of-{match[2]}", path.name)) for number in numbers]


def quant(path: PurePath) -> str | None:
    """The quantization in the file's name, such as Q4_K_M. Large models carry it on their folder instead."""
    found: list[str] = _QUANT.findall(stem(path).upper()) or _QUANT.findall(path.parent.name.upper())
    return found[-1].replace("FP16", "F16").replace("FP32", "F32") if found else None


def family(path: PurePath) -> tuple[str, ...]:
    """The words of the name that all quantizations of a model, and its companions, have in common."""
    without_quant = _QUANT.sub("", stem(path).upper())
    return tuple(word for word in _words(without_quant) if word not in _FILLER)


def is_utf8(path: PurePath) -> bool:
    return not re.search(r"[\ud800-\udfff]", str(path))  # Python keeps invalid bytes as surrogates


def is_gguf(path: PurePath) -> bool:
    return path.suffix.lower() == ".gguf" and not path.name.startswith(".")


def is_projector(path: PurePath) -> bool:
    return bool(_PROJECTOR.search(stem(path)) or _PROJECTOR.fullmatch(path.parent.name))


def draft_kind(path: PurePath) -> str | None:
    """The kind of draft, such as "mtp", that the name's first or last word or the folder's name gives."""
    words = _words(stem(path))
    for word in (*words[:1], *words[-1:], path.parent.name.lower()):
        if word in DRAFT_KINDS:
            return word
    return _kind_before_quant(path)


def _kind_before_quant(path: PurePath) -> str | None:
    """As in Model-DFlash-Q8_0. MTP in that place says only that the model has a head."""
    words = _words(_QUANT.sub("", stem(path).upper()))
    return words[-1] if quant(path) and words and words[-1] in DRAFT_KINDS[1:] else None


def may_be_whole(path: PurePath) -> bool:
    """Whether a file named like a head may be a whole model: some publishers add -MTP to say that it has a head."""
    words = _words(stem(path))
    ends_like_one = words[-1:] == ["mtp"] or bool(_kind_before_quant(path))
    return ends_like_one and not draft_kind(path.with_name(f"{words[0]}.gguf"))


def is_companion_folder(name: str) -> bool:
    """Whether a folder is named for projectors or drafts, as `mmproj` and `MTP` are."""
    return bool(_PROJECTOR.fullmatch(name) or name.lower() in DRAFT_KINDS)


def is_quant_folder(name: str) -> bool:
    """Whether a folder is named for a quantization, as `Q4_K_M` and `Model-Q4_K_M` are."""
    return bool(_QUANT.search(name.upper()))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", _COPY_NUMBER.sub("", name).lower())
