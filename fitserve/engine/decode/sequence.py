"""One request inside the worker: its tokens, and how the next ones are chosen."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

import numpy as np

from fitserve.engine.binding.context import Floats
from fitserve.engine.binding.vocabulary import Vocabulary
from fitserve.engine.decode.reasoning_budget import ReasoningLimiter
from fitserve.engine.decode.sampling import RareSamplers, Sampler, log_normalizer, top_ids
from fitserve.engine.prefix_cache.prefixes import Fetched, PrefixMetadata
from fitserve.protocol.errors import BadInputError
from fitserve.protocol.messages import Generate
from fitserve.protocol.tokens import Alternative, Mark, Place, Token

if TYPE_CHECKING:  # these load libraries that most requests do not need
    from fitserve.engine.binding.projector import Tile
    from fitserve.engine.decode.grammar import Constraint

# Without marks: the next turn of a conversation often differs in the last few tokens of the generation prompt.
GENERATION_PROMPT = 12
LOWEST_LOGPROB = -9999.0


class Sequence:
    """A prompt and its answer so far. It lasts through preemption, while slots come and go."""

    def __init__(
        self, order: Generate, vocabulary: Vocabulary, constraint: "Constraint | None", tiles: "list[Tile]"
    ) -> None:
        self.request = order.request
        self.sampling = sampling = order.sampling
        self.tokens = order.prompt.ids + order.answer
        self.prompt_length = len(order.prompt.ids)
        self.max_length = self.prompt_length + order.max_tokens
        self.finish: Literal["stop", "length", "error"] | None = None
        self.error = ""
        # The index of the next token of the prompt whose logprob is wanted. It needs the logits of the one before.
        self.next_to_score = order.scored if sampling.scores_prompt else self.prompt_length

        self.tiles: dict[int, Tile] = {}  # by the index of their first token
        start = 0
        for tile in tiles:
            start = self.tokens.index(tile.ids[0], start)
            self.tiles[start] = tile
            start += tile.cells

        self.arrival = 0  # its place in the order in which the worker took requests
        self.metadata = self._prefix_metadata(order)
        self.admitted_at = 0.0  # when it first got a slot
        self.cached: int | None = None  # how much of the prompt needed no prefill, once it has had a slot
        self.checkpoints_due: set[int] = set()
        self.fetched: Fetched | None = None  # a prefix that was read from disk for it

        self._vocabulary = vocabulary
        self._constraint = constraint
        self._rare_samplers = None
        if sampling.uses_other_samplers:
            self._rare_samplers = RareSamplers(sampling, vocabulary.handle, self.tokens, self.max_length, order.mu)
        banned = list(vocabulary.suppressed_ids)
        if sampling.ignore_eos:
            banned += vocabulary.end_ids
        self._sampler = Sampler(sampling, order.answer, banned, self._rare_samplers)
        self._reasoning = None
        if sampling.reasoning_budget:
            self._reasoning = ReasoningLimiter(sampling.reasoning_budget, vocabulary, order.answer)

    def position(self, index: int) -> int:
        """The position of the token at `index`. Some models give a picture fewer positions than cells."""
        position = index
        for start, tile in self.tiles.items():
            if start < index:
                position -= tile.cells - tile.positions
        return position

    def boundary(self, index: int) -> int:
        """The nearest index at or before this one that is not inside a picture."""
        for start, tile in self.tiles.items():
            if start < index < start + tile.cells:
                return start
        return index

    @property
    def is_scoring(self) -> bool:
        return self.next_to_score < self.prompt_length

    def reusable(self, length: int) -> int:
        """How much of a cached prefix of this length it can use. The cache holds no logits to score tokens with."""
        if self.is_scoring:
            length = min(length, max(0, self.next_to_score - 1))
        return self.boundary(length)

    def next_stop(self, index: int) -> int:
        """Where a prefill from `index` must end: at a picture, a checkpoint or a token to score, or with the tokens."""
        scoring_from = [self.next_to_score - 1] if self.is_scoring else []
        stops = [stop for stop in (*self.tiles, *self.checkpoints_due, *scoring_from) if stop > index]
        return min(stops, default=len(self.tokens))

    def scores_from(self, index: int) -> bool:
        """Whether a prefill from `index` needs the logits of every token."""
        return self.is_scoring and index >= self.next_to_score - 1

    def score(self, rows: Iterable[Floats]) -> list[Token]:
        """Describe the prompt's next tokens, each by a row of logits. The very first has no logprob."""
        scored = [self._describe(self.tokens[0], None)] if self.next_to_score == 0 else []
        for logits in rows:
            token = self.tokens[self.next_to_score + len(scored)]
            scored.append(self._describe(token, logits - log_normalizer(logits)))
        self.next_to_score += len(scored)
        return scored

    def extend(self, logits: Floats) -> Token | None:
        """Sample one more token and append it. Returns None if the answer has ended instead."""
        logprobs = None if self.sampling.logprobs is None else logits - log_normalizer(logits)
        try:
            token = self._pick(logits)
        except BadInputError as error:
            self.finish = "error"
            self.error = str(error)
            return None
        if token is None:
            self.finish = "stop"
            return None

        self.tokens.append(token)
        if token in self._vocabulary.end_ids or (self._constraint and self._constraint.complete):
            self.finish = "stop"
        elif len(self.tokens) >= self.max_length:
            self.finish = "length"
        return self._describe(token, logprobs)

    def _pick(self, logits: Floats) -> int | None:
        if self._constraint:
            self._constraint.mask(logits)
        forced = self._reasoning.forced_token if self._reasoning else None
        if forced is not None and logits[forced] > -math.inf:
            logits.fill(-math.inf)
            logits[forced] = 0
        token = self._sampler.pick(logits, self.tokens, len(self.tokens) - self.prompt_length)
        if token is None or token in self._vocabulary.end_ids:
            # Whoever scores a prompt takes the last logprob for the answer's, so there must be one.
            return token if self.sampling.scores_prompt else None
        if self._constraint:
            self._constraint.accept([token])
        if self._reasoning:
            self._reasoning.accept(token)
        return token

    def _describe(self, token: int, logprobs: Floats | None) -> Token:
        """Make the token's message for the front, with logprobs if they were asked for."""
        piece = self._vocabulary.piece
        is_control = token in self._vocabulary.control_ids or token in self._vocabulary.end_ids
        mu = self._rare_samplers.mu if self._rare_samplers else None
        if logprobs is None:
            return Token(token, piece(token), is_control, mu=mu)

        if self.sampling.logprobs_after_sampling:
            logprobs.fill(-math.inf)
            if self._sampler.drawn_from:
                ids, weights = self._sampler.drawn_from
                logprobs[ids] = np.log(np.maximum(weights / weights.sum(), 1e-30))
            else:
                logprobs[token] = 0
        likeliest: list[int] = top_ids(logprobs, self.sampling.logprobs).tolist() if self.sampling.logprobs else []
        alternatives = [Alternative(other, piece(other), float(logprobs[other])) for other in likeliest]
        logprob = max(float(logprobs[token]), LOWEST_LOGPROB)
        return Token(token, piece(token), is_control, logprob, alternatives, mu)

    def _prefix_metadata(self, order: Generate) -> PrefixMetadata:
        if not order.sampling.cache_prompt:
            return PrefixMetadata(scope=None)
        marks = order.prompt.marks or [Mark(self.prompt_length - GENERATION_PROMPT, Place.END)]
        last = self.prompt_length - 1  # always computed, so a checkpoint after it would not serve the same prompt
        usable = tuple(Mark(self.boundary(min(mark.length, last)), mark.place) for mark in marks)
        return PrefixMetadata(usable, order.prompt.is_chat, scope=order.sampling.cache_scope)
