import base64
import io

import openai
import pytest
from PIL import ExifTags, Image

from tests.heavy.converted import vision_model
from tests.heavy.support import MAY_BUILD_MODELS, MIB, ONE_THREAD, plan, planned_bytes
from tests.rig import gpu_environment, set_hidden
from tests.rig.server import serve

pytestmark = MAY_BUILD_MODELS

QUESTION = "What colour is this picture? Answer with one word."
TILE_CELLS = 64
CARD_MIB = 4096


def picture(colour, size=(96, 64), mode="RGB", format="PNG"):
    file = io.BytesIO()
    Image.new(mode, size, colour).save(file, format)
    return file.getvalue()


def ask(server, data, question=QUESTION, **options):
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return server.client.chat.completions.create(
        model="smolvlm", messages=[{"role": "user", "content": content}], temperature=0, **{"max_tokens": 12} | options
    )


def words(answer):
    return answer.choices[0].message.content.lower()


def status_of(server):
    return server.status()["models"][0]


def card(folder):
    return {"folder": folder, "env": gpu_environment(str(CARD_MIB), folder / "gpu", hollow=False)}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(vision_model(), ONE_THREAD, **card(tmp_path_factory.mktemp("pictures"))) as server:
        yield server


def test_pictures_are_seen_and_only_the_same_one_is_reused(server):
    assert status_of(server)["effective"]["projector_on_gpu"]
    red, again, blue = (ask(server, picture(colour)) for colour in ("red", "red", "blue"))
    assert "red" in words(red)
    assert words(again) == words(red)
    assert again.usage.prompt_tokens_details.cached_tokens == again.usage.prompt_tokens - 1
    assert "blue" in words(blue)
    assert blue.usage.prompt_tokens == red.usage.prompt_tokens
    assert blue.usage.prompt_tokens_details.cached_tokens < TILE_CELLS


def test_an_answer_about_a_picture_outlives_its_worker(server):
    request = picture("blue"), "Describe this picture."
    options = {"max_tokens": 100, "extra_body": {"ignore_eos": True}}
    whole = ask(server, *request, **options).choices[0].message.content
    assert "blue" in whole

    (worker,) = server.workers()
    pieces = (chunk.choices[0].delta.content or "" for chunk in ask(server, *request, **options, stream=True))
    first = next(filter(None, pieces))
    worker.kill()
    assert first + "".join(pieces) == whole
    assert status_of(server)["replays"] == 1


def with_damaged_exif():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Make] = 6, "camera"
    file = io.BytesIO()
    Image.new("RGB", (96, 64)).save(file, "JPEG", exif=exif)
    make, resolution = (tag.to_bytes(2) + b"\0\2" for tag in (ExifTags.Base.Make, ExifTags.Base.XResolution))
    return file.getvalue().replace(make, resolution)  # text where a number belongs


BAD_PICTURES = {
    "damaged metadata": (with_damaged_exif, "damaged"),
    "not a picture": (lambda: b"plain text", "damaged"),
    "empty": (lambda: b"", "damaged"),
    "cut short": (lambda: picture("red", (600, 600))[:200], "damaged"),
    "another format": (lambda: picture("red", format="TIFF"), "not one of PNG"),
    "too many pixels": (lambda: picture(0, (8000, 8000), "1"), "8000x8000 pixels is over the limits"),
    "far too many pixels": (lambda: picture(0, (15000, 15000), "1"), "too large"),
    "too thin": (lambda: picture("red", (1000, 1)), "1000x1 pixels is over the limits"),
    "too many bytes": (lambda: bytes(21 * MIB), "over the limit of 20 MiB"),
}


@pytest.mark.parametrize("kind", BAD_PICTURES)
def test_a_bad_picture_is_refused_and_harms_nothing(server, kind):
    data, reason = BAD_PICTURES[kind]
    workers = server.workers()
    with pytest.raises(openai.BadRequestError, match=reason):
        ask(server, data())
    assert server.workers() == workers


def test_the_projector_is_counted_and_moves_to_the_host_before_the_context_is_cut(tmp_path):
    file = vision_model()
    blind, seeing = plan(file, "--projector=none", **card(tmp_path)), plan(file, **card(tmp_path))
    projector = planned_bytes(seeing, "SIM0") - planned_bytes(blind, "SIM0")
    assert projector > file.with_name("mmproj-smolvlm.gguf").stat().st_size

    limit = f"--max-vram={planned_bytes(blind, 'SIM0') // MIB + 1}MiB"
    short = plan(file, limit, **card(tmp_path))
    assert [change["setting"] for change in short["changes"]] == ["projector_on_gpu"]
    assert planned_bytes(short, "CPU") - planned_bytes(blind, "CPU") == pytest.approx(projector, rel=0.1)

    with serve(file, limit, ONE_THREAD, **card(tmp_path)) as server:
        assert status_of(server)["effective"] == short["settings"]
        assert "green" in words(ask(server, picture("green", format="JPEG")))


@pytest.mark.parametrize("missing_mib", [100, 8], ids=["weights", "workspace"])
def test_a_projector_that_fails_to_allocate_moves_to_the_host(missing_mib, tmp_path):
    file = vision_model()
    needed = planned_bytes(plan(file, **card(tmp_path)), "SIM0") // MIB
    set_hidden(tmp_path / "gpu", CARD_MIB - needed + missing_mib)
    with serve(file, "--margin=16MiB", ONE_THREAD, **card(tmp_path)) as server:
        failed, loaded = status_of(server)["attempts"]
        assert failed["failure"]["cause"] == "projector"
        assert loaded["settings"] == failed["settings"] | {"projector_on_gpu": False}
        assert server.metric("fallbacks_total", cause="projector", setting="projector_on_gpu") == 1
        assert "yellow" in words(ask(server, picture("yellow")))
