"""Rank documents by how well they answer a query."""

import re
import struct
from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from fitserve.api import limits
from fitserve.api.endpoint import model_route
from fitserve.api.errors import ApiError
from fitserve.api.exchange import Exchange
from fitserve.api.infill import joined
from fitserve.api.wire.common import ModelRequest
from fitserve.api.wire.embeddings import EmbeddingUsage
from fitserve.api.wire.unsupported import RERANKING
from fitserve.protocol.tokens import Prompt, Text
from fitserve.supervisor.interface import Model

PLACEHOLDER = re.compile(r"(\{query\}|\{document\})")
OTHER_PATHS = ("/rerank", "/reranking", "/v1/reranking")


class Document(Struct, forbid_unknown_fields=True):
    text: str


Documents = Annotated[list[str | Document], Meta(min_length=1, max_length=limits.EMBEDDING_INPUTS)]


class RerankRequest(ModelRequest, kw_only=True):
    query: str | Document
    documents: Documents | None = None
    texts: Annotated[Documents, Meta(description="In place of documents, for TEI's bare list of scores.")] | None = None
    top_n: Annotated[int, Meta(ge=1)] | None = None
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
async def rerank(request: RerankRequest, exchange: Exchange) -> Ranking | list[Score]:
    """Score each document for a query, with a reranking model. The best comes first."""
    if (request.documents is None) == (request.texts is None):
        raise ApiError("Give exactly one of `documents` and `texts`.", param="documents")
    texts = list(map(_text, request.documents or request.texts or ()))
    async with exchange.lease(request.model, "rerank") as model:
        if not model.info.reranks:
            raise ApiError(f"{model.id} cannot rerank. Serve a reranking model.", param="model")
        prompts = [await _pair(exchange, model, _text(request.query), text) for text in texts]
        scores = [struct.unpack("<f", each)[0] for each in await model.embed(prompts)]
        tokens = exchange.prompt_tokens = sum(len(prompt.ids) for prompt in prompts)
        exchange.service.metrics.traffic.of(model.id).prompt_tokens.inc(tokens)
        order = sorted(range(len(texts)), key=lambda index: -scores[index])[: request.top_n]
        if request.texts:
            return [Score(index, scores[index], texts[index] if request.return_text else UNSET) for index in order]
        ranks = [Rank(i, scores[i], Document(texts[i]) if request.return_documents else UNSET) for i in order]
        return Ranking(model.id, ranks, EmbeddingUsage(tokens, tokens))


def _text(given: str | Document) -> str:
    return given if isinstance(given, str) else given.text


async def _pair(exchange: Exchange, model: Model, query: str, document: str) -> Prompt:
    if template := model.info.rerank_template:
        theirs = {"{query}": query, "{document}": document}
        parts = [Text(theirs.get(each, each), trusted=each not in theirs) for each in PLACEHOLDER.split(template)]
        ids = (await model.tokenize(parts, add_special=False)).ids
    else:
        before, between, after = model.info.pair_tokens
        ids = (await joined(exchange, model, [*before, query, *between, document, *after], trusted=False)).ids
    exchange.allowance.take(ids.itemsize * len(ids))
    return Prompt(ids)
