"""A model's life: its states, the events that move it, and the table of moves."""

import asyncio
from dataclasses import dataclass, field
from enum import Enum, auto

from fitserve.fit.budget import Limits
from fitserve.fit.causes import Failure
from fitserve.fit.sharing import Claim
from fitserve.supervisor.job import Refit
from fitserve.worker.process import WorkerFailedError


class State(Enum):
    UNLOADED = auto()
    STANDBY = auto()  # opened and sized, to be planned together with the others
    LOADING = auto()
    READY = auto()
    PLANNING = auto()  # still serving, while it looks for other settings
    REFITTING = auto()  # loading them, by choice
    RECOVERING = auto()  # loading again, after a failure
    DRAINING = auto()  # finishing its answers; new requests wait for its next load
    UNLOADING = auto()
    FAILED = auto()
    STOPPED = auto()


SERVING = frozenset({State.READY, State.PLANNING, State.DRAINING})
LOADED = SERVING | {State.REFITTING, State.RECOVERING, State.UNLOADING}


@dataclass(frozen=True, eq=False)
class Event:
    pass


@dataclass(frozen=True, eq=False, kw_only=True)
class Posted(Event):
    """Comes from another task, which can wait for `done`."""

    done: "asyncio.Future[None]" = field(default_factory=asyncio.Future)


@dataclass(frozen=True, eq=False)
class Size(Posted):
    """Find out how much memory the model needs and wants."""


@dataclass(frozen=True, eq=False)
class Load(Posted):
    at_start: bool = False


@dataclass(frozen=True, eq=False)
class LongerPrompt(Posted):
    prompt: int  # tokens
    answer: int


@dataclass(frozen=True, eq=False)
class Evict(Posted):
    """It is done once the model's memory is free."""

    why: str
    claimant: str | None = None


@dataclass(eq=False)
class Verdict:
    claim: Claim | None = None
    refusal: str = ""  # if it is the limits that leave no room


@dataclass(frozen=True, eq=False)
class TryLimits(Posted):
    """Find out what the model would need and want under these. It changes nothing."""

    limits: Limits
    verdict: Verdict = field(default_factory=Verdict)


@dataclass(frozen=True, eq=False)
class LimitsChanged(Posted):
    too_short: list[int] = field(default_factory=list)  # gets the context that they leave, if answers need more


@dataclass(frozen=True, eq=False)
class Forget(Posted):
    """Do without what failures have taught."""


# The model's own task makes the rest, from what it sees and from how its work ends.


@dataclass(frozen=True, eq=False)
class Crashed(Event):
    """The worker died, hung or failed a step."""

    error: WorkerFailedError


@dataclass(frozen=True, eq=False)
class ReviewDue(Event):
    """It is time to look for better settings."""


@dataclass(frozen=True, eq=False)
class PlanFound(Event):
    refit: Refit


@dataclass(frozen=True, eq=False)
class NoBetterPlan(Event):
    pass


@dataclass(frozen=True, eq=False)
class RefitFailed(Event):
    failure: Failure


@dataclass(frozen=True, eq=False)
class Loaded(Event):
    went_back: bool = False


@dataclass(frozen=True, eq=False)
class GaveUp(Event):
    reason: str


@dataclass(frozen=True, eq=False)
class Drained(Event):
    pass


@dataclass(frozen=True, eq=False)
class Released(Event):
    pass


@dataclass(frozen=True, eq=False)
class Stop(Event):
    pass


# A move to the same state changes nothing. Posted events are taken only between one piece of work and the next.
MOVES: dict[tuple[State, type[Event]], State] = {
    (State.UNLOADED, Size): State.STANDBY,
    (State.UNLOADED, Load): State.LOADING,
    (State.UNLOADED, Evict): State.UNLOADED,
    (State.UNLOADED, TryLimits): State.STANDBY,
    (State.STANDBY, Released): State.UNLOADED,
    (State.STANDBY, Load): State.LOADING,
    (State.STANDBY, Evict): State.UNLOADING,
    (State.LOADING, Loaded): State.READY,
    (State.LOADING, GaveUp): State.FAILED,
    (State.READY, Crashed): State.RECOVERING,
    (State.READY, LongerPrompt): State.PLANNING,
    (State.READY, ReviewDue): State.PLANNING,
    (State.READY, Evict): State.DRAINING,
    (State.PLANNING, PlanFound): State.REFITTING,
    (State.PLANNING, NoBetterPlan): State.READY,
    (State.PLANNING, Evict): State.DRAINING,  # its share of new limits is too small
    (State.PLANNING, RefitFailed): State.RECOVERING,
    (State.REFITTING, Loaded): State.READY,
    (State.REFITTING, RefitFailed): State.RECOVERING,  # back to the plan that worked
    (State.RECOVERING, Loaded): State.READY,
    (State.RECOVERING, GaveUp): State.FAILED,
    (State.DRAINING, Crashed): State.RECOVERING,  # an eviction stays due through any detour
    (State.DRAINING, LongerPrompt): State.PLANNING,
    (State.DRAINING, Evict): State.DRAINING,
    (State.DRAINING, Drained): State.UNLOADING,
    (State.UNLOADING, Released): State.UNLOADED,
    (State.FAILED, Load): State.LOADING,
    (State.FAILED, LongerPrompt): State.FAILED,
    (State.FAILED, Evict): State.FAILED,
    (State.FAILED, TryLimits): State.FAILED,
    **{
        (state, event): State.PLANNING
        for state in (State.READY, State.DRAINING)
        for event in (TryLimits, LimitsChanged, Forget)
    },
    **{(state, event): state for state in (State.UNLOADED, State.FAILED) for event in (LimitsChanged, Forget)},
    **{(state, Stop): State.STOPPED for state in State if state is not State.STOPPED},
}


class IllegalMoveError(Exception):
    pass


def move(state: State, event: Event) -> State:
    try:
        return MOVES[state, type(event)]
    except KeyError:
        raise IllegalMoveError(f"a model that is {state.name} cannot take {type(event).__name__}") from None
