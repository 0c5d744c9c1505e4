"""One run of attempts to load a model, and what it has found out so far."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fitserve.fit.attempt import Attempt, Fallback
from fitserve.fit.learned_limits import LearnedLimits
from fitserve.fit.plan import Plan, Proposal
from fitserve.fit.recovery.retry import Setback

Floors = Callable[[], Sequence[int]]  # contexts that requests need, the most generous first


@dataclass(kw_only=True)
class Job:
    floors: Floors = tuple
    evicts: bool = False
    # Only for a refit by choice, which ends as soon as its next plan would not serve its purpose.
    is_worth_loading: Callable[[Plan], bool] | None = None

    from_ledger: bool = False  # whether the next plan is the model's first, which starts from the ledger
    inherited: bool = False
    learned: LearnedLimits = field(default_factory=LearnedLimits)
    lessons_in_reserve: LearnedLimits | None = None  # fewer, for when nothing fits under `lessons`
    fallbacks: tuple[Fallback, ...] = ()  # in force
    next: Proposal | None = None  # to load without planning again
    failed: Attempt | None = None  # what the next plan must answer
    learnt_from_failed: bool = False
    remedied: bool = False  # whether any failure had a remedy
    setbacks: list[Setback] = field(default_factory=list)
    pause: float = 0.0

    @property
    def by_choice(self) -> bool:
        return self.is_worth_loading is not None

    def answer(self, failed: Attempt) -> None:
        self.failed, self.learnt_from_failed, self.next = failed, False, None

    def start_over(self) -> None:
        """Nothing that was learnt holds for another file."""
        self.from_ledger, self.inherited, self.next, self.failed = True, False, None, None
        self.learned, self.lessons_in_reserve, self.fallbacks = LearnedLimits(), None, ()


class Refit(NamedTuple):
    """A reload by choice."""

    job: Job
    reason: Literal["comeback", "longer_prompt", "limit"]  # as the metrics count it
    why: str  # as the log says it
