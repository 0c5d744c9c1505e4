"""The steps from a conversation to a prompt that chat completions and responses share."""

import asyncio
import base64
from collections.abc import Callable, Collection

import msgspec

from fitserve.api import limits
from fitserve.api.errors import ApiError
from fitserve.api.exchange import Exchange
from fitserve.api.generation import check_generates
from fitserve.chat import Conversation, Tool, Turn
from fitserve.messages import Picture, Prompt
from fitserve.supervisor.serving import ServedModel

LONGEST_MEDIA_TYPE = 200


async def prepare_turn(exchange: Exchange, model: ServedModel, read: Callable[[], Conversation]) -> tuple[Turn, Prompt]:
    """Reading and rendering take as long as the conversation is, so they run off the event loop."""
    check_generates(model)
    template, sees_pictures = await exchange.service.template(model), model.info.shape.has_projector

    def prepare() -> Turn:
        conversation = read()
        check_schema_size([conversation.tools, conversation.schema])
        _check_pictures(conversation, sees_pictures)
        return template.prepare(conversation)

    turn = await asyncio.to_thread(prepare)
    return turn, await model.tokenize(turn.parts, add_special=True)


def check_schema_size(schemas: object) -> None:
    if len(msgspec.json.encode(schemas)) > limits.SCHEMA_BYTES:
        limit = limits.SCHEMA_BYTES // limits.MIB
        raise ApiError(f"The tools and schemas are over the limit of {limit} MiB together. Send fewer or smaller ones.")


def only_allowed(tools: list[Tool], names: Collection[str]) -> list[Tool]:
    if unknown := set(names) - {tool.name for tool in tools}:
        raise ApiError(f"`tool_choice` allows {min(unknown)!r}, which is not in `tools`.", param="tool_choice")
    return [tool for tool in tools if tool.name in names]


def picture_from_url(url: str) -> Picture:
    comma = url.find(",", 0, LONGEST_MEDIA_TYPE)
    header = url[: comma + 1].lower()
    if not header.startswith("data:") or not header.endswith(";base64,"):
        raise ApiError("This server fetches no URLs and opens no files. Send the image as `data:image/png;base64,...`.")
    try:
        data = base64.b64decode(url[comma + 1 :].replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        raise ApiError("An image's data URL is not valid base64. Encode the file again, with padding.") from None
    if len(data) > limits.PICTURE_BYTES:
        raise ApiError(f"An image is over the limit of {limits.PICTURE_BYTES // limits.MIB} MiB. Scale it down.")
    return Picture(data)


def _check_pictures(conversation: Conversation, sees_pictures: bool) -> None:
    contents = [message.content for message in conversation.messages if isinstance(message.content, list)]
    count = sum(isinstance(part, Picture) for content in contents for part in content)
    if count and not sees_pictures:
        raise ApiError("This model cannot see images: it has no projector. Send text, or serve a vision model.")
    if count > limits.PICTURES:
        raise ApiError(f"The request has {count} images, over the limit of {limits.PICTURES}. Send fewer.")
