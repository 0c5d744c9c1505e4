"""Constrain answers with llguidance."""

import ctypes
import re
import threading
from array import array
from collections.abc import Callable
from ctypes import c_bool, c_int32, c_void_p
from typing import Any

import llguidance
import numpy as np

from fitserve.engine.sampling import Floats
from fitserve.engine.vocabulary import Vocabulary, encode
from fitserve.protocol.errors import BadInputError

SPECIAL = b"\xff"  # llguidance's mark for a token that ordinary text cannot match
LEXER_IS_FULL = "too many states"
BYTES_PER_STATE, FEWEST_STATES = 400, 10_000
LONGEST_TOKENIZED = 2048  # bytes


def _tokenize_in_pieces(vocabulary: int, text: int, size: int, ids: int, room: int, add: bool, parse: bool) -> int:
    """`llama_tokenize` for the text that a schema forces, whose words can be long enough to overflow the stack."""
    data, found = ctypes.string_at(text, size), array("i")
    while data:
        # Cut between characters: a part of one would not come back as the same bytes.
        starts = (end for end in range(LONGEST_TOKENIZED, 0, -1) if end >= len(data) or data[end] & 0xC0 != 0x80)
        end = next(starts, LONGEST_TOKENIZED)
        found.frombytes(encode(vocabulary, data[:end], add_special=add, parse_special=parse).tobytes())
        data = data[end:]
    if len(found) > room:
        return -len(found)
    ctypes.memmove(ids, found.tobytes(), len(found) * found.itemsize)
    return len(found)


_TOKENIZE = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p, c_int32, c_void_p, c_int32, c_bool, c_bool)(
    _tokenize_in_pieces
)


class Constraint:
    def __init__(self, new_matcher: Callable[[], llguidance.LLMatcher], answer: list[int]) -> None:
        self._new_matcher, self._matcher = new_matcher, new_matcher()
        self._answer: list[int] = []
        self.accept(answer)

    def mask(self, logits: Floats) -> None:
        bitmask = self._matcher.compute_bitmask()
        if self._start_over_if_full():
            bitmask = self._matcher.compute_bitmask()
        self._check()
        bits = np.frombuffer(bitmask, np.uint8)
        np.putmask(logits, np.unpackbits(~bits, count=len(logits), bitorder="little").view(np.bool_), -np.inf)

    def accept(self, tokens: list[int]) -> None:
        self._answer += tokens
        self._matcher.consume_tokens(tokens)
        self._start_over_if_full()
        self._check()

    def _start_over_if_full(self) -> bool:
        """The lexer keeps every state that any mask has tried. A new one needs only those of the answer itself."""
        if not (self._matcher.is_error() and LEXER_IS_FULL in self._matcher.get_error()):
            return False
        self._matcher = self._new_matcher()
        self._matcher.consume_tokens(self._answer)
        return True

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise BadInputError(f"the schema cannot be enforced: {_reason(self._matcher.get_error())}")


class Grammars:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._lock = threading.Lock()
        self._tokenizer: llguidance.LLTokenizer | None = None

    def constraint(self, grammar: str, answer: list[int], memory: int = 0) -> Constraint:
        """`memory` bounds its lexer's states."""
        states = max(FEWEST_STATES, memory // BYTES_PER_STATE) if memory else None
        tokenizer, limits = self._prepared_tokenizer(), llguidance.LLParserLimits(max_lexer_states=states)
        return Constraint(lambda: llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=limits), answer)

    def _prepared_tokenizer(self) -> llguidance.LLTokenizer:
        """It takes about a second, so it waits for the first request that needs it."""
        vocabulary = self._vocabulary
        with self._lock:
            if self._tokenizer is None:
                if not vocabulary.end_ids:
                    raise BadInputError("this model has no end token, so its answers cannot be constrained")
                pieces = list(map(vocabulary.read_piece, range(vocabulary.size)))
                for token in vocabulary.control_ids:
                    pieces[token] = SPECIAL + pieces[token]
                tokenizer: Any = llguidance.LLTokenizer
                self._tokenizer = tokenizer.from_llamacpp(
                    tokens=pieces,
                    vocab_ptr=vocabulary.handle,
                    tokenize_fptr=ctypes.cast(_TOKENIZE, ctypes.c_void_p).value,
                    eos_token=sorted(vocabulary.end_ids),
                    slices=None,
                )
            return self._tokenizer


def _reason(error: str) -> str:
    """Without the place in our own grammar, its source, and the parser's state."""
    reason = re.split(r"\n\s*(?:\d+ \||<state>)", re.sub(r"^at \d+\(\d+\): ", "", error.strip()))[0]
    return "no answer can match it" if "NoExtension" in reason else " ".join(reason.split())[:400]
