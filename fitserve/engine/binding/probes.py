"""Find out by trying what a device really gives: how much memory, and how many bytes of weights a second."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import c_int, c_void_p
from statistics import median_low

from fitserve.engine.binding.library import CPU, InitParams, backend_function, ggml, thread_pool
from fitserve.engine.binding.log import engine_log
from fitserve.fit.sizes import MiB

F32 = 0
FILLER = 0x11  # finite and normal in every type; and memory that was never written would be read from a cache
MOST_PRODUCTS = 2000  # of a graph's usual 2,048 nodes
MOST_PRODUCT_BYTES = 16 * MiB
LEAST_GRAPH_SECONDS = 0.01  # so that starting a graph does not count
ENOUGH_SECONDS = 0.05
MOST_RUNS = 5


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


def measure_bandwidth(device: int, matrix: tuple[int, int, int], size: int, threads: int) -> float | None:
    """Time how many bytes of weights a device reads a second, by multiplying matrices with a vector.

    `matrix` is the type and shape that the model has most of. Returns None unless the device gives `size` bytes.
    """
    ggml_type, columns, rows = matrix
    row_bytes = ggml.row_size(ggml_type, columns)
    rows = max(1, min(rows, size // row_bytes))
    count = max(1, min(MOST_PRODUCTS, size // (rows * row_bytes)))
    with ExitStack() as stack:
        stack.enter_context(engine_log.quiet())
        backend = ggml.backend_dev_init(device, None)
        if not backend:
            return None
        stack.callback(ggml.backend_free, backend)
        _use_threads(device, backend, threads)

        tensors = ggml.init(InitParams(4 * MiB, None, True))
        stack.callback(ggml.free, tensors)
        vector = ggml.new_tensor_2d(tensors, F32, columns, 1)
        matrices = [ggml.new_tensor_2d(tensors, ggml_type, columns, rows) for _ in range(count)]
        # The products are memory too, so a tall matrix gets fewer.
        product_count = max(count, min(MOST_PRODUCTS, MOST_PRODUCT_BYTES // (4 * rows)))
        products = [ggml.mul_mat(tensors, matrices[index % count], vector) for index in range(product_count)]
        if not ggml.backend_supports_op(backend, products[0]):
            return None

        buffer = ggml.backend_alloc_ctx_tensors(tensors, backend)
        if not buffer:
            return None
        stack.callback(ggml.backend_buffer_free, buffer)
        ggml.backend_buffer_clear(buffer, FILLER)

        seconds = _seconds_per_product(backend, tensors, products[:count])
        if seconds and seconds * count < LEAST_GRAPH_SECONDS:
            enough = int(LEAST_GRAPH_SECONDS / seconds) + 1
            seconds = _seconds_per_product(backend, tensors, products[:enough])
        return rows * row_bytes / seconds if seconds else None


def _seconds_per_product(backend: int, tensors: int, products: list[int]) -> float | None:
    """Time a graph of these products. It takes the low median of several runs, as the first may compile kernels."""
    graph = ggml.new_graph(tensors)
    for product in products:
        ggml.build_forward_expand(graph, product)
    times: list[float] = []
    while len(times) < 2 or (len(times) < MOST_RUNS and sum(times) < ENOUGH_SECONDS):
        started = time.perf_counter()
        if ggml.backend_graph_compute(backend, graph) != 0:
            return None
        times.append(time.perf_counter() - started)
    return median_low(times) / len(products)


def _use_threads(device: int, backend: int, threads: int) -> None:
    registry = ggml.backend_dev_backend_reg(device)
    if set_threads := backend_function(registry, "ggml_backend_set_n_threads", None, c_void_p, c_int):
        set_threads(backend, threads)
    if ggml.backend_dev_type(device) == CPU:
        set_pool = backend_function(registry, "ggml_backend_cpu_set_threadpool", None, c_void_p, c_void_p)
        set_pool(backend, thread_pool(threads))
