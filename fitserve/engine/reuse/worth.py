"""What a checkpoint or a conversation is worth: the tokens that it can be expected to spare a later request."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

from fitserve.engine.reuse.prefixes import WORTH_KEEPING, Prefix
from fitserve.protocol.tokens import Mark, Place

# Rough chances that the next request of a conversation starts from any such place. Only their order matters.
CHANCES = {Place.END: 1.0, Place.OPENING: 0.3, Place.QUESTION: 0.3, Place.FORK: 0.2, Place.TURN: 0.03}
UNMARKED_CHANCE = 0.005
FIRST_TURN_CHANCE = 0.3  # titles, summaries and one-off questions have no second
HALF_LIFE = 48  # requests; a subagent makes dozens while its parent waits


def liveliness(prefix: Prefix, now: int) -> float:
    return (1 if prefix.story.was_continued else FIRST_TURN_CHANCE) * float(
        0.5 ** ((now - prefix.last_used) / HALF_LIFE)
    )


def conversation_worth(prefix: Prefix, now: int) -> float:
    return len(prefix.tokens) * liveliness(prefix, now)


def checkpoint_worths(lengths: Sequence[int], marks: Sequence[Mark]) -> list[float]:
    """Without one, the requests that it serves would start from the one before."""
    chances = [UNMARKED_CHANCE] * (len(lengths) + 1)
    alike = Counter(mark.place for mark in marks)
    for mark in marks:
        chances[bisect_right(lengths, mark.length)] += CHANCES[mark.place] / alike[mark.place]
    return [chance * (end - start) for chance, (start, end) in zip(chances[1:], pairwise([0, *lengths]), strict=True)]


def thinned(lengths: Iterable[int], marks: Sequence[Mark], most: int) -> list[int]:
    """The worthiest, none of them just after another."""
    kept: list[int] = []
    for length in sorted(lengths):
        if length - (kept[-1] if kept else 0) >= WORTH_KEEPING:
            kept.append(length)
    while len(kept) > most:
        worths = checkpoint_worths(kept, marks)
        del kept[worths.index(min(worths))]
    return kept
