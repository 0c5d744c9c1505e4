"""Decode an audio file to the samples that a projector takes, and cut a recording at its pauses."""

import io
from collections.abc import Iterator
from itertools import chain, groupby

import av
import numpy as np
from numpy.typing import NDArray

from fitserve.protocol.errors import BadInputError, UndecodableError
from fitserve.protocol.tokens import SAMPLE_BYTES, WINDOW_SECONDS

# FFmpeg's names. Its other formats include playlists, which open further files and URLs.
CONTAINERS = "wav,mp3,flac,ogg,mov,matroska,aac,aiff"
UNREADABLE = "an audio file is damaged, or not one of WAV, MP3, FLAC, Ogg, M4A, MP4, WebM, AAC and AIFF"
SAMPLE_RATES = range(4_000, 384_001)
FULL_SCALE = 2**15
# A tag in the middle of a file, or a last frame that is cut off, reads as a bad packet.
TOLERATED_BAD_PACKETS = 2
TOLERATED_BAD_SHARE = 0.01

PAUSE_SEARCH_SECONDS = 5  # at the end of a window
PAUSES_PER_SECOND = 10


class TooLongError(Exception):
    pass


def decoded(data: bytes, rate: int, most_samples: int) -> bytes:
    """The mean of a file's channels, as 16-bit samples at this rate. Raises `TooLongError` as soon as it is."""
    samples = io.BytesIO()
    try:
        for block in _resampled(_frames(data), rate):
            mono = np.nan_to_num(block.mean(axis=1)).clip(-1, 1 - 1 / FULL_SCALE)
            samples.write(np.rint(mono * FULL_SCALE).astype(np.int16).tobytes())
            if samples.tell() > SAMPLE_BYTES * most_samples:
                raise TooLongError
    except MemoryError:
        raise
    except (av.FFmpegError, OSError, ValueError) as error:
        raise UndecodableError(UNREADABLE) from error
    if not samples.tell():
        raise BadInputError("an audio file has no sound in it; record it again")
    return samples.getvalue()


def cut_at_pauses(samples: bytes, rate: int) -> list[bytes]:
    """Cut decoded audio into windows, each at the quietest moment of its last seconds, so that words stay whole."""
    rest = np.frombuffer(samples, np.int16)
    longest, moment = WINDOW_SECONDS * rate, rate // PAUSES_PER_SECOND
    earliest = longest - PAUSE_SEARCH_SECONDS * rate
    windows = []
    while len(rest) > longest:
        latest = min(longest, len(rest) - rate)  # models make words up for a scrap of sound
        moments = rest[earliest : latest - (latest - earliest) % moment].reshape(-1, moment)
        end = earliest + int(moments.var(axis=1).argmin()) * moment + moment // 2
        windows.append(rest[:end].tobytes())
        rest = rest[end:]
    return [*windows, rest.tobytes()]


def _frames(data: bytes) -> Iterator[av.AudioFrame]:
    options = {"format_whitelist": CONTAINERS}
    with av.open(io.BytesIO(data), "r", container_options=options, metadata_errors="ignore") as container:
        stream = container.streams.best("audio")
        if not isinstance(stream, av.AudioStream) or not stream.codec_context:
            raise BadInputError("a file has no audio track that can be read; convert it to WAV, MP3 or FLAC")
        stream.codec_context.thread_count = 1
        good = bad = 0
        for packet in container.demux(stream):
            try:
                yield from stream.decode(packet)
                good += 1
            except av.InvalidDataError:
                bad += 1
        if bad > TOLERATED_BAD_PACKETS + TOLERATED_BAD_SHARE * good:
            raise BadInputError(UNREADABLE)


def _resampled(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[NDArray[np.float32]]:
    """Blocks with a column for each channel. Files that were joined can change their format on the way."""
    for (own_rate, *_), run in groupby(frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)):
        if own_rate not in SAMPLE_RATES:
            limits = f"{SAMPLE_RATES[0]:,} to {SAMPLE_RATES[-1]:,}"
            raise BadInputError(f"an audio file has {own_rate:,} samples a second; convert it to a rate from {limits}")
        resampler = av.AudioResampler("flt", rate=rate, frame_size=rate, threads=1)
        for frame in chain(run, [None]):  # the last flushes it
            for block in resampler.resample(frame):
                yield np.asarray(block.to_ndarray(), np.float32).reshape(block.samples, -1)
