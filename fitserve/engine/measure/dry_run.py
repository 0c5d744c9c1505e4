"""Ask the engine what settings would take, with weights and contexts that size their buffers and allocate none."""

import re
from collections import Counter
from contextlib import ExitStack, suppress
from typing import Any

from msgspec.structs import replace

from fitserve.engine.binding import cpp_maps
from fitserve.engine.binding.context import Context
from fitserve.engine.binding.devices import Devices
from fitserve.engine.binding.library import EngineError
from fitserve.engine.binding.log import engine_log
from fitserve.engine.binding.weights import (
    ON_THE_HOST,
    ModelFile,
    Overrides,
    Weights,
    block_of,
    holds_dense_ffn,
    holds_experts,
)
from fitserve.engine.speculative.head_file import HeadFile
from fitserve.fit.memory import HOST, Memory, ModelShape, Reads, Usage, combined
from fitserve.fit.plan import EngineRefusesError
from fitserve.fit.settings import CONTEXT_STEP, KV_BITS, Settings, kv_bits, kv_types
from fitserve.fit.sizes import MiB

SMALLEST = replace(ON_THE_HOST, context=CONTEXT_STEP, ubatch=8, batch=8, parallel=1, flash_attn="on")
KEPT_PLACEMENTS = 8
NO_CUDA_KERNEL = "iq4_nl"  # which an assumed GPU would not show

# What a dry run shows only in the engine's log:
GRAPH_SPLITS = re.compile(r"splits = (\d+)")
CACHE_SIZE = re.compile(r"llama_kv_cache: size = *([\d.]+) MiB \( *\d+ cells, *([1-9]\d*) layers")
AMD = re.compile("AMD|RADV|Radeon")


class DryRunner:
    """Dry runs of one file. It keeps the weights of the latest placements, since a search comes back to them."""

    def __init__(self, file: ModelFile, devices: Devices, head: HeadFile | None = None) -> None:
        self.file = file
        self._devices = devices
        self._head = head
        self._placed: dict[tuple[Any, ...], Weights] = {}  # the least recently used first
        self._splits: dict[Settings, int] = {}
        self._overrides = file.without_vocabulary(file.architecture)

    def memory(self, settings: Settings, *, with_head: bool = True) -> Memory:
        """What each device would hold. Raises `EngineRefusesError` if the engine cannot run these settings."""
        if cpp_maps.LAYOUT is None:
            return rough_estimate(self.file, settings)
        memory, log = self._run(settings, with_head=with_head)
        unreported = [
            Usage(device.name, scratch=vulkan_attention_bytes(log, settings, device.description))
            for device in self._devices.surveyed(settings.devices)
            if self._devices.backend_of(device.name) == "Vulkan"
        ]
        return combined([*memory, *unreported])

    def attention_on_cpu(self, settings: Settings) -> bool:
        """Whether a GPU lacks a kernel for this attention, so that the engine would compute it on the CPU.

        That happens only where flash attention is forced: by name, or by a quantized cache.
        """
        is_forced = settings.flash_attn == "on" or (settings.flash_attn == "auto" and settings.kv_type != "f16")
        if cpp_maps.LAYOUT is None or not is_forced or not settings.gpu_layers:
            return False
        real_devices = self._devices.surveyed(settings.devices)
        some_are_assumed = len(real_devices) < len(settings.devices)
        if some_are_assumed and NO_CUDA_KERNEL in kv_types(settings.kv_type):
            return True
        layers = self.file.shape.layers
        for device in real_devices:
            plain = Settings(context=CONTEXT_STEP, gpu_layers=layers, devices=(device.name,), layer_split=(layers,))
            asked = replace(plain, kv_type=settings.kv_type, flash_attn=settings.flash_attn)
            if self._graph_splits(asked) > self._graph_splits(plain):
                return True
        return False

    @property
    def overrides(self) -> Overrides:
        """The overrides that skip the vocabulary, if dry loads have shown that this model works without it."""
        return self._overrides if self._placed else {}

    def release(self) -> None:
        while self._placed:
            _, weights = self._placed.popitem()
            weights.free()

    def _graph_splits(self, settings: Settings) -> int:
        """How often a step passes from one backend to another."""
        if settings not in self._splits:
            _, log = self._run(settings)
            counts = GRAPH_SPLITS.findall(log)
            self._splits[settings] = int(counts[-1]) if counts else 0
        return self._splits[settings]

    def _run(self, settings: Settings, *, with_head: bool = False) -> tuple[Memory, str]:
        """Make a dry context, and return its memory and what the engine logged."""
        with engine_log.quiet(), ExitStack() as stack:
            try:
                weights = self._weights(settings)
                context = Context(self.file, weights, settings, threads=1)
                stack.callback(context.free)
                memory = context.memory(self._devices)
                log = engine_log.text()
                if with_head and self._head and settings.mtp:
                    memory = combined([*memory, *self._head.dry_run(context, weights, stack)])
            except EngineError as error:
                raise EngineRefusesError(engine_log.errors() or str(error)) from error
            return memory, log

    def _weights(self, settings: Settings) -> Weights:
        weights = self._placed.pop(settings.placement, None) or self._load(settings)
        self._placed[settings.placement] = weights
        if len(self._placed) > KEPT_PLACEMENTS:
            oldest = next(iter(self._placed))
            self._placed.pop(oldest).free()
        return weights

    def _load(self, settings: Settings) -> Weights:
        if self._overrides:
            with suppress(EngineError):
                return Weights(self.file.path, settings, self._devices, dry=True, overrides=self._overrides)
            self._overrides = {}  # this architecture cannot do without its vocabulary
        return Weights(self.file.path, settings, self._devices, dry=True)


def vulkan_attention_bytes(log: str, settings: Settings, description: str) -> int:
    """Size the buffer to which Vulkan copies one layer's K and V as f16. It grows as the cache fills."""
    bits = [KV_BITS[name] for name in kv_types(settings.kv_type)]
    converts = max(bits) < 16 and settings.ubatch >= 64
    reorders = bits == [16, 16] and settings.ubatch >= 256 and AMD.search(description)
    if settings.flash_attn == "off" or not (converts or reorders):
        return 0
    layer_mib = max((float(size) / int(layers) for size, layers in CACHE_SIZE.findall(log)), default=0)
    return round(layer_mib * MiB * 32 / sum(bits))


def rough_estimate(file: ModelFile, settings: Settings) -> Memory:
    """Estimate memory for an engine whose sizes cannot be read.

    It errs low, and only has to fall as the settings do, since real loads then decide.
    """
    header = file.header
    shape = file.shape
    few_layers_grow = shape.recurrent or (shape.sliding and not settings.swa_full)
    growing_layers = shape.blocks / 16 if few_layers_grow else shape.blocks
    cache = 2 * header.cached_width * growing_layers * settings.context * kv_bits(settings.kv_type) / 8
    compute = settings.ubatch * (16 * header.width + 2 * settings.context)
    kept_blocks = 0.9 * settings.cpu_moe_layers if shape.experts else 0.8 * settings.cpu_ffn_layers
    offloadable = header.size * (1 - kept_blocks / shape.blocks)
    on_gpus = [
        Usage(name, int(offloadable * layers / shape.layers), int(cache * layers / shape.layers), compute)
        for name, layers in zip(settings.devices, settings.layer_split, strict=True)
    ]
    host_weights = header.size - sum(usage.weights for usage in on_gpus)
    host_cache = int(cache * (1 - settings.gpu_layers / shape.layers))
    mapped = host_weights if settings.load_mode == "mmap" else 0
    return combined([*on_gpus, Usage(HOST, host_weights, host_cache, compute, mapped)])


def measure_shape(file: ModelFile, head: HeadFile, devices: Devices) -> ModelShape:
    """Add to a file's shape what only a dry context shows: how its cache grows, and whether it can roll back."""
    shape = file.shape
    if shape.embedding:
        return shape

    def dry_context(size: int, rollback: int = 0) -> tuple[int, int]:
        """Its cache's bytes, and the rollback that it is granted."""
        context = Context(file, file.header, replace(SMALLEST, context=size, rollback=rollback), threads=1)
        found = sum(usage.cache for usage in context.buffers(devices)), context.rollback
        context.free()
        return found

    shape = replace(shape, has_head=head.exists, head_kind=head.kind, head_problem=head.problem)
    with engine_log.quiet(), suppress(EngineError):
        size = (file.window // CONTEXT_STEP + 2) * CONTEXT_STEP  # a sliding window has stopped growing by then
        cache_bytes, _ = dry_context(size)
        if shape.recurrent or shape.sliding:
            doubled_bytes, _ = dry_context(2 * size)
            per_token = (doubled_bytes - cache_bytes) // size
        else:
            per_token = cache_bytes // size
        shape = replace(shape, reads=_reads_per_token(file, head, per_token, fixed=cache_bytes - size * per_token))
        if shape.recurrent or head.exists:
            _, granted = dry_context(size, rollback=1)
            shape = replace(shape, takes_rollback=granted > 0)
    return shape


def _reads_per_token(file: ModelFile, head: HeadFile, cache_per_token: int, *, fixed: int) -> Reads | None:
    """Count the bytes that decoding one token reads. `fixed` is the part of a slot's cache that does not grow."""
    shape = file.shape
    layers = [0] * shape.layers  # the last is the output layer
    experts = [0] * shape.layers
    ffn = [0] * shape.layers
    matrices = Counter[tuple[int, int, int]]()
    parameters = expert_parameters = 0
    active_experts = file.number("expert_used_count")
    for name, tensor in file.tensors.items():
        size = file.bytes_read(name, tensor)
        if not size:
            continue
        block = block_of(name)
        layer = -1 if block is None else min(block, shape.blocks)
        _, columns, rows = tensor.matrix
        if holds_experts(name):
            experts[layer] += size
            expert_parameters += columns * rows * active_experts
        else:
            layers[layer] += size
            parameters += 0 if block is None else columns * rows
        if holds_dense_ffn(name):
            ffn[layer] += size
        matrices[tensor.matrix] += 0 if block is None else size
    if not matrices:
        return None

    layers[-1] += shape.shared_table_bytes
    stored_blocks = file.number("block_count")
    if 0 < stored_blocks < shape.blocks:  # they are looped through
        layers[:-1] = [layers[index % stored_blocks] for index in range(shape.blocks)]
        parameters = parameters * shape.blocks // stored_blocks
    [(commonest_matrix, _)] = matrices.most_common(1)
    queries_a_key = _queries_a_key(file)
    return Reads(
        layers=tuple(layers),
        experts=tuple(experts),
        ffn=tuple(ffn),
        head=head.bytes_read,
        head_block=head.block.longest_draft if head.block else 0,
        cache_a_token=cache_per_token,
        window=0 if shape.recurrent else fixed,
        state=fixed if shape.recurrent else 0,
        matrix=commonest_matrix,
        parameters=parameters,
        expert_parameters=expert_parameters,
        active_share=active_experts / shape.experts if active_experts and shape.experts else 1.0,
        head_size=file.number("attention.key_length")
        or file.header.width // (file.number("attention.head_count") or 1),
        # Where layers differ, those that see the whole context are the ones that save on their cache.
        queries_a_key=max(queries_a_key),
        queries_a_window_key=min(queries_a_key),
    )


def _queries_a_key(file: ModelFile) -> list[float]:
    """How many heads share a cached one, in each layer that tells."""
    found = []
    for block in range(file.shape.blocks):
        keys = file.tensors.get(f"blk.{block}.attn_k.weight")
        output = file.tensors.get(f"blk.{block}.attn_output.weight")
        if keys and output:
            found.append(output.matrix[1] / keys.matrix[2])
    header = file.header
    by_header = header.width / header.cached_width if header.cached_width else 1.0
    uses_of_a_key = 2 if file.number("attention.kv_lora_rank") else 1  # a latent one is the value too
    return found or [by_header * uses_of_a_key]
