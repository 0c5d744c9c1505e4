"""Images in a request. The worker decodes them and checks their pixels."""

import base64

from fitserve.api import limits
from fitserve.api.errors import ApiError
from fitserve.chat import Conversation
from fitserve.request_parts import Picture

LONGEST_MEDIA_TYPE = 200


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


def check_pictures(conversation: Conversation, sees_pictures: bool) -> None:
    contents = [message.content for message in conversation.messages if isinstance(message.content, list)]
    count = sum(isinstance(part, Picture) for content in contents for part in content)
    if count and not sees_pictures:
        raise ApiError("This model cannot see images: it has no projector. Send text, or serve a vision model.")
    if count > limits.PICTURES:
        raise ApiError(f"The request has {count} images, over the limit of {limits.PICTURES}. Send fewer.")
