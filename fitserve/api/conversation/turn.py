"""Checks a conversation against the limits, and renders and tokenizes it."""

from collections.abc import Callable, Collection

import msgspec
from msgspec.structs import replace

from fitserve.api import limits
from fitserve.api.conversation.pictures import check_pictures, hide_pictures_in_results, pictures_in
from fitserve.api.errors import ApiError
from fitserve.api.exchange import Exchange
from fitserve.api.generation import check_generates
from fitserve.chat import Conversation
from fitserve.protocol.messages import ModelInfo
from fitserve.supervisor.interface import Model, Rendered

PICTURE_COPIES = 3  # between the front and an intake process


async def prepare_turn(
    exchange: Exchange, model: Model, read: Callable[[], Conversation], most_tokens: int | None = None
) -> Rendered:
    conversation = await checked(exchange, model, read)
    on_their_way = PICTURE_COPIES * sum(len(picture.data) for picture in pictures_in(conversation))
    exchange.allowance.take(on_their_way)
    turn = await model.render(conversation, most_tokens=most_tokens)
    exchange.allowance.give_back(on_their_way)
    prompt = turn.prompt
    exchange.allowance.take(prompt.ids.itemsize * len(prompt.ids) + sum(map(len, prompt.pictures)))
    exchange.allowance.take(len(turn.grammar or ""))
    tell_of_relaxing(exchange, turn.relaxed)
    return turn


async def checked(exchange: Exchange, model: Model, read: Callable[[], Conversation]) -> Conversation:
    check_generates(model)

    def read_and_check() -> Conversation:
        conversation = _as_configured(read(), model.info)
        check_schema_size([conversation.tools, conversation.schema, conversation.gbnf])
        if not model.info.shape.has_projector and hide_pictures_in_results(conversation):
            exchange.service.say_once(f"{model.id} cannot see images, so those in tool results become a note")
        check_pictures(conversation, model.info.shape.has_projector)
        return conversation

    return await exchange.compute(read_and_check)


def _as_configured(conversation: Conversation, info: ModelInfo) -> Conversation:
    """A request that names an effort has said whether to think."""
    implied = ("reasoning_effort", "enable_thinking") if conversation.reasoning_effort else ()
    no_thinking = {"enable_thinking": False} if info.sampling.get("reasoning_budget") == 0 else {}
    defaults = {name: value for name, value in (no_thinking | info.template_kwargs).items() if name not in implied}
    conversation = replace(conversation, template_kwargs=defaults | conversation.template_kwargs)
    ending = [each.role == "assistant" and not each.tool_calls for each in conversation.messages[-2:]]
    if not (info.prefill_assistant and conversation.may_prefill and ending[-1:] == [True]):
        return conversation
    if ending == [True, True]:
        raise ApiError("The last two messages are the assistant's. Join them into one to continue.", param="messages")
    return replace(conversation, continues=True)


def tell_of_relaxing(exchange: Exchange, keywords: Collection[str]) -> None:
    for keyword in keywords:
        exchange.service.say_once(f"not enforcing {keyword} in a schema that is not strict, since no grammar can")


def check_schema_size(schemas: object) -> None:
    if len(msgspec.json.encode(schemas)) > limits.SCHEMA_BYTES:
        limit = limits.SCHEMA_BYTES // limits.MIB
        raise ApiError(f"The tools and schemas are over the limit of {limit} MiB together. Send fewer or smaller ones.")
