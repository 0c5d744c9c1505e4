"""Start the engine's backends, and list and describe the devices that this worker can use."""

import ctypes
import os
import re
from collections.abc import Iterable, Mapping
from ctypes import c_char_p, c_int, c_size_t, c_void_p

from msgspec.structs import replace

from fitserve.engine.binding import library, probes
from fitserve.engine.binding.assumed_gpu import AssumedGpu
from fitserve.engine.binding.library import CPU, GPU, INTEGRATED_GPU, backend_function, ggml, llama
from fitserve.engine.binding.log import engine_log
from fitserve.fit.memory import CARD_BACKENDS, HOST, Device, Memory, usage_on
from fitserve.fit.sizes import MiB
from fitserve.protocol.errors import BadInputError
from fitserve.protocol.messages import NO_RPC, Started

PLUGIN_VARIABLE = "GGML_BACKEND_PATH"


def start_backends() -> Started:
    """Start every backend, and list their cards without making a driver context on any."""
    plugin = os.environ.get(PLUGIN_VARIABLE)
    library.load_separate_backends()
    llama.llama_backend_init()
    if not ggml.backend_dev_by_type(CPU):
        raise BadInputError(f"the engine in {library.FOLDER} has no CPU backend that runs here; build it with one")
    if plugin and not ggml.backend_load(os.fsencode(plugin)):
        raise BadInputError(f"{PLUGIN_VARIABLE} names {plugin}, which is not a backend that this engine can load")

    log = engine_log.text()
    backends = library.backend_names()
    cards = []
    for backend in backends:
        if backend in CARD_BACKENDS:
            cards += _untouched_cards(backend, log)
    return Started(
        engine=library.engine_build(),
        engine_source=library.engine_source(),
        backends=backends,
        cards=tuple(cards),
        failed=dict(re.findall(r"failed to initialize (\w+): (.+)", log)),
    )


class Devices:
    """The engine's device handles, by the names that plans use.

    A card is used only once the front has had it touched. Until then an assumed GPU stands in for it in dry runs.
    """

    def __init__(self) -> None:
        self._local: dict[str, int] = {}  # the usable GPUs in this machine
        for index in range(ggml.backend_dev_count()):
            handle = ggml.backend_dev_get(index)
            is_gpu = ggml.backend_dev_type(handle) in (GPU, INTEGRATED_GPU)
            if is_gpu and _backend_name(handle) not in CARD_BACKENDS:
                self._local[ggml.backend_dev_name(handle).decode()] = handle
        self._handles = dict(self._local)  # with remote devices and assumed GPUs
        self._assumed: dict[str, AssumedGpu] = {}
        self._surveyed: dict[str, Device] = {}

    def handle(self, name: str) -> int:
        """The named device's handle. An unknown name gets an assumed GPU."""
        if name == HOST:
            return int(ggml.backend_dev_by_type(CPU))
        if name not in self._handles:
            self._assumed[name] = AssumedGpu(name)
            self._handles[name] = self._assumed[name].handle
        return self._handles[name]

    def name_of(self, handle: int | None) -> str:
        for name, known in self._handles.items():
            if known == handle:
                return name
        return HOST

    def backend_of(self, name: str) -> str:
        return _backend_name(self.handle(name))

    def surveyed(self, names: Iterable[str]) -> list[Device]:
        """These devices as the last survey saw them. Assumed GPUs are left out."""
        return [self._surveyed[name] for name in names if name in self._surveyed]

    def touch(self, name: str, engine_name: str) -> Device:
        """Make the driver's context on a card. Where that does not fit, the engine may abort."""
        handle = ggml.backend_dev_by_name(engine_name.encode())
        device = _describe(name, handle) if handle else None
        if not device or not device.total:
            raise BadInputError(" ".join(engine_log.text().split()) or "the driver no longer lists it")
        self._local[name] = self._handles[name] = handle
        return device

    def free_bytes(self, names: Iterable[str]) -> dict[str, int]:
        """The free memory now, on those of the devices that are in this machine and have memory of their own."""
        return {
            device.name: _describe(device.name, self._handles[device.name]).free
            for device in self.surveyed(names)
            if _has_own_local_memory(device)
        }

    def survey(self, nodes: tuple[str, ...], held: Memory, trial: Mapping[str, int]) -> tuple[Device, ...]:
        """Describe every local and remote device. Those in `trial` must show that they give that much in all."""
        found: list[tuple[str, int, str | None]] = [(name, handle, None) for name, handle in self._local.items()]
        for node in nodes:
            # The engine numbers remote devices as it meets them, which would rename them when a node drops out.
            for index, handle in enumerate(_connect(node)):
                found.append((f"{node}/{index}", handle, node))

        self._surveyed = {}
        for name, handle, endpoint in found:
            self._handles[name] = handle
            device = replace(_describe(name, handle), held=usage_on(held, name).footprint, endpoint=endpoint)
            if name in trial and _has_own_local_memory(device):  # elsewhere every allocation succeeds
                needed = trial[name] - device.held
                device = replace(device, allocatable=probes.allocatable(handle, device.free, needed))
            self._surveyed[name] = device
        return tuple(self._surveyed.values())

    def serve_over_rpc(self, endpoint: str, names: tuple[str, ...], threads: int) -> None:
        """Offer devices to other machines. Returns only if the server cannot start."""
        argument_types = c_char_p, c_char_p, c_size_t, c_size_t, c_void_p
        start = backend_function(_rpc_registry(), "ggml_backend_rpc_start_server", None, *argument_types)
        handles = (c_void_p * len(names))(*map(self.handle, names))
        start(endpoint.encode(), None, threads, len(names), handles)


def _has_own_local_memory(device: Device) -> bool:
    return not device.unified and not device.endpoint


def _backend_name(handle: int) -> str:
    return str(ggml.backend_reg_name(ggml.backend_dev_backend_reg(handle)).decode())


def _handles_in(registry: int) -> list[int]:
    return [ggml.backend_reg_dev_get(registry, index) for index in range(ggml.backend_reg_dev_count(registry))]


def _describe(name: str, handle: int) -> Device:
    properties = library.DeviceProperties()
    ggml.backend_dev_get_props(handle, ctypes.byref(properties))
    is_metal = name.startswith(("MTL", "Metal"))
    is_integrated = properties.type == INTEGRATED_GPU
    return Device(
        name=name,
        description=(properties.description or b"").decode(errors="replace"),
        total=properties.total,
        free=properties.free,
        unified=is_metal or is_integrated,
        maps_weights=is_metal,
        avoids_mmap=is_integrated and not properties.mmap_support,
        pci_id=properties.pci_id.decode() if properties.pci_id else None,
    )


def _untouched_cards(backend: str, log: str) -> list[Device]:
    """Describe a backend's cards from its log and its runtime, since asking a card would make a context there."""
    sizes = {int(index): int(size) * MiB for index, size in re.findall(r"Device (\d+): .*VRAM: (\d+) MiB", log)}
    return [
        Device(
            name=ggml.backend_dev_name(handle).decode(),
            description=ggml.backend_dev_description(handle).decode(errors="replace"),
            total=sizes.get(index, 0),
            free=0,
            untouched=True,
            unified=ggml.backend_dev_type(handle) == INTEGRATED_GPU,
            pci_id=_pci_id(CARD_BACKENDS[backend], index),
        )
        for index, handle in enumerate(_handles_in(ggml.backend_reg_by_name(backend.encode())))
    ]


def _pci_id(runtime: str, index: int) -> str | None:
    """Ask the driver's runtime, which a backend has loaded, for a card's address. NVML knows the card by that."""
    function = f"{runtime}DeviceGetPCIBusId"
    candidates = [library.native]
    if not hasattr(library.native, function):  # the backend is a library of its own
        if plugin := os.environ.get(PLUGIN_VARIABLE):
            candidates.append(ctypes.CDLL(plugin))
        candidates += [ctypes.CDLL(str(path)) for path in library.FOLDER.glob(f"libggml-{runtime}.so")]

    for candidate in candidates:
        if hasattr(candidate, function):
            get_pci_id = library.declare(candidate, function, c_int, c_char_p, c_int, c_int)
            text = ctypes.create_string_buffer(32)
            if get_pci_id(text, len(text), index) == 0:
                return text.value.decode().lower()
    return None


def _rpc_registry() -> int:
    registry: int | None = ggml.backend_reg_by_name(b"RPC")
    if not registry:
        raise BadInputError(NO_RPC)
    return registry


def _connect(endpoint: str) -> list[int]:
    """The handles of a node's devices; none if it does not answer."""
    add_server = backend_function(_rpc_registry(), "ggml_backend_rpc_add_server", c_void_p, c_char_p)
    registry = add_server(endpoint.encode())
    return _handles_in(registry) if registry else []
