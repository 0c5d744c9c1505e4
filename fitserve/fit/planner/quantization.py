"""Which of a repository's quantizations `auto` takes."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from fitserve.fit.ladder import MODEST_CONTEXT, ROOMY_CONTEXT
from fitserve.fit.settings import RequestedSettings

# One bit leaves too little of a model, and 32 bits hold nothing that 16 do not.
LAST_RESORT = re.compile(r"(?<![A-Z0-9])(?:[IT]?Q1|FP?32)(?![A-Z0-9])")


class Candidate(NamedTuple):
    name: str
    size: int
    usual: bool  # what the repository's name alone means
    context: int
    trained_context: int
    on_gpus: bool  # wholly
    pages_from_disk: bool


def best(candidates: Sequence[Candidate], requested: RequestedSettings) -> tuple[Candidate, str]:
    """With the reason. Among quantizations of one model, a larger file is a better one."""
    by_quality = sorted(candidates, key=lambda each: (-each.size, each.name))
    sound = [each for each in by_quality if not LAST_RESORT.search(each.name.upper())]
    named = requested.context or requested.min_context
    roomy = max(ROOMY_CONTEXT, requested.soft_min_context or 0, named or 0)
    for useful in (requested.context,) if requested.context else (roomy, max(MODEST_CONTEXT, named or 0)):
        for each in sound:
            if each.on_gpus and each.context >= (tokens := min(useful, each.trained_context or useful)):
                return each, f"the largest that stays on the GPUs with a context of {tokens:,}"
    most = next((each.size for each in by_quality if each.usual), by_quality[0].size)
    in_memory = [each for each in (*sound, *by_quality) if each.size <= most and not each.pages_from_disk]
    if not in_memory:
        return by_quality[-1], "the smallest, since none fits in memory"
    which = "the usual one" if in_memory[0].usual else "the largest that fits in memory"
    return in_memory[0], f"{which}, since none stays on a GPU with a useful context"
