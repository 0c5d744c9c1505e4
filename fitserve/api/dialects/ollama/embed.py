"""/api/embed, and the older /api/embeddings."""

import time
from typing import Annotated, Any

from msgspec import Meta, Struct

from fitserve.api.dialects.ollama.keep_alive import load_or_unload, parse_keep_alive, wish_to_keep
from fitserve.api.dialects.ollama.wire import KeepAlive, ModelName, OllamaError, nanoseconds
from fitserve.api.embedding import Truncation, embed
from fitserve.api.http.request import RequestContext, model_route


class EmbedParams(Struct, kw_only=True):
    model: ModelName | None = None
    keep_alive: KeepAlive = None
    truncate: Annotated[bool | None, Meta(description="Cut an input that is too long. Unlike in Ollama, off.")] = None
    dimensions: Annotated[int | None, Meta(description="Keep only the first so many numbers.")] = None


class OllamaEmbedRequest(EmbedParams, kw_only=True):
    input: Annotated[str | list[str] | None, Meta(description="Without any, the model is only loaded.")] = None


class OllamaEmbeddingRequest(EmbedParams, kw_only=True):
    prompt: str | None = None


class OllamaEmbeddings(Struct):
    model: str
    embeddings: list[list[float]]
    total_duration: int
    prompt_eval_count: int


class OllamaEmbedding(Struct):
    embedding: list[float]


@model_route("/api/embed", OllamaEmbedRequest, OllamaEmbeddings, error=OllamaError)
async def ollama_embed(body: OllamaEmbedRequest, ctx: RequestContext) -> OllamaEmbeddings:
    """Turn each input into a vector, as Ollama does."""
    vectors = await _embed(ctx, body, body.input, "input")
    duration = nanoseconds(time.monotonic() - ctx.started)
    return OllamaEmbeddings(body.model or ctx.model_id, vectors, duration, ctx.prompt_tokens)


@model_route("/api/embeddings", OllamaEmbeddingRequest, OllamaEmbedding, error=OllamaError)
async def ollama_embeddings(body: OllamaEmbeddingRequest, ctx: RequestContext) -> OllamaEmbedding:
    """Turn one prompt into a vector of unit length."""
    vectors = await _embed(ctx, body, body.prompt, "prompt")
    return OllamaEmbedding(vectors[0] if vectors else [])


async def _embed(ctx: RequestContext, body: EmbedParams, texts: str | list[str] | None, param: str) -> list[Any]:
    keep_alive = parse_keep_alive(body.keep_alive)
    if not texts:
        await load_or_unload(ctx, body.model, keep_alive, "embedding")
        return []
    vectors = await embed(
        ctx,
        body.model,
        texts if isinstance(texts, str) else [*texts],
        param,
        truncation=Truncation() if body.truncate else None,
        dimensions=body.dimensions or None,
    )
    wish_to_keep(ctx, ctx.model_id, keep_alive)
    return vectors
