"""Guess the next tokens from an earlier place where the same ones stood."""

from array import array

from fitserve.engine.guessing.pace import Odds
from fitserve.protocol.tokens import TokenIds

TOKEN_BYTES = array("i").itemsize
SEARCHED_TOKENS = 32768
USUAL_ODDS = {5: 0.55, 8: 0.85, 12: 0.93, 20: 0.965, 32: 0.98, 64: 0.99}  # a long match goes on about as long again


class NgramGuesser:
    def __init__(self) -> None:
        self._history = bytearray()  # `rfind` searches bytes at C speed
        self._odds = {length: Odds(usual) for length, usual in USUAL_ODDS.items()}
        self._offered: tuple[int, int, list[int]] | None = None  # where, after how long a match, and what

    def offer(self, tokens: TokenIds, most: int) -> tuple[list[int], float]:
        """With the odds of each token, which it learns from its last offer whether or not that was taken."""
        if self._offered:
            (start, matched, guess), self._offered = self._offered, None
            self._odds[matched].compare(guess, tokens[start:])
        history = self._history
        history += tokens[len(history) // TOKEN_BYTES :].tobytes()
        follows, matched = 0, 0
        for length in USUAL_ODDS:
            if not (found := self._end_of_earlier(length * TOKEN_BYTES)):
                break
            follows, matched = found // TOKEN_BYTES, length
        if not matched or most <= 0:
            return [], 0
        count = min(most, 2 * matched)
        repeated = tokens[follows : follows + count].tolist()
        guess = (repeated * (count // len(repeated) + 1))[:count]  # a match that overlaps the end is a cycle
        if min(guess) < 0:
            return [], 0
        self._offered = len(tokens), matched, guess
        return guess, self._odds[matched].chance

    def _end_of_earlier(self, size: int) -> int:
        history = self._history
        start, end = max(0, len(history) - SEARCHED_TOKENS * TOKEN_BYTES), len(history) - TOKEN_BYTES
        needle = history[-size:]
        while (found := history.rfind(needle, start, end)) >= 0:
            if found % TOKEN_BYTES == 0:
                return found + size
            end = found + size - 1
        return 0
