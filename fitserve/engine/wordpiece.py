"""BERT's tokenizer, as the model was trained with it.

The engine's keeps only the first letter of a decomposed character and drops vowel signs, so different Korean or Hindi
words would get one vector.
"""

from collections.abc import Callable, Container, Sequence

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from fitserve.protocol.errors import BadInputError

WORD_START = "\u2581"  # a GGUF file marks the pieces that start a word, where BERT marks the others with ##
UNKNOWN_TOKENS = ("[UNK]", "<unk>")
LONGEST_WORD = 100  # characters, as in BERT; a longer one is unknown
CASED_FROM = 0.01  # of the pieces; an uncased vocabulary has capitals in a few special ones


def wordpiece_encoder(
    texts: Sequence[str], control_ids: Container[int], unknown_id: int | None, metadata: Callable[[str], str | None]
) -> Callable[[str], list[int]]:
    pieces = {_as_bert_spells(text): id for id, text in enumerate(texts) if id not in control_ids}
    if unknown_id is None:
        unknown_id = next((texts.index(name) for name in UNKNOWN_TOKENS if name in texts), None)
    if unknown_id is None:
        raise BadInputError("this model's vocabulary has no token for unknown words; convert the model again")
    pieces[UNKNOWN_TOKENS[0]] = unknown_id

    def switch(name: str) -> bool | None:
        return {"true": True, "false": False}.get(metadata(f"tokenizer.ggml.normalizer.{name}") or "")

    lowercase = switch("lowercase")
    if lowercase is None:  # older files do not say
        lowercase = sum(piece != piece.lower() for piece in pieces) < CASED_FROM * len(pieces)

    tokenizer = Tokenizer(models.WordPiece(pieces, unk_token=UNKNOWN_TOKENS[0], max_input_chars_per_word=LONGEST_WORD))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=switch("strip_accents"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    compiled = tokenizer.compile()
    return lambda text: list(compiled.encode(text, add_special_tokens=False).ids)


def _as_bert_spells(text: str) -> str:
    return text.removeprefix(WORD_START) if text.startswith(WORD_START) else f"##{text}"
