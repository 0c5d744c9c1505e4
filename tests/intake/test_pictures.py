"""A large picture is scaled down before a worker sees it, and looks the same."""

import io

import pytest
from PIL import ExifTags, Image

from fitserve.worker.intake.pictures import decoded, shrunk


def picture(colour, mode="RGB", format="PNG", size=(960, 640), **options):
    Image.new(mode, size, colour).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@pytest.mark.parametrize("most_pixels", [10**7, 240 * 160])
@pytest.mark.parametrize(
    ("mode", "colour", "format", "seen"),
    [
        ("I;16", 64 * 257, "PNG", (64, 64, 64)),
        ("RGBA", (255, 0, 0, 0), "PNG", (255, 255, 255)),
        ("P", (0, 0, 255), "GIF", (0, 0, 255)),
        ("1", 1, "BMP", (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
    ],
)
def test_deep_clear_and_indexed_pixels_reach_the_projector_as_they_look(mode, colour, format, seen, most_pixels):
    image = decoded(shrunk(picture(colour, mode, format), most_pixels))
    assert image.getpixel((0, 0)) == pytest.approx(seen, abs=2)
    assert image.size == ((960, 640) if most_pixels == 10**7 else (240, 160))


def test_a_photo_is_upright_whether_or_not_it_is_shrunk():
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    photo = picture("red", format="JPEG", exif=exif)
    assert shrunk(photo, 10**7) is photo
    assert (decoded(photo).size, decoded(shrunk(photo, 240 * 160)).size) == ((640, 960), (160, 240))
