"""The samplers that few requests ask for. Each needs every candidate as a struct, so plain requests go without.

The engine's own do the filtering. Draws stay ours, since a replay must make the same ones.
"""

import ctypes
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitserve.engine.binding.library import llama
from fitserve.engine.sampling import GREEDY_BELOW, Floats, Ids, best, uniform
from fitserve.protocol.sampling import Sampling

Weights = NDArray[np.float64]

CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
MIROSTAT_ESTIMATES_FROM = 100  # tokens, as in llama-server
XTC_STREAM = 0x5854  # keeps its draws apart from those of the token


class OtherSamplers:
    def __init__(
        self, sampling: Sampling, vocabulary: int, history: Sequence[int], most: int, mu: float | None
    ) -> None:
        """`most` is the longest that the history can get. `mu` is where mirostat was, for a replay."""
        s = self._sampling = sampling
        self.mu = (2 * s.mirostat_tau if mu is None else mu) if s.mirostat else None
        self._dry = None
        if s.dry_multiplier and s.dry_penalty_last_n and not s.mirostat:
            window = most if s.dry_penalty_last_n < 0 else min(most, s.dry_penalty_last_n)
            breakers = (ctypes.c_char_p * len(s.dry_sequence_breakers))(*map(str.encode, s.dry_sequence_breakers))
            rule = s.dry_multiplier, s.dry_base, s.dry_allowed_length, window
            self._dry = self._owned(llama.llama_sampler_init_dry(vocabulary, *rule, breakers, len(breakers)))
            for token in history[-window:]:
                self._note(token)
        self._filters = [
            self._owned(llama.llama_sampler_init_top_n_sigma(s.top_n_sigma)),
            self._owned(llama.llama_sampler_init_top_k(s.top_k)),
            self._owned(llama.llama_sampler_init_typical(s.typical_p, 0)),
            self._owned(llama.llama_sampler_init_top_p(s.top_p, 0)),
            self._owned(llama.llama_sampler_init_min_p(s.min_p, 0)),
        ]
        self._xtc = self._owned(llama.llama_sampler_init_xtc(1.0, s.xtc_threshold, 0, 0))
        temperature = s.temperature if s.temperature >= GREEDY_BELOW else 0.0
        self._heat = self._owned(llama.llama_sampler_init_temp_ext(temperature, s.dynatemp_range, s.dynatemp_exponent))

    def distribution(self, logits: Floats, position: int) -> tuple[Ids, Weights]:
        s = self._sampling
        if not len(top := best(logits, 1)):
            return top, np.empty(0)
        if self.mu is not None:
            return self._mirostat(logits, self.mu) if s.temperature >= GREEDY_BELOW else (top, np.ones(1))
        allowed = (logits > -np.inf).nonzero()[0]
        candidates = np.zeros(len(allowed), CANDIDATE)
        candidates["id"], candidates["logit"] = allowed, logits[allowed]
        data = candidates.ctypes.data_as(llama.llama_token_data_p)
        array = llama.llama_token_data_array(data=data, size=len(candidates), selected=-1, sorted=False)
        xtc = [self._xtc] * (uniform(s.seed ^ XTC_STREAM, position) < s.xtc_probability)
        for sampler in (*filter(None, [self._dry]), *self._filters, *xtc, self._heat):
            llama.llama_sampler_apply(sampler, ctypes.byref(array))
        start = (ctypes.addressof(array.data.contents) - candidates.ctypes.data) // CANDIDATE.itemsize
        left = candidates[start : start + array.size]
        left = left[np.isfinite(left["logit"])]
        if not len(left):  # a penalty or a temperature so extreme that it overflowed
            return top, np.ones(1)
        scores = left["logit"].astype(np.float64)
        return left["id"].astype(np.intp), np.exp(scores - scores.max())

    def accept(self, token: int, probability: float) -> None:
        self._note(token)
        if self.mu is not None:
            self.mu -= self._sampling.mirostat_eta * (-math.log2(probability) - self._sampling.mirostat_tau)

    def _mirostat(self, logits: Floats, mu: float) -> tuple[Ids, Weights]:
        """The engine's keeps `mu` to itself, so it could not be carried to another worker."""
        scores = (logits - logits.max()).astype(np.float64) / self._sampling.temperature
        if self._sampling.mirostat == 2:
            surprises = np.log2(np.exp(scores).sum()) - scores / math.log(2)
            ids = (surprises <= max(mu, surprises.min())).nonzero()[0]
        else:
            ids = best(logits, _zipf_count(scores[best(logits, MIROSTAT_ESTIMATES_FROM)], mu, len(logits)))
        return ids, np.exp(scores[ids])

    def _note(self, token: int) -> None:
        if self._dry and token >= 0:  # a picture's ids are negative
            llama.llama_sampler_accept(self._dry, token)

    def _owned(self, sampler: Any) -> Any:
        weakref.finalize(self, llama.llama_sampler_free, sampler)
        return sampler


def _zipf_count(scores: Weights, mu: float, vocabulary: int) -> int:
    """How many tokens give the wanted surprise, if their odds fall as the first ones' do."""
    steps = np.log(np.arange(2, len(scores) + 1) / np.arange(1, len(scores)))
    with np.errstate(all="ignore"):
        slope = (steps @ -np.diff(scores)) / (steps @ steps)
        count = ((slope - 1) * np.exp2(mu) / (1 - float(vocabulary) ** (1 - slope))) ** (1 / slope)
    return int(np.clip(np.nan_to_num(count, nan=1), 1, vocabulary))
