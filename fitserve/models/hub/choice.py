"""Which of a repository's files a name means, and the record of what `auto` stands for."""

import re
from contextlib import suppress
from pathlib import PurePosixPath

from fitserve.models import names
from fitserve.models.cache import choice_file
from fitserve.models.errors import ModelError

PREFERRED_QUANTS = (
    "Q4_K_M", "Q4_K_S", "Q4_K_XL", "IQ4_XS", "Q4_0", "MXFP4", "MXFP4_MOE",
    "Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0", "F16", "BF16", "F32",
)  # fmt: skip


def choose_model(repository: str, models: list[PurePosixPath], wanted: str | None) -> PurePosixPath:
    """Pick the model that `wanted` names by its quantization, file or folder, or else the most usual one."""
    if not wanted and len(models) == 1:
        return models[0]
    for label in [wanted] if wanted else PREFERRED_QUANTS:
        matches = _matching(models, label.upper())
        if len({names.family(path) for path in matches}) > 1:
            listed = ", ".join(map(str, matches[:8]))
            raise ModelError(f"{repository} has several {label} models ({listed}); name one as {repository}:FILE")
        if matches:
            return min(matches, key=lambda path: len(names.shards(path)))
    offered = ", ".join(sorted({names.quant(path) or str(path) for path in models}))
    lack = wanted or "usual quantization"
    raise ModelError(f"{repository} has no {lack}; name one of {offered} as {repository}:QUANT")


def file_named(files: list[PurePosixPath], wanted: str | None) -> PurePosixPath | None:
    """The GGUF file whose whole name is given, which may be a head or a draft."""
    named = [path for path in files if names.is_gguf(path) and wanted in (str(path), path.name)]
    return names.shards(named[0])[0] if len(named) == 1 else None


def quantizations(repository: str, models: list[PurePosixPath]) -> tuple[list[PurePosixPath], PurePosixPath | None]:
    """The files that hold the same model, and the one that the repository's name alone means."""
    try:
        usual = choose_model(repository, models, None)
    except ModelError:
        if len(set(map(names.family, models))) > 1:
            raise
        return models, None
    return [path for path in models if names.family(path) == names.family(usual)], usual


def short_name(path: PurePosixPath, models: list[PurePosixPath]) -> str:
    """What to write after `org/repo:` to get this file."""
    quant = (names.quant(path) or "").replace("I1-", "i1-")
    return quant if quant and _matching(models, quant.upper()) == [path] else str(path)


def remember_choice(repository: str, file: str) -> None:
    with suppress(OSError):
        choice_file(repository).parent.mkdir(parents=True, exist_ok=True)
        choice_file(repository).write_text(file, encoding="utf-8")


def remembered_choice(repository: str) -> PurePosixPath | None:
    with suppress(OSError):
        return PurePosixPath(choice_file(repository).read_text(encoding="utf-8", errors="replace"))
    return None


def is_named_exactly(path: PurePosixPath, wanted: str | None) -> bool:
    """Whether no other file of the repository could be a better match."""
    label = (wanted or PREFERRED_QUANTS[0]).upper()
    return label in _names(path) or label == names.quant(path)


def _names(path: PurePosixPath) -> set[str]:
    """The names by which a model's file may be asked for, in capitals."""
    spellings = [names.stem(path)]
    for shard in names.shards(path):
        spellings += [str(shard), shard.name]
    return {spelling.upper() for spelling in spellings}


def _matching(models: list[PurePosixPath], label: str) -> list[PurePosixPath]:
    """The models that match in the most exact way in which any does."""
    ending = re.compile(rf"[-_.]{re.escape(label)}$")  # as in imat-Q4_K_M
    return (
        [path for path in models if label == str(path).upper()]
        or [path for path in models if label in _names(path)]
        or [path for path in models if names.quant(path) == label.replace("FP16", "F16")]
        or [path for path in models if names.quant(path) in (f"UD-{label}", f"I1-{label}")]
        or [path for path in models if str(path.parent).upper() == label]
        or [path for path in models if "-" in label and ending.search(names.stem(path).upper())]
    )
