"""Guess the next tokens from an earlier place where the same ones stood.

A guess is kept only if sampling picks that very token, so guessing never changes an answer.
"""

from array import array

from fitserve.fit.settings import Settings
from fitserve.request_parts import TokenIds

TOKEN_BYTES = array("i").itemsize
SEARCHED_TOKENS = 32768
MATCH_LENGTHS = (5, 8, 12, 20, 32)  # on a CPU a step with any guess costs as much as two, so shorter ones lose
TIMID_GUESS = 2  # tokens, after the shortest match
PAYS_FROM = 0.4  # the share of guessed tokens that must be right
LONGEST_REST = 64


def most_guesses(settings: Settings, allowed: int, *, room: int, writing: int) -> int:
    """In one step. They stay in the first ubatch: a later one may reuse window cells that taking them back needs."""
    return min(allowed, min(room, settings.ubatch) - writing, settings.context // 16)


class Pace:
    """Rests for ever longer while guesses are mostly wrong."""

    def __init__(self) -> None:
        self._hit_rate = 0.7
        self._rest = 0
        self._next_rest = 2

    def may_guess(self) -> bool:
        self._rest -= 1
        return self._rest < 0

    def length(self, most: int) -> int:
        return max(1, round(most * min(1.0, self._hit_rate / 0.7)))

    def record(self, guessed: int, right: int) -> None:
        self._hit_rate += 0.4 * (right / guessed - self._hit_rate)
        if self._hit_rate < PAYS_FROM:
            self._rest, self._next_rest = self._next_rest, min(LONGEST_REST, self._next_rest * 2)
        else:
            self._next_rest = 2


class NgramGuesser:
    def __init__(self) -> None:
        self._history = bytearray()  # `rfind` searches bytes at C speed

    def guess(self, tokens: TokenIds, most: int) -> list[int]:
        """The longer the match, the more is ventured."""
        history = self._history
        history += tokens[len(history) // TOKEN_BYTES :].tobytes()
        follows, matched = 0, 0
        for length in MATCH_LENGTHS:
            if not (found := self._end_of_earlier(length * TOKEN_BYTES)):
                break
            follows, matched = found // TOKEN_BYTES, length
        if not matched:
            return []
        count = min(most, matched * 2 if matched > MATCH_LENGTHS[0] else TIMID_GUESS)
        repeated = tokens[follows : follows + count].tolist()
        guess = (repeated * (count // len(repeated) + 1))[:count]  # a match that overlaps the end is a cycle
        return guess if min(guess) >= 0 else []

    def _end_of_earlier(self, size: int) -> int:
        history = self._history
        start, end = max(0, len(history) - SEARCHED_TOKENS * TOKEN_BYTES), len(history) - TOKEN_BYTES
        needle = history[-size:]
        while (found := history.rfind(needle, start, end)) >= 0:
            if found % TOKEN_BYTES == 0:
                return found + size
            end = found + size - 1
        return 0
