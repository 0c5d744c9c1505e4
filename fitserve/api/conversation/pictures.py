"""Images in a request. An intake process decodes them and checks their pixels."""

import base64

from fitserve.api import limits
from fitserve.api.errors import ApiError
from fitserve.chat import Conversation
from fitserve.protocol.tokens import Picture

LONGEST_MEDIA_TYPE = 200
UNSEEN = "[The result has an image, which this model cannot see.]"


def picture_from_url(url: str) -> Picture:
    comma = url.find(",", 0, LONGEST_MEDIA_TYPE)
    header = url[: comma + 1].lower()
    if not header.startswith("data:") or not header.endswith(";base64,"):
        raise ApiError("This server fetches no URLs and opens no files. Send the image as `data:image/png;base64,...`.")
    return picture_from_base64(url[comma + 1 :])


def picture_from_base64(text: str) -> Picture:
    try:
        data = base64.b64decode(text.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        raise ApiError("An image's data is not valid base64. Encode the file again, with padding.") from None
    if len(data) > limits.PICTURE_BYTES:
        raise ApiError(f"An image is over the limit of {limits.PICTURE_BYTES // limits.MIB} MiB. Scale it down.")
    return Picture(data)


def hide_pictures_in_results(conversation: Conversation) -> bool:
    """An agent sends a result again with every turn, so a refusal would end its session. True if there were any."""
    found = False
    for content in (each.content for each in conversation.messages if each.role == "tool"):
        if isinstance(content, list) and any(isinstance(part, Picture) for part in content):
            content[:], found = [UNSEEN if isinstance(part, Picture) else part for part in content], True
    return found


def pictures_in(conversation: Conversation) -> list[Picture]:
    contents = [message.content for message in conversation.messages if isinstance(message.content, list)]
    return [part for content in contents for part in content if isinstance(part, Picture)]


def check_pictures(conversation: Conversation, sees_pictures: bool) -> None:
    count = len(pictures_in(conversation))
    if count and not sees_pictures:
        raise ApiError("This model cannot see images: it has no projector. Send text, or serve a vision model.")
    if count > limits.PICTURES:
        raise ApiError(f"The request has {count} images, over the limit of {limits.PICTURES}. Send fewer.")
