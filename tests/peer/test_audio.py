"""The same clip and the same files give llama-server's greedy tokens."""

import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests import rig
from tests.heavy.support import MAY_BUILD_MODELS
from tests.rig.audio import CLIP, EXACT, audio_file, heard, sound, write_audio_projector
from tests.rig.server import free_port, serve, wait_until
from tests.rig.small_models import write_coder

pytestmark = MAY_BUILD_MODELS


def transcript(http, file):
    answer = http.post("/v1/audio/transcriptions", files={"file": file}, data={"temperature": "0", "max_tokens": "8"})
    return answer.raise_for_status().json()["text"].strip()


@contextmanager
def llama_server(*flags):
    port = free_port()
    command = [rig.llama_server(), "--port", str(port), *map(str, flags)]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http,
    ):

        def is_ready():
            with suppress(httpx.TransportError):
                return http.get("/health").status_code == 200

        try:
            wait_until(is_ready, 120)
            yield http
        finally:
            process.kill()


@pytest.mark.parametrize("kind", ["gemma4a", "gemma4ua", "qwen2a"])
def test_greedy_tokens_are_llama_servers(tmp_path, kind):
    model = write_coder(tmp_path / "listener.gguf")
    flags = "--mmproj", write_audio_projector(tmp_path / "ears.gguf", kind), *EXACT
    chats = [[CLIP], [audio_file(sound(35, pitch=150))], [CLIP, audio_file(sound(1, pitch=400), format="flac")]]
    with serve(model, *flags, folder=tmp_path) as server, llama_server("-m", model, *flags) as peer:
        for files in chats:
            length, text, logprob = heard(peer, *files)
            assert heard(server.http, *files) == (length, text, pytest.approx(logprob, abs=0.001))
        assert transcript(server.http, CLIP) == transcript(peer, CLIP)
