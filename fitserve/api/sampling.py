"""From a request's fields to the engine's sampling settings."""

import secrets
from typing import Any

from msgspec.structs import fields

from fitserve.api.errors import ApiError
from fitserve.api.inputs import check_token_ids
from fitserve.api.sampler_list import with_only
from fitserve.api.wire.common import GenerationRequest
from fitserve.protocol.messages import ModelInfo
from fitserve.protocol.sampling import Sampling

RANDOM_SEED = -1  # as in llama-server
# Every number of `Sampling` that a request can name.
TUNABLE = {
    field.name: field.type
    for field in fields(Sampling)
    if field.type in (int, float) and field.name in GenerationRequest.__struct_fields__ and field.name != "seed"
}


def sampling_for(
    request: GenerationRequest, info: ModelInfo, logprobs: int | None, grammar: str | None, bias: dict[int, float]
) -> Sampling:
    """Each value is the request's, or else the model's, or else the default."""
    values: dict[str, Any] = {
        name: kind(info.sampling[name]) for name, kind in TUNABLE.items() if name in info.sampling
    }
    if request.dry_sequence_breakers is not None:
        values["dry_sequence_breakers"] = tuple(filter(None, request.dry_sequence_breakers))
    if request.repetition_penalty is not None:
        values["repeat_penalty"] = request.repetition_penalty
    values |= {name: value for name in TUNABLE if (value := getattr(request, name)) is not None}
    if request.ignore_eos and grammar:
        message = "`ignore_eos` cannot go with a schema or a forced tool call, which must end. Leave it out."
        raise ApiError(message, param="ignore_eos")
    check_token_ids(bias, info, "logit_bias")
    seed = int(info.sampling.get("seed", RANDOM_SEED)) if request.seed is None else request.seed
    sampling = Sampling(
        seed=secrets.randbits(63) if seed == RANDOM_SEED else seed,
        logit_bias=bias,
        cache_prompt=request.cache_prompt is not False,
        cache_scope=request.cache_salt or "",  # `generate` adds the API key
        lora=_scales(request, info),
        ignore_eos=bool(request.ignore_eos),
        logprobs=logprobs,
        grammar=grammar,
        **values,
    )
    return with_only(sampling, request.samplers) if request.samplers else sampling


def reasoning_limit(request: GenerationRequest, info: ModelInfo) -> int | None:
    """The request's, or else the configured one."""
    configured = info.sampling.get("reasoning_budget")
    return int(configured) if request.budget is None and configured is not None else request.budget


def token_limit(count: int | None, param: str) -> int | None:
    if count == 0:
        raise ApiError(f"`{param}` must be at least 1, or -1 for as many as the context holds.", param=param)
    return None if count == -1 else count


def answer_limit(count: int | None, param: str, info: ModelInfo) -> int | None:
    """The request's, or else the configured one."""
    configured = int(info.sampling.get("max_tokens", 0)) or None
    return token_limit(count, param) or configured


def _scales(request: GenerationRequest, info: ModelInfo) -> tuple[float, ...] | None:
    if request.lora is None:
        return None
    named = {each.id: each.scale for each in request.lora}
    if max(named, default=-1) >= len(info.adapters):
        message = f"`lora` names the adapter {max(named)}, but the model has {len(info.adapters)}. See /lora-adapters."
        raise ApiError(message, param="lora")
    scales = tuple(named.get(index, 0.0) for index in range(len(info.adapters)))
    return None if scales == tuple(each.scale for each in info.adapters) else scales
