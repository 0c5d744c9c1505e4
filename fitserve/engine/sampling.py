"""Pick a token from logits, as the engine's own chain would, without sorting the vocabulary."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fitserve.protocol.sampling import Sampling

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]

GROUPS = 1024
HEAD = 256  # how many candidates to try first when no top-k bounds them
GREEDY_BELOW = 1e-4  # dividing logits by less could overflow, and would pick the best token anyway
_MASK = 2**64 - 1


class BadLogitsError(Exception):
    pass


def uniform(seed: int, position: int) -> float:
    """SplitMix64. The draw for a position needs no earlier draw, so a replay makes the same ones."""
    value = _mix(_mix(seed & _MASK) + (position + 1) * 0x9E3779B97F4A7C15 & _MASK)
    return (value >> 11) / 2**53


def _mix(value: int) -> int:
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


def best(logits: Floats, count: int) -> Ids:
    """The ids of the `count` highest logits that are not banned, highest first."""
    whole = len(logits) // GROUPS * GROUPS
    floor = -np.inf
    if whole and count <= GROUPS // 2:
        # At least `count` logits reach the count-th highest of the groups' maxima, and few others do.
        maxima = logits[:whole].reshape(-1, GROUPS).max(axis=0)
        maxima.sort()
        _check(maxima[-1], logits[whole:].max(initial=-np.inf))
        floor = maxima[-count]
    else:
        _check(logits.max())
    ids = (logits >= floor if floor > -np.inf else logits > floor).nonzero()[0]
    return ids[(-logits[ids]).argsort(kind="stable")[:count]]


def _check(*maxima: float) -> None:
    if not all(value < math.inf for value in maxima):  # NaN fails too
        raise BadLogitsError


def log_normalizer(logits: Floats) -> float:
    top = float(logits.max())
    _check(top)
    return top + math.log(np.exp(logits - top).sum(dtype=np.float64))


def distribution(logits: Floats, sampling: Sampling) -> tuple[Ids, NDArray[np.float64]]:
    """The candidates left by top-k, top-p and min-p, in that order, and their weights at the temperature."""
    top_p, min_p = sampling.top_p, sampling.min_p
    if sampling.top_k <= 0 and top_p >= 1 and min_p <= 0:
        _check(logits.max())
        ids = (logits > -np.inf).nonzero()[0]
        scores = logits[ids].astype(np.float64)
        return ids, np.exp((scores - scores.max(initial=-np.inf)) / sampling.temperature)
    for count in (sampling.top_k,) if sampling.top_k > 0 else (HEAD, len(logits)):
        ids = best(logits, count)
        if not len(ids):
            return ids, np.empty(0)
        scores = logits[ids].astype(np.float64)
        scores -= scores[0]
        weights, keep = np.exp(scores), len(ids)
        if top_p < 1:
            sums = weights.cumsum()
            total = sums[-1] if sampling.top_k > 0 else math.exp(log_normalizer(logits) - logits[ids[0]])
            keep = min(keep, int(sums.searchsorted(top_p * total)) + 1)
        if min_p > 0:
            keep = min(keep, max(1, int(np.count_nonzero(weights >= min_p))))
        if keep < count:
            break
    return ids[:keep], np.exp(scores[:keep] / sampling.temperature)


class Chain(Protocol):
    """Takes the place of `distribution`."""

    def distribution(self, logits: Floats, position: int) -> tuple[Ids, NDArray[np.float64]]: ...
    def accept(self, token: int, probability: float) -> None: ...


class Sampler:
    def __init__(
        self, sampling: Sampling, answer: Iterable[int], banned: Iterable[int], chain: Chain | None = None
    ) -> None:
        self._sampling, self._chain = sampling, chain
        self.drawn_from: tuple[Ids, NDArray[np.float64]] | None = None  # None if the last pick was greedy
        # OpenAI documents -100 as a ban, and an unsure model's logits can span more than that.
        bias = {token: -math.inf if value <= -100 else value for token, value in sampling.logit_bias.items()}
        bias |= dict.fromkeys(banned, -math.inf)
        self._biased, self._bias = np.array(list(bias), np.intp), np.array(list(bias.values()), np.float32)
        counts_tokens = sampling.presence_penalty or sampling.frequency_penalty
        self._counts = Counter(answer) if counts_tokens else None

    def pick(self, logits: Floats, history: Sequence[int], position: int) -> int | None:
        """None if every token is banned. Changes `logits`."""
        sampling = self._sampling
        if len(self._biased):
            logits[self._biased] += self._bias
        self._penalize(logits, history)
        if not self._chain and (sampling.temperature < GREEDY_BELOW or sampling.top_k == 1):
            token = int(logits.argmax())
            _check(logits[token])
            if logits[token] == -math.inf:
                return None
        else:
            found = self._chain.distribution(logits, position) if self._chain else distribution(logits, sampling)
            ids, weights = self.drawn_from = found
            if not len(ids):
                return None
            sums = weights.cumsum()
            token = int(ids[index := sums.searchsorted(uniform(sampling.seed, position) * sums[-1])])
            if self._chain:
                self._chain.accept(token, max(weights[index] / sums[-1], 1e-300))
        if self._counts is not None:
            self._counts[token] += 1
        return token

    def _penalize(self, logits: Floats, history: Sequence[int]) -> None:
        sampling = self._sampling
        if sampling.repeat_penalty != 1 and sampling.repeat_last_n:
            recent = np.array(history[-sampling.repeat_last_n :] if sampling.repeat_last_n > 0 else history)
            recent = recent[recent >= 0]
            values = logits[recent].astype(np.float64)
            values = np.where(values > 0, values / sampling.repeat_penalty, values * sampling.repeat_penalty)
            logits[recent] = np.where(np.isfinite(logits[recent]), values.clip(-1e30, 1e30), logits[recent])
        if self._counts:
            ids = np.fromiter(self._counts, np.intp, len(self._counts))
            counts = np.fromiter(self._counts.values(), np.float32, len(self._counts))
            logits[ids] -= counts * sampling.frequency_penalty + sampling.presence_penalty
