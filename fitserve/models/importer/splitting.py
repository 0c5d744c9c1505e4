"""Recognise how a tokenizer splits text. The engine has its splitters built in, and takes only their names."""

from typing import Any

from fitserve.models.importer.sources import Unsupported

Step = dict[str, Any]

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
SPLITTERS = {
    (("gpt-2",), False): "gpt-2",
    (("digits", "gpt-2"), False): "smollm",
    ((_words_and(r"\p{N}{1,3}"),), True): "llama-bpe",
    ((_words_and(r"\p{N}{1,3}"),), False): "dbrx",
    ((_words_and(r"\p{N}"),), False): "qwen2",
    ((_cased_words_and(r"\p{N}"),), True): "tekken",
    ((_cased_words_and(r"\p{N}{1,3}", f"{_CONTRACTIONS}?"),), False): "gpt-4o",
}


def steps_of(stage: Step | None) -> list[Step]:
    """A stage of tokenizer.json as a flat list."""
    if not stage:
        return []
    if stage.get("type") != "Sequence":
        return [stage]
    inner = stage.get("pretokenizers") or stage.get("normalizers") or stage.get("processors") or []
    return [step for part in inner for step in steps_of(part)]


def byte_level_splitter(normalizer: Step | None, pre_tokenizer: Step | None, ignore_merges: bool) -> str:
    steps = steps_of(pre_tokenizer)
    name = SPLITTERS.get((tuple(filter(None, map(_describe, steps))), ignore_merges))
    if not name or steps[-1].get("type") != "ByteLevel":
        raise Unsupported("its tokenizer splits text in a way that the importer does not know")
    # The engine does not normalize. That changes nothing for text in NFC, as nearly all text is.
    if any(step.get("type") != "NFC" for step in steps_of(normalizer)):
        raise Unsupported("its tokenizer rewrites text before splitting it, which the engine cannot do")
    return name


def adds_leading_space(normalizer: Step | None, pre_tokenizer: Step | None) -> bool:
    """For SentencePiece-style tokenizers, which write spaces as U+2581 and do not split."""
    match [*steps_of(normalizer), *steps_of(pre_tokenizer)]:
        case [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]:
            return True
        case [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]:
            return False
        case [{"type": "Metaspace", "replacement": "▁", "split": False} as step]:
            return bool(step.get("prepend_scheme") != "never")
    raise Unsupported("its SentencePiece tokenizer prepares text in a way that the importer does not know")


def _describe(step: Step) -> str | None:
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
