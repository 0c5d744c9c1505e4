"""One request inside the worker: its tokens, and how the next ones are chosen."""

import math
from typing import TYPE_CHECKING, Literal

import numpy as np

from fitserve.engine.other_samplers import OtherSamplers
from fitserve.engine.reasoning_budget import ReasoningLimiter
from fitserve.engine.reuse.prefixes import Fetched, Story
from fitserve.engine.sampling import Floats, Sampler, best, log_normalizer
from fitserve.engine.vocabulary import Vocabulary
from fitserve.protocol.errors import BadInputError
from fitserve.protocol.messages import Generate
from fitserve.protocol.tokens import Alternative, Mark, Place, Token

if TYPE_CHECKING:  # these load libraries that most requests do not need
    from fitserve.engine.grammar import Constraint
    from fitserve.engine.pictures import Tile

# Without marks: the next turn of a conversation often differs in the last few tokens of the generation prompt.
GENERATION_PROMPT = 12


class Sequence:
    def __init__(
        self, order: Generate, vocabulary: Vocabulary, constraint: "Constraint | None", tiles: "list[Tile]"
    ) -> None:
        self.request = order.request
        self.tokens = order.prompt.ids + order.answer
        self.prompt_length = len(order.prompt.ids)
        self.limit = self.prompt_length + order.max_tokens
        self.cached: int | None = None
        self.checkpoints_due: set[int] = set()
        self.fetched: Fetched | None = None
        self.finish: Literal["stop", "length", "error"] | None = None
        self.error = ""

        self.tiles: dict[int, Tile] = {}  # by the index of their first token
        start = 0
        for tile in tiles:
            start = self.tokens.index(tile.ids[0], start)
            self.tiles[start] = tile
            start += tile.cells
        marks = order.prompt.marks or [Mark(self.prompt_length - GENERATION_PROMPT, Place.END)]
        last = self.prompt_length - 1  # always computed, so a checkpoint after it would not serve the same prompt
        marks = [Mark(self.boundary(min(mark.length, last)), mark.place) for mark in marks]
        if order.sampling.cache_prompt:
            self.story = Story(tuple(marks), order.prompt.is_chat, scope=order.sampling.cache_scope)
        else:
            self.story = Story(scope=None)

        self._vocabulary, self._constraint, self._logprobs = vocabulary, constraint, order.sampling.logprobs
        banned = [*vocabulary.suppressed_ids, *(vocabulary.end_ids if order.sampling.ignore_eos else ())]
        self.sampling, self._others = order.sampling, None
        if order.sampling.uses_other_samplers:
            self._others = OtherSamplers(order.sampling, vocabulary.handle, self.tokens, self.limit, order.mu)
        self._sampler = Sampler(order.sampling, order.answer, banned, self._others)
        budget = order.sampling.reasoning_budget
        self._reasoning = ReasoningLimiter(budget, vocabulary, order.answer) if budget else None

    def position(self, index: int) -> int:
        """Some models give a picture fewer positions than cells."""
        return index - sum(tile.cells - tile.positions for start, tile in self.tiles.items() if start < index)

    def boundary(self, index: int) -> int:
        """The nearest index at or before this one that is not inside a picture."""
        return next((start for start, tile in self.tiles.items() if start < index < start + tile.cells), index)

    def next_stop(self, index: int) -> int:
        """Where a piece of text that starts at `index` must end."""
        return min((stop for stop in (*self.tiles, *self.checkpoints_due) if stop > index), default=len(self.tokens))

    def extend(self, logits: Floats) -> Token | None:
        """Sample one more token. None if that ended the answer."""
        raw = None if self._logprobs is None else logits - log_normalizer(logits)
        try:
            token = self._pick(logits)
        except BadInputError as error:
            self.finish, self.error = "error", str(error)
            return None
        if token is None:
            self.finish = "stop"
            return None
        self.tokens.append(token)
        if self._constraint and self._constraint.complete:
            self.finish = "stop"
        elif len(self.tokens) >= self.limit:
            self.finish = "length"
        piece, control = self._vocabulary.piece, token in self._vocabulary.control_ids
        mu = self._others.mu if self._others else None
        if raw is None:
            return Token(token, piece(token), control, mu=mu)
        if self.sampling.logprobs_after_sampling:
            ids, weights = self._sampler.drawn_from or ([token], None)
            raw.fill(-math.inf)
            raw[ids] = 0 if weights is None else np.log(np.maximum(weights / weights.sum(), 1e-30))
        likeliest: list[int] = best(raw, self._logprobs).tolist() if self._logprobs else []
        others = [Alternative(other, piece(other), float(raw[other])) for other in likeliest]
        return Token(token, piece(token), control, max(float(raw[token]), -9999.0), others, mu)

    def _pick(self, logits: Floats) -> int | None:
        if self._constraint:
            self._constraint.mask(logits)
        forced = self._reasoning.forced_token if self._reasoning else None
        if forced is not None and logits[forced] > -math.inf:
            logits.fill(-math.inf)
            logits[forced] = 0
        token = self._sampler.pick(logits, self.tokens, len(self.tokens) - self.prompt_length)
        if token is None or token in self._vocabulary.end_ids:
            return None
        if self._constraint:
            self._constraint.accept([token])
        if self._reasoning:
            self._reasoning.accept(token)
        return token
