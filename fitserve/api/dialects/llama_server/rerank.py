"""/v1/rerank, which ranks documents by how well they answer a query."""

import re
import struct
from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from fitserve.api import limits
from fitserve.api.dialects.openai.embeddings import EmbeddingUsage, embed
from fitserve.api.dialects.unsupported import RERANKING
from fitserve.api.errors import ApiError
from fitserve.api.http.request import RequestContext, model_route
from fitserve.api.params import ModelRequest
from fitserve.api.prompts import join_pieces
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
async def rerank(body: RerankRequest, ctx: RequestContext) -> Ranking | list[Score]:
    """Score each document for a query, with a reranking model. The best comes first."""
    if (body.documents is None) == (body.texts is None):
        raise ApiError("Give exactly one of `documents` and `texts`.", param="documents")
    texts = [_text_of(document) for document in body.documents or body.texts or ()]
    async with ctx.lease(body.model, "rerank") as model:
        if not model.info.reranks:
            raise ApiError(f"{model.id} cannot rerank. Serve a reranking model.", param="model")
        prompts = [await _pair_prompt(ctx, model, _text_of(body.query), text) for text in texts]
        outputs, usage = await embed(ctx, model, prompts)

    scores = [struct.unpack("<f", output)[0] for output in outputs]
    best = sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n]
    if body.texts:
        return [Score(index, scores[index], texts[index] if body.return_text else UNSET) for index in best]
    ranks = [Rank(index, scores[index], Document(texts[index]) if body.return_documents else UNSET) for index in best]
    return Ranking(ctx.model_id, ranks, usage)


def _text_of(document: str | Document) -> str:
    return document if isinstance(document, str) else document.text


async def _pair_prompt(ctx: RequestContext, model: Model, query: str, document: str) -> Prompt:
    """The query and one document, in the model's template or else between its special tokens."""
    if template := model.info.rerank_template:
        client_texts = {"{query}": query, "{document}": document}
        parts = [
            Text(client_texts[part], trusted=False) if part in client_texts else Text(part, trusted=True)
            for part in PLACEHOLDER.split(template)
        ]
        prompt = await model.tokenize(parts, add_special=False)
    else:
        before, between, after = model.info.pair_tokens
        prompt = await join_pieces(ctx, model, [*before, query, *between, document, *after], trusted=False)
    ctx.memory.reserve(prompt.ids.itemsize * len(prompt.ids))
    return Prompt(prompt.ids)
