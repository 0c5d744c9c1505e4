"""Start the engine's backends, and list their cards without touching any."""

import ctypes
import os
import re
from ctypes import c_char_p, c_int

from fitserve.engine.binding.library import (
    CPU,
    FOLDER,
    INTEGRATED_GPU,
    backend_names,
    declare,
    engine_build,
    engine_source,
    ggml,
    llama,
    load_separate_backends,
    native,
)
from fitserve.engine.log import engine_log
from fitserve.fit.memory import CARD_BACKENDS, Device
from fitserve.fit.sizes import MiB
from fitserve.protocol.errors import BadInputError
from fitserve.protocol.messages import Started

PLUGIN = "GGML_BACKEND_PATH"


def start_backends() -> Started:
    plugin = os.environ.get(PLUGIN)
    load_separate_backends()
    llama.llama_backend_init()
    if not ggml.backend_dev_by_type(CPU):
        raise BadInputError(f"the engine in {FOLDER} has no CPU backend that runs here; build it with one")
    if plugin and not ggml.backend_load(os.fsencode(plugin)):
        raise BadInputError(f"{PLUGIN} names {plugin}, which is not a backend that this engine can load")
    log, backends = engine_log.text(), backend_names()
    return Started(
        engine=engine_build(),
        engine_source=engine_source(),
        backends=backends,
        cards=tuple(card for backend in backends if backend in CARD_BACKENDS for card in _cards(backend, log)),
        failed=dict(re.findall(r"failed to initialize (\w+): (.+)", log)),
    )


def _cards(backend: str, log: str) -> list[Device]:
    # Asking a card for its size or its address would make a context there, so both are read elsewhere.
    sizes = {int(index): int(size) * MiB for index, size in re.findall(r"Device (\d+): .*VRAM: (\d+) MiB", log)}
    registry = ggml.backend_reg_by_name(backend.encode())
    handles = (ggml.backend_reg_dev_get(registry, index) for index in range(ggml.backend_reg_dev_count(registry)))
    return [
        Device(
            name=ggml.backend_dev_name(handle).decode(),
            description=ggml.backend_dev_description(handle).decode(errors="replace"),
            total=sizes.get(index, 0),
            free=0,
            untouched=True,
            unified=ggml.backend_dev_type(handle) == INTEGRATED_GPU,
            pci_id=_pci_id(f"{CARD_BACKENDS[backend]}DeviceGetPCIBusId", index),
        )
        for index, handle in enumerate(handles)
    ]


def _pci_id(function: str, index: int) -> str | None:
    """From the driver's runtime, which a backend has loaded. Without it, NVML cannot speak for the card."""
    separate = [os.environ.get(PLUGIN), *map(str, FOLDER.glob(f"libggml-{function.partition('Device')[0]}.so"))]
    libraries = [native, *([] if hasattr(native, function) else map(ctypes.CDLL, filter(None, separate)))]
    for library in (each for each in libraries if hasattr(each, function)):
        text = ctypes.create_string_buffer(32)
        if declare(library, function, c_int, c_char_p, c_int, c_int)(text, len(text), index) == 0:
            return text.value.decode().lower()
    return None
