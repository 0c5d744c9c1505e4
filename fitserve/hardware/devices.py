"""Read the GPUs as the system sees them, and check the engine's figures against that.

NVIDIA's are read through NVML, which needs no CUDA context and so takes no GPU memory.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from fitserve.fit.cards import find_card
from fitserve.fit.memory import Device
from fitserve.hardware import cgroups

PCI_DEVICES = Path("/sys/bus/pci/devices")
TRANSFERS_A_CYCLE = 2


def cross_check(devices: Sequence[Device]) -> tuple[Device, ...]:
    """Believe the lower figure for free memory. Add rated bandwidths, and what firmware keeps for integrated GPUs."""
    checked = []
    for device, free in zip(devices, nvml_free(devices), strict=True):
        if free is not None:
            device = replace(device, free=min(device.free, free))
        pci_id = local_pci_id(device)
        if not device.bandwidth and not device.endpoint:
            device = replace(device, bandwidth=_rated_bandwidth(pci_id, device.description))
        if device.unified and pci_id:
            carved_out = cgroups.read_number(PCI_DEVICES / pci_id / "mem_info_vram_total")
            device = replace(device, reserved=min(carved_out or device.reserved, device.total))
        checked.append(device)
    return tuple(checked)


def nvml_free(devices: Sequence[Device]) -> list[int | None]:
    """Each device's free bytes by NVML, or None where it does not know."""
    pci_ids = [local_pci_id(device) for device in devices]
    if not any(pci_ids):
        return [None] * len(devices)
    free = {gpu.pci_id: gpu.free for gpu in read_gpus()}
    return [free.get(pci_id) if pci_id else None for pci_id in pci_ids]


def local_pci_id(device: Device) -> str | None:
    """A node's device has an id too, but on another machine's bus."""
    if not device.pci_id or device.endpoint is not None:
        return None
    return _normal_pci_id(device.pci_id)


def _normal_pci_id(text: str) -> str | None:
    """Spell an id as ggml does: NVML's `00000000:0A:00.0` is `0000:0a:00.0`."""
    match = re.match(r"([0-9a-f]+):([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", text.lower())
    return f"{int(match[1], 16):04x}:{match[2]}" if match else None


class NvidiaGpu(Struct, frozen=True):
    """A card as NVML lists it, whether or not the engine can use it."""

    name: str
    pci_id: str | None
    # None where NVML does not know (unified memory) or will not say (MIG).
    total: int | None
    free: int | None


def read_gpus() -> list[NvidiaGpu]:
    """List the NVIDIA GPUs that can be reached. Without NVML there are none."""
    nvml = _nvml()
    if nvml is None:
        return []
    gpus = []
    for index in range(_ask(nvml.nvmlDeviceGetCount) or 0):
        handle = _ask(nvml.nvmlDeviceGetHandleByIndex, index)
        if handle is not None:
            gpus.append(_read_gpu(nvml, handle))
    return gpus


def _read_gpu(nvml: Any, handle: Any) -> NvidiaGpu:
    bus_id = _ask(lambda: nvml.nvmlDeviceGetPciInfo(handle).busId)
    memory = _ask(nvml.nvmlDeviceGetMemoryInfo, handle)
    memory_is_known = memory is not None and memory.total > 0
    return NvidiaGpu(
        name=_ask(nvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        pci_id=_normal_pci_id(bus_id or ""),
        total=memory.total if memory_is_known else None,
        free=memory.free if memory_is_known else None,
    )


@cache
def _rated_bandwidth(pci_id: str | None, description: str) -> float | None:
    """Bytes a second, by NVML or else by the card's name."""
    if pci_id and (bandwidth := _nvml_bandwidth(pci_id)):
        return bandwidth
    try:
        card, _ = find_card(description.partition(" (")[0])  # Mesa adds its driver's name
    except ValueError:
        return None
    return card.gbps * 1e9


def _nvml_bandwidth(pci_id: str) -> float | None:
    """It follows from the card's highest memory clock and the width of its bus."""
    nvml = _nvml()
    handle = _ask(nvml.nvmlDeviceGetHandleByPciBusId, pci_id) if nvml else None
    if handle is None:
        return None
    megahertz = _ask(nvml.nvmlDeviceGetMaxClockInfo, handle, nvml.NVML_CLOCK_MEM)
    bits = _ask(nvml.nvmlDeviceGetMemoryBusWidth, handle)
    return TRANSFERS_A_CYCLE * megahertz * 1e6 * bits / 8 if megahertz and bits else None


@cache
def _nvml() -> Any:
    """Start NVML once and leave it open, because starting is what takes time."""
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception:  # no package, no driver, or a driver that does not match its library
        return None
    return pynvml


def _ask(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call NVML. None stands for any refusal, so that one bad card does not hide the others."""
    try:
        return function(*arguments)
    except Exception:  # besides NVMLError, pynvml fails to decode the names that some drivers give
        return None
