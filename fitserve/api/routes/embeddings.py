"""Embeddings."""

import struct
from typing import Any

import msgspec

from fitserve.api import limits
from fitserve.api.endpoint import model_route
from fitserve.api.errors import ApiError
from fitserve.api.exchange import Exchange
from fitserve.api.inputs import Input, split_inputs, to_prompt
from fitserve.api.wire import unsupported
from fitserve.api.wire.embeddings import Embedding, EmbeddingList, EmbeddingRequest, EmbeddingUsage
from fitserve.supervisor.interface import Model

BYTES_PER_NUMBER = {False: 10, True: 44}  # in the front, until it is sent in base64 or as a float


@model_route(
    "/v1/embeddings", EmbeddingRequest, EmbeddingList, unsupported=unsupported.EMBEDDINGS, also=["/embeddings"]
)
async def create_embeddings(request: EmbeddingRequest, exchange: Exchange) -> EmbeddingList:
    """Turn each input into a vector, with an embedding model."""
    inputs = split_inputs(request.input, "input")
    if len(inputs) > limits.EMBEDDING_INPUTS:
        raise ApiError(f"`input` has over {limits.EMBEDDING_INPUTS} entries. Split the request.", param="input")
    if not all(inputs):
        raise ApiError("An `input` is empty. Leave it out.", param="input")
    async with exchange.lease(request.model, "embedding") as model:
        _check_model(model, request.dimensions)
        if not request.own_token_ids:
            _check_ids(inputs, model)
        as_floats = request.encoding_format != "base64"
        exchange.allowance.take(len(inputs) * model.info.embedding_size * BYTES_PER_NUMBER[as_floats])
        prompts = [await to_prompt(exchange, model, given, "input", trusted=False) for given in inputs]
        vectors = await model.embed(prompts)
        tokens = exchange.prompt_tokens = sum(len(prompt.ids) for prompt in prompts)
        exchange.service.metrics.traffic.of(model.id).prompt_tokens.inc(tokens)
        encoded = await exchange.compute(lambda: _as_floats(vectors), large=True) if as_floats else vectors
        data = [Embedding(index, encoded[index]) for index in range(len(encoded))]
        return EmbeddingList(model.id, data, EmbeddingUsage(tokens, tokens))


def _check_ids(inputs: list[Input], model: Model) -> None:
    """Another vocabulary's ids would give a wrong vector, and no error."""
    if model.info.special_ids is None:  # it has no tokenizer, so ids are all that it takes
        return
    before, after = model.info.special_ids
    for ids in (given for given in inputs if isinstance(given, list)):
        if not (before and after and ids[: len(before)] == before and ids[-len(after) :] == after):
            message = (
                f"`input` has token ids that are not between {model.id}'s special tokens, so they may be another "
                "tokenizer's. Send text: for LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False. "
                "If they are the model's own, send `own_token_ids`: true."
            )
            raise ApiError(message, code="foreign_token_ids", param="input")


def _check_model(model: Model, dimensions: int | None) -> None:
    if model.info.reranks:
        raise ApiError(f"{model.id} reranks and makes no embeddings. Use /v1/rerank.", param="model")
    if not model.info.shape.embedding:
        raise ApiError(f"{model.id} writes text and makes no embeddings. Serve an embedding model.", param="model")
    if dimensions not in (None, size := model.info.embedding_size):
        message = f"{model.id} makes vectors of {size} dimensions. Leave out `dimensions`."
        raise ApiError(message, code="unsupported_parameter", param="dimensions")


def _as_floats(vectors: list[bytes]) -> list[Any]:
    """As JSON already, which takes less memory than Python's floats."""
    return [msgspec.Raw(msgspec.json.encode(struct.unpack(f"<{len(vector) // 4}f", vector))) for vector in vectors]
