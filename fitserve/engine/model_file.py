"""A GGUF file's metadata and vocabulary, read once and kept through every load."""

from contextlib import suppress
from pathlib import Path

from fitserve.engine.binding.library import EngineError, ggml, llama
from fitserve.engine.devices import Devices
from fitserve.engine.log import engine_log
from fitserve.engine.vocabulary import Vocabulary
from fitserve.engine.weights import Weights
from fitserve.fit.memory import ModelShape
from fitserve.fit.planner.estimates import proportional
from fitserve.fit.settings import Settings
from fitserve.fit.sizes import GiB
from fitserve.protocol.errors import BadInputError
from fitserve.protocol.messages import ModelInfo

ON_THE_HOST = Settings(context=0, repack=False)
PRE_TOKENIZER, LLAMA3_END_OF_TURN = "tokenizer.ggml.pre", 128009
POOLINGS = {"mean": 1, "cls": 2, "last": 3, "rank": 4}
READ_ON_DEMAND_OVER = 4 * GiB  # the engine leaves such a table on disk, so it needs no memory
SAMPLING_KEYS = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
SAMPLING_KEYS |= {"penalty_repeat": "repeat_penalty", "penalty_last_n": "repeat_last_n"}


class ModelFile:
    def __init__(
        self, path: str, devices: Devices, like: "ModelFile | None" = None, pooling: str | None = None
    ) -> None:
        """`like` is another quantization of the model, whose vocabulary it borrows. It is then only planned for."""
        self.path = path
        with engine_log.quiet():
            borrowing = like and _without_vocabulary(path, devices, like)
            self.header = borrowing or Weights(path, ON_THE_HOST, devices, dry=True)
            if not borrowing and _is_llama3_without_pre_tokenizer(self.header):
                self.header.free()
                self.header = Weights(path, ON_THE_HOST, devices, dry=True, overrides={PRE_TOKENIZER: "llama-bpe"})
        model = self.header.handle
        self.architecture = self.header.metadata("general.architecture") or ""
        if llama.llama_model_is_diffusion(model) or _is_encoder_decoder(model):
            raise BadInputError(f"{path} is a diffusion or encoder-decoder model, which fitserve cannot serve")
        self.vocabulary: Vocabulary = (
            like.vocabulary
            if like and borrowing
            else Vocabulary(llama.llama_model_get_vocab(model), self.header.metadata)
        )
        self.window: int = llama.llama_model_n_swa(model)
        self.hidden_size: int = llama.llama_model_n_embd_out(model)
        self.head_blocks: int = llama.llama_model_n_layer_nextn(model)
        self.tensors = dict(reversed(self.header.tensors()))
        scores = bool(self.tensors.keys() & {"cls.weight", "cls.output.weight"})
        self.pooling = POOLINGS[pooling] if pooling else self.number("pooling_type") or POOLINGS["rank"] * scores
        self.reranks = self.pooling == POOLINGS["rank"]
        if self.reranks and self.tensors and not scores:
            raise BadInputError(f"{path} has no layer that scores, so it cannot rerank; use a reranking model")
        if self.reranks:
            self._check_reranker()
        if not self.pooling and self.header.metadata(f"{self.architecture}.attention.causal") == "false":
            raise BadInputError(
                f"{path} does not say how its tokens are pooled into one vector, and a wrong guess gives poor vectors; "
                "name it with --pooling mean, cls or last, as the model's 1_Pooling/config.json says"
            )

        def size(name: str) -> int:
            return ggml.nbytes(self.tensors[name]) if name in self.tensors else 0

        self.on_demand_bytes = table if (table := size("per_layer_token_embd.weight")) > READ_ON_DEMAND_OVER else 0
        self.shape = ModelShape(
            # A looped architecture has more than the file's block count.
            blocks=llama.llama_model_n_layer(model) + self.head_blocks,
            trained_context=llama.llama_model_n_ctx_train(model),
            vocab_size=self.vocabulary.size,
            experts=self.number("expert_count"),
            shared_table_bytes=0 if size("output.weight") else size("token_embd.weight"),
            sliding=self.window > 0,
            recurrent=llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model),
            embedding=self.pooling > 0,
        )

    def info(self, shape: ModelShape) -> ModelInfo:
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

    def without_vocabulary(self, architecture: str) -> dict[str, int | str]:
        """Overrides that spare a load its longest part. Encoders need theirs for the shape of a tensor."""
        size = {f"{architecture}.vocab_size": self.vocabulary.size}
        return {} if self.shape.embedding else {"tokenizer.ggml.model": "none", **size}

    def as_draft(self, main: Settings) -> Settings:
        """A draft is worth having only where it is fast: whole, on the devices of the model that it drafts for."""
        layers = self.shape.layers if main.gpu_layers else 0
        return Settings(
            context=main.context,
            ubatch=min(main.ubatch, 512),
            batch=max(min(main.ubatch, 512), main.parallel),
            gpu_layers=layers,
            kv_type=main.kv_type,
            parallel=main.parallel,
            flash_attn=main.flash_attn,
            load_mode=main.load_mode,
            devices=main.devices if layers else (),
            layer_split=proportional(layers, main.layer_split) if layers else (),
            repack=main.repack,
        )

    def number(self, key: str) -> int:
        value = self.header.metadata(f"{self.architecture}.{key}") or ""
        return int(value) if value.isdigit() else 0

    def _check_reranker(self) -> None:
        """The engine would score these, but not as the checkpoint does."""
        works = "use a reranker of the XLM-RoBERTa or Qwen3 kind, such as bge-reranker-v2-m3 or Qwen3-Reranker"
        segments = self.header.metadata("tokenizer.ggml.token_type_count") or "1"
        lacks_pooler = self.architecture == "bert" and self.tensors and "cls.weight" not in self.tensors
        if lacks_pooler or (self.vocabulary.is_wordpiece and segments != "1"):
            raise BadInputError(
                f"{self.path} is a BERT cross-encoder, which the engine ranks wrongly: "
                f"it gives the query and the document one segment, and its converter drops the pooler; {works}"
            )
        labels = llama.llama_model_n_cls_out(self.header.handle)
        if labels > 1 and not self._template(b"rerank"):
            raise BadInputError(f"{self.path} is a classifier with {labels} labels, not a reranker; {works}")

    def _template(self, name: bytes | None) -> str | None:
        source = llama.llama_model_chat_template(self.header.handle, name)
        return source.decode(errors="replace") if source else None


def _without_vocabulary(path: str, devices: Devices, like: ModelFile) -> Weights | None:
    with suppress(EngineError):
        return Weights(path, ON_THE_HOST, devices, dry=True, overrides=like.without_vocabulary(like.architecture))
    return None


def _is_llama3_without_pre_tokenizer(header: Weights) -> bool:
    """Early conversions, Ollama's among them, do not name their pre-tokenizer. The engine would split text wrongly."""
    if header.metadata("tokenizer.ggml.model") != "gpt2" or header.metadata(PRE_TOKENIZER) not in (None, "", "default"):
        return False
    vocabulary = llama.llama_model_get_vocab(header.handle)
    has_the_id = llama.llama_vocab_n_tokens(vocabulary) > LLAMA3_END_OF_TURN
    return bool(has_the_id and llama.llama_vocab_get_text(vocabulary, LLAMA3_END_OF_TURN) == b"<|eot_id|>")


def _is_encoder_decoder(model: int) -> bool:
    return bool(llama.llama_model_has_encoder(model) and llama.llama_model_has_decoder(model))
