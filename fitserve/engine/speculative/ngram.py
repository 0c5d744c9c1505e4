"""Draft the tokens that followed at an earlier place where the same ones stood. This is also called prompt lookup."""

from array import array
from itertools import cycle, islice
from typing import NamedTuple

from fitserve.engine.speculative.draft_length import AcceptanceRate
from fitserve.protocol.tokens import TokenIds

TOKEN_BYTES = array("i").itemsize
SEARCHED_TOKENS = 32768
# The usual acceptance rate after a match of each length. A long match goes on about as long again.
PRIORS = {5: 0.55, 8: 0.85, 12: 0.93, 20: 0.965, 32: 0.98, 64: 0.99}


class _Proposal(NamedTuple):
    start: int
    match_length: int
    draft: list[int]


class NgramDrafter:
    """Drafts for one sequence, from its own prompt and answer."""

    def __init__(self) -> None:
        self._history = bytearray()  # `rfind` searches bytes at C speed
        self._rates = {length: AcceptanceRate(prior) for length, prior in PRIORS.items()}
        self._last: _Proposal | None = None

    def propose(self, tokens: TokenIds, longest: int) -> tuple[list[int], float]:
        """Return a draft and its acceptance rate, which is learned from every proposal, whether or not it was used."""
        if self._last:
            self._rates[self._last.match_length].update(self._last.draft, tokens[self._last.start :])
            self._last = None
        self._history += tokens[len(self._history) // TOKEN_BYTES :].tobytes()

        match_length, follows = self._longest_match()
        if not match_length or longest <= 0:
            return [], 0
        count = min(longest, 2 * match_length)
        # A match that overlaps the end is a cycle.
        draft = list(islice(cycle(tokens[follows : follows + count]), count))
        if min(draft) < 0:  # a picture's ids
            return [], 0
        self._last = _Proposal(len(tokens), match_length, draft)
        return draft, self._chance_after(match_length)

    def _chance_after(self, match_length: int) -> float:
        """The acceptance rate after such a match. Until it has been tried, it is no worse than after a shorter one."""
        if self._rates[match_length].is_tried:
            return self._rates[match_length].chance
        return max(rate.chance for length, rate in self._rates.items() if length <= match_length)

    def _longest_match(self) -> tuple[int, int]:
        """Find the longest ending that has occurred before: its length, and the index of what followed it."""
        match = 0, 0
        for length in PRIORS:
            follows = self._after_last_occurrence(length)
            if follows is None:
                break
            match = length, follows
        return match

    def _after_last_occurrence(self, length: int) -> int | None:
        history = self._history
        size = length * TOKEN_BYTES
        ending = history[-size:]
        start = max(0, len(history) - SEARCHED_TOKENS * TOKEN_BYTES)
        end = len(history) - TOKEN_BYTES
        while (found := history.rfind(ending, start, end)) >= 0:
            if found % TOKEN_BYTES == 0:
                return (found + size) // TOKEN_BYTES
            end = found + size - 1  # those bytes lie across tokens
        return None
