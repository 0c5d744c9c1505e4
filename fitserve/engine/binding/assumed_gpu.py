"""A copy of the CPU device that sizes buffers as CUDA does, for dry runs of a card that is absent or untouched.

It leans on the layout of ggml's private structs, which is checked before anything is changed.
"""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from fitserve.engine.binding.library import CPU, GPU, DeviceProperties, Tensor, ggml
from fitserve.protocol.errors import BadInputError

# Words of `ggml_backend_device`, then of `ggml_backend_buffer_type`.
NAME, DESCRIPTION, MEMORY, TYPE, PROPERTIES, INIT, BUFFER_TYPE, HOST_BUFFER_TYPE = range(8)
SUPPORTS_BUFFER_TYPE, OFFLOAD_OP, REGISTRY, DEVICE_WORDS = 10, 11, 15, 17
ALLOC_SIZE, IS_HOST, OWNER, BUFFER_TYPE_WORDS = 5, 7, 8, 10
ASYNC, EVENTS = 0, 3  # of `ggml_backend_dev_caps`
BACKEND_WORDS_AT_MOST = 32
LEAST_OFFLOADED_BATCH = 32  # as CUDA's backend has it
F16 = 1


class AssumedGpu:
    """A `ggml_backend_device` whose functions are Python callbacks. It must outlive all that was loaded onto it."""

    def __init__(self, name: str) -> None:
        # The engine tells buffer types apart by name, and may have given this one to a card that it renumbered.
        self._label = ctypes.create_string_buffer(f"assumed-{name}".encode())
        self._description = ctypes.create_string_buffer(b"assumed")
        self._callbacks: list[Any] = []
        self._cpu = ggml.backend_dev_by_type(CPU)
        self._device = _copy(self._cpu, DEVICE_WORDS)
        self._buffer_type = _copy(ggml.backend_cpu_buffer_type(), BUFFER_TYPE_WORDS)
        if self._device[REGISTRY] != ggml.backend_dev_backend_reg(self._cpu) or self._buffer_type[OWNER]:
            raise BadInputError("--assume-gpu does not work with this engine: its devices have an unknown layout")
        self.handle = ctypes.addressof(self._device)
        buffer_type = ctypes.addressof(self._buffer_type)

        label = self._function(lambda _: ctypes.addressof(self._label), c_void_p)
        self._buffer_type[NAME] = label
        self._buffer_type[IS_HOST] = None
        self._buffer_type[OWNER] = self.handle
        self._buffer_type[ALLOC_SIZE] = self._function(_size_with_workspace, c_size_t, c_void_p)
        replacements = {
            NAME: label,
            DESCRIPTION: self._function(lambda _: ctypes.addressof(self._description), c_void_p),
            MEMORY: self._function(self._report_memory, None, POINTER(c_size_t), POINTER(c_size_t)),
            TYPE: self._function(lambda _: GPU, c_int),
            PROPERTIES: self._function(self._describe, None, POINTER(DeviceProperties)),
            INIT: self._function(self._start_backend, c_void_p, c_void_p),
            BUFFER_TYPE: self._function(lambda _: buffer_type, c_void_p),
            HOST_BUFFER_TYPE: self._function(lambda _: ggml.backend_cpu_buffer_type(), c_void_p),  # as CUDA has one
            SUPPORTS_BUFFER_TYPE: self._function(lambda _, other: other == buffer_type, c_bool, c_void_p),
            OFFLOAD_OP: self._function(_worth_offloading, c_bool, c_void_p),
        }
        for word, function in replacements.items():
            self._device[word] = function

    def _function(self, body: Callable[..., Any], result: Any, *arguments: Any) -> int | None:
        """Make `body` a C function whose first argument is the device or buffer type, and return its address."""
        self._callbacks.append(ctypes.CFUNCTYPE(result, c_void_p, *arguments)(body))
        return ctypes.cast(self._callbacks[-1], c_void_p).value

    def _report_memory(self, _: int, free: Any, total: Any) -> None:
        free[0] = total[0] = 0  # its size is the planner's business

    def _describe(self, _: int, pointer: Any) -> None:
        properties = pointer.contents
        properties.name = ctypes.cast(self._label, c_char_p)
        properties.description = ctypes.cast(self._description, c_char_p)
        properties.free = properties.total = 0
        properties.type = GPU
        properties.mmap_support = True
        for capability in (ASYNC, EVENTS):  # with these, several GPUs get a pipeline and its copies
            properties.other_capabilities[capability] = True

    def _start_backend(self, *_: int) -> int | None:
        """Start a CPU backend, and make it name this device as its own."""
        backend: int = ggml.backend_dev_init(self._cpu, None)
        words = ctypes.cast(backend, POINTER(c_void_p))
        for index in range(BACKEND_WORDS_AT_MOST):
            if words[index] == self._cpu:
                words[index] = self.handle
                return backend
        return None


def _size_with_workspace(_: int, tensor: int) -> int:
    """Size a tensor as CUDA does, whose attention first converts a layer's K and V to f16, behind its result."""
    size: int = ggml.nbytes(tensor)
    if ggml.op_desc(tensor) == b"FLASH_ATTN_EXT":
        for cache in Tensor.from_address(tensor).sources[1:]:
            if Tensor.from_address(cache).type != F16:
                size += 2 * ggml.nelements(cache)
    return size


def _worth_offloading(_: int, op: int) -> bool:
    return bool(ggml.op_desc(op) != b"GET_ROWS" and ggml.nrows(op) >= LEAST_OFFLOADED_BATCH)


def _copy(address: int, words: int) -> Any:
    return (c_void_p * words).from_buffer_copy(ctypes.string_at(address, words * ctypes.sizeof(c_void_p)))
