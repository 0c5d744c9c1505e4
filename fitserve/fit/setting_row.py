"""What is declared about each setting, once, for the planner, the configuration and the reports."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any


class Unit(Enum):
    COUNT = auto()
    BYTES = auto()
    FACTOR = auto()
    SWITCH = auto()
    CHOICE = auto()  # one of the words that its type lists
    CACHE_TYPE = auto()
    DEVICES = auto()


@dataclass(frozen=True, kw_only=True, eq=False)
class Row:
    unit: Unit

    # With a help text, users can name it: it has a flag, a variable, a key and a field of `Wish`.
    help: str = ""
    short_flag: str | None = None
    metavar: str | None = None  # if not the unit's
    bounds: tuple[int, int] = (0, 2**30)
    spellings: Mapping[str, Any] = field(default_factory=dict)  # further words that it takes; None is automatic
    pinnable: bool = False

    reported: bool = True  # off for one that follows from others, or that is never changed
    rank: Callable[[Any], float] | None = None  # more is better; by default a number's own value
    lowered_because: str = ""  # where one reason always holds

    step: int = 0  # the planner tries its multiples,
    doubles_from: int = 0  # or this value doubled again and again; with neither, only both ends
    moves_weights: bool = False  # so that a change needs them loaded anew

    # llama-server's flag, left out where the value is zero or off; or a function from all settings to flags.
    llama: str | Callable[[Any], Mapping[str, object]] | None = None
