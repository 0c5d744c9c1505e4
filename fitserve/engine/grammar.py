"""Constrain answers with llguidance."""

import ctypes
import re
import threading
from typing import Any

import llguidance
import numpy as np

from fitserve.engine.library import BadInputError, native
from fitserve.engine.sampling import Floats
from fitserve.engine.vocabulary import Vocabulary

SPECIAL = b"\xff"  # llguidance's mark for a token that ordinary text cannot match


class Constraint:
    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def mask(self, logits: Floats) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        np.putmask(logits, np.unpackbits(~bits, count=len(logits), bitorder="little").view(np.bool_), -np.inf)

    def accept(self, tokens: list[int]) -> None:
        self._matcher.consume_tokens(tokens)
        self._check()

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

    def constraint(self, grammar: str, answer: list[int]) -> Constraint:
        constraint = Constraint(llguidance.LLMatcher(self._prepared_tokenizer(), grammar, log_level=0))
        constraint.accept(answer)
        return constraint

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
                    tokenize_fptr=ctypes.cast(native.llama_tokenize, ctypes.c_void_p).value,
                    eos_token=sorted(vocabulary.end_ids),
                    slices=None,
                )
            return self._tokenizer


def _reason(error: str) -> str:
    """Without the place in our own grammar, its source, and the parser's state."""
    reason = re.split(r"\n\s*(?:\d+ \||<state>)", re.sub(r"^at \d+\(\d+\): ", "", error.strip()))[0]
    return "no answer can match it" if "NoExtension" in reason else " ".join(reason.split())[:400]
