"""/embedding, which gives vectors in llama-server's own format."""

from typing import Annotated

from msgspec import Meta, Struct

from fitserve.api.dialects.openai.embeddings import Dimensions
from fitserve.api.dialects.unsupported import EMBEDDINGS
from fitserve.api.embedding import TruncationParams, embed
from fitserve.api.errors import ApiError
from fitserve.api.http.request import RequestContext, model_route
from fitserve.api.prompts import RawInputs


class NativeEmbeddingRequest(TruncationParams, kw_only=True):
    content: RawInputs | None = None
    input: RawInputs | None = None
    dimensions: Dimensions = None


class NativeEmbedding(Struct):
    index: int
    embedding: Annotated[list[tuple[float, ...]], Meta(description="One vector, of unit length.")]


@model_route("/embedding", NativeEmbeddingRequest, list[NativeEmbedding], unsupported=EMBEDDINGS)
async def create_native_embeddings(body: NativeEmbeddingRequest, ctx: RequestContext) -> list[NativeEmbedding]:
    """Turn each input into a vector, as llama-server does. Token ids are taken as the model's own."""
    param, given = ("content", body.content) if body.input is None else ("input", body.input)
    if given is None:
        raise ApiError("Give the text to embed as `content` or `input`.", param="content")
    vectors = await embed(
        ctx, body.model, given, param, truncation=body.truncation, dimensions=body.dimensions, own_token_ids=True
    )
    return [NativeEmbedding(index, [vector]) for index, vector in enumerate(vectors)]
