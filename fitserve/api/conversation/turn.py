"""Checks a conversation against the limits, and renders and tokenizes it."""

from collections.abc import Callable

import msgspec

from fitserve.api import limits
from fitserve.api.conversation.pictures import check_pictures, hide_pictures_in_results
from fitserve.api.errors import ApiError
from fitserve.api.exchange import Exchange
from fitserve.api.generation import check_generates
from fitserve.chat import Conversation
from fitserve.supervisor.interface import Model, Rendered


async def prepare_turn(
    exchange: Exchange, model: Model, read: Callable[[], Conversation], most_tokens: int | None = None
) -> Rendered:
    check_generates(model)

    def read_and_check() -> Conversation:
        conversation = read()
        check_schema_size([conversation.tools, conversation.schema])
        if not model.info.shape.has_projector and hide_pictures_in_results(conversation):
            exchange.service.say_once(f"{model.id} cannot see images, so those in tool results become a note")
        check_pictures(conversation, model.info.shape.has_projector)
        return conversation

    turn = await model.render(await exchange.compute(read_and_check), most_tokens=most_tokens)
    exchange.allowance.take(turn.prompt.ids.itemsize * len(turn.prompt.ids) + len(turn.grammar or ""))
    return turn


def check_schema_size(schemas: object) -> None:
    if len(msgspec.json.encode(schemas)) > limits.SCHEMA_BYTES:
        limit = limits.SCHEMA_BYTES // limits.MIB
        raise ApiError(f"The tools and schemas are over the limit of {limit} MiB together. Send fewer or smaller ones.")
