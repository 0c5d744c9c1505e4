"""Ask the installed engine what settings would take, without allocating any of it."""

from contextlib import ExitStack
from typing import Any

from msgspec.structs import replace

from fitserve.engine import dry_log
from fitserve.engine.binding.library import EngineError, llama
from fitserve.engine.context import Context
from fitserve.engine.cpp_maps import LAYOUT
from fitserve.engine.devices import Devices
from fitserve.engine.guessing.head_file import HeadFile
from fitserve.engine.log import engine_log
from fitserve.engine.model_file import ModelFile
from fitserve.engine.weights import Weights
from fitserve.fit.memory import HOST, Memory, Usage, combined
from fitserve.fit.plan import EngineRefusesError
from fitserve.fit.settings import CONTEXT_STEP, Settings, kv_bits, kv_types

KEPT_PLACEMENTS = 8
NO_CUDA_KERNEL = "iq4_nl"  # which an assumed GPU would not show


class Estimator:
    def __init__(self, file: ModelFile, devices: Devices, head: HeadFile | None = None) -> None:
        self._file, self._devices, self._head = file, devices, head
        self._placed: dict[tuple[Any, ...], Weights] = {}
        self._known_splits: dict[Settings, int] = {}
        self._overrides = file.without_vocabulary(file.architecture)

    def dry_run(self, settings: Settings) -> Memory:
        if LAYOUT is None:
            return rough_estimate(self._file, settings)
        memory, log = self._run(settings)
        private = [
            Usage(each.name, scratch=dry_log.vulkan_attention_bytes(log, settings, each.description))
            for each in self._devices.about(settings.devices)
            if self._devices.backend_of(each.name) == "Vulkan"
        ]
        return combined([*memory, *private])

    def attention_on_cpu(self, settings: Settings) -> bool:
        """A quantized cache, or flash attention by name, is used even where a GPU has no kernel for it."""
        forced = settings.flash_attn == "on" or (settings.flash_attn == "auto" and settings.kv_type != "f16")
        if LAYOUT is None or not forced or not settings.gpu_layers:
            return False
        layers, real = self._file.shape.layers, self._devices.about(settings.devices)
        if len(real) < len(settings.devices) and NO_CUDA_KERNEL in kv_types(settings.kv_type):
            return True
        for device in real:
            plain = Settings(context=CONTEXT_STEP, gpu_layers=layers, devices=(device.name,), layer_split=(layers,))
            asked = replace(plain, kv_type=settings.kv_type, flash_attn=settings.flash_attn)
            if self._splits(asked) > self._splits(plain):
                return True
        return False

    def release(self) -> None:
        while self._placed:
            self._placed.popitem()[1].free()

    def _splits(self, settings: Settings) -> int:
        if settings not in self._known_splits:
            self._known_splits[settings] = dry_log.graph_splits(self._run(settings)[1])
        return self._known_splits[settings]

    def _run(self, settings: Settings) -> tuple[Memory, str]:
        """With what the engine said."""
        with engine_log.quiet(), ExitStack() as stack:
            try:
                context = Context(self._file, weights := self._weights(settings), settings, threads=1)
                stack.callback(context.free)
                memory, log = context.memory(self._devices), engine_log.text()
                head = self._head.start(context, weights, 1, stack, dry=True)[1] if self._head and settings.mtp else ()
            except EngineError as error:
                raise EngineRefusesError(engine_log.errors() or str(error)) from error
            return combined([*memory, *head]), log

    def _weights(self, settings: Settings) -> Weights:
        weights = self._placed.pop(settings.placement, None) or self._load(settings)
        self._placed[settings.placement] = weights
        if len(self._placed) > KEPT_PLACEMENTS:
            self._placed.pop(next(iter(self._placed))).free()
        return weights

    def _load(self, settings: Settings) -> Weights:
        try:
            return Weights(self._file.path, settings, self._devices, dry=True, overrides=self._overrides)
        except EngineError:
            if not self._overrides:
                raise
            self._overrides = {}
            return self._load(settings)


def rough_estimate(file: ModelFile, settings: Settings) -> Memory:
    """For an engine whose sizes cannot be read. It errs low, and only has to fall as settings do: real loads decide."""
    model, shape = file.header.handle, file.shape
    width, heads = llama.llama_model_n_embd(model), llama.llama_model_n_head(model)
    cached_width = width * llama.llama_model_n_head_kv(model) / heads if heads else 0
    growing_layers = shape.blocks / (16 if shape.recurrent or (shape.sliding and not settings.swa_full) else 1)
    cache = 2 * cached_width * growing_layers * settings.context * kv_bits(settings.kv_type) / 8
    compute = settings.ubatch * (16 * width + 2 * settings.context)
    weights = llama.llama_model_size(model)
    on_gpus = 1 - 0.9 * settings.cpu_moe_layers / shape.blocks
    usages = [
        Usage(name, int(weights * on_gpus * layers / shape.layers), int(cache * layers / shape.layers), compute)
        for name, layers in zip(settings.devices, settings.layer_split, strict=True)
    ]
    left = weights - sum(usage.weights for usage in usages)
    host_cache = int(cache * (1 - settings.gpu_layers / shape.layers))
    return combined([*usages, Usage(HOST, left, host_cache, compute, left if settings.load_mode == "mmap" else 0)])
