"""Notice a card whose driver refuses nothing, and moves what does not fit to slow system memory."""

import time
from collections import Counter
from collections.abc import Sequence

from fitserve.engine import trials
from fitserve.engine.binding.library import EngineError
from fitserve.engine.devices import Devices
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.sizes import MiB

LOOK_EVERY_SECONDS = 2
LOOKS_IN_A_ROW = 3  # a reload costs more than a spill of a moment
PAST_THE_CARD = 16 * MiB


class SpillWatch:
    def __init__(self, devices: Devices, names: Sequence[str]) -> None:
        self._devices, self._names = devices, names
        self._in_a_row = Counter[str]()
        self._due = time.monotonic() + LOOK_EVERY_SECONDS

    @property
    def seconds_left(self) -> float:
        return max(0, self._due - time.monotonic())

    def look(self, *, in_a_row: int = LOOKS_IN_A_ROW) -> None:
        """Raises `EngineError` once a card has been over its size that many times."""
        self._due = time.monotonic() + LOOK_EVERY_SECONDS
        for name in self._names:
            self._in_a_row[name] = self._in_a_row[name] + 1 if self._spills(name) else 0
            if self._in_a_row[name] >= in_a_row:
                words = f"{name} is over its size, and its driver is using slow system memory instead"
                raise EngineError(Failure(Cause.SPILL, name, words=words))

    def _spills(self, name: str) -> bool:
        """Free memory stops at zero. A card that is merely full refuses more, unless room was made just then."""
        return (
            self._is_full(name) and trials.gives([(self._devices.handle(name), PAST_THE_CARD)]) and self._is_full(name)
        )

    def _is_full(self, name: str) -> bool:
        return self._devices.free([name]).get(name) == 0
