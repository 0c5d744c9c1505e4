"""Turn text into token ids and back."""

import ctypes
import re
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_bool, c_int32, c_void_p
from functools import cached_property
from itertools import accumulate, groupby, repeat

import numpy as np
from numpy.typing import NDArray

from fitserve.engine.binding.library import llama, token_attributes, tokenize
from fitserve.protocol.errors import BadInputError
from fitserve.protocol.tokens import Text

NO_TOKENIZER, WORDPIECE = 0, 3  # of `llama_vocab_type`
UNKNOWN, CONTROL, USER_DEFINED, STRIPS_LEFT, STRIPS_RIGHT = 1, 8, 16, 128, 256  # of `llama_token_attr`
INFILL_TOKENS = ("pre", "suf", "mid", "rep", "sep")
WHITESPACE = " \t\n\v\f\r"
LONGEST_FORCED_RUN = 2048  # bytes

WORD_START = "\u2581"  # a GGUF file marks the pieces that start a word, where BERT marks the others with ##
UNKNOWN_TOKENS = ("[UNK]", "<unk>")
LONGEST_WORD = 100  # characters, as in BERT; a longer one is unknown
CASED_FROM = 0.01  # of the pieces; an uncased vocabulary has capitals in a few special ones


class Vocabulary:
    """A `llama_vocab`, with a tokenizer that keeps users' text from becoming control tokens."""

    def __init__(self, handle: int, metadata: Callable[[str], str | None] = lambda _: None) -> None:
        self.handle = handle
        self.size: int = llama.llama_vocab_n_tokens(handle)
        self.is_wordpiece = llama.llama_vocab_type(handle) == WORDPIECE
        self._has_text = llama.llama_vocab_type(handle) != NO_TOKENIZER
        self._metadata = metadata
        self._pieces: dict[int, bytes] = {}
        ids = range(self.size if self._has_text else 0)
        self._attributes = np.fromiter(map(token_attributes, repeat(c_void_p(handle)), ids), np.int32, len(ids))

        special = {token: self._text(token) for token in self._tokens_with(UNKNOWN | CONTROL)}
        user_defined = {token: self._text(token) for token in self._tokens_with(USER_DEFINED)}
        # The engine shows some models' turn markers by calling them user-defined, and then finds them in any text.
        self._turn_markers = {
            token: text for token, text in user_defined.items() if text.startswith("<|") or text.endswith("|>")
        }
        self.control_tokens = {text: token for token, text in (special | self._turn_markers).items() if text}
        self.control_ids = frozenset(self.control_tokens.values())
        self.special_texts = frozenset((special | user_defined).values())

        bos = llama.llama_vocab_bos(handle)
        eos = llama.llama_vocab_eos(handle)
        self.bos = self._text(bos) if bos in ids else ""
        self.eos = self._text(eos) if eos in ids else ""
        may_end = {eos, llama.llama_vocab_eot(handle), *special, *user_defined}
        self.end_ids = frozenset(token for token in may_end if token in ids and llama.llama_vocab_is_eog(handle, token))

        count = ctypes.c_int32()
        suppressed = llama.llama_vocab_get_suppress_tokens(handle, ctypes.byref(count))
        self.suppressed_ids: list[int] = suppressed[: count.value] if suppressed else []

    def infill_tokens(self) -> dict[str, int]:
        found = {name: getattr(llama, f"llama_vocab_fim_{name}")(self.handle) for name in INFILL_TOKENS}
        return {name: token for name, token in found.items() if token >= 0}

    def pair_tokens(self) -> tuple[list[int], list[int], list[int]]:
        """The tokens that a reranker without a template wants before, between and after its two texts."""

        def if_added(token: int, is_added: Callable[[int], bool]) -> list[int]:
            return [token] if token >= 0 and is_added(self.handle) else []

        sep_id = llama.llama_vocab_sep(self.handle)
        eos_id = llama.llama_vocab_eos(self.handle)
        bos = if_added(llama.llama_vocab_bos(self.handle), llama.llama_vocab_get_add_bos)
        eos = if_added(eos_id if eos_id >= 0 else sep_id, llama.llama_vocab_get_add_eos)
        sep = if_added(sep_id, llama.llama_vocab_get_add_sep)
        # BERT's tokenizer ends a text with its separator, whatever it says of an end token.
        return bos, eos + sep, eos or sep

    def special_ids(self) -> tuple[list[int], list[int]] | None:
        """The special tokens that the model wants before and after a text. None without a tokenizer."""
        if not self._has_text:
            return None
        added = self._encode("", add_special=True)
        if len(added) > 1 or llama.llama_vocab_get_add_bos(self.handle):
            return added[:1], added[1:]
        return [], added

    def with_special(self, ids: list[int]) -> list[int]:
        """Add the BOS and the EOS or SEP that the model wants, unless they are there."""
        before, after = self.special_ids() or ([], [])
        if ids[:1] == before:
            before = []
        if ids[-1:] == after:
            after = []
        return before + ids + after

    def piece(self, token: int) -> bytes:
        """A token's bytes, remembered for the next time."""
        piece = self._pieces.get(token)
        if piece is None:
            piece = self._pieces[token] = self.read_piece(token)
        return piece

    def read_piece(self, token: int, size: int = 64) -> bytes:
        if not self._has_text:
            return b"[%d]" % token
        buffer = ctypes.create_string_buffer(size)
        length = llama.llama_token_to_piece(self.handle, token, buffer, size, 0, True)
        if length < 0:  # it needs that much room
            return self.read_piece(token, -length)
        return buffer.raw[:length]

    def tokenize(self, parts: Sequence[Text]) -> list[int]:
        """Tokenize the parts as one text, in which a control token counts only if it lies inside a trusted part."""
        if not self._has_text:
            raise BadInputError("this model has no tokenizer; send the prompt as token ids")
        text = "".join(part.text for part in parts)
        part_ends = list(accumulate(len(part.text) for part in parts))
        ids: list[int] = []
        start = 0
        strips_start = False
        for match in self._control_pattern.finditer(text):
            token = self.control_tokens[match[0]]
            part = bisect_right(part_ends, match.start())
            if parts[part].trusted and match.end() <= part_ends[part]:
                run = text[start : match.start()]
                if strips_start:
                    run = run.lstrip(WHITESPACE)
                if self._attributes[token] & STRIPS_LEFT:
                    run = run.rstrip(WHITESPACE)
                ids += [*self._encode(run), token]
                start = match.end()
                strips_start = bool(self._attributes[token] & STRIPS_RIGHT)
            elif token in self._turn_markers:  # cut it in two, or the engine would find it
                ids += self._encode(text[start : match.start() + 1])
                start = match.start() + 1
                strips_start = False
        rest = text[start:]
        return ids + self._encode(rest.lstrip(WHITESPACE) if strips_start else rest)

    def _encode(self, text: str, *, add_special: bool = False) -> list[int]:
        if self.is_wordpiece and text:
            return self._wordpiece(text)
        ids: list[int] = _encode(self.handle, text.encode(), add_special=add_special).tolist()
        return ids

    @cached_property
    def _wordpiece(self) -> Callable[[str], list[int]]:
        """BERT's tokenizer, as the model was trained with it.

        The engine's keeps only the first letter of a decomposed character and drops vowel signs, so different Korean
        or Hindi words would get one vector.
        """
        from tokenizers import Tokenizer, models, normalizers, pre_tokenizers  # few models need this library

        pieces = self._bert_pieces()
        lowercase = self._normalizer_switch("lowercase")
        if lowercase is None:  # older files do not say
            with_capitals = sum(piece != piece.lower() for piece in pieces)
            lowercase = with_capitals < CASED_FROM * len(pieces)
        strip_accents = self._normalizer_switch("strip_accents")

        model = models.WordPiece(pieces, unk_token=UNKNOWN_TOKENS[0], max_input_chars_per_word=LONGEST_WORD)
        tokenizer = Tokenizer(model)
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        compiled = tokenizer.compile()
        return lambda text: list(compiled.encode(text, add_special_tokens=False).ids)

    def _bert_pieces(self) -> dict[str, int]:
        """The ordinary tokens as BERT spells them, and the one for unknown words."""
        texts = [llama.llama_vocab_get_text(self.handle, token).decode(errors="replace") for token in range(self.size)]
        unknown = self._tokens_with(UNKNOWN) or [texts.index(name) for name in UNKNOWN_TOKENS if name in texts]
        if not unknown:
            raise BadInputError("this model's vocabulary has no token for unknown words; convert the model again")
        pieces = {}
        for token, text in enumerate(texts):
            if token not in self.control_ids:
                spelling = text.removeprefix(WORD_START) if text.startswith(WORD_START) else f"##{text}"
                pieces[spelling] = token
        pieces[UNKNOWN_TOKENS[0]] = unknown[0]
        return pieces

    def _normalizer_switch(self, name: str) -> bool | None:
        value = self._metadata(f"tokenizer.ggml.normalizer.{name}")
        return value == "true" if value in ("true", "false") else None

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        return re.compile(_trie_pattern(self.control_tokens) or "(?!)")

    def _tokens_with(self, attributes: int) -> list[int]:
        ids: list[int] = np.flatnonzero(self._attributes & attributes).tolist()
        return ids

    def _text(self, token: int) -> str:
        return self.read_piece(token).decode(errors="replace")


def _encode(vocabulary: int, data: bytes, *, add_special: bool, parse_special: bool = False) -> NDArray[np.int32]:
    ids = np.empty(len(data) + 8, np.int32)
    while (count := tokenize(vocabulary, data, len(data), ids.ctypes.data, len(ids), add_special, parse_special)) < 0:
        ids = np.empty(-count, np.int32)  # it needs that much room
    return ids[:count]


def _tokenize_in_runs(vocabulary: int, text: int, size: int, ids: int, room: int, add: bool, parse: bool) -> int:
    """Stand in for `llama_tokenize` on text that a schema forces, whose long words could overflow the stack."""
    data = ctypes.string_at(text, size)
    found = array("i")
    while data:
        end = _end_of_run(data)
        found.frombytes(_encode(vocabulary, data[:end], add_special=add, parse_special=parse).tobytes())
        data = data[end:]
    if len(found) > room:
        return -len(found)
    ctypes.memmove(ids, found.tobytes(), len(found) * found.itemsize)
    return len(found)


def _end_of_run(data: bytes) -> int:
    """Find a cut between two characters, since a part of one would not come back as the same bytes."""
    for end in range(LONGEST_FORCED_RUN, 0, -1):
        continues_a_character = end < len(data) and data[end] & 0xC0 == 0x80
        if not continues_a_character:
            return end
    return LONGEST_FORCED_RUN


_TokenizeFunction = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p, c_int32, c_void_p, c_int32, c_bool, c_bool)
_TOKENIZE_IN_RUNS = _TokenizeFunction(_tokenize_in_runs)
TOKENIZE_ADDRESS = ctypes.cast(_TOKENIZE_IN_RUNS, c_void_p).value  # for llguidance


def _trie_pattern(words: Iterable[str]) -> str:
    """Build a pattern for any of the words, longest first. A flat one would try thousands of words at every `<`."""
    words = sorted(words)
    branches: list[str] = [
        re.escape(first) + _trie_pattern(word[1:] for word in group)
        for first, group in groupby(filter(None, words), key=lambda word: word[0])
    ]
    if not branches:
        return ""
    if words[0] == "":  # one word ends here
        return f"(?:{'|'.join(branches)})?"
    if len(branches) == 1:
        return branches[0]
    return f"(?:{'|'.join(branches)})"
