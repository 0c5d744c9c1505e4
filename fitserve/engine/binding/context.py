"""One llama.cpp context: its parameters, its memory, its decode call and its KV cache."""

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fitserve.engine.binding import library
from fitserve.engine.binding.cpp_maps import context_breakdown
from fitserve.engine.binding.devices import Devices
from fitserve.engine.binding.library import ggml, llama
from fitserve.engine.binding.log import engine_log
from fitserve.engine.binding.weights import ModelFile, Weights
from fitserve.fit.memory import HOST, Memory, Usage, combined
from fitserve.fit.settings import Settings, kv_types

Floats = NDArray[np.float32]
State = NDArray[np.uint8]  # a slot's cache, or a part of it, copied to the host

KV_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "iq4_nl": 20, "bf16": 30}
FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}
ROPE_SCALING = {"linear": 1, "yarn": 2}
MTP_CONTEXT = 1  # a `ctx_type`
MROPE_SECTIONS = 4  # a batch without tokens has so many positions for each row
NO_ROOM = 1  # a status of `llama_decode`
PARTIAL_STATE = 1  # a flag for only what cannot be truncated: the sliding window or the recurrent state


class Span(NamedTuple):
    """A run of one sequence's tokens in a batch. Logits are wanted for the last `outputs` of them."""

    slot: int
    position: int
    tokens: Sequence[int]
    outputs: int


def context_params(file: ModelFile, settings: Settings, threads: int) -> Any:
    """Turn settings into a `llama_context_params`."""
    params = llama.llama_context_default_params()
    params.n_ctx = settings.context
    params.n_batch = settings.batch
    params.n_ubatch = settings.ubatch
    params.n_seq_max = settings.parallel
    params.kv_unified = True
    params.n_threads = params.n_threads_batch = threads
    params.type_k, params.type_v = (KV_TYPES[name] for name in kv_types(settings.kv_type))
    params.flash_attn_type = FLASH_ATTENTION[settings.flash_attn]
    params.swa_full = settings.swa_full
    params.op_offload = settings.op_offload
    params.no_perf = True
    params.moe_cache_size = settings.moe_cache
    params.n_rs_seq = settings.rollback
    if settings.rope_scaling:
        params.rope_scaling_type = ROPE_SCALING[settings.rope_scaling]
    if settings.rope_scale:
        params.rope_freq_scale = 1 / settings.rope_scale
    params.yarn_orig_ctx = settings.yarn_orig_ctx or 0
    if file.shape.embedding:
        params.embeddings = True
        params.pooling_type = file.pooling
    else:
        params.n_outputs_max = settings.outputs
    return params


class Context:
    """A `llama_context`. A slot is one of its sequence ids. With `head_of`, it runs that context's head."""

    def __init__(
        self, file: ModelFile, weights: Weights, settings: Settings, threads: int, head_of: "Context | None" = None
    ) -> None:
        self.file = file
        self.settings = settings
        self.hidden_size = weights.hidden_size
        params = context_params(file, settings, threads)
        if head_of:
            params.ctx_other = head_of.handle
            if not weights.target_layers:
                params.ctx_type = MTP_CONTEXT
        self.handle: int = llama.llama_init_from_model(weights.handle, params)
        if not self.handle:
            raise engine_log.error("the engine could not create a context")
        self._cache = llama.llama_get_memory(self.handle)
        self._threads = threads
        self._batch: _Batch | None = None
        self._adapters: list[object] = []
        self._default_scales: Sequence[float] = ()

    def free(self) -> None:
        llama.llama_free(self.handle)

    def attach_adapters(self, adapters: list[object], default_scales: Sequence[float]) -> None:
        """Attach LoRA adapters. All start switched on, so that the proof covers the largest graph."""
        self._adapters = adapters
        self._default_scales = default_scales
        self.scale_adapters([1.0] * len(adapters))

    def scale_adapters(self, scales: Sequence[float] | None) -> None:
        """Set the adapters' scales; None sets the configured ones."""
        if count := len(self._adapters):
            handles = (llama.llama_adapter_lora_p_ctypes * count)(*self._adapters)
            values = (ctypes.c_float * count)(*(self._default_scales if scales is None else scales))
            llama.llama_set_adapters_lora(self.handle, handles, count, values)

    # Memory

    def buffers(self, devices: Devices) -> list[Usage]:
        """The size of each kind of buffer, as the engine reports it."""
        usages = []
        for buffer_type, weights, cache, compute in context_breakdown(self.handle):
            if ggml.backend_buft_is_host(buffer_type):
                mapped = weights if self.settings.load_mode == "mmap" else 0
                usages.append(Usage(HOST, weights, cache, compute, mapped))
            else:  # repacked weights come here: they are in RAM too, but are no file's pages
                device = devices.name_of(ggml.backend_buft_get_device(buffer_type))
                usages.append(Usage(device, weights, cache, compute))
        return usages

    def memory(self, devices: Devices) -> Memory:
        """What each device holds, without a table that the engine reports but leaves on disk."""
        usages = self.buffers(devices)
        is_mapped = self.settings.load_mode == "mmap"
        can_map = not any(device.avoids_mmap for device in devices.surveyed(self.settings.devices))
        if usages and (is_mapped or can_map):
            table = self.file.on_demand_bytes
            usages.append(Usage(HOST, weights=-table, mapped=-table if is_mapped else 0))
        return combined(usages)

    # Decoding

    @property
    def largest_batch(self) -> int:
        """The most tokens that one decode may have. With a sliding window it is one ubatch.

        The engine finds cells for all ubatches of a batch first, and on the way frees some that the earlier ones still
        attend to. A later ubatch can also take cells that rejected draft tokens only seemed to push out of the window.
        """
        size = self.settings.ubatch if self.file.window else self.settings.batch
        return min(size, self.settings.context)

    @property
    def rollback(self) -> int:
        """How many tokens of a recurrent state the engine has agreed to take back."""
        return int(llama.llama_n_rs_seq(self.handle))

    @property
    def shares_cache(self) -> bool:
        """Whether this is an MTP head that reads the model's KV cache and has none of its own."""
        return bool(llama.llama_get_ctx_other(self.handle))

    def decode(self, spans: Sequence[Span], hidden: Floats | None = None, *, with_tokens: bool = True) -> bool:
        """Compute a batch, or return False with nothing changed if the cache has no room for it.

        A head takes a row of `hidden` for each token, or in its place.
        """
        status = llama.llama_decode(self.handle, self._begin(spans, hidden, with_tokens=with_tokens))
        if status not in (0, NO_ROOM):
            raise engine_log.error(f"the engine failed to decode (status {status})")
        return bool(status == 0)

    def encode(self, rows: Floats) -> Floats:
        """Pass rows through EAGLE3's encoder. It leaves the cache alone, but wants positions that would fit there."""
        span = Span(0, self.last_position(0) + 1, [0] * len(rows), outputs=len(rows))
        if status := llama.llama_encode(self.handle, self._begin([span], rows, with_tokens=False)):
            raise engine_log.error(f"the engine failed to encode (status {status})")
        return self.hidden(0, len(rows))

    def _begin(self, spans: Sequence[Span], hidden: Floats | None, *, with_tokens: bool) -> object:
        if self._batch is None:  # dry runs never get here
            self._batch = _Batch(self.settings.batch, self.settings.parallel)
            library.attach_threads(self.handle, library.thread_pool(self._threads), None)
        engine_log.has_errors = False
        return self._batch.fill(spans, hidden, with_tokens=with_tokens)

    def set_causal(self, *, is_causal: bool) -> None:
        llama.llama_set_causal_attn(self.handle, is_causal)

    def synchronize(self) -> None:
        llama.llama_synchronize(self.handle)

    def logits(self, row: int) -> Floats:
        """The logits of a token of the last batch. They are the engine's own buffer, valid until the next decode."""
        address = library.logits_at(self.handle, row)
        engine_log.raise_if_failed()
        if not address:
            raise engine_log.error("the engine returned no logits")
        values = (ctypes.c_float * self.file.vocabulary.size).from_address(address)
        return np.frombuffer(memoryview(values), np.float32)

    def keep_hidden(self, *, of_outputs_only: bool) -> None:
        """Make decodes keep their hidden states. A change makes the next one allocate its workspace anew."""
        llama.llama_set_embeddings_nextn(self.handle, True, of_outputs_only)

    def hidden(self, first_row: int, count: int) -> Floats:
        """Copy the hidden states, from which a head predicts, of neighbouring tokens of the last batch."""
        address = library.hidden_at(self.handle, first_row)
        if not address:
            raise engine_log.error("the engine returned no hidden state")
        values = (ctypes.c_float * self.hidden_size * count).from_address(address)
        return np.array(values, np.float32)

    def keep_layer_inputs(self, layers: Iterable[int]) -> None:
        """Make decodes keep these layers' inputs. The next one allocates its workspace anew."""
        for layer in layers:
            llama.llama_set_embeddings_layer_inp(self.handle, layer, True)

    def layer_input(self, layer: int, first_row: int, count: int) -> Floats:
        """A layer's input for neighbouring tokens of the last batch, valid until the next decode."""
        width = self.file.header.width
        values = (ctypes.c_float * (width * self.settings.batch)).from_address(library.layer_input(self.handle, layer))
        return np.frombuffer(memoryview(values), np.float32).reshape(-1, width)[first_row : first_row + count]

    def embedding(self, slot: int) -> Floats:
        """Copy a sequence's pooled vector, or a reranker's one score."""
        vector = llama.llama_get_embeddings_seq(self.handle, slot)
        engine_log.raise_if_failed()
        size = 1 if self.file.reranks else self.file.hidden_size
        return np.ctypeslib.as_array(vector, (size,)).copy()

    # The KV cache

    def clear(self) -> None:
        if self._cache:  # an encoder has none
            llama.llama_memory_clear(self._cache, False)

    def truncate(self, slot: int, position: int) -> bool:
        """Remove a slot's cells from `position` on. Returns False if this kind of cache cannot."""
        return bool(llama.llama_memory_seq_rm(self._cache, slot, position or -1, -1))

    def share_prefix(self, source: int, target: int, position: int) -> None:
        """Let `target` use the cells of `source` before `position`. Nothing is copied."""
        llama.llama_memory_seq_cp(self._cache, source, target, 0, position)

    def first_position(self, slot: int) -> int:
        return int(llama.llama_memory_seq_pos_min(self._cache, slot))

    def last_position(self, slot: int) -> int:
        """-1 for an empty slot."""
        return int(llama.llama_memory_seq_pos_max(self._cache, slot))

    def state_size(self, slot: int, flags: int = 0) -> int:
        return int(llama.llama_state_seq_get_size_ext(self.handle, slot, flags))

    def empty_state(self, slot: int, flags: int = 0) -> State:
        """Room for a slot's state, which takes no memory until it is saved into."""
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
        self._tokens = np.zeros(size, np.int32)
        self._positions = np.zeros(MROPE_SECTIONS * size, np.int32)
        self._slot_counts = np.ones(size, np.int32)
        self._slot_pointers = np.zeros(size, np.uintp)  # each points into `_slot_ids`
        self._wants_logits = np.zeros(size, np.int8)
        self._slot_ids = np.arange(slots, dtype=np.int32)
        self._slot_addresses = [self._slot_ids[slot:].ctypes.data for slot in range(slots)]

        self._struct = llama.llama_batch()
        self._has_tokens = False
        library.set_pointer(self._struct, "pos", self._positions.ctypes.data)
        library.set_pointer(self._struct, "n_seq_id", self._slot_counts.ctypes.data)
        library.set_pointer(self._struct, "seq_id", self._slot_pointers.ctypes.data)
        library.set_pointer(self._struct, "logits", self._wants_logits.ctypes.data)

    def fill(self, spans: Sequence[Span], hidden: Floats | None, *, with_tokens: bool) -> object:
        if with_tokens != self._has_tokens:
            library.set_pointer(self._struct, "token", self._tokens.ctypes.data if with_tokens else 0)
            self._has_tokens = with_tokens
        self._struct.embd = None if hidden is None else hidden.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        row = 0
        for span in spans:
            if len(span.tokens) == 1:  # most are, and slices would take several times as long
                self._tokens[row] = span.tokens[0]
                self._positions[row] = span.position
                self._slot_pointers[row] = self._slot_addresses[span.slot]
                self._wants_logits[row] = span.outputs
            else:
                self._fill_rows(row, span)
            row += len(span.tokens)
        if not with_tokens:  # as for text: the position in each section but the last
            sections = self._positions[: MROPE_SECTIONS * row].reshape(MROPE_SECTIONS, row)
            sections[1:-1] = sections[0]
            sections[-1] = 0
        self._struct.n_tokens = row
        return self._struct

    def _fill_rows(self, start: int, span: Span) -> None:
        end = start + len(span.tokens)
        self._tokens[start:end] = span.tokens
        self._positions[start:end] = np.arange(span.position, span.position + len(span.tokens))
        self._slot_pointers[start:end] = self._slot_addresses[span.slot]
        self._wants_logits[start : end - span.outputs] = 0
        self._wants_logits[end - span.outputs : end] = 1


def _bytes_pointer(state: State) -> object:
    return state.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
