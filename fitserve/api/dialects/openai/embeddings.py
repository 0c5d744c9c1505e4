"""/v1/embeddings."""

import struct
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from fitserve.api import limits
from fitserve.api.dialects.unsupported import EMBEDDINGS
from fitserve.api.errors import ApiError
from fitserve.api.http.request import RequestContext, model_route
from fitserve.api.params import ModelRequest
from fitserve.api.prompts import RawInput, RawInputs, split_inputs, tokenize_input
from fitserve.protocol.tokens import Prompt
from fitserve.supervisor.interface import Model

# The memory that one number of a vector takes in the front, until it is sent.
BYTES_AS_FLOAT = 44
BYTES_AS_BASE64 = 10


class EmbeddingRequest(ModelRequest, kw_only=True):
    input: RawInputs
    encoding_format: Literal["float", "base64"] | None = None
    own_token_ids: Annotated[bool | None, Meta(description="Take ids as the model's own, unchecked.")] = None
    dimensions: Annotated[int | None, Meta(description="Only the model's own size.")] = None


class Embedding(Struct, tag_field="object", tag="embedding"):
    index: int
    embedding: Annotated[tuple[float, ...] | bytes, Meta(description="Of unit length. Base64 is of float32s.")]


class EmbeddingUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(Struct, tag_field="object", tag="list"):
    model: str
    data: list[Embedding]
    usage: EmbeddingUsage


@model_route("/v1/embeddings", EmbeddingRequest, EmbeddingList, unsupported=EMBEDDINGS, also=["/embeddings"])
async def create_embeddings(body: EmbeddingRequest, ctx: RequestContext) -> EmbeddingList:
    """Turn each input into a vector, with an embedding model."""
    inputs = split_inputs(body.input, "input")
    if len(inputs) > limits.EMBEDDING_INPUTS:
        raise ApiError(f"`input` has over {limits.EMBEDDING_INPUTS} entries. Split the request.", param="input")
    if not all(inputs):
        raise ApiError("An `input` is empty. Leave it out.", param="input")
    as_floats = body.encoding_format != "base64"

    async with ctx.lease(body.model, "embedding") as model:
        _check_model(model, body.dimensions)
        if not body.own_token_ids:
            _check_own_token_ids(inputs, model)
        numbers = len(inputs) * model.info.embedding_size
        ctx.memory.reserve(numbers * (BYTES_AS_FLOAT if as_floats else BYTES_AS_BASE64))
        prompts = [await tokenize_input(ctx, model, raw, "input", trusted=False) for raw in inputs]
        vectors, usage = await embed(ctx, model, prompts)
        encoded = await ctx.compute(lambda: _as_json_floats(vectors), large=True) if as_floats else vectors
        return EmbeddingList(model.id, [Embedding(index, vector) for index, vector in enumerate(encoded)], usage)


async def embed(ctx: RequestContext, model: Model, prompts: Sequence[Prompt]) -> tuple[list[bytes], EmbeddingUsage]:
    """Compute the vectors, or a reranker's scores, and count the tokens."""
    vectors = await model.embed(prompts)
    tokens = sum(len(prompt.ids) for prompt in prompts)
    ctx.prompt_tokens = tokens
    ctx.server.metrics.requests.of(model.id).prompt_tokens.inc(tokens)
    return vectors, EmbeddingUsage(tokens, tokens)


def _check_model(model: Model, dimensions: int | None) -> None:
    if model.info.reranks:
        raise ApiError(f"{model.id} reranks and makes no embeddings. Use /v1/rerank.", param="model")
    if not model.info.shape.embedding:
        raise ApiError(f"{model.id} writes text and makes no embeddings. Serve an embedding model.", param="model")
    size = model.info.embedding_size
    if dimensions not in (None, size):
        message = f"{model.id} makes vectors of {size} dimensions. Leave out `dimensions`."
        raise ApiError(message, code="unsupported_parameter", param="dimensions")


def _check_own_token_ids(inputs: list[RawInput], model: Model) -> None:
    """Refuse ids that may be another tokenizer's, since they would give a wrong vector and no error."""
    if model.info.special_ids is None:  # it has no tokenizer, so ids are all that it takes
        return
    before, after = model.info.special_ids
    for ids in inputs:
        if isinstance(ids, str):
            continue
        is_enclosed = before and after and ids[: len(before)] == before and ids[-len(after) :] == after
        if not is_enclosed:
            message = (
                f"`input` has token ids that are not between {model.id}'s special tokens, so they may be another "
                "tokenizer's. Send text: for LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False. "
                "If they are the model's own, send `own_token_ids`: true."
            )
            raise ApiError(message, code="foreign_token_ids", param="input")


def _as_json_floats(vectors: list[bytes]) -> list[Any]:
    """Encode each vector at once, since JSON takes less memory than Python's floats."""
    return [msgspec.Raw(msgspec.json.encode(struct.unpack(f"<{len(vector) // 4}f", vector))) for vector in vectors]
