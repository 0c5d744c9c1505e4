"""The guesses of each step: gather what every source offers, let the clock choose, and learn from the outcome."""

import time
from collections import Counter
from collections.abc import Sequence as Listed
from weakref import WeakKeyDictionary

from fitserve.engine.context import Context
from fitserve.engine.guessing.head import HeadGuesser
from fitserve.engine.guessing.ngrams import NgramGuesser
from fitserve.engine.guessing.pace import MUST_GAIN, NGRAMS, Load, Odds, Pace, Writer
from fitserve.engine.guessing.source import Ask, Source
from fitserve.engine.reuse.prefixes import Slot
from fitserve.engine.sequence import Sequence
from fitserve.fit.planner.speed import USUAL_HEAD_ODDS
from fitserve.fit.settings import Settings
from fitserve.protocol.messages import Tally

SHALLOW = 4096  # tokens; past that, each doubling of the cache is another load
NO_TOKEN = -1


def most_guesses(settings: Settings, *, room: int, writing: int) -> int:
    """In one step. They stay in the first ubatch: a later one may reuse window cells that taking them back needs."""
    return min(settings.guesses, min(room, settings.ubatch) - writing, settings.context // 16)


class Guesser:
    def __init__(self, context: Context, *, enabled: bool) -> None:
        self.enabled = enabled
        self.head: HeadGuesser | None = None
        self._settings, self._pace = context.settings, Pace()
        self._sources: dict[str, Source] = {}
        self._ngrams: WeakKeyDictionary[Sequence, NgramGuesser] = WeakKeyDictionary()
        self._odds: dict[str, Odds] = {}
        self._head_pays = context.settings.all_on_gpus(context.file.shape.layers)  # until the clock has spoken
        self._load: Load = 0, 0
        self._asked: dict[Sequence, tuple[str, int]] = {}
        self._guessing_seconds = 0.0
        self._tally = Tally(drafted=Counter(), accepted=Counter())

    def add(self, source: Source) -> None:
        self._sources[source.name], self._odds[source.name] = source, Odds(USUAL_HEAD_ODDS)
        if isinstance(source, HeadGuesser):
            self.head = source
            self.before_a_prompt()

    def before_a_prompt(self) -> None:
        if self.head:
            self.head.read_prompts(self._head_pays)

    def guess(self, writing: Listed[tuple[Sequence, Slot]], room: int) -> list[list[int]]:
        settings, self._asked, self._guessing_seconds = self._settings, {}, 0.0
        self._load = len(writing), (sum(len(slot.tokens) for _, slot in writing) // SHALLOW).bit_length()
        guesses: list[list[int]] = [[] for _ in writing]
        if not self.enabled or (room := most_guesses(settings, room=room, writing=len(writing))) <= 0:
            return guesses
        offers, writers = [], []
        for sequence, _ in writing:
            left = min(sequence.limit - 1, settings.context) - len(sequence.tokens)
            most = max(0, min(left, settings.rollback or room))
            ngrams = self._ngrams.get(sequence) or self._ngrams.setdefault(sequence, NgramGuesser())
            ngram, odds = ngrams.offer(sequence.tokens, most)
            offers.append(ngram)
            writers.append(Writer(most, len(ngram), odds))
        if not (writers and (self._sources or any(offers))):
            return guesses
        for each in self._odds.values():
            each.fade()
        # A recurrent model computes sequences together only as far as they are equally long.
        alike, chances = bool(settings.rollback), {name: each.chance for name, each in self._odds.items()}
        if not (option := self._pace.choose(self._load, writers, chances, room=room, alike=alike)):
            return guesses
        self._asked = {sequence: asked for (sequence, _), asked in zip(writing, option.guesses, strict=True)}
        found = self._from_a_model(writing)
        guesses = [
            (ngram if source == NGRAMS else found.get(sequence, []))[:count]
            for (sequence, _), ngram, (source, count) in zip(writing, offers, option.guesses, strict=True)
        ]
        return [each[: min(map(len, guesses))] for each in guesses] if alike else guesses

    def settle(self, sequence: Sequence, guess: list[int], sampled: list[int]) -> int:
        """Returns how many guesses were right."""
        if not (asked := self._asked.get(sequence)):
            return 0
        source, count = asked
        right = sum(token == guessed for token, guessed in zip(sampled, guess, strict=False))
        if source != NGRAMS:  # one that gave up early would have been wrong
            self._odds[source].compare([*guess, NO_TOKEN][:count], sampled)
        self._tally.drafted[source] += len(guess)
        self._tally.accepted[source] += right
        return right

    def note_step(self, *, guessed: int, tokens: int, depth: int, seconds: float) -> None:
        """For a step that only wrote. The time includes that of guessing."""
        self._pace.note_step(self._load, guessed, seconds - self._guessing_seconds)
        if self._load[0] == 1:
            self._tally.tokens, self._tally.seconds = self._tally.tokens + tokens, self._tally.seconds + seconds
            self._tally.depth = depth
        if self.head and self._guessing_seconds:
            self._judge_head(self.head.name)

    def take_tally(self) -> Tally:
        tally, self._tally = self._tally, Tally(drafted=Counter(), accepted=Counter())
        if tally.tokens:
            tally.step_seconds = self._pace.plain_seconds((1, (tally.depth // SHALLOW).bit_length()))
        return tally

    def _from_a_model(self, writing: Listed[tuple[Sequence, Slot]]) -> dict[Sequence, list[int]]:
        askers = [(sequence, slot) for sequence, slot in writing if self._asked[sequence][0] != NGRAMS]
        if not askers:
            return {}
        name, count = max(self._asked[sequence] for sequence, _ in askers)
        asks = [
            Ask(slot.id, sequence.tokens, sequence.position(len(slot.tokens)), sequence.story.scope)
            for sequence, slot in askers
        ]
        started = time.perf_counter()
        found = self._sources[name].guess(asks, count)
        self._guessing_seconds = time.perf_counter() - started
        if found is None:
            for sequence, _ in askers:
                del self._asked[sequence]
            return {}
        passes = min(count, 1 + max(map(len, found)))
        self._pace.note_guessing(self._load, name, self._guessing_seconds / passes)
        return {sequence: guess for (sequence, _), guess in zip(askers, found, strict=True)}

    def _judge_head(self, name: str) -> None:
        settings, count = self._settings, self._load[0]
        writers = [Writer(settings.rollback or settings.guesses, 0, 0)] * count
        options = self._pace.options(
            self._load, writers, name, self._odds[name].chance, room=settings.guesses, alike=True
        )
        if gains := [each.gain for each in options if each.is_timed]:
            if count == 1:
                self._tally.head_gain = max(1.0, *gains)
            if count == 1 or max(gains) >= MUST_GAIN:  # a crowd says nothing about the next answer alone
                self._head_pays = max(gains) >= MUST_GAIN
