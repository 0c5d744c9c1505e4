"""Models that are already on this machine: Ollama's, LM Studio's, and a folder's. Nothing here writes."""

import json
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import filterfalse
from pathlib import Path
from typing import Annotated

import msgspec

from fitserve.models import names
from fitserve.models.errors import ModelError
from fitserve.models.gguf import needs_ollama, read_first_keys
from fitserve.models.local.model import NOT_A_MODEL, USE_THE_HUB, is_whole_model, list_folder, read_shards
from fitserve.models.local.modelfile import Modelfile, read_modelfile

logger = logging.getLogger(__name__)

OLLAMA, LM_STUDIO = "Ollama", "LM Studio"

OLLAMA_NAMESPACE = "library"  # like the registry, it may be left out of a name


@dataclass(frozen=True)
class Found:
    """A model in another program's store."""

    name: str
    path: Path
    size: int
    source: str
    problem: str | None = None  # why it cannot be served, and what to do
    projector: Path | None = None  # where the store says which
    template: Path | None = None  # Ollama's, in Go's template language
    manifest: Path | None = None
    modelfile: Modelfile = field(default_factory=Modelfile)

    def read_template(self) -> str | None:
        try:
            return self.template.read_text(encoding="utf-8", errors="replace") if self.template else None
        except OSError as error:
            raise ModelError(f"cannot read {self.template}: {error.strerror}; run `ollama pull {self.name}`") from None


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: Annotated[str, msgspec.Meta(pattern=r"\Asha256:[0-9a-f]{64}\Z")]  # it becomes a part of a path


class _Manifest(msgspec.Struct):
    layers: list[_Layer] | None


def installed() -> list[Found]:
    return [_inspect(found) for found in listed()]


def find(name: str) -> Found | None:
    """The model of this name, in any case. Ollama's `:latest` may be left out."""
    wanted = {name.lower(), f"{name.lower()}:latest"}
    return next((_inspect(found) for found in listed() if found.name.lower() in wanted), None)


def installed_names() -> list[str]:
    return [found.name for found in listed()]


def in_folder(folder: Path) -> list[Path]:
    """The models in a folder and in its subfolders, one level down."""
    files = [path.relative_to(folder) for child in list_folder(folder) for path in (child, *list_folder(child))]
    named = names.models_among(files)
    families = set(map(names.family, named))
    # A file that is named like a head may be a whole model, which only its header can tell.
    for path in {names.shards(file)[0] for file in files if names.is_gguf(file)}:
        if names.may_be_whole(path) and names.family(path) not in families and is_whole_model(folder / path):
            named.append(path)
    models = sorted(folder / path for path in named)
    for path in filterfalse(names.is_utf8, models):
        logger.warning("skipping %r: its path is not valid UTF-8; rename it", str(path))
    return list(filter(names.is_utf8, models))


def listed() -> list[Found]:
    """What the stores list, without opening any model's file."""
    in_ollama = [found for root in names.ollama_folders() for found in _ollama_models(root)]
    return [*in_ollama, *_lm_studio_models()]


def problem_at_a_glance(path: Path, source: str) -> str | None:
    """Why a model cannot be served, as far as the start of its file tells."""
    try:
        header = read_first_keys(path)
    except ModelError as error:
        return str(error)
    if header.role != "model":
        return f"it is {NOT_A_MODEL[header.role]}"
    reason = needs_ollama(header, in_its_store=source == OLLAMA)
    return reason and f"{reason}; {USE_THE_HUB}"


def _inspect(found: Found) -> Found:
    """Add what only the files themselves can tell."""
    if found.problem:
        return found
    try:
        headers = read_shards(names.shards(found.path))
    except ModelError as error:
        return replace(found, problem=str(error))
    reason = needs_ollama(headers[0], in_its_store=found.source == OLLAMA)
    return replace(found, size=sum(header.size for header in headers), problem=reason and f"{reason}; {USE_THE_HUB}")


def _ollama_models(root: Path) -> Iterator[Found]:
    for host in list_folder(root / "manifests"):
        for namespace in list_folder(host):
            prefix = [host.name, namespace.name]
            if host.name == names.OLLAMA_REGISTRY:
                prefix = [] if namespace.name == OLLAMA_NAMESPACE else [namespace.name]
            for model in list_folder(namespace):
                for manifest in list_folder(model):
                    yield _ollama_model("/".join([*prefix, f"{model.name}:{manifest.name}"]), manifest, root)


def _ollama_model(name: str, manifest: Path, root: Path) -> Found:
    def unusable(problem: str) -> Found:
        return Found(name, manifest, 0, OLLAMA, problem, manifest=manifest)

    try:
        layers = msgspec.json.decode(manifest.read_bytes(), type=_Manifest).layers or []
        blobs = {layer.media_type.rpartition(".")[2]: _blob(root, layer.digest) for layer in layers}
        modelfile = read_modelfile(blobs)
    except OSError as error:
        return unusable(f"cannot read {error.filename}: {error.strerror}; check that, or run `ollama pull {name}`")
    except (msgspec.DecodeError, UnicodeError):
        return unusable(f"its manifest or Modelfile is damaged; run `ollama pull {name}`")
    if "adapter" in blobs:
        return unusable(f"it needs a LoRA adapter, which fitserve takes only from --lora; {USE_THE_HUB}")
    if "model" not in blobs:
        return unusable(f"it has no GGUF weights on this machine (a cloud or safetensors model); {USE_THE_HUB}")
    projector, template = blobs.get("projector"), blobs.get("template")
    return Found(name, blobs["model"], 0, OLLAMA, None, projector, template, manifest, modelfile)


def _blob(root: Path, digest: str) -> Path:
    return root / "blobs" / digest.replace(":", "-")


def _lm_studio_folders() -> list[Path]:
    folders = []
    for home in (Path.home() / ".lmstudio", Path.home() / ".cache" / "lm-studio"):
        try:
            folders.append(Path(json.loads((home / "settings.json").read_bytes())["downloadsFolder"]))
        except (OSError, ValueError, KeyError, TypeError):
            folders.append(home / "models")
    return list(dict.fromkeys(folders))


def _lm_studio_models() -> Iterator[Found]:
    repositories = [
        repo for root in _lm_studio_folders() for publisher in list_folder(root) for repo in list_folder(publisher)
    ]
    models = {repository: in_folder(repository) for repository in repositories}
    name_counts = Counter(names.stem(path).lower() for paths in models.values() for path in paths)
    for repository, paths in models.items():
        for path in paths:
            name = names.stem(path)
            if name_counts[name.lower()] > 1:
                name = f"{repository.parent.name}/{repository.name}/{name}"
            yield Found(name, path, 0, LM_STUDIO)
        if not paths and any(path.suffix == ".safetensors" for path in list_folder(repository)):
            yield Found(repository.name, repository, 0, LM_STUDIO, f"it is an MLX model, not GGUF; {USE_THE_HUB}")
