"""The devices that the engine can use, and what they really give."""

import ctypes
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ctypes import c_char_p, c_size_t, c_void_p

from fitserve.engine.assumed_gpu import AssumedGpu
from fitserve.engine.library import (
    CPU,
    GPU,
    INTEGRATED_GPU,
    DeviceProperties,
    backend_function,
    ggml,
)
from fitserve.engine.log import engine_log
from fitserve.errors import BadInputError
from fitserve.fit.memory import HOST, Device, Memory, usage_on
from fitserve.fit.sizes import MiB
from fitserve.messages import NO_RPC


class Devices:
    def __init__(self) -> None:
        every = (ggml.backend_dev_get(index) for index in range(ggml.backend_dev_count()))
        self._local = {_name(each): each for each in every if ggml.backend_dev_type(each) in (GPU, INTEGRATED_GPU)}
        self._handles = dict(self._local)
        self._assumed: list[AssumedGpu] = []

    def handle(self, name: str) -> int:
        handle: int = ggml.backend_dev_by_type(CPU) if name == HOST else self._handles[name]
        return handle

    def name_of(self, handle: int | None) -> str:
        return next((name for name, known in self._handles.items() if known == handle), HOST)

    def assume(self, sizes: tuple[int, ...]) -> None:
        if not self._assumed:
            self._assumed = [AssumedGpu(f"GPU{index}", size) for index, size in enumerate(sizes)]
        self._local = {gpu.name: gpu.handle for gpu in self._assumed}
        self._handles = dict(self._local)

    def survey(self, nodes: tuple[str, ...], held: Memory, trial: Mapping[str, int]) -> tuple[Device, ...]:
        found: list[tuple[str, int, str | None]] = [(name, handle, None) for name, handle in self._local.items()]
        for node in nodes:
            # The engine numbers remote devices as it meets them, which would rename them when a node drops out.
            found += [(f"{node}/{index}", handle, node) for index, handle in enumerate(_connect(node))]
        self._handles |= {name: handle for name, handle, _ in found}
        devices, seen = [], set()
        for name, handle, endpoint in found:
            about = DeviceProperties()
            ggml.backend_dev_get_props(handle, ctypes.byref(about))
            pci_id = about.pci_id.decode() if about.pci_id else None
            if pci_id and pci_id in seen:  # one card under two backends
                continue
            seen.add(pci_id)
            unified = about.type == INTEGRATED_GPU or name.startswith(("MTL", "Metal"))
            measurable = name in trial and not unified and not endpoint  # elsewhere every allocation succeeds
            ours = usage_on(held, name).total
            device = Device(
                name=name,
                description=(about.description or b"").decode(errors="replace"),
                total=about.total,
                free=about.free,
                allocatable=_allocatable(handle, about.free, trial[name] - ours) if measurable else None,
                held=ours,
                unified=unified,
                pci_id=pci_id,
                endpoint=endpoint,
            )
            devices.append(device)
        return tuple(devices)

    def probe(self, sizes: Mapping[str, int]) -> bool:
        """In as few buffers as the backend allows, since one that is refused takes nothing from other programs."""
        with _trial_buffers() as buffers:
            for name, size in sizes.items():
                kind = ggml.backend_dev_buffer_type(self.handle(name))
                largest = ggml.backend_buft_get_max_size(kind)
                for start in range(0, size, largest):
                    if not (buffer := ggml.backend_buft_alloc_buffer(kind, min(largest, size - start))):
                        return False
                    buffers.append(buffer)
        return True

    def offer(self, endpoint: str, names: tuple[str, ...], threads: int) -> None:
        """Returns only if the server cannot start."""
        start = backend_function(
            _rpc(), "ggml_backend_rpc_start_server", None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p
        )
        handles = (c_void_p * len(names))(*map(self.handle, names))
        start(endpoint.encode(), None, threads, len(names), handles)


def _name(handle: int) -> str:
    return str(ggml.backend_dev_name(handle).decode())


def _rpc() -> int:
    registry: int | None = ggml.backend_reg_by_name(b"RPC")
    if not registry:
        raise BadInputError(NO_RPC)
    return registry


def _connect(endpoint: str) -> list[int]:
    node = backend_function(_rpc(), "ggml_backend_rpc_add_server", c_void_p, c_char_p)(endpoint.encode())
    return [ggml.backend_reg_dev_get(node, index) for index in range(ggml.backend_reg_dev_count(node))] if node else []


def _allocatable(handle: int, free: int, needed: int) -> int:
    """Take ever smaller buffers until the device gives no more. One that gives what is needed is believed."""
    kind, most = ggml.backend_dev_buffer_type(handle), max(0, min(free, needed))
    taken, size = 0, 1 << min(most, ggml.backend_buft_get_max_size(kind)).bit_length() >> 1
    with _trial_buffers() as buffers:
        while size >= MiB:
            if taken + size <= most and (buffer := ggml.backend_buft_alloc_buffer(kind, size)):
                buffers.append(buffer)
                taken += size
            else:
                size //= 2
    return free if most - taken < MiB else taken


@contextmanager
def _trial_buffers() -> Iterator[list[int]]:
    buffers: list[int] = []
    with engine_log.quiet():
        try:
            yield buffers
        finally:
            for buffer in buffers:
                ggml.backend_buffer_free(buffer)
    engine_log.forget()
