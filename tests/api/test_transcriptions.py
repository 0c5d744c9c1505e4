"""Audio in each dialect, and the forms of /v1/audio/transcriptions. A scripted recording has `|` at its pauses."""

import base64

import openai
import pytest
from msgspec.structs import replace

from fitserve.api import limits
from fitserve.protocol.tokens import Clip
from tests.api.asking import data_events, user
from tests.api.scripted import ScriptedAnswer, ScriptedModel, model_info

ROUTE = "/v1/audio/transcriptions"
SECOND = b"ab" * 16_000
ENCODED = base64.b64encode(b"sound").decode()


@pytest.fixture(autouse=True)
def hearer(stage):
    info = model_info(has_projector=True, only_hears=True, sample_rate=16_000)
    model = stage.models._models["hearer"] = ScriptedModel("hearer", stage.models, info)
    return model


def transcribe(stage, file=b"sound", client=None, **fields):
    return (client or stage.client).audio.transcriptions.create(model="hearer", file=("a.wav", file), **fields)


@pytest.mark.parametrize(
    ("route", "field", "part"),
    [
        (
            "/v1/chat/completions",
            "messages",
            {"type": "input_audio", "input_audio": {"data": ENCODED, "format": "wav"}},
        ),
        ("/v1/chat/completions", "messages", {"type": "audio_url", "audio_url": {"url": f"data:a/b;base64,{ENCODED}"}}),
        ("/v1/responses", "input", {"type": "input_audio", "input_audio": {"data": f"data:a/b;base64,{ENCODED}"}}),
    ],
)
def test_a_clip_reaches_only_a_model_that_hears(stage, route, field, part):
    stage.http.post(route, json={"model": "hearer", field: user([part])}).raise_for_status()
    assert stage.models.answers[0].prompt.media == [Clip(b"sound")]
    for model in ("talker", "org/seer"):
        refusal = stage.http.post(route, json={"model": model, field: user([part])})
        assert refusal.status_code == 400 and "cannot hear audio" in refusal.text


def test_ollamas_clients_send_audio_as_an_image(stage):
    file = b"RIFF\n\0\0\0WAVE"
    message = {"role": "user", "content": "What is said?", "images": [base64.b64encode(file).decode()]}
    stage.http.post("/api/chat", json={"model": "hearer", "messages": [message]}).raise_for_status()
    assert stage.models.answers[0].prompt.media == [Clip(file)]


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([{"type": "input_audio", "input_audio": {"data": "file:a.wav"}}], "opens no files"),
        ([{"type": "input_audio", "input_audio": {"data": "not base64"}}], "not valid base64"),
        ([{"type": "input_audio", "input_audio": {"data": ENCODED}}] * (limits.CLIPS + 1), "65 audio clips"),
        ([{"type": "image_url", "image_url": f"data:image/png;base64,{ENCODED}"}], "cannot see images"),
    ],
)
def test_bad_parts_are_refused(stage, parts, words):
    refusal = stage.http.post("/v1/chat/completions", json={"model": "hearer", "messages": user(parts)})
    assert refusal.status_code == 400 and words in refusal.text


def test_each_window_is_transcribed_by_itself(stage):
    stage.models.steps = ["<think>Hm.</think>", " Good", " day. "]
    answer = transcribe(stage, b"one|two")
    assert (answer.text, answer.usage.output_tokens) == ("Good day. Good day.", 6)
    assert answer.usage.input_tokens == sum(len(one.prompt.ids) for one in stage.models.answers)
    assert [one.prompt.media[0].data for one in stage.models.answers] == [b"one", b"two"]
    assert {(one.sampling.temperature, one.max_tokens) for one in stage.models.answers} == {(0, 1024)}


def test_hints_and_sampling_fields_reach_the_model(stage):
    extra = {"seed": 7, "max_tokens": 5}
    transcribe(stage, language="de", prompt="Zürich", keywords=["Aare"], temperature=0.5, extra_body=extra)
    (answer,) = stage.models.answers
    assert "Transcribe audio to text (language: de)" in stage.models.prompt_text
    assert "Zürich, Aare" in stage.models.prompt_text
    assert (answer.sampling.temperature, answer.sampling.seed, answer.max_tokens) == (0.5, 7, 5)


def test_text_and_verbose_json(stage):
    assert transcribe(stage, response_format="text").strip() == "Hello"
    lenient = stage.client.copy(_extra_kwargs={"_strict_response_validation": False})  # Whisper's scores are absent
    answer = transcribe(stage, SECOND * 2 + b"|" + SECOND, lenient, response_format="verbose_json")
    assert (answer.text, answer.duration) == ("Hello Hello", 3)
    assert [(one.start, one.end, one.text) for one in answer.segments] == [(0, 2, "Hello"), (2, 3, "Hello")]


def test_a_stream_adds_up_to_its_last_event(stage):
    stage.models.steps = [" Good", " ", "day. "]
    *deltas, done = transcribe(stage, b"one|two", stream=True)
    assert [delta.delta for delta in deltas] == ["Good", " day.", " Good", " day."]
    assert (done.type, done.text, done.usage.output_tokens) == ("transcript.text.done", "Good day. Good day.", 6)


def test_a_transcript_that_the_context_cuts_short_is_an_error(stage, monkeypatch):
    async def fill_the_context(answer):
        answer.finish = "length"
        return []

    monkeypatch.setattr(ScriptedAnswer, "read", fill_the_context)
    with pytest.raises(openai.BadRequestError, match="context was full"):
        transcribe(stage, SECOND)


def test_the_language_that_qwen3_asr_names_is_not_part_of_the_text(stage, hearer):
    hearer.info = replace(hearer.info, chat_template="<asr_text>")
    stage.models.steps = ["language English", "<asr_text>", "Hello"]
    stream = stage.http.post(ROUTE, data={"model": "hearer", "stream": "True"}, files={"file": b"sound"})
    assert [event.get("delta") for event in data_events(stream.text)] == ["Hello", None]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": "srt"}, "response_format"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ({"include": ["logprobs"]}, "include"),
        ({"chunking_strategy": {"type": "server_vad"}}, "chunking_strategy"),
        ({"temperature": "warm"}, "temperature"),
    ],
)
def test_what_cannot_be_honoured_is_refused(stage, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        transcribe(stage, **fields)
    assert refusal.value.param == param


FORM = {"Content-Type": "multipart/form-data; boundary=x"}


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        ({"json": {"file": "a.wav"}}, "takes multipart/form-data"),
        ({"files": {"audio": b"sound"}}, "missing required field `file`"),
        ({"files": [("file", b"a"), ("file", b"b")]}, "Invalid `file`"),
        ({"files": {"file": b"a"}, "data": {"model": "talker"}}, "cannot hear audio"),
        ({"files": {"file": b"a", "prompt": b"\xff"}}, "not a valid form"),
        ({"files": {"file": bytes(limits.CLIP_BYTES + 1)}}, "over the limit of 25 MiB"),
        ({"content": b'--x\r\nContent-Disposition: form-data; name="file"\r\n\r\nab', "headers": FORM}, "valid form"),
        ({"content": b"", "headers": FORM}, "not a valid form"),
    ],
    ids=["json", "no file", "two files", "a deaf model", "not UTF-8", "too large", "cut short", "empty"],
)
def test_a_bad_form_is_refused(stage, sent, words):
    refusal = stage.http.post(ROUTE, **sent)
    assert refusal.status_code == 400 and words in refusal.json()["error"]["message"]
