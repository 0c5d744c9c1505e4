"""The devices that this worker can use."""

import ctypes
from collections.abc import Iterable, Mapping
from ctypes import c_char_p, c_size_t, c_void_p

from msgspec.structs import replace

from fitserve.engine import trials
from fitserve.engine.assumed_gpu import AssumedGpu
from fitserve.engine.binding.library import CPU, GPU, INTEGRATED_GPU, DeviceProperties, backend_function, ggml
from fitserve.engine.log import engine_log
from fitserve.fit.memory import CARD_BACKENDS, HOST, Device, Memory, usage_on
from fitserve.protocol.errors import BadInputError
from fitserve.protocol.messages import NO_RPC


class Devices:
    """A card is used only once the front has had it touched. Until then an assumed GPU stands in for it in dry runs."""

    def __init__(self) -> None:
        every = (ggml.backend_dev_get(index) for index in range(ggml.backend_dev_count()))
        gpus = (each for each in every if ggml.backend_dev_type(each) in (GPU, INTEGRATED_GPU))
        self._local = {_name(each): each for each in gpus if _backend(each) not in CARD_BACKENDS}
        self._handles: dict[str, int] = dict(self._local)
        self._assumed: dict[str, AssumedGpu] = {}
        self._seen: dict[str, Device] = {}

    def handle(self, name: str) -> int:
        if name == HOST:
            return int(ggml.backend_dev_by_type(CPU))
        if name not in self._handles:
            self._assumed[name] = AssumedGpu(name)
            self._handles[name] = self._assumed[name].handle
        return self._handles[name]

    def name_of(self, handle: int | None) -> str:
        return next((name for name, known in self._handles.items() if known == handle), HOST)

    def backend_of(self, name: str) -> str:
        return _backend(self.handle(name))

    def about(self, names: Iterable[str]) -> list[Device]:
        """As last surveyed. Stand-ins are left out."""
        return [self._seen[name] for name in names if name in self._seen]

    def touch(self, name: str, engine_name: str) -> Device:
        """Make the driver's context on a card. Where that does not fit, the engine may abort."""
        handle = ggml.backend_dev_by_name(engine_name.encode())
        device = _describe(name, handle) if handle else None
        if not device or not device.total:
            raise BadInputError(" ".join(engine_log.text().split()) or "the driver no longer lists it")
        self._local[name] = self._handles[name] = handle
        return device

    def free(self, names: Iterable[str]) -> dict[str, int]:
        """Of those that have memory of their own, in this machine."""
        own = (each.name for each in self.about(names) if not each.unified and not each.endpoint)
        return {name: _describe(name, self._handles[name]).free for name in own}

    def survey(self, nodes: tuple[str, ...], held: Memory, trial: Mapping[str, int]) -> tuple[Device, ...]:
        found: list[tuple[str, int, str | None]] = [(name, handle, None) for name, handle in self._local.items()]
        for node in nodes:
            # The engine numbers remote devices as it meets them, which would rename them when a node drops out.
            found += [(f"{node}/{index}", handle, node) for index, handle in enumerate(_connect(node))]
        self._handles |= {name: handle for name, handle, _ in found}
        self._seen = {}
        for name, handle, endpoint in found:
            device = replace(_describe(name, handle), held=usage_on(held, name).footprint, endpoint=endpoint)
            if name in trial and not device.unified and not endpoint:  # elsewhere every allocation succeeds
                device = replace(device, allocatable=trials.allocatable(handle, device.free, trial[name] - device.held))
            self._seen[name] = device
        return tuple(self._seen.values())

    def offer(self, endpoint: str, names: tuple[str, ...], threads: int) -> None:
        """Returns only if the server cannot start."""
        start = backend_function(
            _rpc(), "ggml_backend_rpc_start_server", None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p
        )
        handles = (c_void_p * len(names))(*map(self.handle, names))
        start(endpoint.encode(), None, threads, len(names), handles)


def _name(handle: int) -> str:
    return str(ggml.backend_dev_name(handle).decode())


def _backend(handle: int) -> str:
    return str(ggml.backend_reg_name(ggml.backend_dev_backend_reg(handle)).decode())


def _describe(name: str, handle: int) -> Device:
    about = DeviceProperties()
    ggml.backend_dev_get_props(handle, ctypes.byref(about))
    metal = name.startswith(("MTL", "Metal"))
    return Device(
        name=name,
        description=(about.description or b"").decode(errors="replace"),
        total=about.total,
        free=about.free,
        unified=metal or about.type == INTEGRATED_GPU,
        maps_weights=metal,
        avoids_mmap=not about.mmap_support and about.type == INTEGRATED_GPU,
        pci_id=about.pci_id.decode() if about.pci_id else None,
    )


def _rpc() -> int:
    registry: int | None = ggml.backend_reg_by_name(b"RPC")
    if not registry:
        raise BadInputError(NO_RPC)
    return registry


def _connect(endpoint: str) -> list[int]:
    node = backend_function(_rpc(), "ggml_backend_rpc_add_server", c_void_p, c_char_p)(endpoint.encode())
    return [ggml.backend_reg_dev_get(node, index) for index in range(ggml.backend_reg_dev_count(node))] if node else []
