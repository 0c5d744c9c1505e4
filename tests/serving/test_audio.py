"""Audio on the real engine, with random weights that really compute."""

from functools import partial

import numpy as np
import openai
import pytest

from tests import rig
from tests.rig.audio import CLIP, EXACT, RATE, about, ask, audio_file, heard, sound, write_audio_projector
from tests.rig.server import serve
from tests.rig.small_models import write_coder
from tests.rig.story import serve_truthfully
from tests.serving.support import kill_worker

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_coder(tmp_path_factory.mktemp("model") / "listener.gguf")


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("audio")
    env = rig.gpu_environment("1024", folder, hollow=False)
    projector = write_audio_projector(folder / "ears.gguf")
    with serve_truthfully(model, "--mmproj", projector, *EXACT, folder=folder, env=env) as server:
        yield server


def test_the_sound_decides_the_answer_and_its_file_does_not(server):
    length, tokens, _ = heard(server.http, CLIP)
    assert heard(server.http, audio_file(sound(2), format="flac", channels=2))[:2] == (length, tokens)
    assert heard(server.http, audio_file(sound(2, pitch=500)))[1] != tokens
    for rate, format in [(44100, "wav"), (48000, "flac"), (44100, "mp3")]:
        assert heard(server.http, audio_file(sound(2, rate), rate, format, channels=2))[0] == length
    assert server.status()["models"][0]["hears_audio"] and not server.status()["models"][0]["sees_pictures"]
    assert server.http.get("/props").json()["modalities"] == {"vision": False, "audio": True}


def test_only_the_same_clip_is_reused(server):
    other = audio_file(sound(2, pitch=221))
    _, again, different = (ask(server.http, file, cache_prompt=True).json()["usage"] for file in (CLIP, CLIP, other))
    assert again["prompt_tokens_details"]["cached_tokens"] == again["prompt_tokens"] - 1
    assert different["prompt_tokens_details"]["cached_tokens"] < different["prompt_tokens"] - 50


@pytest.mark.parametrize("samples", [1, 30 * RATE + 1])
def test_a_scrap_of_sound_harms_nothing(server, samples):
    workers = server.workers()
    assert ask(server.http, audio_file(np.full(samples, 0.1))).status_code == 200
    assert server.workers() == workers


def test_a_recording_longer_than_the_context_is_transcribed(server):
    recording = audio_file(sound(100), format="flac")
    assert ask(server.http, recording).json()["error"]["code"] == "context_length_exceeded"
    answer = server.client.audio.transcriptions.create(model="any", file=recording, extra_body={"max_tokens": 2})
    assert answer.usage.input_tokens > 100 * 25 and answer.usage.output_tokens == 4 * 2


def test_a_damaged_file_is_refused(server):
    with pytest.raises(openai.BadRequestError, match="damaged"):
        server.client.audio.transcriptions.create(model="any", file=CLIP[:20])


def test_an_answer_about_a_clip_outlives_its_worker(server):
    request = {"model": "any", "messages": about(CLIP), "temperature": 0, "extra_body": {"ignore_eos": True}}
    create = partial(server.client.chat.completions.create, **request, max_tokens=1000)
    pieces = (chunk.choices[0].delta.content or "" for chunk in create(stream=True))
    first = next(filter(None, pieces))
    kill_worker(server)
    assert first + "".join(pieces) == create().choices[0].message.content
    assert server.status()["models"][0]["replays"] == 1


def test_a_transcription_for_any_model_goes_to_one_that_hears(model, tmp_path):
    write_audio_projector(tmp_path / "ears.gguf")
    entries = [f'model = "{model}"\nid = "deaf"', f'model = "{model}"\nid = "hearer"\nprojector = "ears.gguf"']
    (tmp_path / "c.toml").write_text("".join(f"[[models]]\n{entry}\n" for entry in entries))
    with serve(f"--config={tmp_path / 'c.toml'}", *EXACT, folder=tmp_path) as server:
        answer = server.client.audio.transcriptions.create(model="any", file=CLIP, extra_body={"max_tokens": 2})
        assert server.metric("prompt_tokens_total", model="hearer") == answer.usage.input_tokens


def test_a_small_server_takes_audio_up_to_its_limit(model, tmp_path):
    container, projector = (
        rig.Container(tmp_path / "cgroup", 1024),
        write_audio_projector(tmp_path / "e.gguf", "gemma4ua"),
    )
    with serve(model, "--mmproj", projector, "-t=1", folder=tmp_path, container=container) as server:
        hour = audio_file(np.zeros(3600 * 8000, np.float32), 8000, "flac")
        refusal = server.http.post("/v1/audio/transcriptions", files={"file": hour}).json()["error"]["message"]
        minutes = float(refusal.partition("limit of ")[2].split()[0])
        longest = audio_file(np.zeros(round(minutes * 60 * RATE), np.float32))
        server.http.post(
            "/v1/audio/transcriptions", files={"file": longest}, data={"max_tokens": "1"}
        ).raise_for_status()
        assert (container.kills, server.metric("worker_restarts_total")) == (0, 0)
