"""/tokenize, /detokenize and /apply-template. The fields are llama-server's, with vLLM's beside them."""

from typing import Annotated

from msgspec import Meta, Struct

from fitserve.api import limits
from fitserve.api.dialects.openai.chat import ChatMessage, ChatRequest, ChatTool, to_conversation
from fitserve.api.dialects.unsupported import CHANGES_THE_PROMPT
from fitserve.api.errors import ApiError
from fitserve.api.http.request import RequestContext, model_route
from fitserve.api.params import JsonObject, ModelRequest, TokenId, check_token_ids
from fitserve.api.prompts import check_conversation, text_to_echo, tokenize_chat
from fitserve.protocol.tokens import Prompt, Text, TokenIds
from fitserve.supervisor.interface import Model

BYTES_PER_LISTED_TOKEN = 50


class TokenizeRequest(ModelRequest, kw_only=True):
    content: str | None = None
    prompt: Annotated[str | None, Meta(description="Another name for content.")] = None
    add_special: Annotated[bool | None, Meta(description="Add the BOS token, if the model wants one.")] = None
    add_special_tokens: Annotated[bool | None, Meta(description="Another name for add_special.")] = None
    parse_special: Annotated[bool, Meta(description="Take control tokens in content as such.")] = True
    with_pieces: bool = False
    messages: Annotated[list[ChatMessage], Meta(min_length=1, description="Instead of content.")] | None = None
    tools: Annotated[list[ChatTool], Meta(max_length=limits.TOOLS)] | None = None
    chat_template_kwargs: JsonObject | None = None


class TokenPiece(Struct):
    id: int
    piece: Annotated[str | list[int], Meta(description="Bytes, where it is only part of a character.")]


class Tokens(Struct):
    tokens: list[int | TokenPiece]
    count: int
    max_model_len: int


class DetokenizeRequest(ModelRequest, kw_only=True):
    tokens: list[TokenId]


class Detokenized(Struct):
    content: str


class AppliedTemplate(Struct):
    prompt: str


@model_route("/tokenize", TokenizeRequest, Tokens)
async def tokenize(body: TokenizeRequest, ctx: RequestContext) -> Tokens:
    """The token ids of a text, or of the prompt that a chat's messages make."""
    sources = [source for source in (body.content, body.prompt, body.messages) if source is not None]
    if len(sources) != 1:
        raise ApiError("Give exactly one of `content`, `prompt` and `messages`.", param="content")
    async with ctx.lease(body.model) as model:
        ids = (await _to_prompt(ctx, model, body)).ids
        ctx.prompt_tokens = len(ids)
        ctx.memory.reserve(BYTES_PER_LISTED_TOKEN * len(ids))
        listed = await _with_pieces(ctx, model, ids) if body.with_pieces else ids
        return Tokens(list(listed), len(ids), model.context)


@model_route("/detokenize", DetokenizeRequest, Detokenized)
async def detokenize(body: DetokenizeRequest, ctx: RequestContext) -> Detokenized:
    """The text of token ids, control tokens included."""
    async with ctx.lease(body.model) as model:
        check_token_ids(body.tokens, model.info, "tokens")
        return Detokenized(await text_to_echo(ctx, model, body.tokens))


@model_route("/apply-template", ChatRequest, AppliedTemplate, unsupported=CHANGES_THE_PROMPT)
async def apply_template(body: ChatRequest, ctx: RequestContext) -> AppliedTemplate:
    """The prompt that a chat request makes, as text."""
    async with ctx.lease(body.model) as model:
        conversation = await check_conversation(ctx, model, lambda: to_conversation(body))
        prompt = await model.apply_template(conversation)
        return AppliedTemplate(await text_to_echo(ctx, model, prompt))


async def _to_prompt(ctx: RequestContext, model: Model, body: TokenizeRequest) -> Prompt:
    if body.messages is not None:
        chat = ChatRequest(messages=body.messages, tools=body.tools, chat_template_kwargs=body.chat_template_kwargs)
        return await tokenize_chat(ctx, model, lambda: to_conversation(chat))
    text = Text(body.content or body.prompt or "", trusted=body.parse_special)
    add_special = bool(body.add_special or body.add_special_tokens)
    return await model.tokenize([text], add_special=add_special, most_tokens=limits.TOKENIZED)


async def _with_pieces(ctx: RequestContext, model: Model, ids: TokenIds) -> list[TokenPiece]:
    distinct = [token for token in set(ids) if token >= 0]  # a picture's ids are negative and have no text
    pieces = await model.detokenize(distinct)
    by_id = {token: TokenPiece(token, _text_or_bytes(piece)) for token, piece in zip(distinct, pieces, strict=True)}
    listed = [by_id.get(token) or TokenPiece(token, "") for token in ids]
    ctx.memory.reserve(sum(len(token.piece) for token in listed))
    return listed


def _text_or_bytes(piece: bytes) -> str | list[int]:
    """As in llama-server, a piece that is only part of a character is listed as its bytes."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
