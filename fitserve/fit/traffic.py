"""How much host memory requests may make the server hold. Each bound is enforced, and plans leave room for them all."""

import math
from functools import lru_cache

from msgspec import Struct

from fitserve.fit.sizes import GiB, MiB

KiB = 1024
USUAL_QUEUE = 256
QUICK_INTAKES = 3  # processes, beside the one for slow calls
INTAKE_PROCESSES_BYTES = 40 * MiB  # what forks copy of their parent's pages, and their libraries
CONNECTION_BYTES = 224 * KiB  # headers, and what is read or written ahead
UNREAD_TOKEN_BYTES = 130
BYTES_PER_PIXEL = 32  # in a worker, from a picture's decoding to the projector's input
PROJECTOR_PIXELS = 2048 * 2048  # about the most that a projector looks at


class TrafficBounds(Struct, frozen=True, kw_only=True):
    requests: int  # all bodies and answers, with their copies in workers
    uncounted: int  # of each request, so that small ones pass whatever large ones hold
    connections: int
    unread_tokens: int  # of each answer, with their alternatives; a slower reader gives up its slot
    queue: int
    quick_intake: int  # each process
    slow_intake: int
    slow_stack: int  # some tokenizers recurse once for each letter of a word
    grammars: int  # the lexer states of all running answers
    pixels: int  # a larger picture is scaled down as it is decoded

    @property
    def one_request(self) -> int:
        return self.requests * 25 // 32

    @property
    def total(self) -> int:
        """With every bound reached at once, but for pictures, which only some models take."""
        front = self.requests + self.connections * (CONNECTION_BYTES + self.uncounted)
        front += self.queue * self.unread_tokens * UNREAD_TOKEN_BYTES
        intake = QUICK_INTAKES * self.quick_intake + self.slow_intake + self.slow_stack + INTAKE_PROCESSES_BYTES
        return front + intake + self.grammars

    @property
    def pictures(self) -> int:
        return BYTES_PER_PIXEL * self.pixels


@lru_cache(maxsize=8)
def traffic_bounds(memory: int, max_queue: int = USUAL_QUEUE) -> TrafficBounds:
    """Past 1 GiB they grow with the square root of the memory, so that a large machine keeps most for its models."""
    scale = min(memory / GiB, math.sqrt(memory / GiB))

    def scaled(at_one_gib: int, least: int, most: int, unit: int = 1) -> int:
        return unit * max(least, min(most, round(at_one_gib * scale)))

    connections = scaled(256, 64, 1024)
    return TrafficBounds(
        requests=scaled(96, 16, 512, MiB),
        uncounted=scaled(32, 32, 128, KiB),
        connections=max(connections, 2 * max_queue) if max_queue > USUAL_QUEUE else connections,
        unread_tokens=scaled(1024, 256, 4096),
        queue=max_queue,
        quick_intake=scaled(20, 16, 192, MiB),
        slow_intake=scaled(128, 32, 640, MiB),
        slow_stack=scaled(16, 8, 64, MiB),
        grammars=scaled(32, 16, 256, MiB),
        pixels=max(PROJECTOR_PIXELS // 4, min(PROJECTOR_PIXELS, PROJECTOR_PIXELS * memory // (3 * GiB))),
    )


class Traffic(Struct, frozen=True):
    """What a server's bounds follow from."""

    memory: int  # a container's limit, or else what was free at the start; less where that would cramp a model
    max_queue: int = USUAL_QUEUE

    @property
    def bounds(self) -> TrafficBounds:
        return traffic_bounds(self.memory, self.max_queue)

    def within(self, *sizes: int | None) -> "Traffic":
        return Traffic(min([self.memory, *(size for size in sizes if size is not None)]), self.max_queue)

    def smaller(self) -> list["Traffic"]:
        """Each holds about half as much as the one before, down to the least."""
        sizes = [self.memory]
        while traffic_bounds(sizes[-1]) != traffic_bounds(0):
            sizes.append(sizes[-1] // (4 if sizes[-1] > GiB else 2))
        return [self.within(size) for size in sizes[1:]]
