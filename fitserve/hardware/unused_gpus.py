"""Say why the engine does not use a GPU that this machine has, and what would make it."""

import os
import platform
import shlex
import sys
from collections.abc import Mapping, Sequence
from importlib import metadata, util

from fitserve.fit.memory import Device
from fitserve.hardware import cgroups, devices
from fitserve.hardware.nvml import read_gpus

ENGINE = "llama-cpp-python"
DISPLAY_CLASS = "0x03"
# By PCI vendor: the maker, and the backend that is the least work to build. Intel's are mostly slower than the CPU.
VENDORS = {"0x10de": ("NVIDIA", "CUDA"), "0x1002": ("AMD", "Vulkan")}
TOOLKITS = {"CUDA": "the CUDA toolkit", "Vulkan": "the Vulkan SDK", "Metal": "Xcode's command line tools"}
CONTAINER = "In a container, give it the GPU (docker run --gpus all, or a GPU limit on the pod)."

# By words of the driver's reason.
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
    """`failed` has the driver's reason for each backend that could not start."""
    if failed:
        return [f"{name} could not start: {reason.strip()}. {_fix(reason)}" for name, reason in failed.items()]
    local = [device for device in seen if device.endpoint is None]
    if "CUDA" not in backends and (names := _unused_nvidia_gpus(local)):
        return [_rebuild("CUDA", ", ".join(names))]
    if local:
        return []
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return [_rebuild("Metal", "GPU")]
    for maker, backend in _pci_gpus()[:1]:
        if backend in backends:
            return [f"{backend} sees no device, though this machine has an {maker} GPU. {USUAL_FIX}"]
        return [_rebuild(backend, f"{maker} GPU")]
    return []


def _fix(reason: str) -> str:
    variables = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
    if "capable device" in reason and (name := next((each for each in variables if each in os.environ), None)):
        return f"{name} is set to {os.environ[name]!r}; unset it, or name a card that exists."
    return next((fix for words, fix in FIXES.items() if words in reason.lower()), USUAL_FIX)


def _unused_nvidia_gpus(local: Sequence[Device]) -> list[str]:
    """Vulkan can drive the same card, and does not always give its PCI id."""
    places = [(devices.local_pci_id(device), device.description) for device in local]
    unused = (
        gpu.name
        for gpu in read_gpus()
        if not any(pci_id == gpu.pci_id if pci_id and gpu.pci_id else gpu.name in words for pci_id, words in places)
    )
    return list(dict.fromkeys(unused))


def _pci_gpus() -> list[tuple[str, str]]:
    displays = (
        each for each in devices.PCI_DEVICES.glob("*") if cgroups.read(each / "class").startswith(DISPLAY_CLASS)
    )
    vendors = {cgroups.read(each / "vendor").strip() for each in displays}
    return [found for vendor, found in VENDORS.items() if vendor in vendors]


def _rebuild(backend: str, gpu: str) -> str:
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
