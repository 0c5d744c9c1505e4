"""Embeddings."""

import asyncio
import struct

from fitserve.api import limits
from fitserve.api.endpoint import model_route
from fitserve.api.errors import ApiError
from fitserve.api.exchange import Exchange
from fitserve.api.inputs import split_inputs, to_prompt
from fitserve.api.wire import unsupported
from fitserve.api.wire.embeddings import Embedding, EmbeddingList, EmbeddingRequest, EmbeddingUsage
from fitserve.supervisor.serving import ServedModel


@model_route("/v1/embeddings", EmbeddingRequest, EmbeddingList, unsupported=unsupported.EMBEDDINGS)
async def create_embeddings(request: EmbeddingRequest, exchange: Exchange) -> EmbeddingList:
    """Turn each input into a vector, with an embedding model."""
    inputs = split_inputs(request.input, "input")
    if len(inputs) > limits.EMBEDDING_INPUTS:
        raise ApiError(f"`input` has over {limits.EMBEDDING_INPUTS} entries. Split the request.", param="input")
    if not all(inputs):
        raise ApiError("An `input` is empty. Leave it out.", param="input")
    async with exchange.lease(request.model) as model:
        _check_model(model, request.dimensions)
        prompts = [await to_prompt(model, given, "input", trusted=False) for given in inputs]
        vectors = await model.embed(prompts)
        tokens = exchange.prompt_tokens = sum(len(prompt.ids) for prompt in prompts)
        exchange.service.metrics.traffic.of(model.id).prompt_tokens.inc(tokens)
        encoded = vectors if request.encoding_format == "base64" else await asyncio.to_thread(_as_floats, vectors)
        data = [Embedding(index, encoded[index]) for index in range(len(encoded))]
        return EmbeddingList(model.id, data, EmbeddingUsage(tokens, tokens))


def _check_model(model: ServedModel, dimensions: int | None) -> None:
    if not model.info.shape.embedding:
        raise ApiError(f"{model.id} writes text and makes no embeddings. Serve an embedding model.", param="model")
    if dimensions not in (None, size := model.info.embedding_size):
        message = f"{model.id} makes vectors of {size} dimensions. Leave out `dimensions`."
        raise ApiError(message, code="unsupported_parameter", param="dimensions")


def _as_floats(vectors: list[bytes]) -> list[tuple[float, ...]]:
    return [struct.unpack(f"<{len(vector) // 4}f", vector) for vector in vectors]
