"""Tell whether a worker was running its head or its draft model when it failed, even if it died without a word."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from fitserve.fit.causes import Cause

SUSPECTS = (Cause.HEAD, Cause.DRAFT)


class DraftingFlag:
    """A pipe that holds one byte while the worker drafts. The front looks only after a failure."""

    def __init__(self) -> None:
        self.descriptors: tuple[int, ...] = ()  # to read and to write; none in a worker that only plans

    def open(self) -> None:
        self.descriptors = os.pipe()
        os.set_blocking(self.descriptors[0], False)

    def close(self) -> None:
        for descriptor in self.descriptors:
            os.close(descriptor)
        self.descriptors = ()

    @contextmanager
    def raised(self, suspect: Cause) -> Iterator[None]:
        """An exception leaves it raised."""
        if self.descriptors:
            os.write(self.descriptors[1], bytes([SUSPECTS.index(suspect)]))
        yield
        self.take()

    def take(self) -> Cause | None:
        """Lower it, and return what it was raised for."""
        try:
            return SUSPECTS[os.read(self.descriptors[0], 1)[0]] if self.descriptors else None
        except BlockingIOError:
            return None


drafting_flag = DraftingFlag()  # the worker's end
