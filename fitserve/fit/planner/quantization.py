"""Choose the quantization that `:auto` takes from a repository."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from fitserve.fit.ladder import MODEST_CONTEXT, ROOMY_CONTEXT
from fitserve.fit.settings import RequestedSettings

# One bit leaves too little of a model, and 32 bits hold nothing that 16 do not.
LAST_RESORT = re.compile(r"(?<![A-Z0-9])(?:[IT]?Q1|FP?32)(?![A-Z0-9])")


class Candidate(NamedTuple):
    """One quantization, and what its plan for this machine is like."""

    name: str
    size: int
    usual: bool  # what the repository's name alone means
    context: int
    trained_context: int
    on_gpus: bool  # all of it
    pages_from_disk: bool


def best(candidates: Sequence[Candidate], requested: RequestedSettings) -> tuple[Candidate, str]:
    """The quantization to take, and the reason. Among those of one model, a larger file is a better one."""
    by_quality = sorted(candidates, key=lambda candidate: (-candidate.size, candidate.name))
    sound = [candidate for candidate in by_quality if not LAST_RESORT.search(candidate.name.upper())]

    for useful_context in _useful_contexts(requested):
        for candidate in sound:
            tokens = min(useful_context, candidate.trained_context or useful_context)
            if candidate.on_gpus and candidate.context >= tokens:
                return candidate, f"the largest that stays on the GPUs with a context of {tokens:,}"

    # On the host every byte costs speed, so take nothing larger than the usual one.
    usual = next((candidate for candidate in by_quality if candidate.usual), by_quality[0])
    for candidate in sound + by_quality:
        if candidate.size <= usual.size and not candidate.pages_from_disk:
            which = "the usual one" if candidate.usual else "the largest that fits in memory"
            return candidate, f"{which}, since none stays on a GPU with a useful context"
    return by_quality[-1], "the smallest, since none fits in memory"


def _useful_contexts(requested: RequestedSettings) -> list[int]:
    """The contexts to look for, the better one first."""
    if requested.context:
        return [requested.context]
    least = requested.min_context or 0
    return [max(ROOMY_CONTEXT, requested.soft_min_context or 0, least), max(MODEST_CONTEXT, least)]
