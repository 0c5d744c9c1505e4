"""NVIDIA's view of its GPUs, which costs no CUDA context and so no GPU memory."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

from msgspec import Struct


class NvidiaGpu(Struct, frozen=True):
    name: str
    pci_id: str | None
    # None where NVML does not know (unified memory) or will not say (MIG).
    total: int | None
    free: int | None


def normal_pci_id(text: str) -> str | None:
    """As ggml writes it: NVML's `00000000:0A:00.0` is `0000:0a:00.0`."""
    match = re.match(r"([0-9a-f]+):([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", text.lower())
    return f"{int(match[1], 16):04x}:{match[2]}" if match else None


def read_gpus() -> list[NvidiaGpu]:
    """Empty without NVML. A GPU that cannot be reached is left out."""
    nvml = _library()
    if nvml is None:
        return []
    handles = [_ask(nvml.nvmlDeviceGetHandleByIndex, index) for index in range(_ask(nvml.nvmlDeviceGetCount) or 0)]
    return [_read(nvml, handle) for handle in handles if handle is not None]


def _read(nvml: Any, handle: Any) -> NvidiaGpu:
    pci, memory = _ask(nvml.nvmlDeviceGetPciInfo, handle), _ask(nvml.nvmlDeviceGetMemoryInfo, handle)
    known = memory is not None and memory.total > 0
    return NvidiaGpu(
        name=_text(_ask(nvml.nvmlDeviceGetName, handle) or "NVIDIA GPU"),
        pci_id=None if pci is None else normal_pci_id(_text(_ask(getattr, pci, "busId") or "")),
        total=memory.total if known else None,
        free=memory.free if known else None,
    )


@cache
def _library() -> Any:
    """Started once and left open, because starting is what takes time."""
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception:  # no package, no driver, or a driver that does not match its library
        return None
    return pynvml


def _ask(question: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return question(*arguments)
    except Exception:  # besides NVMLError, pynvml fails to decode the names that some drivers give
        return None


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
