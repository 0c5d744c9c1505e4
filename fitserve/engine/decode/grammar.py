"""Constrain answers to a grammar, with llguidance."""

import re
import threading
from collections.abc import Callable
from typing import Any

import llguidance
import numpy as np

from fitserve.engine.binding.context import Floats
from fitserve.engine.binding.vocabulary import TOKENIZE_ADDRESS, Vocabulary
from fitserve.protocol.errors import BadInputError

SPECIAL = b"\xff"  # llguidance's mark for a token that ordinary text cannot match
LEXER_IS_FULL = "too many states"
BYTES_PER_STATE = 400
FEWEST_STATES = 10_000


class Constraint:
    """One answer's place in its grammar."""

    def __init__(self, new_matcher: Callable[[], llguidance.LLMatcher], answer: list[int]) -> None:
        self._new_matcher = new_matcher
        self._matcher = new_matcher()
        self._answer: list[int] = []
        self.accept(answer)

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def mask(self, logits: Floats) -> None:
        """Ban every token that the grammar does not allow next."""
        bitmask = self._matcher.compute_bitmask()
        if self._start_over_if_full():
            bitmask = self._matcher.compute_bitmask()
        self._raise_if_failed()
        allowed_bits = np.frombuffer(bitmask, np.uint8)
        is_banned = np.unpackbits(~allowed_bits, count=len(logits), bitorder="little").view(np.bool_)
        np.putmask(logits, is_banned, -np.inf)

    def accept(self, tokens: list[int]) -> None:
        self._answer += tokens
        self._matcher.consume_tokens(tokens)
        self._start_over_if_full()
        self._raise_if_failed()

    def _start_over_if_full(self) -> bool:
        """Replace a matcher whose lexer is full of the states that masks have tried. A new one needs few of them."""
        if not (self._matcher.is_error() and LEXER_IS_FULL in self._matcher.get_error()):
            return False
        self._matcher = self._new_matcher()
        self._matcher.consume_tokens(self._answer)
        return True

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            raise BadInputError(f"the schema cannot be enforced: {_reason(self._matcher.get_error())}")


class Grammars:
    """Makes the constraints for one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._lock = threading.Lock()
        self._tokenizer: llguidance.LLTokenizer | None = None

    def constraint(self, grammar: str, answer: list[int], memory: int = 0) -> Constraint:
        """Compile a grammar, and advance it past the answer so far. `memory` bounds its lexer's states."""
        with self._lock:
            if self._tokenizer is None:  # it takes about a second, so it waits for the first request that needs it
                self._tokenizer = _make_tokenizer(self._vocabulary)
            tokenizer = self._tokenizer
        states = max(FEWEST_STATES, memory // BYTES_PER_STATE) if memory else None
        limits = llguidance.LLParserLimits(max_lexer_states=states)
        return Constraint(lambda: llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=limits), answer)


def _make_tokenizer(vocabulary: Vocabulary) -> llguidance.LLTokenizer:
    if not vocabulary.end_ids:
        raise BadInputError("this model has no end token, so its answers cannot be constrained")
    pieces = [vocabulary.read_piece(token) for token in range(vocabulary.size)]
    for token in vocabulary.control_ids:
        pieces[token] = SPECIAL + pieces[token]
    untyped: Any = llguidance.LLTokenizer  # its stubs lack this constructor
    tokenizer: llguidance.LLTokenizer = untyped.from_llamacpp(
        tokens=pieces,
        vocab_ptr=vocabulary.handle,
        tokenize_fptr=TOKENIZE_ADDRESS,
        eos_token=sorted(vocabulary.end_ids),
        slices=None,
    )
    return tokenizer


def _reason(error: str) -> str:
    """Cut llguidance's error down to its reason, without the place in our grammar, its source or the parser's state."""
    without_place = re.sub(r"^at \d+\(\d+\): ", "", error.strip())
    reason = re.split(r"\n\s*(?:\d+ \||<state>)", without_place)[0]
    if "NoExtension" in reason:
        return "no answer can match it"
    return " ".join(reason.split())[:400]
