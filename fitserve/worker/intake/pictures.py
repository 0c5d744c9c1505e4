"""Decode a picture. An intake process goes first, so the worker meets none that is huge or crashes a decoder."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, ImageOps

from fitserve.protocol.errors import BadInputError, UndecodableError

MOST_PIXELS = 8192 * 4096
MOST_ELONGATED = 200
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
JPEG_QUALITY = 95


def shrunk(data: bytes, most_pixels: int) -> bytes:
    """The file itself if it has no more pixels than that, or else that of a smaller picture."""
    with _decoding():
        image = _opened(data)
        scale = math.sqrt(most_pixels / (image.width * image.height))
        if scale >= 1:
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return data
        was_lossy = image.format in ("JPEG", "MPO", "WEBP")
        width, height = max(1, int(image.width * scale)), max(1, int(image.height * scale))
        # A JPEG file decodes at a half, a quarter or an eighth of its size. Others take up to 8 bytes a pixel.
        image.draft(None, (width, height))
        image = _plain(_in_full_colour(image).resize((width, height), Image.Resampling.BICUBIC, reducing_gap=2))

    file = io.BytesIO()
    if not was_lossy:
        image.save(file, "PNG", compress_level=3)
    if was_lossy or file.tell() > len(data):
        image.save(file := io.BytesIO(), "JPEG", quality=JPEG_QUALITY, subsampling="4:4:4")
    return file.getvalue()


def decoded(data: bytes) -> Image.Image:
    with _decoding():
        return _plain(_in_full_colour(_opened(data)))


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except (BadInputError, MemoryError):
        raise
    except Exception as error:  # Pillow raises many kinds, such as TypeError for damaged EXIF data
        problem = f"a picture is damaged, too large for this server's memory, or not one of {', '.join(FORMATS)}"
        raise UndecodableError(problem) from error


def _opened(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=FORMATS)
    width, height = image.size
    if width * height > MOST_PIXELS or max(width, height) > MOST_ELONGATED * min(width, height):
        limits = f"{MOST_PIXELS:,} pixels and sides within {MOST_ELONGATED} to 1"
        raise BadInputError(f"a picture of {width}x{height} pixels is over the limits of {limits}; scale it down")
    return image


def _in_full_colour(image: Image.Image) -> Image.Image:
    """A palette or a single bit cannot be scaled smoothly."""
    if image.mode == "I;16":  # `convert` would clip all but the darkest greys to white
        image = image.point(lambda grey: grey / 257)
    if image.has_transparency_data:
        return image if image.mode == "RGBA" else image.convert("RGBA")
    if image.mode in ("1", "I;16"):
        return image.convert("L")
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _plain(image: Image.Image) -> Image.Image:
    """Upright, in RGB, and on white where it is transparent."""
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode != "RGBA":
        return image if image.mode == "RGB" else image.convert("RGB")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page
