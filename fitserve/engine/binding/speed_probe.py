"""Time small graphs on a device, to learn how fast it reads weights, launches a layer, prefills and attends."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from ctypes import c_int, c_void_p
from statistics import median_low
from typing import NamedTuple

from fitserve.engine.binding.library import CPU, InitParams, backend_function, ggml, thread_pool
from fitserve.engine.binding.log import engine_log
from fitserve.fit.memory import Reads
from fitserve.fit.planner.throughput import NOMINAL_GPU, NOMINAL_HOST, Throughput
from fitserve.fit.sizes import MiB
from fitserve.protocol.contention import cpu_wait_seconds

F32, F16 = 0, 1
FILLER = 0x11  # finite and normal in every type; and memory that was never written would be read from a cache
MOST_PRODUCTS = 2000  # of a graph's usual 2,048 nodes
MOST_PRODUCT_BYTES = 16 * MiB
LEAST_GRAPH_SECONDS = 0.01  # so that starting a graph does not count

SMALL_WIDTH = 256  # the least that every type's blocks divide
SMALL_LAYERS = 32
ATTENTION_LAYERS = 8
HEADS, KV_HEADS = 32, 8  # as in Llama 3 8B
HEAD_SIZES = (64, 128, 256)  # for which every backend has a kernel
# A GPU needs more work than a CPU to reach its speed.
CPU_BATCH, GPU_BATCH = 32, 512
CPU_DEPTH, GPU_DEPTH = 2048, 8192

CLEAN_RUNS = 3
MOST_SECONDS = 0.3  # of trying for those
MOST_WAIT = 0.1  # for a core, as a share of a run's time
MOST_SPREAD = 1.5  # between the two fastest runs
THREAD_SCALING = 0.7  # twice the threads are about 1.6 times as fast


class _NotPossibleError(Exception):
    """The device lacks the memory or a kernel."""


class _Timing(NamedTuple):
    value: float
    disturbed: bool


def measure_throughput(device: int, reads: Reads, size: int, threads: int) -> Throughput | None:
    """Measure a device within `size` bytes of it, or return None if it does not give them.

    The matrices and heads are like the model's. A term that cannot be timed follows from the bandwidth.
    """
    is_cpu = ggml.backend_dev_type(device) == CPU
    found = _measure(device, reads, size, threads, is_cpu=is_cpu)
    if not (found and found.disturbed and is_cpu and threads > 1):
        return found
    # Threads that wait for one without a core are many times slower, so one thread alone is the better guide.
    alone = _measure(device, reads, size, 1, is_cpu=True) or found
    gain = threads**THREAD_SCALING
    return Throughput(
        bandwidth=alone.bandwidth * gain,
        layer_seconds=alone.layer_seconds,
        flops=alone.flops * gain,
        attention_flops=alone.attention_flops * gain,
        disturbed=True,
    )


def _measure(device: int, reads: Reads, size: int, threads: int, *, is_cpu: bool) -> Throughput | None:
    with engine_log.quiet():
        backend = ggml.backend_dev_init(device, None)
        if not backend:
            return None
        try:
            _use_threads(device, backend, threads)
            return _Bench(backend, reads, size, is_cpu=is_cpu).measure()
        except _NotPossibleError:
            return None
        finally:
            ggml.backend_free(backend)


class _Bench:
    def __init__(self, backend: int, reads: Reads, size: int, *, is_cpu: bool) -> None:
        self._backend = backend
        self._size = size
        self._is_cpu = is_cpu
        self._type, self._columns, rows = reads.matrix
        self._head_size = next((size for size in HEAD_SIZES if size >= reads.head_size), HEAD_SIZES[-1])
        self._row_bytes = ggml.row_size(self._type, self._columns)
        self._rows = max(1, min(rows, size // self._row_bytes))

    def measure(self) -> Throughput:
        bandwidth, disturbed = self._bandwidth()
        usual = NOMINAL_HOST if self._is_cpu else NOMINAL_GPU
        scale = bandwidth / usual.bandwidth
        terms = {
            "layer_seconds": usual.layer_seconds,
            "flops": usual.flops * scale,
            "attention_flops": usual.attention_flops * scale,
        }
        for name, probe in zip(terms, (self._layer_seconds, self._flops, self._attention_flops), strict=True):
            if disturbed:
                break
            with suppress(_NotPossibleError):
                value, disturbed = probe()
                if not disturbed:
                    terms[name] = value
        return Throughput(bandwidth=bandwidth, disturbed=disturbed, **terms)

    def _bandwidth(self) -> _Timing:
        """Multiply more matrices with a vector than any cache holds."""
        matrix_bytes = self._rows * self._row_bytes
        count = max(1, min(MOST_PRODUCTS, self._size // matrix_bytes))
        # The products are memory too, so a tall matrix gets fewer.
        product_count = max(count, min(MOST_PRODUCTS, MOST_PRODUCT_BYTES // (4 * self._rows)))
        with self._tensors() as (tensors, stack):
            vector = ggml.new_tensor_2d(tensors, F32, self._columns, 1)
            matrices = [ggml.new_tensor_2d(tensors, self._type, self._columns, self._rows) for _ in range(count)]
            products = [ggml.mul_mat(tensors, matrices[index % count], vector) for index in range(product_count)]
            self._allocate(tensors, stack, products[0])
            seconds, disturbed = self._time(tensors, products[:count])
            if seconds < LEAST_GRAPH_SECONDS:
                count = min(product_count, int(count * LEAST_GRAPH_SECONDS / seconds) + 1)
                seconds, disturbed = self._time(tensors, products[:count])
        return _Timing(count * matrix_bytes / seconds, disturbed)

    def _layer_seconds(self) -> _Timing:
        """Run layers that have as many steps as a real one, each waiting for the last, and next to nothing to read."""
        with self._tensors() as (tensors, stack):
            matrix = ggml.new_tensor_2d(tensors, self._type, SMALL_WIDTH, SMALL_WIDTH)
            hidden = ggml.new_tensor_2d(tensors, F32, SMALL_WIDTH, 1)
            for _ in range(SMALL_LAYERS):
                for matrices in (4, 3):  # of the attention, and of the feed-forward part
                    branch = ggml.rms_norm(tensors, hidden, 1e-6)
                    for _ in range(matrices):
                        branch = ggml.mul_mat(tensors, matrix, branch)
                    hidden = ggml.add(tensors, hidden, branch)
            self._allocate(tensors, stack, branch)
            seconds, disturbed = self._time(tensors, [hidden])
        return _Timing(seconds / SMALL_LAYERS, disturbed)

    def _flops(self) -> _Timing:
        """Multiply a matrix with a batch."""
        tokens, count = (CPU_BATCH, 1) if self._is_cpu else (GPU_BATCH, 4)
        tokens = max(1, min(tokens, self._size // (8 * (self._columns + count * self._rows))))
        rows = max(1, min(self._rows, self._size // 2 // self._row_bytes))
        with self._tensors() as (tensors, stack):
            batch = ggml.new_tensor_2d(tensors, F32, self._columns, tokens)
            matrix = ggml.new_tensor_2d(tensors, self._type, self._columns, rows)
            products = [ggml.mul_mat(tensors, matrix, batch) for _ in range(count)]
            self._allocate(tensors, stack, products[0])
            seconds, disturbed = self._time(tensors, products)
        return _Timing(2 * count * tokens * self._columns * rows / seconds, disturbed)

    def _attention_flops(self) -> _Timing:
        """Let one token attend to the caches of several layers, as many different ones as there is room for."""
        depth = CPU_DEPTH if self._is_cpu else GPU_DEPTH
        layers = min(ATTENTION_LAYERS, self._size // (4 * depth * self._head_size * KV_HEADS))
        if not layers:
            raise _NotPossibleError
        with self._tensors() as (tensors, stack):

            def cache() -> int:
                # The engine keeps a token's heads together, so one head's values lie far apart.
                stored = ggml.new_tensor_3d(tensors, F16, self._head_size, KV_HEADS, depth)
                return int(ggml.permute(tensors, stored, 0, 2, 1, 3))

            query = ggml.new_tensor_3d(tensors, F32, self._head_size, 1, HEADS)
            mask = ggml.new_tensor_2d(tensors, F16, depth, 1)
            results = [ggml.flash_attn_ext(tensors, query, cache(), cache(), mask, 1, 0, 0) for _ in range(layers)]
            self._allocate(tensors, stack, results[0])
            seconds, disturbed = self._time(tensors, results)
        return _Timing(4 * layers * depth * self._head_size * HEADS / seconds, disturbed)

    @contextmanager
    def _tensors(self) -> Iterator[tuple[int, ExitStack]]:
        with ExitStack() as stack:
            tensors = ggml.init(InitParams(4 * MiB, None, True))
            stack.callback(ggml.free, tensors)
            yield tensors, stack

    def _allocate(self, tensors: int, stack: ExitStack, operation: int) -> None:
        if not ggml.backend_supports_op(self._backend, operation):
            raise _NotPossibleError
        buffer = ggml.backend_alloc_ctx_tensors(tensors, self._backend)
        if not buffer:
            raise _NotPossibleError
        stack.callback(ggml.backend_buffer_free, buffer)
        ggml.backend_buffer_clear(buffer, FILLER)

    def _time(self, tensors: int, results: list[int]) -> _Timing:
        """Time the graph of these results. Other programs can only slow it down, so its fastest run counts."""
        graph = ggml.new_graph(tensors)
        for result in results:
            ggml.build_forward_expand(graph, result)
        deadline = time.perf_counter() + MOST_SECONDS
        runs = [self._run(graph)]
        clean: list[float] = []  # without the first run, which may compile kernels
        while len(clean) < CLEAN_RUNS:
            is_promising = len(clean) < 2 and not runs[-1].disturbed
            if time.perf_counter() > deadline and not is_promising:
                break
            runs.append(self._run(graph))
            clean = sorted(run.value for run in runs[1:] if not run.disturbed)
        if len(clean) >= 2 and clean[1] <= MOST_SPREAD * clean[0]:
            return _Timing(clean[0], disturbed=False)
        return _Timing(median_low(run.value for run in runs), disturbed=True)

    def _run(self, graph: int) -> _Timing:
        waited_before = cpu_wait_seconds()
        started = time.perf_counter()
        if ggml.backend_graph_compute(self._backend, graph) != 0:
            raise _NotPossibleError
        seconds = time.perf_counter() - started
        waited = cpu_wait_seconds() - waited_before
        if waited <= MOST_WAIT * seconds:
            return _Timing(seconds, disturbed=False)
        return _Timing(seconds - waited if waited < seconds else seconds, disturbed=True)


def _use_threads(device: int, backend: int, threads: int) -> None:
    registry = ggml.backend_dev_backend_reg(device)
    if set_threads := backend_function(registry, "ggml_backend_set_n_threads", None, c_void_p, c_int):
        set_threads(backend, threads)
    if ggml.backend_dev_type(device) == CPU:
        set_pool = backend_function(registry, "ggml_backend_cpu_set_threadpool", None, c_void_p, c_void_p)
        set_pool(backend, thread_pool(threads))
