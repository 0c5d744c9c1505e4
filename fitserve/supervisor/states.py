"""The states that a model can be in. `model/moves.py` has the moves between them."""

from enum import Enum, auto

from fitserve.protocol.status import StateName


class State(Enum):
    UNLOADED = auto()
    SIZING = auto()  # opened to find out how much memory it needs
    LOADING = auto()
    WAITING = auto()  # for other models to unload, before its load goes on
    READY = auto()
    PLANNING = auto()  # still serving, while it looks for other settings
    REFITTING = auto()  # loading those settings, by choice
    RECOVERING = auto()  # loading again, after a failure
    DRAINING = auto()  # finishing its answers; new requests wait
    UNLOADING = auto()
    FAILED = auto()
    STOPPED = auto()


SERVING = frozenset({State.READY, State.PLANNING, State.DRAINING})
LOADED = SERVING | {State.REFITTING, State.RECOVERING, State.UNLOADING}  # it holds memory, or soon will again

NAMES: dict[State, StateName] = {  # as /status shows them
    State.UNLOADED: "unloaded",
    State.SIZING: "unloaded",
    State.LOADING: "loading",
    State.WAITING: "loading",
    State.READY: "ready",
    State.PLANNING: "ready",
    State.REFITTING: "refitting",
    State.RECOVERING: "recovering",
    State.DRAINING: "unloading",
    State.UNLOADING: "unloading",
    State.FAILED: "failed",
    State.STOPPED: "unloaded",
}
