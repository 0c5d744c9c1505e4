"""From a request's fields to the engine's sampling settings."""

import secrets
from typing import Any

from fitserve.api.errors import ApiError
from fitserve.api.inputs import check_token_ids
from fitserve.api.wire.common import GenerationRequest
from fitserve.messages import ModelInfo
from fitserve.request_parts import Sampling

RANDOM_SEED = -1  # as in llama-server
TUNABLE = {
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "min_p": float,
    "repeat_penalty": float,
    "repeat_last_n": int,
    "presence_penalty": float,
    "frequency_penalty": float,
}


def sampling_for(request: GenerationRequest, info: ModelInfo, logprobs: int | None, grammar: str | None) -> Sampling:
    """Each value is the request's, or else the model's, or else the default."""
    values: dict[str, Any] = {
        name: kind(info.sampling[name]) for name, kind in TUNABLE.items() if name in info.sampling
    }
    if request.repetition_penalty is not None:
        values["repeat_penalty"] = request.repetition_penalty
    values |= {name: value for name in TUNABLE if (value := getattr(request, name)) is not None}
    if request.ignore_eos and grammar:
        message = "`ignore_eos` cannot go with a schema or a forced tool call, which must end. Leave it out."
        raise ApiError(message, param="ignore_eos")
    check_token_ids(request.logit_bias or (), info, "logit_bias")
    return Sampling(
        seed=secrets.randbits(63) if request.seed is None or request.seed == RANDOM_SEED else request.seed,
        logit_bias=request.logit_bias or {},
        ignore_eos=bool(request.ignore_eos),
        logprobs=logprobs,
        grammar=grammar,
        **values,
    )


def token_limit(count: int | None, param: str) -> int | None:
    if count == 0:
        raise ApiError(f"`{param}` must be at least 1, or -1 for as many as the context holds.", param=param)
    return None if count == -1 else count
