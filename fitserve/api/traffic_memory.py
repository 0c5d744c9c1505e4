"""A bound on the memory that all requests together hold, in the front and in workers."""

import asyncio
from collections.abc import Callable

from fitserve.api import limits
from fitserve.api.errors import ApiError
from fitserve.fit.budget import TrafficBounds
from fitserve.worker import os_setup


class TrafficMemory:
    def __init__(self, bounds: Callable[[], TrafficBounds]) -> None:
        self.bounds = bounds
        self.used = 0
        self._freed = 0  # since the heap last gave memory back

    def released(self, size: int) -> None:
        self._freed += size
        if self._freed > self.bounds().requests // 4:
            self._freed = 0
            asyncio.get_running_loop().call_soon(os_setup.give_back)  # once the request's own frames are gone


class Allowance:
    """What one request holds of it. It asks before it allocates."""

    def __init__(self, memory: TrafficMemory) -> None:
        self._memory, self._bounds = memory, memory.bounds()
        self._held = self._counted = 0

    def take(self, size: int) -> None:
        counted, most = max(0, self._held + size - self._bounds.uncounted), self._bounds.one_request
        if counted > most:
            message = (
                f"This request and its answer would take over {most // limits.MIB} MiB of the server's memory. Send "
                "less, stream the answer, ask for fewer choices, tokens or logprobs, or give the server more memory."
            )
            raise ApiError(message, status=413, code="request_too_large")
        # The more it holds, the more it must leave, so that large requests cannot shut smaller ones out.
        left = self._bounds.requests - self._memory.used - (counted - self._counted)
        if counted > self._counted and left < counted // 4:
            raise ApiError(
                "Other requests hold the memory for this one. Try again shortly.", status=503, code="server_busy"
            )
        self._settle(self._held + size)

    def give_back(self, size: int) -> None:
        self._settle(max(0, self._held - size))

    def release(self) -> None:
        self._memory.released(self._counted)
        self._settle(0)

    def _settle(self, held: int) -> None:
        counted = max(0, held - self._bounds.uncounted)
        self._memory.used += counted - self._counted
        self._held, self._counted = held, counted
