"""Text to token ids and back."""

import ctypes
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import accumulate, groupby, repeat

import numpy as np
from numpy.typing import NDArray

from fitserve.engine.binding.library import llama, tokenize
from fitserve.protocol.errors import BadInputError
from fitserve.protocol.tokens import Text

NO_TOKENIZER, WORDPIECE = 0, 3
UNKNOWN, CONTROL, USER_DEFINED, STRIPS_LEFT, STRIPS_RIGHT = 1, 8, 16, 128, 256
INFILL_TOKENS = ("pre", "suf", "mid", "rep", "sep")
WHITESPACE = " \t\n\v\f\r"


def encode(vocabulary: int, data: bytes, *, add_special: bool, parse_special: bool = False) -> NDArray[np.int32]:
    ids = np.empty(len(data) + 8, np.int32)
    while (count := tokenize(vocabulary, data, len(data), ids.ctypes.data, len(ids), add_special, parse_special)) < 0:
        ids = np.empty(-count, np.int32)
    return ids[:count]


class Vocabulary:
    def __init__(self, handle: int, metadata: Callable[[str], str | None] = lambda _: None) -> None:
        self.handle = handle
        self.size: int = llama.llama_vocab_n_tokens(handle)
        self._has_text = llama.llama_vocab_type(handle) != NO_TOKENIZER
        self.is_wordpiece = llama.llama_vocab_type(handle) == WORDPIECE
        self._metadata = metadata
        self._pieces: dict[int, bytes] = {}
        count = self.size if self._has_text else 0
        self._kinds = np.fromiter(map(llama.llama_vocab_get_attr, repeat(handle), range(count)), np.int32, count)

        special = {token: self._text(token) for token in self._of_kind(UNKNOWN | CONTROL)}
        # The engine shows some models' turn markers by calling them user-defined, and then finds them in any text.
        markers = {token: self._text(token) for token in self._of_kind(USER_DEFINED)}
        self._markers = {token: text for token, text in markers.items() if text.startswith("<|") or text.endswith("|>")}
        self.control_tokens = {text: token for token, text in (special | self._markers).items() if text}
        self.special_texts = frozenset((special | markers).values())
        self.control_ids = frozenset(self.control_tokens.values())

        bos, eos = llama.llama_vocab_bos(handle), llama.llama_vocab_eos(handle)
        self.bos, self.eos = (self._text(token) if 0 <= token < count else "" for token in (bos, eos))
        candidates = {eos, llama.llama_vocab_eot(handle), *special, *markers}
        self.end_ids = frozenset(t for t in candidates if 0 <= t < count and llama.llama_vocab_is_eog(handle, t))
        length = ctypes.c_int32()
        suppressed = llama.llama_vocab_get_suppress_tokens(handle, ctypes.byref(length))
        self.suppressed_ids: list[int] = suppressed[: length.value] if suppressed else []

    def infill_tokens(self) -> dict[str, int]:
        found = {name: getattr(llama, f"llama_vocab_fim_{name}")(self.handle) for name in INFILL_TOKENS}
        return {name: token for name, token in found.items() if token >= 0}

    def pair_tokens(self) -> tuple[list[int], list[int], list[int]]:
        """What a reranker without a template wants before, between and after its two texts."""

        def wanted(name: str) -> list[int]:
            token = getattr(llama, f"llama_vocab_{name}")(self.handle)
            token = llama.llama_vocab_sep(self.handle) if token < 0 and name == "eos" else token
            return [token] if token >= 0 and getattr(llama, f"llama_vocab_get_add_{name}")(self.handle) else []

        # BERT's tokenizer ends a text with its separator, whatever it says of an end token.
        ending = wanted("eos") or wanted("sep")
        return wanted("bos"), [*wanted("eos"), *wanted("sep")], ending

    def special_ids(self) -> tuple[list[int], list[int]] | None:
        """The special tokens that the model wants before and after a text."""
        if not self._has_text:
            return None
        framed = self.with_special([-1])
        return framed[: framed.index(-1)], framed[framed.index(-1) + 1 :]

    def piece(self, token: int) -> bytes:
        if (piece := self._pieces.get(token)) is None:
            piece = self._pieces[token] = self.read_piece(token)
        return piece

    def read_piece(self, token: int, size: int = 64) -> bytes:
        if not self._has_text:
            return b"[%d]" % token
        buffer = ctypes.create_string_buffer(size)
        length = llama.llama_token_to_piece(self.handle, token, buffer, size, 0, True)
        return buffer.raw[:length] if length >= 0 else self.read_piece(token, -length)

    def tokenize(self, parts: Sequence[Text]) -> list[int]:
        """As if the text were whole, but a control token counts only where it lies inside one trusted part."""
        if not self._has_text:
            raise BadInputError("this model has no tokenizer; send the prompt as token ids")
        text = "".join(part.text for part in parts)
        ends = list(accumulate(len(part.text) for part in parts))
        ids: list[int] = []
        start, strip_start = 0, False
        for match in self._control_pattern.finditer(text):
            token, part = self.control_tokens[match[0]], bisect_right(ends, match.start())
            if parts[part].trusted and match.end() <= ends[part]:
                run = text[start : match.start()]
                run = run.rstrip(WHITESPACE) if self._kinds[token] & STRIPS_LEFT else run
                ids += [*self._encode(run.lstrip(WHITESPACE) if strip_start else run), token]
                start, strip_start = match.end(), bool(self._kinds[token] & STRIPS_RIGHT)
            elif token in self._markers:  # cut it in two, or the engine would find it
                ids += self._encode(text[start : match.start() + 1])
                start, strip_start = match.start() + 1, False
        return ids + self._encode(text[start:].lstrip(WHITESPACE) if strip_start else text[start:])

    def with_special(self, ids: list[int]) -> list[int]:
        """Add the BOS and the EOS or SEP that the model wants, unless they are there."""
        added = self._encode("", add_special=True)
        opens = len(added) > 1 or llama.llama_vocab_get_add_bos(self.handle)
        first, last = (added[:1], added[1:]) if opens else ([], added)
        return (first if ids[:1] != first else []) + ids + (last if ids[-1:] != last else [])

    def _encode(self, text: str, *, add_special: bool = False) -> list[int]:
        if self.is_wordpiece and text:
            return self._wordpiece(text)
        found: list[int] = encode(self.handle, text.encode(), add_special=add_special).tolist()
        return found

    @cached_property
    def _wordpiece(self) -> Callable[[str], list[int]]:
        from fitserve.engine.wordpiece import wordpiece_encoder  # few models need its library

        texts = [llama.llama_vocab_get_text(self.handle, token).decode(errors="replace") for token in range(self.size)]
        unknown = self._of_kind(UNKNOWN)
        return wordpiece_encoder(texts, self.control_ids, unknown[0] if unknown else None, self._metadata)

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        return re.compile(_any_of(self.control_tokens) or "(?!)")

    def _of_kind(self, kinds: int) -> list[int]:
        found: list[int] = np.flatnonzero(self._kinds & kinds).tolist()
        return found

    def _text(self, token: int) -> str:
        return self.read_piece(token).decode(errors="replace")


def _any_of(words: Iterable[str]) -> str:
    """A pattern shaped as a trie, longest match first. A flat one tries thousands of words at every `<`."""
    words = sorted(words)
    branches = [
        re.escape(first) + _any_of(word[1:] for word in group)
        for first, group in groupby(filter(None, words), key=lambda word: word[0])
    ]
    if not branches:
        return ""
    return branches[0] if len(branches) == 1 and words[0] else f"(?:{'|'.join(branches)}){'' if words[0] else '?'}"
