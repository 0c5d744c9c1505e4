"""Load a model's weights where the settings put them, for real or as a dry run."""

import ctypes
import os
from ctypes import c_char_p, c_float, c_void_p
from typing import Any

from fitserve.engine.binding.library import ggml, llama, set_pointer
from fitserve.engine.cpp_maps import model_tensors
from fitserve.engine.devices import Devices
from fitserve.engine.log import engine_log
from fitserve.fit.causes import Cause
from fitserve.fit.settings import Settings

LOAD_MODES = {"none": 0, "mmap": 1, "mlock": 3, "direct-io": 4}
EXPERT_TENSORS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"


class _BufferOverride(ctypes.Structure):
    _fields_ = (("pattern", c_char_p), ("buffer_type", c_void_p))


class Weights:
    def __init__(
        self,
        path: str,
        settings: Settings,
        devices: Devices,
        *,
        dry: bool,
        overrides: dict[str, int | str] | None = None,
    ) -> None:
        self.placement = settings.placement
        params = llama.llama_model_default_params()
        params.no_alloc = dry
        params.load_mode = LOAD_MODES["none" if dry else settings.load_mode]
        params.n_gpu_layers = settings.gpu_layers
        params.use_extra_bufts = settings.repacks
        params.no_host, params.load_mtp = settings.no_host, settings.mtp

        handles = (c_void_p * (len(settings.devices) + 1))(*map(devices.handle, settings.devices))
        split = (c_float * llama.llama_max_devices())(*settings.layer_split)
        experts = (_BufferOverride * 2)()
        if settings.cpu_moe_layers:
            blocks = "|".join(map(str, range(settings.cpu_moe_layers)))
            experts[0] = _BufferOverride(rf"blk\.({blocks}){EXPERT_TENSORS}".encode(), ggml.backend_cpu_buffer_type())
        metadata = _metadata_overrides(overrides or {})
        self._arrays = {"devices": handles, "tensor_split": split, "kv_overrides": metadata}
        self._arrays |= {"tensor_buft_overrides": experts} if settings.cpu_moe_layers else {}
        for field, array in self._arrays.items():  # the engine keeps these pointers
            set_pointer(params, field, array)

        self.handle: int = llama.llama_model_load_from_file(os.fsencode(path), params)
        if not self.handle:
            raise engine_log.error(f"the engine could not load {path}", otherwise=Cause.NOT_MEMORY)

    def metadata(self, key: str) -> str | None:
        buffer = ctypes.create_string_buffer(256)
        found = llama.llama_model_meta_val_str(self.handle, key.encode(), buffer, len(buffer)) >= 0
        return buffer.value.decode(errors="replace") if found else None

    def tensors(self) -> list[tuple[str, int]]:
        """Each name with its tensor, in the order of loading. None if the engine does not tell."""
        return [(ggml.get_name(each).decode(errors="replace"), each) for each in model_tensors(self.handle)]

    def free(self) -> None:
        llama.llama_model_free(self.handle)


def _metadata_overrides(values: dict[str, int | str]) -> Any:
    overrides = (llama.llama_model_kv_override * (len(values) + 1))()
    for override, (key, value) in zip(overrides, values.items(), strict=False):
        override.key = key.encode()
        if isinstance(value, int):
            override.tag, override.value.val_i64 = llama.LLAMA_KV_OVERRIDE_TYPE_INT, value
        else:
            override.tag, override.value.val_str = llama.LLAMA_KV_OVERRIDE_TYPE_STR, value.encode()
    return overrides
