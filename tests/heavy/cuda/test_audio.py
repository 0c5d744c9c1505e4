"""An audio encoder of real size on the CUDA backend: what it takes, and where it goes when that is not there."""

import pytest

from tests import rig
from tests.heavy.cuda.support import on_cuda, status_of
from tests.heavy.support import MIB, plan, planned_bytes
from tests.rig.audio import REAL_SIZES, about, audio_file, sound, write_audio_projector
from tests.rig.cuda import cuda_environment

CARD_MIB = 4096
SMOLLM_WIDTH = 576


def projector_flag(folder, kind="gemma4a", sees=False):
    sizes = REAL_SIZES[kind] | {"output": SMOLLM_WIDTH}
    path = write_audio_projector(folder / "ears.gguf", kind, hollow=True, sees=sees, **sizes)
    return f"--projector={path}"


def listen(server, seconds):
    body = {"messages": about(audio_file(sound(seconds))), "max_tokens": 2, "ignore_eos": True}
    assert server.http.post("/v1/chat/completions", json=body).json()["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize(("kind", "sees"), [("gemma4a", False), ("gemma4a", True), ("qwen2a", False)])
def test_the_prediction_is_within_two_percent_and_no_clip_takes_more_than_the_proof(tmp_path, kind, sees):
    with on_cuda(tmp_path, "smollm2-135m", str(CARD_MIB), "-c=4096", projector_flag(tmp_path, kind, sees)) as server:
        assert status_of(server)["effective"]["projector_on_gpu"]
        proved = rig.held_mib(tmp_path)
        for seconds in (3, 100, 29):
            listen(server, seconds)
        predicted = server.metric("memory_bytes", device="CUDA0", stage="predicted") / MIB
        held, pool = rig.held_mib(tmp_path), rig.held_mib(tmp_path, pool=True)
        print(f"{kind}: {predicted:.0f} MiB predicted, {held - pool:.0f} handed out, {pool:.0f} in the pool")
        assert predicted == pytest.approx(held - pool, rel=0.02)
        assert held <= proved


def test_an_encoder_that_runs_out_of_memory_moves_to_the_host(tmp_path):
    flags = "-c=4096", "--margin=16MiB", projector_flag(tmp_path)
    roomy = tmp_path / "roomy"
    with on_cuda(roomy, "smollm2-135m", str(CARD_MIB), *flags):
        buffers = rig.held_mib(roomy) - rig.held_mib(roomy, pool=True)
    rig.set_hidden(tmp_path, int(CARD_MIB - buffers + 20))  # its weights still fit, and its workspace does not
    with on_cuda(tmp_path, "smollm2-135m", str(CARD_MIB), *flags) as server:
        failed, loaded = status_of(server)["attempts"]
        assert failed["failure"]["cause"] == "projector"
        assert loaded["settings"] == failed["settings"] | {"projector_on_gpu": False}
        listen(server, 0.5)


def test_the_host_is_asked_for_what_the_card_would_hold(tmp_path):
    """The workspace is that of the largest picture, which the audio encoder's hides from the engine's dry run."""
    flags = rig.model("smollm2-135m"), "-c=4096", "-fa=on", projector_flag(tmp_path, sees=True)
    env = cuda_environment(str(CARD_MIB), tmp_path)
    on_card, on_host = (plan(*flags, *more, folder=tmp_path, env=env) for more in ((), ("--no-mmproj-offload",)))
    freed = planned_bytes(on_card, "CUDA0") - planned_bytes(on_host, "CUDA0")
    assert planned_bytes(on_host, "CPU") - planned_bytes(on_card, "CPU") == pytest.approx(freed, rel=0.1)
