"""/v1/embeddings."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from fitserve.api.dialects.unsupported import EMBEDDINGS
from fitserve.api.embedding import TruncationParams, embed
from fitserve.api.http.request import RequestContext, model_route
from fitserve.api.prompts import RawInputs

Dimensions = Annotated[int | None, Meta(description="Keep only the first so many numbers, scaled to unit length.")]


class EmbeddingRequest(TruncationParams, kw_only=True):
    input: RawInputs
    encoding_format: Literal["float", "base64"] | None = None
    own_token_ids: Annotated[bool | None, Meta(description="Take ids as the model's own, unchecked.")] = None
    dimensions: Dimensions = None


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
    vectors = await embed(
        ctx,
        body.model,
        body.input,
        "input",
        truncation=body.truncation,
        dimensions=body.dimensions,
        as_base64=body.encoding_format == "base64",
        own_token_ids=bool(body.own_token_ids),
    )
    data = [Embedding(index, vector) for index, vector in enumerate(vectors)]
    return EmbeddingList(ctx.model_id, data, EmbeddingUsage(ctx.prompt_tokens, ctx.prompt_tokens))
