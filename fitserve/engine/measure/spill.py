"""Notice a card whose driver refuses nothing, and moves what does not fit to slow system memory."""

import time
from collections import Counter
from collections.abc import Sequence

from fitserve.engine.binding import probes
from fitserve.engine.binding.devices import Devices
from fitserve.engine.binding.library import EngineError
from fitserve.fit.causes import Cause, Failure
from fitserve.fit.sizes import MiB

LOOK_EVERY_SECONDS = 2
LOOKS_IN_A_ROW = 3  # a reload costs more than a spill of a moment
PAST_THE_CARD = 16 * MiB


class SpillWatch:
    """Looks at the cards of one load, whenever the worker's loop finds that a look is due."""

    def __init__(self, devices: Devices, names: Sequence[str]) -> None:
        self._devices = devices
        self._names = names
        self._spills_in_a_row = Counter[str]()
        self._due = time.monotonic() + LOOK_EVERY_SECONDS

    @property
    def seconds_left(self) -> float:
        return max(0, self._due - time.monotonic())

    def look(self, *, in_a_row: int = LOOKS_IN_A_ROW) -> None:
        """Check each card, and raise `EngineError` once one has been over its size that many times in a row."""
        self._due = time.monotonic() + LOOK_EVERY_SECONDS
        for name in self._names:
            if self._spills(name):
                self._spills_in_a_row[name] += 1
            else:
                self._spills_in_a_row[name] = 0
            if self._spills_in_a_row[name] >= in_a_row:
                words = f"{name} is over its size, and its driver is using slow system memory instead"
                raise EngineError(Failure(Cause.SPILL, name, words=words))

    def _spills(self, name: str) -> bool:
        """Whether a card has no free memory and still gives more. One that is merely full refuses."""
        if not self._is_full(name):
            return False
        gives_more = probes.can_allocate([(self._devices.handle(name), PAST_THE_CARD)])
        return gives_more and self._is_full(name)  # room may have been made just then

    def _is_full(self, name: str) -> bool:
        return self._devices.free_bytes([name]).get(name) == 0
