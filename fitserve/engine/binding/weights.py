"""A GGUF file as the engine reads it: `Weights` is one load of it, and `ModelFile` is what holds through all loads."""

import ctypes
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from ctypes import c_char_p, c_float, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from fitserve.engine.binding.cpp_maps import model_tensors
from fitserve.engine.binding.devices import Devices
from fitserve.engine.binding.library import EngineError, Tensor, ggml, llama, set_pointer
from fitserve.engine.binding.log import engine_log
from fitserve.engine.binding.vocabulary import Vocabulary
from fitserve.fit.causes import Cause
from fitserve.fit.memory import ModelShape
from fitserve.fit.settings import NO_TENSOR, Settings
from fitserve.fit.sizes import GiB
from fitserve.protocol.errors import BadInputError
from fitserve.protocol.messages import ModelInfo

Overrides = dict[str, int | str]  # metadata that replaces the file's

ON_THE_HOST = Settings(context=0, repack=False)
LOAD_MODES = {"none": 0, "mmap": 1, "mlock": 3, "direct-io": 4}
POOLINGS = {"mean": 1, "cls": 2, "last": 3, "rank": 4}
SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}
PRE_TOKENIZER = "tokenizer.ggml.pre"
LLAMA3_END_OF_TURN = 128009
READ_ON_DEMAND_OVER = 4 * GiB  # the engine leaves such a table on disk, so it needs no memory

BLOCK = re.compile(r"blk\.(\d+)\.")
EXPERT_TENSORS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
FFN_TENSORS = r"\.ffn_(up|down|gate)\."  # of a dense block, as llama.cpp's --n-cpu-ffn has them
LOOKUP_TABLES = r"token_embd|position_embd|token_types|embed_tokens"  # a token reads one row of these


class TensorInfo(NamedTuple):
    size: int  # in bytes
    matrix: tuple[int, int, int]  # its ggml type, columns and rows


def block_of(tensor_name: str) -> int | None:
    """The number of the block that a tensor belongs to, if it belongs to one."""
    found = BLOCK.match(tensor_name)
    return int(found[1]) if found else None


def holds_experts(tensor_name: str) -> bool:
    return re.search(EXPERT_TENSORS, tensor_name) is not None


def holds_dense_ffn(tensor_name: str) -> bool:
    return re.search(FFN_TENSORS, tensor_name) is not None


class _BufferOverride(ctypes.Structure):
    _fields_ = (("pattern", c_char_p), ("buffer_type", c_void_p))


class Weights:
    """A `llama_model`, loaded where the settings put it. A dry one sizes its buffers and allocates none."""

    def __init__(
        self, path: str, settings: Settings, devices: Devices, *, dry: bool, overrides: Overrides | None = None
    ) -> None:
        self.placement = settings.placement
        params = llama.llama_model_default_params()
        params.no_alloc = dry
        params.load_mode = LOAD_MODES["none" if dry else settings.load_mode]
        params.n_gpu_layers = settings.gpu_layers
        params.use_extra_bufts = settings.repacks
        params.no_host = settings.no_host
        params.load_mtp = settings.mtp

        self._arrays = {  # the engine keeps pointers to these
            "devices": (c_void_p * (len(settings.devices) + 1))(*map(devices.handle, settings.devices)),
            "tensor_split": (c_float * llama.llama_max_devices())(*settings.layer_split),
            "kv_overrides": _metadata_overrides(overrides or {}),
        }
        if patterns := _kept_on_the_host(settings):
            self._arrays["tensor_buft_overrides"] = _host_overrides(patterns)
        for field, array in self._arrays.items():
            set_pointer(params, field, ctypes.addressof(array))

        self.handle: int = llama.llama_model_load_from_file(os.fsencode(path), params)
        if not self.handle:
            raise engine_log.error(f"the engine could not load {path}", otherwise=Cause.NOT_MEMORY)
        self.vocabulary_handle: int = llama.llama_model_get_vocab(self.handle)
        self.vocab_size: int = llama.llama_vocab_n_tokens(self.vocabulary_handle)
        self.hidden_size: int = llama.llama_model_n_embd_out(self.handle)
        self.head_blocks: int = llama.llama_model_n_layer_nextn(self.handle)
        # A looped architecture has more than the file's block count.
        self.blocks: int = llama.llama_model_n_layer(self.handle) + self.head_blocks

    @property
    def size(self) -> int:
        return int(llama.llama_model_size(self.handle))

    @property
    def width(self) -> int:
        return int(llama.llama_model_n_embd(self.handle))

    @property
    def cached_width(self) -> float:
        """About how many values K, or V, holds for a token in one layer."""
        heads: int = llama.llama_model_n_head(self.handle)
        return self.width * int(llama.llama_model_n_head_kv(self.handle)) / heads if heads else 0

    @property
    def target_layers(self) -> tuple[int, ...]:
        """The layers of another model whose inputs this one reads. Only EAGLE3 and block drafts have any."""
        count = llama.llama_model_target_layer_ids_n(self.handle)
        return tuple(llama.llama_model_target_layer_ids(self.handle)[:count]) if count else ()

    @property
    def dflash_variant(self) -> int:
        return int(llama.llama_model_dflash_variant(self.handle))

    def metadata(self, key: str) -> str | None:
        buffer = ctypes.create_string_buffer(256)
        length = llama.llama_model_meta_val_str(self.handle, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace") if length >= 0 else None

    def tensors(self) -> dict[str, TensorInfo]:
        """The tensors by name; empty if this build does not tell. Of two with one name, the first loaded counts."""
        found = {}
        for address in reversed(model_tensors(self.handle)):
            tensor = Tensor.from_address(address)
            matrix = tensor.type, tensor.shape[0], tensor.shape[1]
            found[tensor.name.decode(errors="replace")] = TensorInfo(ggml.nbytes(address), matrix)
        return found

    def load_adapters(self, paths: Iterable[str]) -> list[object]:
        """Load LoRA adapters, which are freed with the weights."""
        handles = [llama.llama_adapter_lora_init(self.handle, os.fsencode(path)) for path in paths]
        if not all(handles):
            raise engine_log.error("the engine could not load an adapter", otherwise=Cause.NOT_MEMORY)
        return handles

    def free(self) -> None:
        llama.llama_model_free(self.handle)


def _kept_on_the_host(settings: Settings) -> list[str]:
    """Regexes for the tensors that stay on the host, wherever their layers are."""
    patterns = [] if settings.pipeline else [NO_TENSOR]
    for layers, tensors in ((settings.cpu_moe_layers, EXPERT_TENSORS), (settings.cpu_ffn_layers, FFN_TENSORS)):
        if layers:
            blocks = "|".join(map(str, range(layers)))
            patterns.append(rf"blk\.({blocks}){tensors}")
    return patterns


def _host_overrides(patterns: list[str]) -> Any:
    overrides = [_BufferOverride(pattern.encode(), ggml.backend_cpu_buffer_type()) for pattern in patterns]
    return (_BufferOverride * (len(overrides) + 1))(*overrides)


def _metadata_overrides(values: Overrides) -> Any:
    overrides = (llama.llama_model_kv_override * (len(values) + 1))()
    for override, (key, value) in zip(overrides, values.items(), strict=False):
        override.key = key.encode()
        if isinstance(value, int):
            override.tag = llama.LLAMA_KV_OVERRIDE_TYPE_INT
            override.value.val_i64 = value
        else:
            override.tag = llama.LLAMA_KV_OVERRIDE_TYPE_STR
            override.value.val_str = value.encode()
    return overrides


class ModelFile:
    """A GGUF file's metadata and vocabulary, read once and kept through every load.

    `like` is another quantization of the model, whose vocabulary this one borrows. It is then only planned for.
    """

    def __init__(
        self, path: str, devices: Devices, like: "ModelFile | None" = None, pooling: str | None = None
    ) -> None:
        self.path = path
        with engine_log.quiet():
            borrowing = _read_header_like(like, path, devices) if like else None
            self.header = borrowing or _read_header(path, devices)
        model = self.header.handle
        is_encoder_decoder = llama.llama_model_has_encoder(model) and llama.llama_model_has_decoder(model)
        if is_encoder_decoder or llama.llama_model_is_diffusion(model):
            raise BadInputError(f"{path} is a diffusion or encoder-decoder model, which fitserve cannot serve")

        self.vocabulary: Vocabulary
        if like and borrowing:
            self.vocabulary = like.vocabulary
        else:
            self.vocabulary = Vocabulary(self.header.vocabulary_handle, self.header.metadata)
        self.architecture = self.header.metadata("general.architecture") or ""
        self.window: int = llama.llama_model_n_swa(model)
        self.hidden_size = self.header.hidden_size
        self.tensors = self.header.tensors()
        self.pooling = self._choose_pooling(pooling)
        self.reranks = self.pooling == POOLINGS["rank"]
        if self.reranks:
            self._check_reranker()

        table_bytes = self._size_of("per_layer_token_embd.weight")
        self.on_demand_bytes = table_bytes if table_bytes > READ_ON_DEMAND_OVER else 0
        self.shape = ModelShape(
            blocks=self.header.blocks,
            trained_context=llama.llama_model_n_ctx_train(model),
            vocab_size=self.vocabulary.size,
            experts=self.number("expert_count"),
            shared_table_bytes=0 if self._size_of("output.weight") else self._size_of("token_embd.weight"),
            sliding=self.window > 0,
            recurrent=llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model),
            embedding=self.pooling > 0,
        )

    def info(self, shape: ModelShape) -> ModelInfo:
        """What the front needs to know of the file."""
        sampling = {name: self.header.metadata(f"general.sampling.{key}") for key, name in SAMPLING_KEYS.items()}
        return ModelInfo(
            architecture=self.architecture,
            shape=shape,
            vocab_size=self.vocabulary.size,
            chat_template=self._template(None),
            tool_template=self._template(b"tool_use"),
            bos=self.vocabulary.bos,
            eos=self.vocabulary.eos,
            control_tokens=self.vocabulary.control_tokens,
            sampling={name: float(value) for name, value in sampling.items() if value},
            embedding_size=self.hidden_size,
            file_name=Path(self.path).name,
            reranks=self.reranks,
            rerank_template=self._template(b"rerank"),
            pair_tokens=self.vocabulary.pair_tokens(),
            special_ids=self.vocabulary.special_ids(),
            end_ids=sorted(self.vocabulary.end_ids),
            infill_tokens=self.vocabulary.infill_tokens(),
        )

    def without_vocabulary(self, architecture: str) -> Overrides:
        """Overrides that make a load skip the vocabulary, which can take longer than all the rest."""
        if self.shape.embedding:  # an encoder needs its own for the shape of a tensor
            return {}
        return {"tokenizer.ggml.model": "none", f"{architecture}.vocab_size": self.vocabulary.size}

    def number(self, key: str) -> int:
        """A whole number from the architecture's metadata, or 0."""
        value = self.header.metadata(f"{self.architecture}.{key}") or ""
        return int(value) if value.isdigit() else 0

    def bytes_read(self, name: str, tensor: TensorInfo) -> int:
        """How much of a tensor is read to decode one token."""
        if re.search(LOOKUP_TABLES, name):
            return 0
        if self.shape.experts and holds_experts(name):
            return tensor.size * self.number("expert_used_count") // self.shape.experts
        return tensor.size

    def _size_of(self, name: str) -> int:
        return self.tensors[name].size if name in self.tensors else 0

    def _has_scoring_layer(self) -> bool:
        return "cls.weight" in self.tensors or "cls.output.weight" in self.tensors

    def _choose_pooling(self, requested: str | None) -> int:
        """The engine's pooling type, which is 0 for a model that generates."""
        if requested:
            return POOLINGS[requested]
        if stated := self.number("pooling_type"):
            return stated
        if self._has_scoring_layer():
            return POOLINGS["rank"]
        if self.header.metadata(f"{self.architecture}.attention.causal") == "false":
            raise BadInputError(
                f"{self.path} does not say how its tokens are pooled into one vector, and the wrong way gives poor "
                "vectors; name it with --pooling mean, cls or last, as the model's 1_Pooling/config.json says"
            )
        return 0

    def _check_reranker(self) -> None:
        """Refuse a model that the engine cannot score with, or would score with otherwise than its checkpoint."""
        if self.tensors and not self._has_scoring_layer():
            raise BadInputError(f"{self.path} has no layer that scores, so it cannot rerank; use a reranking model")
        advice = "use a reranker of the XLM-RoBERTa or Qwen3 kind, such as bge-reranker-v2-m3 or Qwen3-Reranker"
        segments = self.header.metadata("tokenizer.ggml.token_type_count") or "1"
        lacks_pooler = self.architecture == "bert" and self.tensors and "cls.weight" not in self.tensors
        if lacks_pooler or (self.vocabulary.is_wordpiece and segments != "1"):
            raise BadInputError(
                f"{self.path} is a BERT cross-encoder, which the engine ranks wrongly: "
                f"it gives the query and the document one segment, and its converter drops the pooler; {advice}"
            )
        labels = llama.llama_model_n_cls_out(self.header.handle)
        if labels > 1 and not self._template(b"rerank"):
            raise BadInputError(f"{self.path} is a classifier with {labels} labels, not a reranker; {advice}")

    def _template(self, name: bytes | None) -> str | None:
        source = llama.llama_model_chat_template(self.header.handle, name)
        return source.decode(errors="replace") if source else None


def _read_header(path: str, devices: Devices) -> Weights:
    header = Weights(path, ON_THE_HOST, devices, dry=True)
    if not _is_llama3_without_pre_tokenizer(header):
        return header
    header.free()
    return Weights(path, ON_THE_HOST, devices, dry=True, overrides={PRE_TOKENIZER: "llama-bpe"})


def _read_header_like(like: ModelFile, path: str, devices: Devices) -> Weights | None:
    """Read the header without its vocabulary, or return None if the engine cannot do without."""
    with suppress(EngineError):
        return Weights(path, ON_THE_HOST, devices, dry=True, overrides=like.without_vocabulary(like.architecture))
    return None


def _is_llama3_without_pre_tokenizer(header: Weights) -> bool:
    """Recognize an early conversion, such as Ollama's, whose text the engine would split wrongly."""
    is_bpe = header.metadata("tokenizer.ggml.model") == "gpt2"
    names_none = header.metadata(PRE_TOKENIZER) in (None, "", "default")
    if not (is_bpe and names_none and header.vocab_size > LLAMA3_END_OF_TURN):
        return False
    return bool(llama.llama_vocab_get_text(header.vocabulary_handle, LLAMA3_END_OF_TURN) == b"<|eot_id|>")
