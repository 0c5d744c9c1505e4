"""Turn a checkpoint's tokenizer and chat template into GGUF metadata."""

import re
from typing import Any

import gguf
import msgspec
from gguf import TokenType

from fitserve.models.importer.checkpoint import Config, Files, TokenIds, Unsupported, read_json

Step = dict[str, Any]  # of a stage in tokenizer.json

BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


# The engine has its pre-tokenizers built in and takes only a name, so a tokenizer's own must be recognised.
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words_and(numbers: str) -> str:
    return "|".join([_CONTRACTIONS, _LEAD + r"\p{L}+", numbers, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])


def _cased_words_and(numbers: str, ending: str = "") -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, numbers, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


# (the splitting steps, whether a word that is in the vocabulary skips the merges): the engine's name
PRE_TOKENIZERS = {
    (("gpt-2",), False): "gpt-2",
    (("digits", "gpt-2"), False): "smollm",
    ((_words_and(r"\p{N}{1,3}"),), True): "llama-bpe",
    ((_words_and(r"\p{N}{1,3}"),), False): "dbrx",
    ((_words_and(r"\p{N}"),), False): "qwen2",
    ((_cased_words_and(r"\p{N}"),), True): "tekken",
    ((_cased_words_and(r"\p{N}{1,3}", f"{_CONTRACTIONS}?"),), False): "gpt-4o",
}


class AddedToken(msgspec.Struct):
    content: str
    special: bool = False
    id: int = -1


class TokenizerModel(msgspec.Struct):
    vocab: dict[str, int] | list[Any]
    type: str = "BPE"
    merges: list[str | tuple[str, str]] = []
    unk_token: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class Tokenizer(msgspec.Struct):
    """tokenizer.json"""

    model: TokenizerModel
    added_tokens: list[AddedToken] = []
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None


class TokenizerConfig(msgspec.Struct):
    """tokenizer_config.json"""

    tokenizer_class: str | None = None
    added_tokens_decoder: dict[str, AddedToken] = {}
    bos_token: str | AddedToken | None = None
    eos_token: str | AddedToken | None = None
    add_bos_token: bool | None = None
    chat_template: str | list[dict[str, str]] | None = None


class GenerationConfig(msgspec.Struct):
    eos_token_id: TokenIds = None


def add_vocabulary(writer: gguf.GGUFWriter, files: Files, config: Config) -> None:
    tokenizer = read_json(files, "tokenizer.json", Tokenizer)
    options = read_json(files, "tokenizer_config.json", TokenizerConfig, optional=True)
    generation = read_json(files, "generation_config.json", GenerationConfig, optional=True)
    model = tokenizer.model
    tokens, types = _tokens(tokenizer, options, config.vocab_size)
    ids = {token: index for index, token in enumerate(tokens)}
    writer.add_token_list(tokens)
    writer.add_token_types(types)

    if model.byte_fallback:
        writer.add_tokenizer_model("llama")
        writer.add_add_space_prefix(_adds_leading_space(tokenizer.normalizer, tokenizer.pre_tokenizer))
        writer.add_token_scores(_scores(tokens, model))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(
            _pre_tokenizer_name(tokenizer.normalizer, tokenizer.pre_tokenizer, model.ignore_merges)
        )
        writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in model.merges])

    if model.unk_token in ids:
        writer.add_unk_token_id(ids[model.unk_token])
    _add_bos(writer, tokenizer, options, config, ids)
    _add_eos(writer, [ids.get(_text(options.eos_token)), generation.eos_token_id, config.eos_token_id], len(tokens))
    if template := _chat_template(files, options):
        writer.add_chat_template(template)


def _tokens(tokenizer: Tokenizer, options: TokenizerConfig, size: int) -> tuple[list[str], list[TokenType]]:
    """The text and the type of every id, with padding where the tokenizer has none."""
    model = tokenizer.model
    if model.type != "BPE" or not isinstance(model.vocab, dict) or not model.merges:
        raise Unsupported(f"its tokenizer is of type {model.type}, and only BPE with merges can be imported")
    if model.continuing_subword_prefix or model.end_of_word_suffix:
        raise Unsupported("its tokenizer marks the parts of words, which the engine cannot do")

    known = {index: (text, TokenType.NORMAL) for text, index in model.vocab.items()}
    added = {int(index): token for index, token in options.added_tokens_decoder.items() if index.isdecimal()}
    added |= {token.id: token for token in tokenizer.added_tokens}
    for index, token in added.items():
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


def _scores(tokens: list[str], model: TokenizerModel) -> list[float]:
    """The engine joins the pair whose result scores highest, so a token scores by the first merge that makes it."""
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(model.merges):
        ranks.setdefault(merge.replace(" ", "") if isinstance(merge, str) else "".join(merge), rank)
    return [-float(ranks.get(token, len(model.merges))) for token in tokens]


def _add_bos(
    writer: gguf.GGUFWriter, tokenizer: Tokenizer, options: TokenizerConfig, config: Config, ids: dict[str, int]
) -> None:
    """Add the start token, and whether every text begins with it."""
    start = ids.get(_text(options.bos_token), config.bos_token_id)
    always = False
    for step in _steps_of(tokenizer.post_processor):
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


def _add_eos(writer: gguf.GGUFWriter, named: list[TokenIds], size: int) -> None:
    """GGUF has room for three tokens that end an answer. The engine knows the common ones by name as well."""
    listed = [index for entry in named for index in (entry if isinstance(entry, list) else [entry])]
    ends = dict.fromkeys(index for index in listed if index is not None and 0 <= index < size)
    if not ends:
        raise Unsupported("it names no token that ends an answer")
    fields = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, index in zip(fields, ends, strict=False):
        add(index)


def _chat_template(files: Files, options: TokenizerConfig) -> str | list[dict[str, str]] | None:
    if path := files("chat_template.jinja"):
        return path.read_text(encoding="utf-8", errors="replace")
    return options.chat_template


def _text(token: str | AddedToken | None) -> str:
    return token.content if isinstance(token, AddedToken) else token or ""


def _steps_of(stage: Step | None) -> list[Step]:
    """A stage of tokenizer.json as a flat list."""
    if not stage:
        return []
    if stage.get("type") != "Sequence":
        return [stage]
    inner = stage.get("pretokenizers") or stage.get("normalizers") or stage.get("processors") or []
    return [step for part in inner for step in _steps_of(part)]


def _pre_tokenizer_name(normalizer: Step | None, pre_tokenizer: Step | None, ignore_merges: bool) -> str:
    steps = _steps_of(pre_tokenizer)
    splits = tuple(filter(None, map(_describe, steps)))
    name = PRE_TOKENIZERS.get((splits, ignore_merges))
    if not name or steps[-1].get("type") != "ByteLevel":
        raise Unsupported("its tokenizer splits text in a way that the importer does not know")
    # The engine does not normalize. That changes nothing for text in NFC, as nearly all text is.
    if any(step.get("type") != "NFC" for step in _steps_of(normalizer)):
        raise Unsupported("its tokenizer rewrites text before splitting it, which the engine cannot do")
    return name


def _adds_leading_space(normalizer: Step | None, pre_tokenizer: Step | None) -> bool:
    """For SentencePiece-style tokenizers, which write spaces as U+2581 and do not split."""
    match [*_steps_of(normalizer), *_steps_of(pre_tokenizer)]:
        case [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]:
            return True
        case [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]:
            return False
        case [{"type": "Metaspace", "replacement": "▁", "split": False} as step]:
            return bool(step.get("prepend_scheme") != "never")
    raise Unsupported("its SentencePiece tokenizer prepares text in a way that the importer does not know")


def _describe(step: Step) -> str | None:
    """How a step splits text, as `PRE_TOKENIZERS` puts it. None if it does not split."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "gpt-2" if step.get("use_regex", True) else None
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True}:
            return pattern
    return "unknown"
