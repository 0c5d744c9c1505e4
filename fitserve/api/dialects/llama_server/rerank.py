"""/v1/rerank, which ranks documents by how well they answer a query."""

from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from fitserve.api import limits
from fitserve.api.dialects.openai.embeddings import EmbeddingUsage
from fitserve.api.dialects.unsupported import RERANKING
from fitserve.api.embedding import TruncationParams, score
from fitserve.api.errors import ApiError
from fitserve.api.http.request import RequestContext, model_route

OTHER_PATHS = ("/rerank", "/reranking", "/v1/reranking")


class Document(Struct, forbid_unknown_fields=True):
    text: str


Documents = Annotated[list[str | Document], Meta(min_length=1, max_length=limits.EMBEDDING_INPUTS)]


class RerankRequest(TruncationParams, kw_only=True):
    query: str | Document
    documents: Documents | None = None
    texts: Annotated[Documents, Meta(description="In place of documents, for TEI's bare list of scores.")] | None = None
    top_n: Annotated[int, Meta(ge=1)] | None = None
    max_tokens_per_doc: Annotated[int, Meta(ge=0, description="Cut each document to so many tokens.")] | None = None
    return_documents: bool | None = None
    return_text: bool | None = None


class Rank(Struct):
    index: int
    relevance_score: float
    document: Document | UnsetType = UNSET


class Score(Struct):
    index: int
    score: float
    text: str | UnsetType = UNSET


class Ranking(Struct, tag_field="object", tag="list"):
    model: str
    results: list[Rank]
    usage: EmbeddingUsage


@model_route("/v1/rerank", RerankRequest, Ranking, unsupported=RERANKING, also=OTHER_PATHS)
async def rerank(body: RerankRequest, ctx: RequestContext) -> Ranking | list[Score]:
    """Score each document for a query, with a reranking model. The best comes first."""
    if (body.documents is None) == (body.texts is None):
        raise ApiError("Give exactly one of `documents` and `texts`.", param="documents")
    texts = [_text_of(document) for document in body.documents or body.texts or ()]
    async with ctx.lease(body.model, "rerank") as model:
        scores, _ = await score(
            ctx,
            model,
            _text_of(body.query),
            texts,
            "texts" if body.texts else "documents",
            truncation=body.truncation,
            tokens_per_document=body.max_tokens_per_doc,
        )

    best = sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n]
    if body.texts:
        return [Score(index, scores[index], texts[index] if body.return_text else UNSET) for index in best]
    ranks = [Rank(index, scores[index], Document(texts[index]) if body.return_documents else UNSET) for index in best]
    return Ranking(ctx.model_id, ranks, EmbeddingUsage(ctx.prompt_tokens, ctx.prompt_tokens))


def _text_of(document: str | Document) -> str:
    return document if isinstance(document, str) else document.text
