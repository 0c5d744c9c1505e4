"""/v1/messages and /v1/messages/count_tokens."""

from fitserve.api import limits
from fitserve.api.conversation.answering import answer
from fitserve.api.conversation.dialect import Inquiry
from fitserve.api.conversation.turn import prepare_turn
from fitserve.api.dialects.messages.errors import MessagesError
from fitserve.api.dialects.messages.reading import from_messages
from fitserve.api.dialects.messages.wire import (
    UNSUPPORTED,
    AssistantMessage,
    MessageEvent,
    MessagesRequest,
    TokensCounted,
)
from fitserve.api.dialects.messages.writing import MessageWriter
from fitserve.api.endpoint import model_route
from fitserve.api.exchange import Exchange
from fitserve.api.sampling import token_limit


@model_route(
    "/v1/messages", MessagesRequest, AssistantMessage, events=MessageEvent, unsupported=UNSUPPORTED, error=MessagesError
)
async def create_message(request: MessagesRequest, exchange: Exchange) -> object:
    """Answer a conversation, as Anthropic's Messages API does."""
    inquiry = Inquiry(
        fields=request,
        conversation=lambda: from_messages(request),
        max_tokens=token_limit(request.max_tokens, "max_tokens"),
        left_out={tool.type for tool in request.tools or () if tool.type and tool.is_providers},
    )
    return await answer(exchange, inquiry, MessageWriter(inquiry, exchange))


@model_route("/v1/messages/count_tokens", MessagesRequest, TokensCounted, error=MessagesError)
async def count_tokens(request: MessagesRequest, exchange: Exchange) -> TokensCounted:
    """The length of the prompt that /v1/messages would make of this, whether or not it fits."""
    async with exchange.lease(request.model) as model:
        turn = await prepare_turn(exchange, model, lambda: from_messages(request), limits.TOKENIZED)
        exchange.prompt_tokens = len(turn.prompt.ids)
        return TokensCounted(len(turn.prompt.ids))
