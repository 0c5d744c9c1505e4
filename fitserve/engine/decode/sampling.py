"""Pick a token from logits, as the engine's own sampler chain would, without sorting the vocabulary."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fitserve.engine.binding.context import Floats
from fitserve.engine.binding.samplers import EngineSamplers
from fitserve.protocol.sampling import Sampling

Ids = NDArray[np.intp]
Doubles = NDArray[np.float64]

SMALLEST_BLOCK, LARGEST_BLOCK = 8, 256  # of logits, in `top_ids`
LOWEST_LOGIT = np.finfo(np.float32).min  # that is not a ban
FIRST_CANDIDATES = 256  # how many to try first when no top-k bounds them
GREEDY_BELOW = 1e-4  # dividing logits by less could overflow, and would pick the best token anyway
BANNING_BIAS = -100  # as OpenAI documents it; an unsure model's logits can span more than that
MIROSTAT_ESTIMATES_FROM = 100  # tokens, as in llama-server
XTC_STREAM = 0x5854  # keeps its draws apart from those of the token
UINT64 = 2**64 - 1


class BadLogitsError(Exception):
    """The model's output has a NaN or an infinity."""


class Distribution(NamedTuple):
    """The tokens that may be drawn, with weights that need not add up to 1."""

    ids: Ids
    weights: Doubles


class Sampler:
    """Picks the tokens of one answer: bias, penalties, filters, and a draw."""

    def __init__(
        self, sampling: Sampling, answer: Iterable[int], banned: Iterable[int], rare: "RareSamplers | None" = None
    ) -> None:
        self.drawn_from: Distribution | None = None  # for the last token; None if picks are greedy
        self._sampling = sampling
        self._rare = rare
        self._is_greedy = not rare and (sampling.temperature < GREEDY_BELOW or sampling.top_k == 1)

        bias = {token: -math.inf if value <= BANNING_BIAS else value for token, value in sampling.logit_bias.items()}
        bias |= dict.fromkeys(banned, -math.inf)
        self._biased_ids = np.array(list(bias), np.intp)
        self._bias = np.array(list(bias.values()), np.float32)
        counts_tokens = sampling.presence_penalty or sampling.frequency_penalty
        self._counts = Counter(answer) if counts_tokens else None

    def pick(self, logits: Floats, history: Sequence[int], position: int) -> int | None:
        """Pick the token at this position of the answer, or None if every token is banned. Changes `logits`."""
        if len(self._biased_ids):
            logits[self._biased_ids] += self._bias
        self._penalize(logits, history)
        token = _greedy(logits) if self._is_greedy else self._draw(logits, position)
        if token is not None and self._counts is not None:
            self._counts[token] += 1
        return token

    def _draw(self, logits: Floats, position: int) -> int | None:
        if self._rare:
            self.drawn_from = self._rare.distribution(logits, position)
        else:
            self.drawn_from = distribution(logits, self._sampling)
        ids, weights = self.drawn_from
        if not len(ids):
            return None
        sums = np.add.accumulate(weights)
        index = sums.searchsorted(uniform(self._sampling.seed, position) * sums[-1])
        token = int(ids[index])
        if self._rare:
            self._rare.accept(token, probability=max(weights[index] / sums[-1], 1e-300))
        return token

    def _penalize(self, logits: Floats, history: Sequence[int]) -> None:
        sampling = self._sampling
        if sampling.repeat_penalty != 1 and sampling.repeat_last_n:
            recent = np.array(history[-sampling.repeat_last_n :] if sampling.repeat_last_n > 0 else history)
            recent = recent[recent >= 0]  # a picture's ids are negative
            before = logits[recent].astype(np.float64)
            after = np.where(before > 0, before / sampling.repeat_penalty, before * sampling.repeat_penalty)
            logits[recent] = np.where(np.isfinite(before), after.clip(-1e30, 1e30), before)
        if self._counts:
            ids = np.fromiter(self._counts, np.intp, len(self._counts))
            counts = np.fromiter(self._counts.values(), np.float32, len(self._counts))
            logits[ids] -= counts * sampling.frequency_penalty + sampling.presence_penalty


def _greedy(logits: Floats) -> int | None:
    token = int(logits.argmax())
    check_finite(logits[token])
    return token if logits[token] > -math.inf else None


def distribution(logits: Floats, sampling: Sampling) -> Distribution:
    """Apply top-k, top-p, min-p and the temperature, in that order."""
    if sampling.top_k <= 0 and sampling.top_p >= 1 and sampling.min_p <= 0:
        check_finite(logits.max())
        ids = np.flatnonzero(logits > -np.inf)
        scores = logits[ids].astype(np.float64)
        scores -= scores.max(initial=-np.inf)
        return Distribution(ids, np.exp(scores / sampling.temperature))

    # Without top-k, the other filters mostly stop within the first few candidates.
    counts = [sampling.top_k] if sampling.top_k > 0 else [FIRST_CANDIDATES, len(logits)]
    for count in counts:
        ids = top_ids(logits, count)
        if not len(ids):
            return Distribution(ids, np.empty(0))
        scores = logits[ids].astype(np.float64)
        scores -= scores[0]
        weights = np.exp(scores)
        keep = len(ids)
        if sampling.top_p < 1:
            sums = np.add.accumulate(weights)
            total = sums[-1] if sampling.top_k > 0 else math.exp(log_normalizer(logits) - logits[ids[0]])
            keep = min(keep, int(sums.searchsorted(sampling.top_p * total)) + 1)
        if sampling.min_p > 0:
            keep = min(keep, max(1, int(np.count_nonzero(weights >= sampling.min_p))))
        if keep < count:
            break
    return Distribution(ids[:keep], np.exp(scores[:keep] / sampling.temperature))


def top_ids(logits: Floats, count: int) -> Ids:
    """Find the ids of the `count` highest logits that are not banned, highest first. Of equal ones, the lower id."""
    block = min(LARGEST_BLOCK, len(logits) // (4 * count))
    if block >= SMALLEST_BLOCK:
        ids = _ids_near_the_top(logits, count, block)
    else:
        check_finite(logits.max())
        ids = np.flatnonzero(logits > -np.inf)
    order = (-logits[ids]).argsort(kind="stable")
    return ids[order[:count]]


def _ids_near_the_top(logits: Floats, count: int, block: int) -> Ids:
    """Narrow the vocabulary down to little more than the best `count` ids, in one pass over it.

    At least `count` logits reach the count-th highest of the blocks' maxima, so only those blocks are searched.
    """
    whole = len(logits) // block * block
    blocks = logits[:whole].reshape(-1, block)
    maxima = logits[np.arange(0, whole, block) + blocks.argmax(axis=1)]  # several times quicker than `max`
    in_order = np.sort(maxima)
    check_finite(in_order[-1])
    floor = max(in_order[-count], LOWEST_LOGIT)

    (best_blocks,) = (maxima >= floor).nonzero()
    (found,) = (blocks.take(best_blocks, axis=0).ravel() >= floor).nonzero()
    rows, columns = np.divmod(found, block)
    ids: Ids = best_blocks[rows] * block + columns
    if whole == len(logits):
        return ids
    rest = logits[whole:]
    check_finite(rest.max())
    return np.concatenate([ids, whole + np.flatnonzero(rest >= floor)])


def log_normalizer(logits: Floats) -> float:
    """The number to subtract from logits to get logprobs."""
    highest = float(logits.max())
    check_finite(highest)
    return highest + math.log(np.exp(logits - highest).sum(dtype=np.float64))


def check_finite(highest_logit: float) -> None:
    """Raise for NaN or infinity. Minus infinity passes, since it stands for a ban."""
    if not highest_logit < math.inf:
        raise BadLogitsError


def uniform(seed: int, position: int) -> float:
    """Draw a number in [0, 1) with SplitMix64. No draw depends on an earlier one, so a replay makes the same ones."""
    state = _mix(seed & UINT64) + (position + 1) * 0x9E3779B97F4A7C15
    return (_mix(state & UINT64) >> 11) / 2**53


def _mix(value: int) -> int:
    value = ((value ^ (value >> 30)) * 0xBF58476D1CE4E5B9) & UINT64
    value = ((value ^ (value >> 27)) * 0x94D049BB133111EB) & UINT64
    return value ^ (value >> 31)


class RareSamplers:
    """Takes the place of `distribution` where a request asks for Mirostat or one of `EngineSamplers`.

    Those need every candidate as a struct, so plain requests go without. `mu` is where Mirostat was, for a replay.
    """

    def __init__(
        self, sampling: Sampling, vocabulary: int, history: Sequence[int], longest: int, mu: float | None
    ) -> None:
        self.mu: float | None = None
        if sampling.mirostat:
            self.mu = 2 * sampling.mirostat_tau if mu is None else mu
        self._sampling = sampling
        self._temperature = sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0.0
        self._engine = EngineSamplers(sampling, self._temperature, vocabulary, history, longest)

    def distribution(self, logits: Floats, position: int) -> Distribution:
        best = top_ids(logits, 1)
        greedy = Distribution(best, np.ones(len(best)))
        if not len(best):
            return greedy
        if self.mu is not None:
            return self._mirostat(logits, self.mu) if self._temperature else greedy

        with_xtc = uniform(self._sampling.seed ^ XTC_STREAM, position) < self._sampling.xtc_probability
        ids, kept_logits = self._engine.apply(logits, with_xtc=with_xtc)
        if not len(ids):  # a penalty or a temperature so extreme that it overflowed
            return greedy
        scores = kept_logits.astype(np.float64)
        return Distribution(ids.astype(np.intp), np.exp(scores - scores.max()))

    def accept(self, token: int, probability: float) -> None:
        self._engine.accept(token)
        if self.mu is not None:
            surprise = -math.log2(probability)
            self.mu -= self._sampling.mirostat_eta * (surprise - self._sampling.mirostat_tau)

    def _mirostat(self, logits: Floats, mu: float) -> Distribution:
        """Apply Mirostat 1 or 2. The engine's own keeps `mu` to itself, so another worker could not carry on."""
        scores = (logits - logits.max()).astype(np.float64) / self._temperature
        if self._sampling.mirostat == 2:
            surprises = np.log2(np.exp(scores).sum()) - scores / math.log(2)
            ids = np.flatnonzero(surprises <= max(mu, surprises.min()))
        else:
            top_scores = scores[top_ids(logits, MIROSTAT_ESTIMATES_FROM)]
            ids = top_ids(logits, _zipf_count(top_scores, mu, len(logits)))
        return Distribution(ids, np.exp(scores[ids]))


def _zipf_count(scores: Doubles, mu: float, vocab_size: int) -> int:
    """Estimate how many tokens give the wanted surprise, if their odds fall as the first ones' do."""
    steps = np.log(np.arange(2, len(scores) + 1) / np.arange(1, len(scores)))
    with np.errstate(all="ignore"):
        slope = (steps @ -np.diff(scores)) / (steps @ steps)
        count = ((slope - 1) * np.exp2(mu) / (1 - float(vocab_size) ** (1 - slope))) ** (1 / slope)
    return int(np.clip(np.nan_to_num(count, nan=1), 1, vocab_size))
