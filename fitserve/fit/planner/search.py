"""Find the best value of one setting that fits, in few dry runs."""

from collections.abc import Callable, Sequence
from typing import Any

from fitserve.fit.settings import ROWS

Room = dict[str, int] | None  # None where the engine refuses


def values_between(setting: str, current: Any, best: Any) -> list[Any]:
    """From `current` to `best`, both included."""
    between: Sequence[int] = ()
    if step := ROWS[setting].step:
        between = range(current - 1, best, -1) if best < current else range((current // step + 1) * step, best, step)
    elif least := ROWS[setting].doubles_from:
        between = [least << power for power in range(best.bit_length()) if current < least << power < best]
    return [current, *between, best]


def last_that_fits(values: Sequence[Any], room_at: Callable[[Any], Room]) -> Any:
    """The first of `values` is known to fit. Memory is close to linear in a setting, so interpolate."""
    low, high = 0, len(values) - 1
    high_room = room_at(values[high])
    if _fits(high_room):
        return values[high]
    low_room, poor_guesses = room_at(values[low]), 0
    while (span := high - low) > 1:
        share = _crossing(low_room, high_room) if poor_guesses < 3 else 0.5
        guess = min(max(low + int(span * share), low + 1), high - 1)
        room = room_at(values[guess])
        if _fits(room):
            low, low_room = guess, room
        else:
            high, high_room = guess, room
        poor_guesses += high - low > span / 2
    return values[low]


def _fits(room: Room) -> bool:
    return room is not None and all(left >= 0 for left in room.values())


def _crossing(low: Room, high: Room) -> float:
    if low is None or high is None:
        return 0.5
    return min(
        (max(0, low[limit]) / max(1, low[limit] - left) for limit, left in high.items() if left < 0), default=0.5
    )
