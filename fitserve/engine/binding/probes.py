"""Find out by trying how much memory a device really gives."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from fitserve.engine.binding.library import ggml
from fitserve.engine.binding.log import engine_log
from fitserve.fit.sizes import MiB


class Buffers:
    """Device memory that is allocated only to see whether it can be, or to keep it from others."""

    def __init__(self) -> None:
        self._buffers: list[int] = []

    def take_all_of(self, device: int, size: int) -> bool:
        """Allocate `size` in as few buffers as possible, since a refused one takes nothing from other programs."""
        largest = _largest_buffer(device)
        return all(self._take(device, min(largest, size - start)) for start in range(0, size, largest))

    def take_up_to(self, device: int, most: int) -> int:
        """Allocate ever smaller buffers until the device gives no more, and return their total."""
        taken = 0
        size = _power_of_two_within(min(most, _largest_buffer(device)))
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
        if buffer:
            self._buffers.append(buffer)
        return bool(buffer)


def can_allocate(sizes: Iterable[tuple[int, int]]) -> bool:
    """Whether each device gives its size, all at the same time."""
    with _for_a_moment() as buffers:
        return all(buffers.take_all_of(device, size) for device, size in sizes)


def allocatable(device: int, free: int, needed: int) -> int:
    """How much of its free memory a device really gives. One that gives what is needed is believed about the rest."""
    wanted = max(0, min(free, needed))
    with _for_a_moment() as buffers:
        taken = buffers.take_up_to(device, wanted)
    return free if wanted - taken < MiB else taken


@contextmanager
def _for_a_moment() -> Iterator[Buffers]:
    buffers = Buffers()
    try:
        yield buffers
    finally:
        buffers.free()
    engine_log.forget()


def _largest_buffer(device: int) -> int:
    return int(ggml.backend_buft_get_max_size(ggml.backend_dev_buffer_type(device)))


def _power_of_two_within(size: int) -> int:
    return (1 << size.bit_length()) // 2
