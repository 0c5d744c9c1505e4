"""Measure how fast a device reads weights, by multiplying matrices like the model's with a vector."""

import time
from contextlib import ExitStack
from ctypes import c_int, c_void_p
from statistics import median_low

from fitserve.engine.binding.library import CPU, InitParams, backend_function, ggml
from fitserve.engine.context import thread_pool
from fitserve.engine.log import engine_log
from fitserve.fit.sizes import MiB

F32 = 0
FILLER = 0x11  # finite and normal in every type; and memory that was never written would be read from a cache
MOST_PRODUCTS = 2000  # of a graph's usual 2,048 nodes
LEAST_SECONDS = 0.01  # for one graph, so that starting it does not count
ENOUGH_SECONDS, MOST_RUNS = 0.05, 5


def measure(device: int, matrix: tuple[int, int, int], size: int, threads: int) -> float | None:
    """Bytes a second, on at most `size` bytes. None if the device does not give them."""
    kind, columns, rows = matrix
    row_bytes = ggml.row_size(kind, columns)
    rows = max(1, min(rows, size // row_bytes))
    count = max(1, min(MOST_PRODUCTS, size // (rows * row_bytes)))
    with ExitStack() as stack:
        stack.enter_context(engine_log.quiet())
        if not (backend := ggml.backend_dev_init(device, None)):
            return None
        stack.callback(ggml.backend_free, backend)
        _use_threads(device, backend, threads)
        stack.callback(ggml.free, tensors := ggml.init(InitParams(4 * MiB, None, True)))
        vector = ggml.new_tensor_2d(tensors, F32, columns, 1)
        matrices = [ggml.new_tensor_2d(tensors, kind, columns, rows) for _ in range(count)]
        # The products are memory too, so a tall matrix gets fewer.
        most = max(count, min(MOST_PRODUCTS, 16 * MiB // (4 * rows)))
        products = [ggml.mul_mat(tensors, matrices[index % count], vector) for index in range(most)]
        if not ggml.backend_supports_op(backend, products[0]):
            return None
        if not (buffer := ggml.backend_alloc_ctx_tensors(tensors, backend)):
            return None
        stack.callback(ggml.backend_buffer_free, buffer)
        ggml.backend_buffer_clear(buffer, FILLER)
        seconds = _seconds_for_one(backend, tensors, products[:count])
        if seconds and seconds * count < LEAST_SECONDS:
            seconds = _seconds_for_one(backend, tensors, products[: int(LEAST_SECONDS / seconds) + 1])
        return rows * row_bytes / seconds if seconds else None


def _seconds_for_one(backend: int, tensors: int, products: list[int]) -> float | None:
    """The low median of several runs, since the first may compile kernels."""
    graph, times = ggml.new_graph(tensors), list[float]()
    for product in products:
        ggml.build_forward_expand(graph, product)
    while len(times) < 2 or (len(times) < MOST_RUNS and sum(times) < ENOUGH_SECONDS):
        started = time.perf_counter()
        if ggml.backend_graph_compute(backend, graph):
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
