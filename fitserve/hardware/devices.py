"""Check the engine's view of its devices against the system's."""

import shlex
import sys
from collections.abc import Sequence
from importlib import metadata, util
from pathlib import Path

from msgspec.structs import replace

from fitserve.fit.memory import Device
from fitserve.hardware import cgroups
from fitserve.hardware.nvml import normal_pci_id, read_gpus

PCI_DEVICES = Path("/sys/bus/pci/devices")
ENGINE = "llama-cpp-python"


def cross_check(devices: Sequence[Device]) -> tuple[Device, ...]:
    """Believe the lower figure for free memory, and find what firmware keeps for integrated GPUs."""
    checked = []
    for device, free in zip(devices, _nvml_free(devices), strict=True):
        if free is not None:
            device = replace(device, free=min(device.free, free))
        if device.unified and (pci_id := _local_pci_id(device)):
            carved_out = cgroups.number(PCI_DEVICES / pci_id / "mem_info_vram_total")
            device = replace(device, reserved=min(carved_out or device.reserved, device.total))
        checked.append(device)
    return tuple(checked)


def refresh(devices: Sequence[Device]) -> tuple[Device, ...]:
    """With what is free now, where NVML can tell without asking the engine."""
    return tuple(
        device if free is None else replace(device, free=min(free, device.total))
        for device, free in zip(devices, _nvml_free(devices), strict=True)
    )


def missing_backend_advice(backends: Sequence[str], devices: Sequence[Device]) -> str | None:
    if any(backend.upper() == "CUDA" for backend in backends):
        return None
    # Vulkan can drive the same card, and does not always give its PCI id.
    local = [device for device in devices if device.endpoint is None]
    unused = [
        gpu.name
        for gpu in read_gpus()
        if not any(
            pci_id == gpu.pci_id if (pci_id := _local_pci_id(device)) and gpu.pci_id else gpu.name in device.description
            for device in local
        )
    ]
    if not unused:
        return None
    return (
        f"The engine was built without CUDA, so it cannot use this machine's {', '.join(dict.fromkeys(unused))}. "
        f"With the CUDA toolkit installed, rebuild it: {_rebuild_command()}"
    )


def _rebuild_command() -> str:
    try:
        requirement = f"{ENGINE}=={metadata.version(ENGINE)}"
    except metadata.PackageNotFoundError:
        requirement = ENGINE
    flags, options = "-DGGML_CUDA=ON -DGGML_RPC=ON", f"--force-reinstall --no-deps --no-binary {ENGINE} {requirement}"
    windows = sys.platform == "win32"
    python = f'"{sys.executable}"' if windows else shlex.quote(sys.executable)
    if util.find_spec("pip"):
        install = f"{python} -m pip install --no-cache-dir {options}"
    else:  # uv's environments have no pip
        install = f"uv pip install --python {python} --no-cache {options}"
    return f'$env:CMAKE_ARGS="{flags}"; & {install}' if windows else f'CMAKE_ARGS="{flags}" {install}'


def _local_pci_id(device: Device) -> str | None:
    return normal_pci_id(device.pci_id) if device.pci_id and device.endpoint is None else None


def _nvml_free(devices: Sequence[Device]) -> list[int | None]:
    pci_ids = [_local_pci_id(device) for device in devices]
    free = {gpu.pci_id: gpu.free for gpu in read_gpus() if gpu.pci_id} if any(pci_ids) else {}
    return [free.get(pci_id) if pci_id else None for pci_id in pci_ids]
