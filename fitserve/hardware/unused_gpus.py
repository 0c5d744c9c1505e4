"""Say why the engine does not use a GPU that this machine has, and what would make it."""

import os
import platform
import shlex
import sys
from collections.abc import Mapping, Sequence
from importlib import metadata, util

from fitserve.fit.memory import Device
from fitserve.hardware import cgroups, devices

ENGINE = "llama-cpp-python"
DISPLAY_CLASS = "0x03"
# By PCI vendor: the maker, and the backend that is the least work to build. Intel's are mostly slower than the CPU.
VENDORS = {"0x10de": ("NVIDIA", "CUDA"), "0x1002": ("AMD", "Vulkan")}
TOOLKITS = {"CUDA": "the CUDA toolkit", "Vulkan": "the Vulkan SDK", "Metal": "Xcode's command line tools"}
CONTAINER = "In a container, give it the GPU (docker run --gpus all, or a GPU limit on the pod)."

# What to do, by words in the driver's reason.
FIXES = {
    "insufficient": "Install a driver that is as new as the toolkit that the engine was built with. " + CONTAINER,
    "driver combination": "The driver was updated under a running system; restart the machine.",
    "forward compat": "Update the driver, or remove the cuda-compat package.",
    "stub": "Take the toolkit's stubs folder out of LD_LIBRARY_PATH.",
    "not yet initialized": "Start nvidia-fabricmanager, in the driver's version.",
    "unknown error": "After a suspend, reload the driver's module: sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm",
}
USUAL_FIX = "Check that the driver's own tool (nvidia-smi, rocm-smi) lists the card for this user. " + CONTAINER


def unused_gpu_advice(backends: Sequence[str], failed: Mapping[str, str], seen: Sequence[Device]) -> list[str]:
    """One warning for each problem, given what the engine was built with and which devices it sees.

    `failed` has the driver's reason for each backend that could not start.
    """
    if failed:
        return [f"{name} could not start: {reason.strip()}. {_fix_for(reason)}" for name, reason in failed.items()]
    local = [device for device in seen if device.endpoint is None]
    if "CUDA" not in backends and (names := _unused_nvidia_gpus(local)):
        return [_rebuild_advice("CUDA", ", ".join(names))]
    if local:
        return []
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return [_rebuild_advice("Metal", "GPU")]
    on_the_bus = _gpu_on_the_pci_bus()
    if on_the_bus is None:
        return []
    maker, backend = on_the_bus
    if backend in backends:
        return [f"{backend} sees no device, though this machine has an {maker} GPU. {USUAL_FIX}"]
    return [_rebuild_advice(backend, f"{maker} GPU")]


def _fix_for(reason: str) -> str:
    if "capable device" in reason:
        for variable in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
            if variable in os.environ:
                return f"{variable} is set to {os.environ[variable]!r}; unset it, or name a card that exists."
    for words, fix in FIXES.items():
        if words in reason.lower():
            return fix
    return USUAL_FIX


def _unused_nvidia_gpus(local: Sequence[Device]) -> list[str]:
    names = []
    for gpu in devices.read_gpus():
        is_used = any(_is_same_card(gpu, device) for device in local)
        if not is_used and gpu.name not in names:
            names.append(gpu.name)
    return names


def _is_same_card(gpu: devices.NvidiaGpu, device: Device) -> bool:
    """Vulkan can drive an NVIDIA card too, and does not always give its PCI id."""
    pci_id = devices.local_pci_id(device)
    if pci_id and gpu.pci_id:
        return pci_id == gpu.pci_id
    return gpu.name in device.description


def _gpu_on_the_pci_bus() -> tuple[str, str] | None:
    """The maker of a GPU that needs no driver to be found, and the backend for it."""
    present = set()
    for folder in devices.PCI_DEVICES.glob("*"):
        if cgroups.read(folder / "class").startswith(DISPLAY_CLASS):
            present.add(cgroups.read(folder / "vendor").strip())
    return next((VENDORS[vendor] for vendor in VENDORS if vendor in present), None)


def _rebuild_advice(backend: str, gpu: str) -> str:
    return (
        f"The engine was built without {backend}, so it cannot use this machine's {gpu}. "
        f"With {TOOLKITS[backend]} installed, rebuild it: {_rebuild_command(backend)}"
    )


def _rebuild_command(backend: str) -> str:
    try:
        requirement = f"{ENGINE}=={metadata.version(ENGINE)}"
    except metadata.PackageNotFoundError:
        requirement = ENGINE
    flags = f"-DGGML_{backend.upper()}=ON -DGGML_RPC=ON"
    options = f"--force-reinstall --no-deps --no-binary {ENGINE} {requirement}"
    windows = sys.platform == "win32"
    python = f'"{sys.executable}"' if windows else shlex.quote(sys.executable)
    if util.find_spec("pip"):
        install = f"{python} -m pip install --no-cache-dir {options}"
    else:  # uv's environments have no pip
        install = f"uv pip install --python {python} --no-cache {options}"
    return f'$env:CMAKE_ARGS="{flags}"; & {install}' if windows else f'CMAKE_ARGS="{flags}" {install}'
