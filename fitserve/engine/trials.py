"""Find out by allocating what a device really gives."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from fitserve.engine.binding.library import ggml
from fitserve.engine.log import engine_log
from fitserve.fit.sizes import MiB


class Buffers:
    def __init__(self) -> None:
        self._buffers: list[int] = []

    def take_all_of(self, device: int, size: int) -> bool:
        """In as few buffers as the backend allows, since one that is refused takes nothing from other programs."""
        largest = _largest_buffer(device)
        return all(self._take(device, min(largest, size - start)) for start in range(0, size, largest))

    def take_up_to(self, device: int, most: int) -> int:
        """In ever smaller buffers, until the device gives no more."""
        taken, size = 0, 1 << min(most, _largest_buffer(device)).bit_length() >> 1
        while size >= MiB:
            if taken + size <= most and self._take(device, size):
                taken += size
            else:
                size //= 2
        return taken

    def free(self) -> None:
        while self._buffers:
            ggml.backend_buffer_free(self._buffers.pop())

    def _take(self, device: int, size: int) -> bool:
        with engine_log.quiet():
            buffer = ggml.backend_buft_alloc_buffer(ggml.backend_dev_buffer_type(device), size)
        self._buffers += [buffer] if buffer else []
        return bool(buffer)


def gives(sizes: Iterable[tuple[int, int]]) -> bool:
    """Whether each device gives its size, all at the same time."""
    with _for_a_moment() as buffers:
        return all(buffers.take_all_of(device, size) for device, size in sizes)


def allocatable(device: int, free: int, needed: int) -> int:
    """A device that gives what is needed is believed about the rest."""
    most = max(0, min(free, needed))
    with _for_a_moment() as buffers:
        taken = buffers.take_up_to(device, most)
    return free if most - taken < MiB else taken


def _largest_buffer(device: int) -> int:
    return int(ggml.backend_buft_get_max_size(ggml.backend_dev_buffer_type(device)))


@contextmanager
def _for_a_moment() -> Iterator[Buffers]:
    buffers = Buffers()
    try:
        yield buffers
    finally:
        buffers.free()
    engine_log.forget()
