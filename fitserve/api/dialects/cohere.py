"""/v2/rerank, for Cohere's clients."""

import math
from typing import Annotated

from msgspec import Meta, Struct

from fitserve.api import limits
from fitserve.api.dialects.unsupported import RERANKING
from fitserve.api.embedding import TruncationParams, score
from fitserve.api.errors import ApiError
from fitserve.api.http.body import Unsupported
from fitserve.api.http.request import RequestContext, model_route

TOKENS_PER_DOCUMENT = 4096  # Cohere's default
GIVE_PROBABILITIES = ("qwen3", "qwen3vl")  # the engine ends these architectures in a softmax, and others in a logit
UNSUPPORTED = RERANKING | {"relevant_spans": Unsupported("Only whole documents are scored.", ({"mode": "disabled"},))}


class CohereRerankRequest(TruncationParams, kw_only=True):
    query: str
    documents: Annotated[list[str], Meta(min_length=1, max_length=limits.EMBEDDING_INPUTS)]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    max_tokens_per_doc: Annotated[int, Meta(ge=1, description="4,096 by default.")] | None = None


class Relevance(Struct):
    index: int
    relevance_score: Annotated[float, Meta(description="From 0 to 1.")]


class CohereMeta(Struct):
    api_version: dict[str, str]
    tokens: dict[str, int]
    warnings: Annotated[list[str], Meta(description="One for each document that was cut.")]


class CohereRanking(Struct):
    id: str
    results: list[Relevance]
    meta: CohereMeta


class CohereError(Struct):
    message: str

    @classmethod
    def of(cls, error: ApiError) -> "CohereError":
        return cls(str(error))


@model_route("/v2/rerank", CohereRerankRequest, CohereRanking, unsupported=UNSUPPORTED, error=CohereError)
async def rerank(body: CohereRerankRequest, ctx: RequestContext) -> CohereRanking:
    """Score each document from 0 to 1, as Cohere's API does. Long documents are cut."""
    async with ctx.lease(body.model, "rerank") as model:
        scores, inputs = await score(
            ctx,
            model,
            body.query,
            body.documents,
            "documents",
            truncation=body.truncation,
            tokens_per_document=body.max_tokens_per_doc or TOKENS_PER_DOCUMENT,
        )
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]
    if model.info.architecture not in GIVE_PROBABILITIES:
        scores = [(1 + math.tanh(logit / 2)) / 2 for logit in scores]  # the sigmoid, in a form that cannot overflow
    results = [Relevance(index, scores[index]) for index in best]
    cut = [one for one in inputs if one.was_cut]
    warnings = [f"{one.name} was cut to {len(one.ids) - one.before - one.after} tokens" for one in cut]
    return CohereRanking(ctx.id, results, CohereMeta({"version": "2"}, {"input_tokens": ctx.prompt_tokens}, warnings))
