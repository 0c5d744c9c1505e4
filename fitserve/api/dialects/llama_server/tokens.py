"""Conversations to prompts, text to token ids, and back."""

from collections.abc import Callable

from fitserve.api import limits
from fitserve.api.conversation.turn import checked, prepare_turn
from fitserve.api.dialects.chat.reading import from_chat
from fitserve.api.dialects.chat.wire import ChatRequest
from fitserve.api.dialects.llama_server.wire import (
    AppliedTemplate,
    Detokenized,
    DetokenizeRequest,
    InputTokens,
    TokenizeRequest,
    TokenPiece,
    Tokens,
)
from fitserve.api.dialects.responses.reading import from_responses
from fitserve.api.dialects.responses.tools import Toolbox
from fitserve.api.dialects.responses.wire import ResponseRequest
from fitserve.api.endpoint import model_route
from fitserve.api.errors import ApiError
from fitserve.api.exchange import Exchange
from fitserve.api.inputs import check_token_ids, to_text
from fitserve.api.wire.unsupported import CONVERSATION
from fitserve.chat import Conversation
from fitserve.protocol.tokens import Prompt, Text, TokenIds
from fitserve.supervisor.interface import Model

BYTES_PER_LISTED_TOKEN = 50
CHANGE_THE_PROMPT = {name: CONVERSATION[name] for name in ("chat_template", "documents", "functions")}


@model_route("/tokenize", TokenizeRequest, Tokens)
async def tokenize(request: TokenizeRequest, exchange: Exchange) -> Tokens:
    """The token ids of a text, or of the prompt that a chat's messages make."""
    if sum(given is not None for given in (request.content, request.prompt, request.messages)) != 1:
        raise ApiError("Give exactly one of `content`, `prompt` and `messages`.", param="content")
    async with exchange.lease(request.model) as model:
        ids = (await _prompt(request, exchange, model)).ids
        exchange.prompt_tokens = len(ids)
        exchange.allowance.take(BYTES_PER_LISTED_TOKEN * len(ids))
        return Tokens(
            await _with_pieces(exchange, model, ids) if request.with_pieces else list(ids), len(ids), model.context
        )


@model_route("/detokenize", DetokenizeRequest, Detokenized)
async def detokenize(request: DetokenizeRequest, exchange: Exchange) -> Detokenized:
    """The text of token ids, control tokens included."""
    async with exchange.lease(request.model) as model:
        check_token_ids(request.tokens, model.info, "tokens")
        return Detokenized(await to_text(exchange, model, request.tokens))


@model_route("/apply-template", ChatRequest, AppliedTemplate, unsupported=CHANGE_THE_PROMPT)
async def apply_template(request: ChatRequest, exchange: Exchange) -> AppliedTemplate:
    """The prompt that a chat request makes, as text."""
    async with exchange.lease(request.model) as model:
        prompt = await model.apply_template(await checked(exchange, model, lambda: from_chat(request)))
        return AppliedTemplate(await to_text(exchange, model, prompt))


@model_route(
    "/v1/chat/completions/input_tokens",
    ChatRequest,
    InputTokens,
    unsupported=CHANGE_THE_PROMPT,
    also=["/chat/completions/input_tokens"],
)
async def count_chat_tokens(request: ChatRequest, exchange: Exchange) -> InputTokens:
    """The length of the prompt that a chat request makes, whether or not it fits."""
    return await _counted(exchange, request.model, lambda: from_chat(request))


@model_route(
    "/v1/responses/input_tokens",
    ResponseRequest,
    InputTokens,
    unsupported=CHANGE_THE_PROMPT,
    also=["/responses/input_tokens"],
)
async def count_response_tokens(request: ResponseRequest, exchange: Exchange) -> InputTokens:
    """The length of the prompt that a request for a response makes, whether or not it fits."""
    return await _counted(exchange, request.model, lambda: from_responses(request, Toolbox(request)))


async def _counted(exchange: Exchange, name: str | None, read: Callable[[], Conversation]) -> InputTokens:
    async with exchange.lease(name) as model:
        exchange.prompt_tokens = len((await prepare_turn(exchange, model, read, limits.TOKENIZED)).prompt.ids)
        return InputTokens(exchange.prompt_tokens)


async def _prompt(request: TokenizeRequest, exchange: Exchange, model: Model) -> Prompt:
    if request.messages is None:
        text = Text(request.content or request.prompt or "", trusted=request.parse_special)
        add_special = bool(request.add_special or request.add_special_tokens)
        return await model.tokenize([text], add_special=add_special, most_tokens=limits.TOKENIZED)
    chat = ChatRequest(
        messages=request.messages, tools=request.tools, chat_template_kwargs=request.chat_template_kwargs
    )
    return (await prepare_turn(exchange, model, lambda: from_chat(chat), limits.TOKENIZED)).prompt


async def _with_pieces(exchange: Exchange, model: Model, ids: TokenIds) -> list[int | TokenPiece]:
    distinct = [token for token in set(ids) if token >= 0]  # a picture's ids are negative and have no text
    pieces = {
        token: TokenPiece(token, _readable(piece))
        for token, piece in zip(distinct, await model.detokenize(distinct), strict=True)
    }
    listed = [pieces.get(token) or TokenPiece(token, "") for token in ids]
    exchange.allowance.take(sum(len(each.piece) for each in listed))
    return list(listed)


def _readable(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
