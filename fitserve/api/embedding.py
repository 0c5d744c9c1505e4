"""The one path of every route that embeds or reranks: tokenize the inputs, cut them if asked, and compute."""

import math
import re
import struct
from array import array
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from fitserve.api import limits
from fitserve.api.errors import ApiError
from fitserve.api.http.request import RequestContext
from fitserve.api.params import ModelRequest
from fitserve.api.prompts import RawInput, RawInputs, split_inputs, tokenize_input
from fitserve.protocol.errors import BadInputError, ContextExceededError
from fitserve.protocol.tokens import Prompt, Text, TokenIds
from fitserve.supervisor.interface import Model

# The memory that one number of a vector takes in the front, until it is sent.
BYTES_AS_FLOAT = 44
BYTES_AS_BASE64 = 10

CHARACTERS_PER_TOKEN = 8  # a first guess at how much of a text that will be cut is worth tokenizing
SPARE_TOKENS = 128  # a text that ends in the middle of a word has other tokens there


class Truncation(Struct, frozen=True):
    """How long inputs are cut. The tokens that the model wants around a text always stay."""

    most_tokens: int | None = None  # None is as many as the model takes
    keeps_end: bool = False


class TruncationParams(ModelRequest, kw_only=True):
    """The fields by which vLLM's and TEI's clients ask for long inputs to be cut."""

    truncate: Annotated[bool | None, Meta(description="Cut an input that the model cannot take whole.")] = None
    truncate_prompt_tokens: (
        Annotated[int, Meta(ge=-1, description="Cut each input to so many tokens. -1 is as `truncate`.")] | None
    ) = None
    truncation_side: Annotated[
        Literal["right", "left"] | None, Meta(description="`right`, the default, keeps the start.")
    ] = None
    truncation_direction: Annotated[
        Literal["right", "left", "Right", "Left"] | None, Meta(description="Another name for truncation_side.")
    ] = None

    @property
    def truncation(self) -> Truncation | None:
        if not self.truncate and self.truncate_prompt_tokens is None:
            return None
        most_tokens = None if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens
        side = self.truncation_side or self.truncation_direction or "right"
        return Truncation(most_tokens, keeps_end=side.lower() == "left")


class Input(Struct, frozen=True):
    """A text's tokens, between those that no cut may take."""

    name: str  # as a refusal calls it
    ids: TokenIds
    before: int
    after: int
    was_cut: bool = False

    def cut(self, most_tokens: int, *, keeps_end: bool) -> "Input":
        if len(self.ids) <= most_tokens:
            return self
        room = most_tokens - self.before - self.after
        if room < 1:
            raise ApiError(
                f"Nothing of `{self.name}` would be left in {most_tokens:,} tokens, since the model's special tokens "
                f"and any query take {self.before + self.after:,}. Allow more tokens, or shorten the query."
            )
        end = len(self.ids) - self.after
        text = self.ids[self.before : end]
        kept = text[-room:] if keeps_end else text[:room]
        return replace(self, ids=self.ids[: self.before] + kept + self.ids[end:], was_cut=True)


# Embedding


async def embed(
    ctx: RequestContext,
    model_name: str | None,
    given: RawInputs,
    param: str,
    *,
    truncation: Truncation | None = None,
    dimensions: int | None = None,
    as_base64: bool = False,
    own_token_ids: bool = False,
) -> list[Any]:
    """Compute each input's vector of unit length, ready for JSON. `ctx.prompt_tokens` then has their length."""
    raws = split_inputs(given, param)
    if len(raws) > limits.EMBEDDING_INPUTS:
        raise ApiError(f"`{param}` has over {limits.EMBEDDING_INPUTS} entries. Split the request.", param=param)
    is_alone = raws[0] is given
    named = {param if is_alone else f"{param}[{index}]": raw for index, raw in enumerate(raws)}
    for name, raw in named.items():
        if not raw:
            raise ApiError(f"`{name}` is empty. Leave it out.", param=param)

    async with ctx.lease(model_name, "embedding") as model:
        _check_model(model, dimensions)
        ctx.memory.reserve(len(raws) * model.info.embedding_size * (BYTES_AS_BASE64 if as_base64 else BYTES_AS_FLOAT))
        inputs = []
        for name, raw in named.items():
            with _naming(name, param):
                inputs.append(await _input_to_embed(ctx, model, name, raw, param, truncation, own_token_ids))
        vectors, _ = await _compute(ctx, model, inputs, param, truncation)
        return await ctx.compute(lambda: [_encoded(vector, dimensions, as_base64) for vector in vectors], large=True)


def _check_model(model: Model, dimensions: int | None) -> None:
    if model.info.reranks:
        raise ApiError(f"{model.id} reranks and makes no embeddings. Use /v1/rerank.", param="model")
    if not model.info.shape.embedding:
        raise ApiError(f"{model.id} writes text and makes no embeddings. Serve an embedding model.", param="model")
    size = model.info.embedding_size
    if dimensions is not None and not 1 <= dimensions <= size:
        message = f"{model.id} makes vectors of {size} dimensions. Give `dimensions` from 1 to {size}, or leave it out."
        raise ApiError(message, code="unsupported_parameter", param="dimensions")


async def _input_to_embed(
    ctx: RequestContext,
    model: Model,
    name: str,
    raw: RawInput,
    param: str,
    truncation: Truncation | None,
    own_token_ids: bool,
) -> Input:
    before, after = model.info.special_ids or ([], [])
    if isinstance(raw, str):

        async def tokenize(text: str, most_tokens: int | None) -> Input:
            prompt = await model.tokenize([Text(text, trusted=False)], add_special=True, most_tokens=most_tokens)
            return Input(name, prompt.ids, len(before), len(after))

        return await _tokenize_what_stays(ctx, model, raw, tokenize, truncation)

    starts_rightly = raw[: len(before)] == before
    ends_rightly = raw[len(raw) - len(after) :] == after
    is_enclosed = before and after and starts_rightly and ends_rightly
    # Another tokenizer's ids would give a wrong vector and no error. A model without one takes only ids.
    if not (is_enclosed or own_token_ids or model.info.special_ids is None):
        message = (
            f"`{name}` has token ids that are not between {model.id}'s special tokens, so they may be another "
            "tokenizer's. Send text: for LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False. "
            "If they are the model's own, send `own_token_ids`: true."
        )
        raise ApiError(message, code="foreign_token_ids", param=param)
    prompt = await tokenize_input(ctx, model, raw, name, trusted=False)
    return Input(name, prompt.ids, len(before) if starts_rightly else 0, len(after) if ends_rightly else 0)


def _encoded(vector: bytes, dimensions: int | None, as_base64: bool) -> bytes | msgspec.Raw:
    """Encode a vector at once, since JSON takes less memory than Python's floats."""
    size = len(vector) // 4
    if dimensions and dimensions < size:
        size = dimensions
        first = struct.unpack_from(f"<{size}f", vector)
        length = math.hypot(*first) or 1
        vector = struct.pack(f"<{size}f", *(number / length for number in first))
    if as_base64:
        return vector
    return msgspec.Raw(msgspec.json.encode(struct.unpack(f"<{size}f", vector)))


# Reranking


async def score(
    ctx: RequestContext,
    model: Model,
    query: str,
    documents: Sequence[str],
    param: str,
    *,
    truncation: Truncation | None = None,
    tokens_per_document: int | None = None,
) -> tuple[list[float], list[Input]]:
    """Compute the model's own score of each document, and return the inputs as it got them. A query is never cut."""
    if not model.info.reranks:
        raise ApiError(f"{model.id} cannot rerank. Serve a reranking model.", param="model")
    with _naming("query", "query"):
        before, after, tokenize_pair = await _pair_layout(model, query)
    if tokens_per_document:
        asked = truncation or Truncation()
        most_tokens = before + tokens_per_document + after
        truncation = replace(asked, most_tokens=min(most_tokens, asked.most_tokens or most_tokens))

    async def tokenize(name: str, document: str, most_tokens: int | None) -> Input:
        return Input(name, await tokenize_pair(document, most_tokens), before, after)

    inputs = []
    for index, document in enumerate(documents):
        name = f"{param}[{index}]"
        with _naming(name, param):
            inputs.append(await _tokenize_what_stays(ctx, model, document, partial(tokenize, name), truncation))
    outputs, inputs = await _compute(ctx, model, inputs, param, truncation)
    return [struct.unpack("<f", output)[0] for output in outputs], inputs


async def _pair_layout(model: Model, query: str) -> tuple[int, int, Callable[[str, int | None], Awaitable[TokenIds]]]:
    """How many tokens come before and after a document, and a function that tokenizes one in its place.

    The query and the document go into the model's template, or else between its special tokens.
    """

    async def tokenize(parts: Sequence[Text], most_tokens: int | None = None) -> TokenIds:
        return (await model.tokenize(parts, add_special=False, most_tokens=most_tokens)).ids

    if template := model.info.rerank_template:
        start, _, end = template.partition("{document}")
        head, tail = _with_query(start, query), _with_query(end, query)

        async def in_template(document: str, most_tokens: int | None) -> TokenIds:
            return await tokenize([*head, Text(document, trusted=False), *tail], most_tokens)

        return len(await tokenize(head)), len(await tokenize(tail)), in_template

    before, between, after = (array("i", ids) for ids in model.info.pair_tokens)
    before += await tokenize([Text(query, trusted=False)]) + between

    async def between_special_tokens(document: str, most_tokens: int | None) -> TokenIds:
        return before + await tokenize([Text(document, trusted=False)], most_tokens) + after

    return len(before), len(after), between_special_tokens


def _with_query(template: str, query: str) -> list[Text]:
    parts = re.split(r"(\{query\})", template)
    return [Text(query, trusted=False) if part == "{query}" else Text(part, trusted=True) for part in parts]


# Both


async def _tokenize_what_stays(
    ctx: RequestContext,
    model: Model,
    text: str,
    tokenize: Callable[[str, int | None], Awaitable[Input]],
    truncation: Truncation | None,
) -> Input:
    """Tokenize a text. Of one that will be cut, little more is read than stays, so that any length is taken."""
    if truncation:
        most_tokens = _most_tokens(model, truncation)
        wanted = most_tokens + SPARE_TOKENS
        size = wanted * CHARACTERS_PER_TOKEN
        while True:
            found = await tokenize(text[-size:] if truncation.keeps_end else text[:size], limits.TOKENIZED)
            if size >= len(text) or len(found.ids) >= wanted:
                break
            size *= 2
        found = found.cut(most_tokens, keeps_end=truncation.keeps_end)
    else:
        found = await tokenize(text, None)
    ctx.memory.reserve(found.ids.itemsize * len(found.ids))
    return found


def _most_tokens(model: Model, truncation: Truncation) -> int:
    """The length that the model is asked for. A refit may reach it."""
    longest = max(model.context, model.info.shape.trained_context)
    return longest if truncation.most_tokens is None else min(longest, truncation.most_tokens)


async def _compute(
    ctx: RequestContext, model: Model, inputs: list[Input], param: str, truncation: Truncation | None
) -> tuple[list[bytes], list[Input]]:
    """Run the model, and count the tokens. Inputs are cut to the context only once it has failed to grow."""
    most_tokens = _most_tokens(model, truncation) if truncation else 0
    while True:
        if truncation:
            inputs = [one.cut(most_tokens, keeps_end=truncation.keeps_end) for one in inputs]
        try:
            outputs = await model.embed([Prompt(one.ids) for one in inputs])
            break
        except ContextExceededError as error:
            if not truncation:
                first, *others = (one for one in inputs if len(one.ids) > error.context)
                raise _too_long(error, f"`{first.name}` has {len(first.ids)}", param, len(others)) from error
            most_tokens = error.context

    ctx.prompt_tokens = sum(len(one.ids) for one in inputs)
    ctx.server.metrics.requests.tokens_of(model.id, ctx.key_name).prompt.inc(ctx.prompt_tokens)
    return outputs, inputs


@contextmanager
def _naming(name: str, param: str) -> Iterator[None]:
    """Have a refusal of the tokenizer say which input it is about."""
    try:
        yield
    except ContextExceededError as error:
        raise _too_long(error, f"`{name}` has at least {error.tokens}", param) from error
    except BadInputError as error:
        raise ApiError(f"Invalid `{name}`: {error}", param=param) from error


def _too_long(error: ContextExceededError, input_has: str, param: str, others: int = 0) -> ApiError:
    more = f" Later inputs that are too long: {others}." if others else ""
    advice = "Shorten it." if param == "query" else 'Shorten it, or send "truncate": true.'
    limit = f"This model's maximum context length is {error.context} tokens"
    message = f"{limit}, but {input_has} tokens.{more}{error.why_short} {advice}"
    return ApiError(message, code="context_length_exceeded", param=param)
