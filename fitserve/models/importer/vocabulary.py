"""A checkpoint's tokenizer and chat template, as GGUF metadata."""

import re
from typing import Any

import gguf
import msgspec
from gguf import TokenType

from fitserve.models.importer.config import Config, TokenIds
from fitserve.models.importer.sources import Files, Unsupported, read_json
from fitserve.models.importer.splitting import Step, adds_leading_space, byte_level_splitter, steps_of

BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class Added(msgspec.Struct):
    content: str
    special: bool = False
    id: int = -1


class Model(msgspec.Struct):
    vocab: dict[str, int] | list[Any]
    type: str = "BPE"
    merges: list[str | tuple[str, str]] = []
    unk_token: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class Tokenizer(msgspec.Struct):
    model: Model
    added_tokens: list[Added] = []
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None


class Options(msgspec.Struct):
    """tokenizer_config.json"""

    tokenizer_class: str | None = None
    added_tokens_decoder: dict[str, Added] = {}
    bos_token: str | Added | None = None
    eos_token: str | Added | None = None
    add_bos_token: bool | None = None
    chat_template: str | list[dict[str, str]] | None = None


class Generation(msgspec.Struct):
    eos_token_id: TokenIds = None


def add_vocabulary(writer: gguf.GGUFWriter, files: Files, config: Config) -> None:
    tokenizer = read_json(files, "tokenizer.json", Tokenizer)
    options = read_json(files, "tokenizer_config.json", Options, optional=True)
    generation = read_json(files, "generation_config.json", Generation, optional=True)
    model = tokenizer.model
    tokens, types = _tokens(tokenizer, options, config.vocab_size)
    ids = {token: index for index, token in enumerate(tokens)}
    writer.add_token_list(tokens)
    writer.add_token_types(types)

    if model.byte_fallback:
        writer.add_tokenizer_model("llama")
        writer.add_add_space_prefix(adds_leading_space(tokenizer.normalizer, tokenizer.pre_tokenizer))
        writer.add_token_scores(_scores(tokens, model))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(
            byte_level_splitter(tokenizer.normalizer, tokenizer.pre_tokenizer, model.ignore_merges)
        )
        writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in model.merges])

    if model.unk_token in ids:
        writer.add_unk_token_id(ids[model.unk_token])
    _add_start(writer, tokenizer, options, config, ids)
    _add_ends(writer, [ids.get(_text(options.eos_token)), generation.eos_token_id, config.eos_token_id], len(tokens))
    if template := _chat_template(files, options):
        writer.add_chat_template(template)


def _tokens(tokenizer: Tokenizer, options: Options, size: int) -> tuple[list[str], list[TokenType]]:
    model = tokenizer.model
    if model.type != "BPE" or not isinstance(model.vocab, dict) or not model.merges:
        raise Unsupported(f"its tokenizer is of type {model.type}, and only BPE with merges can be imported")
    if model.continuing_subword_prefix or model.end_of_word_suffix:
        raise Unsupported("its tokenizer marks the parts of words, which the engine cannot do")

    known = {index: (text, TokenType.NORMAL) for text, index in model.vocab.items()}
    later = {int(index): token for index, token in options.added_tokens_decoder.items() if index.isdecimal()}
    for index, token in (later | {token.id: token for token in tokenizer.added_tokens}).items():
        # Chat markers that were left unmarked must still be out of reach of a user's text.
        control = token.special or re.fullmatch(r"<\|.+\|>", token.content)
        known[index] = token.content, TokenType.CONTROL if control else TokenType.USER_DEFINED
    if model.byte_fallback:
        single_bytes = {i: (text, TokenType.BYTE) for i, (text, _) in known.items() if BYTE_TOKEN.fullmatch(text)}
        if len(single_bytes) != 256:
            raise Unsupported("its tokenizer lacks tokens for some bytes")
        known |= single_bytes
    if not known or min(known) < 0 or max(known) >= size:
        raise Unsupported(f"its tokenizer has ids outside the model's {size:,} embeddings")

    filled = [known.get(index) or (f"[PAD{index}]", TokenType.UNUSED) for index in range(size)]
    tokens = [text for text, _ in filled]
    if len(set(tokens)) != size:
        raise Unsupported("its tokenizer has two ids for one token")
    return tokens, [kind for _, kind in filled]


def _scores(tokens: list[str], model: Model) -> list[float]:
    """The engine joins the pair whose result scores highest, so a token scores by the first merge that makes it."""
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(model.merges):
        ranks.setdefault(merge.replace(" ", "") if isinstance(merge, str) else "".join(merge), rank)
    return [-float(ranks.get(token, len(model.merges))) for token in tokens]


def _add_start(
    writer: gguf.GGUFWriter, tokenizer: Tokenizer, options: Options, config: Config, ids: dict[str, int]
) -> None:
    start, always = ids.get(_text(options.bos_token), config.bos_token_id), False
    for step in steps_of(tokenizer.post_processor):
        match step:
            case {"single": [{"SpecialToken": {"id": str(token)}}, {"Sequence": _}, *_]} if token in ids:
                start, always = ids[token], True
            case {"single": [{"Sequence": _}, *_]} | {"type": "ByteLevel"}:
                pass
            case _:
                raise Unsupported("its tokenizer frames text in a way that the importer does not know")
    # This class alone replaces the post-processor by its options.
    if (options.tokenizer_class or "").startswith("LlamaTokenizer") and options.add_bos_token is not None:
        always = options.add_bos_token
    if start is not None and 0 <= start < len(ids):
        writer.add_bos_token_id(start)
    elif always:
        raise Unsupported("it asks for a start token but names none")
    writer.add_add_bos_token(always)


def _add_ends(writer: gguf.GGUFWriter, named: list[TokenIds], size: int) -> None:
    """GGUF has room for three tokens that end an answer. The engine knows the common ones by name as well."""
    listed = [index for entry in named for index in (entry if isinstance(entry, list) else [entry])]
    ends = dict.fromkeys(index for index in listed if index is not None and 0 <= index < size)
    if not ends:
        raise Unsupported("it names no token that ends an answer")
    for add, index in zip(
        (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), ends, strict=False
    ):
        add(index)


def _chat_template(files: Files, options: Options) -> str | list[dict[str, str]] | None:
    if path := files("chat_template.jinja"):
        return path.read_text(encoding="utf-8", errors="replace")
    return options.chat_template


def _text(token: str | Added | None) -> str:
    return token.content if isinstance(token, Added) else token or ""
