"""Choose whose guesses to check, and how many, by the tokens a second that measured times promise.

A step longer than any that was timed lately is taken to be cheap. So what might pay is tried now and then.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from fitserve.engine.guessing.source import MOST_GUESSED

NGRAMS = "ngram"
LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
HOLDS_FOR_STEPS = 512
MUST_GAIN = 1.03
WEIGHT_OF_THE_USUAL, MEMORY = 4, 0.96  # in tokens; and what is left of the past after each one

Load = tuple[int, int]  # how many answers are being written, and how full the cache is


class Odds:
    """That a guessed token is right, given that those before it were."""

    def __init__(self, usual: float) -> None:
        self._usual, self._right, self._tried = usual, 0.0, 0.0

    @property
    def chance(self) -> float:
        return (self._right + self._usual * WEIGHT_OF_THE_USUAL) / (self._tried + WEIGHT_OF_THE_USUAL)

    def compare(self, guess: Sequence[int], actual: Sequence[int]) -> None:
        for guessed, token in zip(guess, actual, strict=False):
            self._right, self._tried = self._right * MEMORY + (guessed == token), self._tried * MEMORY + 1
            if guessed != token:
                return

    def fade(self) -> None:
        """For a step in which it was not put to the test."""
        self._right, self._tried = (each * (1 - 2 / HOLDS_FOR_STEPS) for each in (self._right, self._tried))


class Writer(NamedTuple):
    most: int
    ngram_length: int
    ngram_odds: float


class Option(NamedTuple):
    guesses: list[tuple[str, int]]  # each writer's source and count
    gain: float  # in tokens a second, against a step without guesses
    is_timed: bool


class Timing:
    """The latest times of one kind of work, each with its size."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque(maxlen=5)
        self._step = 0

    def note(self, now: int, seconds: float, size: int) -> None:
        if now - self._step > HOLDS_FOR_STEPS:
            self._samples.clear()
        self._samples.append((seconds, size))
        self._step = now

    def typical(self, now: int) -> tuple[float, int] | None:
        """The low median of at least two, since the first step of a new shape also builds its graph."""
        is_known = len(self._samples) > 1 and now - self._step <= HOLDS_FOR_STEPS
        return sorted(self._samples)[(len(self._samples) - 1) // 2] if is_known else None


class Pace:
    def __init__(self) -> None:
        self._now = 0  # counts steps
        self._steps: defaultdict[Load, defaultdict[int, Timing]] = defaultdict(lambda: defaultdict(Timing))
        self._guessing: defaultdict[tuple[Load, str], Timing] = defaultdict(Timing)

    def note_step(self, load: Load, guessed: int, seconds: float) -> None:
        self._now += 1
        self._steps[load][_rounded(guessed)].note(self._now, seconds, guessed)

    def note_guessing(self, load: Load, source: str, seconds_a_token: float) -> None:
        self._guessing[load, source].note(self._now, seconds_a_token, 1)

    def plain_seconds(self, load: Load) -> float | None:
        return typical[0] if (typical := self._steps[load][0].typical(self._now)) else None

    def choose(
        self, load: Load, writers: Sequence[Writer], odds: Mapping[str, float], *, room: int, alike: bool
    ) -> Option | None:
        """`odds` has the models that can guess. With `alike`, all writers guess as many tokens."""
        options = (
            option
            for source in (NGRAMS, *odds)
            for option in self.options(load, writers, source, odds.get(source, 0), room=room, alike=alike)
        )
        best = max(options, key=lambda option: option.gain, default=None)
        return best if best and best.gain >= MUST_GAIN else None

    def options(
        self, load: Load, writers: Sequence[Writer], source: str, odds: float, *, room: int, alike: bool
    ) -> Iterator[Option]:
        """One for each length. A writer keeps to its n-gram where that promises more than the source."""
        if not (plain := self.plain_seconds(load)):
            return
        timed = sorted(each[::-1] for timing in self._steps[load].values() if (each := timing.typical(self._now)))
        guessing = (self._guessing[load, source].typical(self._now) or (0, 0))[0]
        longest = max(each.ngram_length if source == NGRAMS else min(each.most, MOST_GUESSED) for each in writers)
        for length in (*(each for each in LENGTHS if each < longest), longest):
            offers = [_better_offer(each, length, source, odds) for each in writers]
            most = min(count for _, count, _ in offers) if alike else length
            guesses = [(name, min(count, most)) for name, count, _ in offers]
            if not 0 < (rows := sum(count for _, count in guesses)) <= room:
                return
            passes = max((count for name, count in guesses if name != NGRAMS), default=0)
            tokens = len(writers) + sum(_expected(chance, min(count, most)) for _, count, chance in offers)
            gain = tokens / len(writers) * plain / (_step_seconds(timed, rows) + passes * guessing)
            yield Option(guesses, gain, is_timed=bool(guessing) and rows <= timed[-1][0])


def _step_seconds(timed: Sequence[tuple[int, float]], rows: int) -> float:
    """Between the nearest sizes that were timed; past the largest, at half the cost that each row has had."""
    for (fewer, less), (more, longer) in pairwise(timed):
        if rows <= more:
            return less + (longer - less) * (rows - fewer) / (more - fewer)
    (_, plain), (most, longest) = timed[0], timed[-1]
    return longest + max(0, longest - plain) / max(1, most) * (rows - most) / 2


def _better_offer(writer: Writer, length: int, source: str, odds: float) -> tuple[str, int, float]:
    own, others = min(length, writer.ngram_length), min(length, writer.most)
    if source == NGRAMS or _expected(writer.ngram_odds, own) >= _expected(odds, others):
        return NGRAMS, own, writer.ngram_odds
    return source, others, odds


def _expected(odds: float, count: int) -> float:
    return odds * (1 - odds**count) / (1 - odds)


def _rounded(rows: int) -> int:
    """Up to 1, 2, 3, 4, 6, 8, 12 and so on."""
    unit = 1 << max(0, rows.bit_length() - 2)
    return -(-rows // unit) * unit
