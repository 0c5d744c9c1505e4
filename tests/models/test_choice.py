from pathlib import PurePosixPath

import pytest

from fitserve.models.errors import ModelError
from fitserve.models.hub.choice import choose_model
from fitserve.models.names import models_among

FILES = "m-BF16 m-F16 m-Q2_K m-Q2_K_L m-IQ4_XS m-Q4_K_M m-UD-Q4_K_XL mmproj-F16 mtp-m-Q4_K_M Q8_0/m-00002-of-00002"


def choose(files: str, wanted: str | None) -> str:
    models = models_among(PurePosixPath(f"{name}.gguf") for name in files.split())
    return str(choose_model("org/m", models, wanted)).removesuffix(".gguf")


@pytest.mark.parametrize(
    ("files", "wanted", "expected"),
    [
        (FILES, None, "m-Q4_K_M"),
        (FILES, "f16", "m-F16"),
        (FILES, "Q2_K", "m-Q2_K"),
        (FILES, "Q4_K_XL", "m-UD-Q4_K_XL"),
        (FILES, "UD-Q4_K_XL", "m-UD-Q4_K_XL"),
        (FILES, "Q8_0", "Q8_0/m-00001-of-00002"),
        (FILES, "m-BF16.gguf", "m-BF16"),
        ("m-fp16 m-q8_0-00001-of-00002 m-q8_0", None, "m-q8_0"),
        ("plain", None, "plain"),
        ("m.i1-Q4_K_M m.i1-Q6_K m.imatrix", "i1-Q6_K", "m.i1-Q6_K"),
        ("m.i1-Q4_K_M m.i1-Q6_K", "Q6_K", "m.i1-Q6_K"),
        ("m.i1-Q4_K_M m.i1-Q6_K", None, "m.i1-Q4_K_M"),
        ("m.i1-Q4_K_M m.Q4_K_M", "Q4_K_M", "m.Q4_K_M"),
        ("m-imat-Q4_0 m-Q4_0", "imat-Q4_0", "m-imat-Q4_0"),
        ("m-Q8_0 MTP/m-Q4_K_M m-Q4_K_M-MTP dspark-m-Q4_K_M", None, "m-Q8_0"),
        ("m-Q8_0-MTP m-Q4_K_M-MTP", None, "m-Q4_K_M-MTP"),
    ],
)
def test_choice(files, wanted, expected):
    assert choose(files, wanted) == expected


@pytest.mark.parametrize(
    ("files", "wanted", "words"),
    [
        (FILES, "Q4", "has no Q4; name one of BF16, F16, IQ4_XS"),
        ("m-1b-Q4_0 m-7b-Q4_0", None, "several Q4_0 models"),
        ("m-Q2_K m-IQ1_S", None, "name one of IQ1_S, Q2_K"),
    ],
)
def test_no_guessing(files, wanted, words):
    with pytest.raises(ModelError, match=words):
        choose(files, wanted)
