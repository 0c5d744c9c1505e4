"""Decode a picture. An intake process tries that first, so the worker never meets one that crashes a decoder."""

import io

from PIL import Image, ImageOps

from fitserve.errors import BadInputError

MOST_PIXELS = 8192 * 4096
MOST_ELONGATED = 200
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


def decoded(data: bytes) -> Image.Image:
    """Upright, in RGB, and on white where it is transparent."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        width, height = image.size
        if width * height > MOST_PIXELS or max(width, height) > MOST_ELONGATED * min(width, height):
            limits = f"{MOST_PIXELS:,} pixels and sides within {MOST_ELONGATED} to 1"
            raise BadInputError(f"a picture of {width}x{height} pixels is over the limits of {limits}; scale it down")
        image = ImageOps.exif_transpose(image)
        if image.mode == "I;16":  # `convert` would clip all but the darkest greys to white
            image = image.point(lambda grey: grey / 257)
        image = image.convert("RGBA")
    except (BadInputError, MemoryError):
        raise
    except Exception as error:  # Pillow raises many kinds, such as TypeError for damaged EXIF data
        raise BadInputError(f"a picture is damaged, too large, or not one of {', '.join(FORMATS)}") from error
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page
