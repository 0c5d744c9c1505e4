"""Check a model on disk, and find its projector and its head."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fitserve.models import companions, names
from fitserve.models.errors import ModelError
from fitserve.models.gguf import Header, Role, needs_ollama, read_header
from fitserve.protocol.tokens import Task

logger = logging.getLogger(__name__)

# These record the width of the image encoder where the others record the language model's.
PROJECTORS_OF_UNKNOWN_WIDTH = {"mlp", "mlp_norm", "ldp", "ldpv2", "resampler", "adapter"}
RANK_POOLING = 4
USE_THE_HUB = "serve a GGUF build of it from the hub instead, as org/repo"
NOT_A_MODEL: dict[Role, str] = {
    "projector": "a projector, not a model; name the model that it belongs to",
    "head": "a multi-token prediction head, not a model; name its model, and this with --draft",
    "block draft": "a DFlash, DSpark or EAGLE3 draft, not a model; name its model, and this with --draft",
    "adapter": "an adapter, not a model; name a whole model, and this with --lora",
    "imatrix": "an imatrix, not a model; name a whole model",
}


@dataclass(frozen=True)
class LocalModel:
    path: Path  # the first shard
    projector: Path | None
    fingerprint: str  # the same wherever the files are
    size: int  # of all shards, without the projector
    task: Task
    head: Path | None = None  # an MTP head, EAGLE3 or block draft
    ollama_template: str | None = None


def open_model(path: Path, projector: Path | None = None) -> LocalModel:
    """Check all of a model's shards, and the projector if one is named."""
    paths = names.shards(path)
    headers = read_shards(paths)
    if reason := needs_ollama(headers[0], in_its_store=False):
        raise ModelError(f"cannot serve {paths[0]}: {reason}; {USE_THE_HUB}")
    if projector and read_header(projector).architecture != "clip":
        raise ModelError(f"{projector} is not a projector; name the model's mmproj file")
    size = sum(header.size for header in headers)
    digest = hashlib.sha256(b"".join(header.digest for header in headers)).hexdigest()
    return LocalModel(paths[0], projector, f"{size}-{digest[:16]}", size, _task_of(headers))


def _task_of(headers: list[Header]) -> Task:
    keys = headers[0].metadata
    architecture = headers[0].architecture
    pooling = keys.get(f"{architecture}.pooling_type")
    has_classifier = any(header.has_tensor("cls.") for header in headers)
    if pooling == RANK_POOLING or (has_classifier and not pooling):
        return "rerank"
    is_encoder = not keys.get(f"{architecture}.attention.causal", True)
    return "embedding" if pooling or is_encoder else "text"


def read_shards(paths: list[Path]) -> list[Header]:
    """The headers of a model's shards. Raises `ModelError` unless they are all there, and hold a model."""
    missing = [path for path in paths if not path.exists()]
    if 0 < len(missing) < len(paths):
        raise ModelError(f"{missing[0]} is missing; put all {len(paths)} parts of the model in one folder")
    headers = [read_header(path) for path in paths]
    first = headers[0]
    parts = first.metadata.get("split.count") or 1
    if parts not in (1, len(paths)):
        raise ModelError(
            f"{paths[0]} is one of {parts} parts; keep their names, which end in -00001-of-{parts:0>5}.gguf"
        )
    if first.role != "model":
        raise ModelError(f"{paths[0]} is {NOT_A_MODEL[first.role]}")
    return headers


def adapter_fingerprint(path: Path, model: Path) -> str:
    """Check that the file is a LoRA adapter for this model, and return what identifies it."""
    header = read_header(path)
    wanted = read_header(model).architecture
    if header.metadata.get("adapter.type") != "lora":
        raise ModelError(f"{path} is not a LoRA adapter; convert one with llama.cpp's convert_lora_to_gguf.py")
    if header.architecture != wanted:
        raise ModelError(f"{path} adapts a {header.architecture} model, and {model.name} is {wanted}; use its own base")
    return header.digest.hex()[:16]


def is_companion(path: Path) -> bool:
    """Whether the header shows a projector, a head or the like. A file that cannot be read may yet be a model."""
    with suppress(ModelError):
        return read_header(path).role != "model"
    return False


def is_whole_model(path: Path) -> bool:
    with suppress(ModelError):
        header = read_header(path)
        return header.role == "model" and (header.has_tensor("blk.0.") or len(names.shards(path)) > 1)
    return False


def projectors_beside(model: Path) -> list[Path]:
    """The projectors near a model that may be its own, the best first."""
    found = []
    for root, place, files in _surroundings(model):
        one_repository = root.parent.name == "snapshots"  # in the hub's cache
        found += [root / path for path in companions.projectors_for(place, files, one_repository=one_repository)]
    return list(dict.fromkeys(found))


def head_beside(model: Path) -> Path | None:
    for root, place, files in _surroundings(model):
        for path in companions.heads_for(place, files):
            if not is_whole_model(root / path):
                return root / path
    return None


def _surroundings(model: Path) -> Iterator[tuple[Path, Path, list[Path]]]:
    """The folders that may hold a model's companions, the nearest first.

    With a folder come the model's path and all the files, both relative to it. A link's target is searched around too.
    """
    places = [model]
    with suppress(OSError):
        target = model.parent / model.readlink()
        if target.suffix == model.suffix:  # unlike a blob in the hub's cache
            places.append(target)
    for path in places:
        roots = path.parents[:2] if names.is_quant_folder(path.parent.name) else [path.parent]
        for root in roots:
            files = list_folder(root)
            for child in list(files):
                if names.is_quant_folder(child.name) or names.is_companion_folder(child.name):
                    files += list_folder(child)
            yield root, path.relative_to(root), [file.relative_to(root) for file in files]


def first_matching_projector(model: Path, projectors: list[Path]) -> Path | None:
    """The first projector that fits the model. Nobody asked for these, so a bad one gets only a warning."""
    for projector in projectors:
        try:
            if _fits(read_header(model), read_header(projector)):
                return projector
            logger.warning("not using %s: it is not a projector for %s", projector, model.name)
        except ModelError as error:
            logger.warning("not using a projector: %s", error)
    return None


def list_folder(folder: Path) -> list[Path]:
    """What is in a folder, without hidden files. Nothing, if it is absent or closed to us."""
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError:
        return []


def _fits(model: Header, projector: Header) -> bool:
    keys = projector.metadata
    kind = keys.get("clip.projector_type") or keys.get("clip.vision.projector_type", "mlp")
    output_width = None if kind in PROJECTORS_OF_UNKNOWN_WIDTH else keys.get("clip.vision.projection_dim")
    model_width = model.metadata.get(f"{model.architecture}.embedding_length")
    widths_differ = output_width and model_width and output_width != model_width
    return projector.architecture == "clip" and not widths_differ
