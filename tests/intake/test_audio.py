"""A sound decodes to the same samples however it was saved, and a recording is cut at its pauses."""

import numpy as np
import pytest

from fitserve.protocol.errors import BadInputError
from fitserve.worker.intake.audio import TooLongError, cut_at_pauses, decoded
from tests.rig.audio import RATE, audio_file, sound

WAV = audio_file(sound(1))
MP3 = audio_file(sound(1, 44100), 44100, "mp3", title="Caf?")


def samples_of(file, most_samples=10**7):
    return np.frombuffer(decoded(file, RATE, most_samples), np.int16) / 2**15


def error_in(samples):
    """As a share of the sound's loudness."""
    return np.linalg.norm(samples[:RATE] - sound(1)) / np.linalg.norm(sound(1))


@pytest.mark.parametrize("format", ["wav", "wav24", "wav-float", "flac"])
@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (16000, 2), (22050, 1), (44100, 2), (48000, 6), (96000, 8)])
def test_lossless_files_give_the_same_samples(format, rate, channels):
    samples = samples_of(audio_file(sound(1, rate), rate, format, channels))
    assert len(samples) == RATE and error_in(samples) < 0.001


@pytest.mark.parametrize(
    ("format", "rate", "channels"),
    [("mp3", 16000, 1), ("mp3", 44100, 2), ("mp3", 48000, 1), ("ogg", 48000, 2), ("webm", 48000, 1), ("m4a", 44100, 2)],
)
def test_lossy_files_keep_their_timing(format, rate, channels):
    samples = samples_of(audio_file(sound(1, rate), rate, format, channels))
    assert RATE <= len(samples) < 1.03 * RATE and error_in(samples) < 0.1


def test_a_voice_on_one_channel_is_heard():
    assert error_in(2 * samples_of(audio_file(np.stack([0 * sound(1), sound(1)], axis=1)))) < 0.001


@pytest.mark.parametrize("format", ["wav", "flac", "mp3"])
def test_a_file_whose_header_does_not_know_its_length_is_read_whole(format):
    assert RATE <= len(samples_of(audio_file(sound(1), format=format, piped=True))) < 1.2 * RATE


@pytest.mark.parametrize(
    ("file", "seconds"),
    [
        (MP3.replace(b"Caf?", b"Caf\xe9"), 1),
        (MP3 + b"APETAGEX" + bytes(200), 1),
        (MP3[:-100], 1),
        (MP3 + audio_file(sound(1), format="mp3", channels=2), 2),
    ],
    ids=["a tag that is not UTF-8", "a tag at the end", "half a last frame", "two files joined"],
)
def test_untidy_mp3_files_are_read(file, seconds):
    assert len(samples_of(file)) == pytest.approx(seconds * RATE, rel=0.12)


def test_samples_past_full_scale_are_clipped():
    file = audio_file(np.array([4, -4, np.nan, np.inf] * 100), format="wav-float")
    assert samples_of(file)[:4] == pytest.approx([1, -1, 0, 1], abs=1e-4)


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (b"", "damaged"),
        (b"plain text " * 100, "not one of WAV"),
        (WAV[:30], "damaged"),
        (WAV[: WAV.index(b"data") + 8], "no sound"),
        (audio_file(sound(1, 100), 100), "100 samples a second"),
    ],
    ids=["empty", "text", "half a header", "only a header", "a rate too low"],
)
def test_a_bad_file_is_refused(file, words):
    with pytest.raises(BadInputError, match=words):
        samples_of(file)


def test_a_playlist_does_not_open_the_file_that_it_names(tmp_path, monkeypatch):
    (tmp_path / "a.wav").write_bytes(WAV)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadInputError, match="not one of WAV"):
        samples_of(b"ffconcat version 1.0\nfile a.wav\n")


def test_a_clip_may_be_as_long_as_the_limit_and_no_longer():
    assert len(samples_of(WAV, most_samples=RATE)) == RATE
    with pytest.raises(TooLongError):
        samples_of(WAV, most_samples=RATE - 1)


@pytest.mark.parametrize("seconds", [0.01, 30, 30.01, 59.9, 100])
def test_windows_lose_nothing_and_end_in_pauses(seconds):
    samples = np.random.default_rng(0).integers(-9000, 9000, round(seconds * RATE), dtype=np.int16)
    for pause in range(3, 100, 4):
        samples[pause * RATE : round((pause + 0.3) * RATE)] = 0
    windows = cut_at_pauses(samples.tobytes(), RATE)
    assert b"".join(windows) == samples.tobytes() and (len(windows) == 1) == (seconds <= 30)
    assert all(min(1, seconds) <= len(window) / 2 / RATE <= 30 for window in windows)
    assert all(window.endswith(bytes(100)) for window in windows[:-1])
