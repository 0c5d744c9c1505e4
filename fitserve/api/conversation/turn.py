"""Checks a conversation against the limits, and renders and tokenizes it."""

import asyncio
from collections.abc import Callable

import msgspec

from fitserve.api import limits
from fitserve.api.conversation.pictures import check_pictures
from fitserve.api.errors import ApiError
from fitserve.api.exchange import Exchange
from fitserve.api.generation import check_generates
from fitserve.chat import Conversation, Turn
from fitserve.messages import Prompt
from fitserve.supervisor.serving import ServedModel


async def prepare_turn(exchange: Exchange, model: ServedModel, read: Callable[[], Conversation]) -> tuple[Turn, Prompt]:
    """Reading and rendering take as long as the conversation is, so they run off the event loop."""
    check_generates(model)
    template, sees_pictures = await exchange.service.template(model), model.info.shape.has_projector

    def prepare() -> Turn:
        conversation = read()
        check_schema_size([conversation.tools, conversation.schema])
        check_pictures(conversation, sees_pictures)
        return template.prepare(conversation)

    turn = await asyncio.to_thread(prepare)
    return turn, await model.tokenize(turn.parts, add_special=True)


def check_schema_size(schemas: object) -> None:
    if len(msgspec.json.encode(schemas)) > limits.SCHEMA_BYTES:
        limit = limits.SCHEMA_BYTES // limits.MIB
        raise ApiError(f"The tools and schemas are over the limit of {limit} MiB together. Send fewer or smaller ones.")
