"""The engine's own samplers, for those that few requests ask for: DRY, top-n-sigma, typical, XTC, dynamic temperature.

They only filter the candidates. The draw stays ours, since a replay must make the same one.
"""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitserve.engine.binding.context import Floats
from fitserve.engine.binding.library import llama
from fitserve.protocol.sampling import Sampling

CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])  # a `llama_token_data`


class EngineSamplers:
    """One answer's chain, in llama-server's order. `longest` is the most tokens that its history can come to."""

    def __init__(
        self, sampling: Sampling, temperature: float, vocabulary: int, history: Sequence[int], longest: int
    ) -> None:
        self._dry = None
        if sampling.dry_multiplier and sampling.dry_penalty_last_n and not sampling.mirostat:
            window = longest if sampling.dry_penalty_last_n < 0 else min(longest, sampling.dry_penalty_last_n)
            self._dry = self._own(_dry_sampler(sampling, vocabulary, window))
            for token in history[-window:]:
                self.accept(token)
        self._filters = [
            self._own(llama.llama_sampler_init_top_n_sigma(sampling.top_n_sigma)),
            self._own(llama.llama_sampler_init_top_k(sampling.top_k)),
            self._own(llama.llama_sampler_init_typical(sampling.typical_p, 0)),
            self._own(llama.llama_sampler_init_top_p(sampling.top_p, 0)),
            self._own(llama.llama_sampler_init_min_p(sampling.min_p, 0)),
        ]
        self._xtc = self._own(llama.llama_sampler_init_xtc(1.0, sampling.xtc_threshold, 0, 0))
        self._temperature = self._own(
            llama.llama_sampler_init_temp_ext(temperature, sampling.dynatemp_range, sampling.dynatemp_exponent)
        )

    def apply(self, logits: Floats, *, with_xtc: bool) -> tuple[NDArray[np.int32], Floats]:
        """The ids that the chain leaves, and their logits at the temperature."""
        allowed = np.flatnonzero(logits > -np.inf)
        candidates = np.zeros(len(allowed), CANDIDATE)
        candidates["id"] = allowed
        candidates["logit"] = logits[allowed]
        data = candidates.ctypes.data_as(llama.llama_token_data_p)
        array = llama.llama_token_data_array(data=data, size=len(candidates), selected=-1, sorted=False)

        for sampler in (self._dry, *self._filters, self._xtc if with_xtc else None, self._temperature):
            if sampler:
                llama.llama_sampler_apply(sampler, ctypes.byref(array))

        # XTC drops the best candidates by moving the array's start.
        start = (ctypes.addressof(array.data.contents) - candidates.ctypes.data) // CANDIDATE.itemsize
        left = candidates[start : start + array.size]
        left = left[np.isfinite(left["logit"])]
        return left["id"], left["logit"]

    def accept(self, token: int) -> None:
        if self._dry and token >= 0:  # a picture's ids are negative
            llama.llama_sampler_accept(self._dry, token)

    def _own(self, sampler: Any) -> Any:
        weakref.finalize(self, llama.llama_sampler_free, sampler)
        return sampler


def _dry_sampler(sampling: Sampling, vocabulary: int, window: int) -> Any:
    texts = [text.encode() for text in sampling.dry_sequence_breakers]
    breakers = (ctypes.c_char_p * len(texts))(*texts)
    return llama.llama_sampler_init_dry(
        vocabulary,
        sampling.dry_multiplier,
        sampling.dry_base,
        sampling.dry_allowed_length,
        window,
        breakers,
        len(texts),
    )
