"""Which projector and which head go with a model, judged by the names and places of a repository's or folder's files.

The paths are relative to that repository or folder.
"""

from collections.abc import Iterable
from pathlib import PurePath

from fitserve.models import names
from fitserve.models.names import P

PROJECTOR_QUANTS = ("F16", "BF16", "Q8_0", "F32")
HEAD_QUANTS = ("Q8_0", "Q4_K_M", "Q4_0", "F16", "BF16")  # its draft tokens are verified, so a small one will do


def projectors_for(model: P, files: list[P], *, one_repository: bool) -> list[P]:
    """The projectors that may be this model's, the best first."""
    projectors = [path for path in files if names.is_gguf(path) and names.is_projector(path)]
    fitting = [path for path in projectors if _belongs_to(model, path, files)]
    if not fitting and one_repository and _is_alone(model, names.models_among(files)):
        fitting = projectors  # the publisher has put them there for this model, whatever they are called
    return _best_first(fitting, model, PROJECTOR_QUANTS)


def heads_for(model: P, files: list[P]) -> list[P]:
    """The MTP heads, EAGLE3 and block drafts that may be this model's, the best first."""
    models = {model, *names.models_among(files)}
    fitting = [path for path in names.drafts_among(files) if path not in models and _belongs_to(model, path, files)]
    in_one_file = [path for path in fitting if names.shards(path) == [path]]
    ranked = _best_first(in_one_file, model, HEAD_QUANTS)
    return [path for kind in names.DRAFT_KINDS for path in ranked if names.draft_kind(path) == kind]


def _belongs_to(model: P, companion: P, files: list[P]) -> bool:
    if not _can_reach(model, companion):
        return False
    model_words = names.family(model)
    companion_words = names.family(companion)
    if companion_words and _starts_with(model_words, companion_words):
        return True
    # A name that says less, or more, fits only a model that has no rival.
    says_less = set(companion_words) <= set(model_words)
    says_more = _starts_with(companion_words, model_words)
    rivals = [other for other in names.models_among(files) if _can_reach(other, companion)]
    return (says_less or says_more) and _is_alone(model, rivals)


def _starts_with(words: tuple[str, ...], start: tuple[str, ...]) -> bool:
    return words[: len(start)] == start


def _can_reach(model: PurePath, companion: PurePath) -> bool:
    """A companion serves its own folder and those below. One in `MTP/` or `mmproj/` serves the folder above."""
    folder = companion.parent
    if names.is_companion_folder(folder.name):
        folder = folder.parent
    return folder in model.parents


def _is_alone(model: PurePath, models: Iterable[PurePath]) -> bool:
    """Whether all of these are quantizations of this one model."""
    return all(names.family(other) == names.family(model) for other in models)


def _best_first(companions: list[P], model: P, quants: tuple[str, ...]) -> list[P]:
    def rank(path: P) -> tuple[bool, int, int, P]:
        quant = names.quant(path)
        preference = quants.index(quant) if quant in quants else len(quants)
        words_in_common = len(set(names.family(path)) & set(names.family(model)))
        return path.parent != model.parent, -words_in_common, preference, path

    return sorted(companions, key=rank)
