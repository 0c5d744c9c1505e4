"""Choose whose draft tokens to verify, and how many, by the tokens a second that measured times promise.

A step longer than any that was timed lately is taken to be cheap. So what might pay is tried now and then.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from fitserve.fit.settings import Settings

NGRAM = "ngram"
LONGEST_MODEL_DRAFT = 8  # from a head or a draft model that takes a pass for each token
LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
TIMES_HOLD_FOR_STEPS = 512
LEAST_SPEEDUP = 1.03
SHALLOW = 4096  # tokens; past that, each doubling of the cache is another workload
WEIGHT_OF_THE_PRIOR = 4  # in tokens
DECAY = 0.96  # what is left of an acceptance rate's past after each token


def most_draft_tokens(settings: Settings, *, room: int, sequences: int) -> int:
    """How many draft tokens one step may have in all.

    They stay in the first ubatch, since a later one may reuse window cells that taking them back needs.
    """
    return min(settings.most_draft_tokens, min(room, settings.ubatch) - sequences, settings.context // 16)


class Workload(NamedTuple):
    """Steps of one workload take about as long as each other."""

    sequences: int
    depth_class: int

    @classmethod
    def of(cls, sequences: int, cached_tokens: int) -> "Workload":
        return cls(sequences, (cached_tokens // SHALLOW).bit_length())


class AcceptanceRate:
    """The recent chance that a draft token is accepted, given that those before it were."""

    def __init__(self, prior: float) -> None:
        self._prior = prior
        self._accepted = 0.0
        self._tried = 0.0

    @property
    def chance(self) -> float:
        return (self._accepted + self._prior * WEIGHT_OF_THE_PRIOR) / (self._tried + WEIGHT_OF_THE_PRIOR)

    @property
    def is_tried(self) -> bool:
        return self._tried > 0

    def update(self, draft: Sequence[int], actual: Sequence[int]) -> None:
        for drafted, token in zip(draft, actual, strict=False):
            self._accepted *= DECAY
            self._tried = self._tried * DECAY + 1
            if drafted != token:
                return
            self._accepted += 1

    def fade(self) -> None:
        """Drift back to the prior by one step, so that a drafter that was given up is tried again."""
        left = 1 - 2 / TIMES_HOLD_FOR_STEPS
        self._accepted *= left
        self._tried *= left


class Prospect(NamedTuple):
    """What one decoding sequence could draft."""

    longest: int  # that it has room for
    ngram_length: int
    ngram_chance: float


class Source(NamedTuple):
    """A head or a draft model, as the policy sees it."""

    name: str
    chance: float
    longest: int
    drafts_in_one_pass: bool


ONLY_NGRAMS = Source(NGRAM, 0, 0, drafts_in_one_pass=False)


class DraftChoice(NamedTuple):
    """Where one sequence's draft comes from."""

    source: str
    length: int
    chance: float

    @property
    def expected_tokens(self) -> float:
        return self.chance * (1 - self.chance**self.length) / (1 - self.chance)


class DraftPlan(NamedTuple):
    """The drafts of one step."""

    choices: list[DraftChoice]
    speedup: float  # in tokens a second, against a step without drafts
    is_timed: bool  # so the speedup rests on measurements alone


class Sample(NamedTuple):
    seconds: float
    draft_tokens: int


class Timing:
    """The latest times of one kind of work. `now` counts steps."""

    def __init__(self) -> None:
        self._samples: deque[Sample] = deque(maxlen=5)
        self._last_step = 0

    def record(self, now: int, sample: Sample) -> None:
        if self._is_stale(now):
            self._samples.clear()
        self._samples.append(sample)
        self._last_step = now

    def typical(self, now: int) -> Sample | None:
        """The low median. It takes two samples, since the first step of a new shape also builds its graph."""
        if len(self._samples) < 2 or self._is_stale(now):
            return None
        return sorted(self._samples)[(len(self._samples) - 1) // 2]

    def _is_stale(self, now: int) -> bool:
        return now - self._last_step > TIMES_HOLD_FOR_STEPS


class DraftLengthPolicy:
    """Times steps and drafters, and plans the drafts that promise the most tokens a second."""

    def __init__(self) -> None:
        self._now = 0
        self._steps: defaultdict[Workload, defaultdict[int, Timing]] = defaultdict(lambda: defaultdict(Timing))
        self._drafting: defaultdict[tuple[Workload, str], Timing] = defaultdict(Timing)

    def record_step(self, workload: Workload, draft_tokens: int, seconds: float) -> None:
        self._now += 1
        self._steps[workload][_size_class(draft_tokens)].record(self._now, Sample(seconds, draft_tokens))

    def record_drafting(self, workload: Workload, source: str, seconds_per_pass: float) -> None:
        self._drafting[workload, source].record(self._now, Sample(seconds_per_pass, 1))

    def plain_seconds(self, workload: Workload) -> float | None:
        """How long a step without drafts takes, if that is known."""
        sample = self._steps[workload][0].typical(self._now)
        return sample.seconds if sample else None

    def choose(
        self, workload: Workload, prospects: Sequence[Prospect], sources: Iterable[Source], *, room: int, alike: bool
    ) -> DraftPlan | None:
        """Choose the best plan, if any pays."""
        plans: list[DraftPlan] = []
        for source in (ONLY_NGRAMS, *sources):
            plans += self.plans(workload, prospects, source, room=room, alike=alike)
        best = max(plans, key=lambda plan: plan.speedup, default=None)
        return best if best and best.speedup >= LEAST_SPEEDUP else None

    def plans(
        self, workload: Workload, prospects: Sequence[Prospect], source: Source, *, room: int, alike: bool
    ) -> Iterator[DraftPlan]:
        """Make a plan for each draft length that fits the room. With `alike`, all sequences draft as many tokens."""
        plain_seconds = self.plain_seconds(workload)
        if not plain_seconds:
            return
        timed = self._timed_steps(workload)
        drafting = self._drafting[workload, source.name].typical(self._now)
        pass_seconds = drafting.seconds if drafting else 0
        if source is ONLY_NGRAMS:
            longest = max(prospect.ngram_length for prospect in prospects)
        else:
            longest = min(max(prospect.longest for prospect in prospects), source.longest)

        for length in (*(length for length in LENGTHS if length < longest), longest):
            choices = [_better_choice(prospect, length, source) for prospect in prospects]
            if alike:
                shortest = min(choice.length for choice in choices)
                choices = [choice._replace(length=shortest) for choice in choices]
            draft_tokens = sum(choice.length for choice in choices)
            if not 0 < draft_tokens <= room:
                return
            passes = max((choice.length for choice in choices if choice.source != NGRAM), default=0)
            if source.drafts_in_one_pass:
                passes = min(passes, 1)
            seconds = _step_seconds(timed, draft_tokens) + passes * pass_seconds
            tokens_per_sequence = 1 + sum(choice.expected_tokens for choice in choices) / len(choices)
            is_timed = pass_seconds > 0 and draft_tokens <= timed[-1].draft_tokens
            yield DraftPlan(choices, tokens_per_sequence * plain_seconds / seconds, is_timed)

    def _timed_steps(self, workload: Workload) -> list[Sample]:
        """The typical step of each size that is known, smallest first."""
        samples = (timing.typical(self._now) for timing in self._steps[workload].values())
        return sorted(filter(None, samples), key=lambda sample: sample.draft_tokens)


def _step_seconds(timed: Sequence[Sample], draft_tokens: int) -> float:
    """Estimate a step's time between the nearest sizes that were timed. Past the largest, a token costs half price."""
    for smaller, larger in pairwise(timed):
        if draft_tokens <= larger.draft_tokens:
            share = (draft_tokens - smaller.draft_tokens) / (larger.draft_tokens - smaller.draft_tokens)
            return smaller.seconds + share * (larger.seconds - smaller.seconds)
    plain, largest = timed[0], timed[-1]
    token_seconds = max(0, largest.seconds - plain.seconds) / max(1, largest.draft_tokens)
    return largest.seconds + (draft_tokens - largest.draft_tokens) * token_seconds / 2


def _better_choice(prospect: Prospect, length: int, source: Source) -> DraftChoice:
    """Draft from `source`, unless the sequence's own n-gram promises as much."""
    from_ngram = DraftChoice(NGRAM, min(length, prospect.ngram_length), prospect.ngram_chance)
    if source is ONLY_NGRAMS:
        return from_ngram
    from_model = DraftChoice(source.name, min(length, prospect.longest), source.chance)
    return from_ngram if from_ngram.expected_tokens >= from_model.expected_tokens else from_model


def _size_class(draft_tokens: int) -> int:
    """Round up to 0, 1, 2, 3, 4, 6, 8, 12, 16 and so on."""
    unit = 1 << max(0, draft_tokens.bit_length() - 2)
    return math.ceil(draft_tokens / unit) * unit
