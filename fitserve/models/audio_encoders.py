"""Which projectors hear audio in a prompt, and at what sample rate.

The engine tells the rate only of a loaded projector, and aborts on audio for one that takes only a live stream.
"""

from pathlib import Path

from fitserve.models.errors import ModelError
from fitserve.models.gguf import read_header

_WHISPERS = ("ultravox", "voxtral", "qwen2a", "qwen2.5o", "qwen3a", "glma", "meralion", "musicflamingo", "higgs_audio")
_CONFORMERS = ("gemma4a", "lfm2a", "lfm3a", "d1omni_a", "granite_speech", "parakeet", "nemotron_transcribe")
SAMPLE_RATES = {
    **dict.fromkeys((*_WHISPERS, *_CONFORMERS, "gemma4ua", "dots3note_a"), 16_000),
    **dict.fromkeys(("mimo_audio", "vibevoice_asr"), 24_000),
}


def sample_rate_of(projector: Path) -> int:
    """0 for a projector that does not hear, or that cannot be read."""
    try:
        keys = read_header(projector).metadata
    except ModelError:  # its load says what is wrong
        return 0
    kind = keys.get("clip.projector_type") or keys.get("clip.audio.projector_type")
    return SAMPLE_RATES.get(str(kind), 0) if keys.get("clip.has_audio_encoder") else 0
