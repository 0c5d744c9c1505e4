"""One llama.cpp context: its memory, its decode call and its cache operations."""

import ctypes
from collections.abc import Sequence
from ctypes import c_void_p
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fitserve.engine.binding.library import CPU, attach_threads, backend_function, ggml, hidden_at, llama, logits_at
from fitserve.engine.cpp_maps import context_breakdown
from fitserve.engine.devices import Devices
from fitserve.engine.log import engine_log
from fitserve.engine.model_file import ModelFile
from fitserve.engine.sampling import Floats
from fitserve.engine.weights import Weights
from fitserve.fit.memory import HOST, Memory, Usage, combined
from fitserve.fit.settings import Settings, kv_types

State = NDArray[np.uint8]

KV_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "iq4_nl": 20, "bf16": 30}
FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}
ROPE_SCALING = {"linear": 1, "yarn": 2}
HEAD_CONTEXT = 1
NO_ROOM = 1
PARTIAL_STATE = 1  # only what cannot be cut back: the sliding window or the recurrent state


class Piece(NamedTuple):
    """A run of one sequence's tokens in a batch. Logits are wanted for the last `outputs` of them."""

    slot: int
    position: int
    tokens: Sequence[int]
    outputs: int


class Context:
    def __init__(
        self, file: ModelFile, weights: Weights, settings: Settings, threads: int, head_of: "Context | None" = None
    ) -> None:
        self.file, self.settings = file, settings
        params = llama.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_ubatch = settings.context, settings.batch, settings.ubatch
        params.n_seq_max, params.kv_unified = settings.parallel, True
        params.n_threads = params.n_threads_batch = threads
        params.type_k, params.type_v = (KV_TYPES[name] for name in kv_types(settings.kv_type))
        params.flash_attn_type = FLASH_ATTENTION[settings.flash_attn]
        params.swa_full, params.op_offload, params.no_perf = settings.swa_full, settings.op_offload, True
        params.moe_cache_size, params.n_rs_seq = settings.moe_cache, settings.rollback
        if head_of:
            params.ctx_type, params.ctx_other = HEAD_CONTEXT, head_of.handle
        if settings.rope_scaling:
            params.rope_scaling_type = ROPE_SCALING[settings.rope_scaling]
        if settings.rope_scale:
            params.rope_freq_scale = 1 / settings.rope_scale
        if file.shape.embedding:
            params.embeddings, params.pooling_type = True, file.pooling
        else:
            params.n_outputs_max = settings.outputs
        self.handle: int = llama.llama_init_from_model(weights.handle, params)
        if not self.handle:
            raise engine_log.error("the engine could not create a context")
        self._cache = llama.llama_get_memory(self.handle)
        self._threads = threads
        self._batch: _Batch | None = None
        self._adapters: list[object] = []
        self._usual_scales: Sequence[float] = ()

    def attach_adapters(self, adapters: list[object], usual_scales: Sequence[float]) -> None:
        """All are switched on, so that the proof covers the largest graph."""
        self._adapters, self._usual_scales = adapters, usual_scales
        self.scale_adapters([1.0] * len(adapters))

    def scale_adapters(self, scales: Sequence[float] | None) -> None:
        if count := len(self._adapters):
            handles = (llama.llama_adapter_lora_p_ctypes * count)(*self._adapters)
            values = (ctypes.c_float * count)(*(self._usual_scales if scales is None else scales))
            llama.llama_set_adapters_lora(self.handle, handles, count, values)

    def free(self) -> None:
        llama.llama_free(self.handle)

    def buffers(self, devices: Devices) -> list[Usage]:
        usages = []
        for kind, weights, cache_bytes, compute in context_breakdown(self.handle):
            on_host = ggml.backend_buft_is_host(kind)  # repacked weights are in RAM too, but are no file's pages
            device = HOST if on_host else devices.name_of(ggml.backend_buft_get_device(kind))
            mapped = weights if on_host and self.settings.load_mode == "mmap" else 0
            usages.append(Usage(device, weights, cache_bytes, compute, mapped))
        return usages

    def memory(self, devices: Devices) -> Memory:
        usages, mmap = self.buffers(devices), self.settings.load_mode == "mmap"
        if usages and (mmap or not any(each.avoids_mmap for each in devices.about(self.settings.devices))):
            table = self.file.on_demand_bytes
            usages.append(Usage(HOST, weights=-table, mapped=-table if mmap else 0))
        return combined(usages)

    @property
    def largest_batch(self) -> int:
        """With a sliding window it is one ubatch.

        The engine finds cells for all ubatches of a batch first, and on the way frees some that the earlier ones still
        attend to. A later ubatch can also take cells that rejected draft tokens only seemed to push out of the window.
        """
        settings = self.settings
        return min(settings.ubatch if self.file.window else settings.batch, settings.context)

    @property
    def rollback(self) -> int:
        """As the engine granted it."""
        return int(llama.llama_n_rs_seq(self.handle))

    @property
    def shares_cache(self) -> bool:
        return bool(llama.llama_get_ctx_other(self.handle))

    def decode(self, pieces: Sequence[Piece], hidden: Floats | None = None) -> bool:
        """False, with nothing changed, if the cache has no room for the batch. A head takes a row for each token."""
        if self._batch is None:  # dry runs never get here
            self._batch = _Batch(self.settings.batch, self.settings.parallel)
            attach_threads(self.handle, thread_pool(self._threads), None)
        engine_log.has_errors = False
        status = llama.llama_decode(self.handle, self._batch.filled(pieces, hidden))
        if status not in (0, NO_ROOM):
            raise engine_log.error(f"the engine failed to decode (status {status})")
        return bool(status == 0)

    def synchronize(self) -> None:
        llama.llama_synchronize(self.handle)

    def logits(self, index: int) -> Floats:
        """A view of the engine's own buffer, valid until the next decode."""
        address = logits_at(self.handle, index)
        engine_log.raise_if_failed()
        if not address:
            raise engine_log.error("the engine returned no logits")
        row = (ctypes.c_float * self.file.vocabulary.size).from_address(address)
        return np.frombuffer(memoryview(row), np.float32)

    def keep_hidden(self, *, of_outputs_only: bool) -> None:
        """A change makes the next decode allocate its workspace anew."""
        llama.llama_set_embeddings_nextn(self.handle, True, of_outputs_only)

    def hidden(self, start: int, count: int) -> Floats:
        """A copy of the rows from which a head predicts, for neighbouring tokens of the last batch."""
        if not (address := hidden_at(self.handle, start)):
            raise engine_log.error("the engine returned no hidden state")
        return np.array((ctypes.c_float * self.file.hidden_size * count).from_address(address), np.float32)

    def embedding(self, slot: int) -> Floats:
        vector = llama.llama_get_embeddings_seq(self.handle, slot)
        engine_log.raise_if_failed()
        return np.ctypeslib.as_array(vector, (1 if self.file.reranks else self.file.hidden_size,)).copy()

    def clear(self) -> None:
        if self._cache:  # an encoder has none
            llama.llama_memory_clear(self._cache, False)

    def cut(self, slot: int, position: int) -> bool:
        return bool(llama.llama_memory_seq_rm(self._cache, slot, position or -1, -1))

    def share(self, source: int, target: int, position: int) -> None:
        llama.llama_memory_seq_cp(self._cache, source, target, 0, position)

    def first_position(self, slot: int) -> int:
        return int(llama.llama_memory_seq_pos_min(self._cache, slot))

    def state_size(self, slot: int, flags: int = 0) -> int:
        return int(llama.llama_state_seq_get_size_ext(self.handle, slot, flags))

    def empty_state(self, slot: int, flags: int = 0) -> State:
        """It takes no memory until it is saved into."""
        return np.empty(self.state_size(slot, flags), np.uint8)

    def save(self, slot: int, state: State, flags: int = 0) -> bool:
        written = llama.llama_state_seq_get_data_ext(self.handle, _bytes_pointer(state), len(state), slot, flags)
        return bool(written == len(state))

    def restore(self, slot: int, state: State, flags: int = 0) -> bool:
        with engine_log.quiet():
            restored = llama.llama_state_seq_set_data_ext(self.handle, _bytes_pointer(state), len(state), slot, flags)
        if not restored:
            engine_log.forget()
        return bool(restored)


class _Batch:
    """A `llama_batch` over numpy arrays, so that filling it takes no Python loop over tokens."""

    def __init__(self, size: int, slots: int) -> None:
        self._tokens, self._positions = np.zeros(size, np.int32), np.zeros(size, np.int32)
        self._offsets, self._ones = np.arange(size, dtype=np.int32), np.ones(size, np.int32)
        self._slot_ids, self._slots = np.arange(slots, dtype=np.int32), np.zeros(size, np.uintp)
        self._first_slot = self._slot_ids.ctypes.data
        self._outputs = np.zeros(size, np.int8)
        self._struct = llama.llama_batch()
        arrays: tuple[NDArray[Any], ...] = self._tokens, self._positions, self._ones, self._slots, self._outputs
        for field, array in zip(("token", "pos", "n_seq_id", "seq_id", "logits"), arrays, strict=True):
            c_void_p.from_buffer(self._struct, getattr(llama.llama_batch, field).offset).value = array.ctypes.data

    def filled(self, pieces: Sequence[Piece], hidden: Floats | None) -> object:
        if hidden is not None:
            self._struct.embd = hidden.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        end = 0
        for slot, position, tokens, outputs in pieces:
            start, end = end, end + len(tokens)
            self._tokens[start:end] = tokens
            self._positions[start:end] = self._offsets[: end - start] + position
            self._slots[start:end] = self._first_slot + slot * self._slot_ids.itemsize
            self._outputs[start : end - outputs] = 0
            self._outputs[end - outputs : end] = 1
        self._struct.n_tokens = end
        return self._struct


def _bytes_pointer(state: State) -> object:
    return state.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))


@cache
def thread_pool(threads: int) -> int:
    """Without one, the engine sets up its threads anew for every decode."""
    params = ctypes.create_string_buffer(4096)  # far larger than `ggml_threadpool_params`
    ggml.threadpool_params_init(params, threads)
    registry = ggml.backend_dev_backend_reg(ggml.backend_dev_by_type(CPU))
    return int(backend_function(registry, "ggml_threadpool_new", c_void_p, c_void_p)(params))
