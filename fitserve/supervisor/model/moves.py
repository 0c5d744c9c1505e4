"""The events in a model's life, the table of the moves that they cause, and the inbox for those from other tasks."""

import asyncio
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from fitserve.fit.budget import Limits
from fitserve.fit.causes import Failure
from fitserve.fit.settings import RequestedSettings
from fitserve.fit.sharing import Claim
from fitserve.supervisor.model.load import LoadProgress
from fitserve.supervisor.model.refit import Refit
from fitserve.supervisor.states import State
from fitserve.worker.process import WorkerFailedError

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Event:
    pass


# Other tasks post these, and wait for the reply.


@dataclass(frozen=True, eq=False, kw_only=True)
class Posted(Event, Generic[T]):
    done: "asyncio.Future[T | None]" = field(default_factory=asyncio.Future)

    def reply(self, result: T | None = None) -> None:
        """Only the first reply counts."""
        if not self.done.done():
            self.done.set_result(result)


@dataclass(frozen=True, eq=False)
class Size(Posted[Claim]):
    """Find out how much memory the model needs and wants. Its worker stays open for the load that follows."""


@dataclass(frozen=True, eq=False)
class Load(Posted[None]):
    at_start: bool = False


@dataclass(frozen=True, eq=False)
class Grow(Posted[None]):
    """A prompt needs a longer context. The model's own task makes this event too, for an answer that has filled it."""

    tokens: int


@dataclass(frozen=True, eq=False)
class Unload(Posted[None]):
    """The reply comes once the model's memory is free."""

    why: str


class Verdict(NamedTuple):
    claim: Claim | None = None
    refusal: str = ""  # set if it is the limits that leave no room


@dataclass(frozen=True, eq=False)
class TryLimits(Posted[Verdict]):
    """Find out what the model would need and want under these limits. It changes nothing."""

    limits: Limits
    requested: RequestedSettings | None = None  # in place of the loaded model's own


@dataclass(frozen=True, eq=False)
class LimitsChanged(Posted[int]):
    """The limits or the requested settings are new. If answers would not fit the context, the reply is that context."""


@dataclass(frozen=True, eq=False)
class Forget(Posted[None]):
    """Do without what failures have taught."""


# The model's own task makes the rest, from what it sees and from how its work ends. So none can be stale.


@dataclass(frozen=True, eq=False)
class Loaded(Event):
    went_back: bool = False  # to the settings from before a refit that failed


@dataclass(frozen=True, eq=False)
class GaveUp(Event):
    reason: str
    on_demand: bool = False  # it was a load for a request or an operator


@dataclass(frozen=True, eq=False)
class NeedsRoom(Event):
    """The work cannot go on until the arbiter has evicted other models."""


@dataclass(frozen=True, eq=False)
class RoomMade(Event):
    progress: LoadProgress


@dataclass(frozen=True, eq=False)
class Abandoned(Event):
    """Every request that waited for the load has left."""


@dataclass(frozen=True, eq=False)
class Crashed(Event):
    """The worker died, hung or failed a step."""

    error: WorkerFailedError


@dataclass(frozen=True, eq=False)
class ReviewDue(Event):
    """It is time to look for better settings."""


@dataclass(frozen=True, eq=False)
class RoomWanted(Event):
    """Another model is to load, and would evict this one unless it gives up context that it does not use."""

    newcomer: str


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
class UnloadDue(Event):
    """The arbiter evicts the model, or an `Unload` is still open after a recovery or a refit."""


@dataclass(frozen=True, eq=False)
class EvictionWithdrawn(Event):
    pass


@dataclass(frozen=True, eq=False)
class Drained(Event):
    pass


@dataclass(frozen=True, eq=False)
class Released(Event):
    pass


@dataclass(frozen=True, eq=False)
class Stop(Event):
    """It leads from any state to STOPPED, and cuts work short."""


# Posted events are taken only between one piece of work and the next. A move to the same state starts no work.
MOVES: dict[State, dict[type[Event], State]] = {
    State.UNLOADED: {
        Load: State.LOADING,
        Size: State.SIZING,
        TryLimits: State.SIZING,
        Unload: State.UNLOADED,
        LimitsChanged: State.UNLOADED,
        Forget: State.UNLOADED,
    },
    State.SIZING: {Load: State.LOADING, Released: State.UNLOADED, Unload: State.UNLOADED},
    State.LOADING: {Loaded: State.READY, NeedsRoom: State.WAITING, GaveUp: State.FAILED},
    State.WAITING: {
        RoomMade: State.LOADING,
        Abandoned: State.UNLOADED,
        # An operator's action ends the wait. Requests that still want the model then start a new load.
        Unload: State.UNLOADED,
        LimitsChanged: State.UNLOADED,
        Forget: State.UNLOADED,
        TryLimits: State.SIZING,
    },
    State.READY: {
        Crashed: State.RECOVERING,
        Grow: State.PLANNING,
        ReviewDue: State.PLANNING,
        RoomWanted: State.PLANNING,
        TryLimits: State.PLANNING,
        LimitsChanged: State.PLANNING,
        Forget: State.PLANNING,
        Unload: State.DRAINING,
        UnloadDue: State.DRAINING,
    },
    State.PLANNING: {
        PlanFound: State.REFITTING,
        NoBetterPlan: State.READY,
        NeedsRoom: State.READY,  # it serves on, and takes the event again once there is room
        Unload: State.DRAINING,  # its share of new limits is too small
        RefitFailed: State.RECOVERING,
    },
    State.REFITTING: {Loaded: State.READY, RefitFailed: State.RECOVERING},
    State.RECOVERING: {Loaded: State.READY, GaveUp: State.FAILED},
    State.DRAINING: {
        Drained: State.UNLOADING,
        EvictionWithdrawn: State.READY,
        Crashed: State.RECOVERING,
        Grow: State.PLANNING,
        TryLimits: State.PLANNING,
        LimitsChanged: State.PLANNING,
        Forget: State.PLANNING,
        Unload: State.DRAINING,
    },
    State.UNLOADING: {Released: State.UNLOADED},
    State.FAILED: {
        Load: State.LOADING,
        Grow: State.FAILED,
        Unload: State.FAILED,
        TryLimits: State.FAILED,
        LimitsChanged: State.FAILED,
        Forget: State.FAILED,
    },
    State.STOPPED: {},
}


class IllegalMoveError(Exception):
    pass


def move(state: State, event: Event) -> State:
    if isinstance(event, Stop):
        return State.STOPPED
    if type(event) not in MOVES[state]:
        raise IllegalMoveError(f"a model that is {state.name} cannot take {type(event).__name__}")
    return MOVES[state][type(event)]


class Inbox:
    """How other tasks reach a model's own."""

    def __init__(self) -> None:
        self._events: deque[Posted[Any]] = deque()
        self._woken = asyncio.Event()
        self._closed = False

    async def ask(self, event: Posted[T]) -> T | None:
        """Returns once the event has been dealt with, or the model has stopped."""
        if self._closed:
            return None
        self._events.append(event)
        self.wake()
        return await event.done

    def wake(self) -> None:
        """Have the task look again at its worker, its requests and the arbiter."""
        self._woken.set()

    def take(self) -> Posted[Any] | None:
        """The oldest event for which someone still waits."""
        while self._events:
            event = self._events.popleft()
            if not event.done.cancelled():
                return event
        return None

    async def wait(self, seconds: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._woken.wait()
        self._woken.clear()

    def close(self) -> None:
        self._closed = True
        while event := self.take():
            event.reply()
