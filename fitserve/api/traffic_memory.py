"""A bound on the memory that all requests together hold in the front."""

from fitserve.api import limits
from fitserve.api.errors import ApiError

UNCOUNTED_BYTES = 2**17  # of each request, so that small ones pass whatever large ones hold


class TrafficMemory:
    def __init__(self) -> None:
        self.free = limits.TRAFFIC_BYTES


class Allowance:
    """What one request holds of it. It asks before it allocates."""

    def __init__(self, memory: TrafficMemory) -> None:
        self._memory = memory
        self._held = self._counted = 0

    def take(self, size: int) -> None:
        counted = max(0, self._held + size - UNCOUNTED_BYTES)
        if counted > limits.REQUEST_BYTES:
            message = (
                f"This request and its answer would take over {limits.REQUEST_BYTES // limits.MIB} MiB of the server's "
                "memory. Stream the answer, or ask for fewer choices, tokens, logprobs or inputs."
            )
            raise ApiError(message, status=413, code="request_too_large")
        # The more it holds, the more it must leave, so that large requests cannot shut smaller ones out.
        if counted > self._counted and self._memory.free - (counted - self._counted) < counted // 4:
            raise ApiError(
                "Other requests hold the memory for this one. Try again shortly.", status=503, code="server_busy"
            )
        self._settle(self._held + size)

    def give_back(self, size: int) -> None:
        self._settle(max(0, self._held - size))

    def release(self) -> None:
        self._settle(0)

    def _settle(self, held: int) -> None:
        counted = max(0, held - UNCOUNTED_BYTES)
        self._memory.free += self._counted - counted
        self._held, self._counted = held, counted
