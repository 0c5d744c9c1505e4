"""Which cards hold a model, against what the driver has handed out."""

import pytest

from tests import rig
from tests.heavy.cuda.support import answer, on_cuda, status_of
from tests.heavy.support import plan
from tests.rig.cuda import cuda_environment
from tests.rig.server import wait_until
from tests.serving.support import steer


def held(folder):
    return [rig.held_mib(folder, card) for card in range(2)]


@pytest.mark.parametrize("nvml", [False, True])
def test_a_card_with_a_limit_of_nothing_is_untouched_until_the_limit_moves(tmp_path, nvml):
    flags = "--max-vram=CUDA0=0,CUDA1=8GiB", "-ngl=all", "--pin=gpu_layers"
    with on_cuda(tmp_path, "llama3-8b", "16303,12288", *flags, context_mib=400, nvml=nvml) as server:
        assert not rig.was_touched(tmp_path, 0)
        assert 7800 < held(tmp_path)[1] <= 8192
        assert status_of(server)["warnings"] == []
        assert server.metric("device_limit_bytes", device="CUDA1", limit="max_vram") == 2**33

        refused = server.http.post("/limits", json={"max_vram": "CUDA2=0"})
        assert refused.status_code == 400 and "the GPUs are CUDA0, CUDA1" in refused.text
        steer(server, "/limits", max_vram="CUDA0=50%,CUDA1=0")
        answer(server)
        assert held(tmp_path) == [pytest.approx(8000, abs=152), 0]
        assert server.status()["limits"]["max_vram"] == "CUDA0=50%,CUDA1=0B"


def test_a_model_waits_on_the_slow_card_until_the_fast_one_is_free(tmp_path):
    for card, bits in enumerate((128, 384)):
        (tmp_path / f"SIM{card}.bus").write_text(str(bits))
    flags = "-c=8192", "--comeback-seconds=0.2"
    with on_cuda(tmp_path, "llama3-8b", "16303,8192", *flags, tenants=[0, 8000], context_mib=400, nvml=True) as server:
        assert status_of(server)["effective"]["devices"] == ["CUDA0"]
        rig.set_tenant(tmp_path, 0, 1)
        wait_until(lambda: status_of(server)["state"] == "ready" and held(tmp_path)[0] == 0, 60)
        answer(server)
        assert (status_of(server)["effective"]["devices"], status_of(server)["degraded"]) == (["CUDA1"], False)


def test_two_models_that_each_fit_one_card_both_load_at_start(tmp_path):
    with on_cuda(tmp_path, "llama3-8b gemma4-12b", "12288,12288", "-c=16384", context_mib=400) as server:
        models = server.status()["models"]
        assert [(model["state"], model["changes"]) for model in models] == [("ready", [])] * 2


def test_the_pipeline_goes_before_a_named_context(tmp_path):
    with on_cuda(tmp_path, "llama3-8b", "12288,12288", "-c=131072", "-ub=1024", context_mib=400) as server:
        answer(server)
        status = status_of(server)
        assert [change["setting"] for change in status["changes"]] == ["pipeline"]
        assert (status["degraded"], len(status["attempts"])) == (False, 1)


def test_assumed_cards_count_the_pipelines_copies_as_cuda_does(tmp_path):
    model_and_flags = rig.model("llama3-8b"), "-c=65536", "--tensor-split=1,1"
    present = plan(*model_and_flags, folder=tmp_path, env=cuda_environment("12288,12288", tmp_path))
    assumed = plan(*model_and_flags, "--assume-gpu=12GiB,12GiB", folder=tmp_path, env={})
    workspaces = [[usage["compute"] for usage in document["memory"]] for document in (present, assumed)]
    assert workspaces[1] == pytest.approx(workspaces[0], rel=0.01)


def test_cached_experts_are_pinned(tmp_path):
    flags = "--cpu-moe-layers=2", "--moe-cache=512MiB", "-ub=32", "-c=2048"
    with on_cuda(tmp_path, "qwen3-30b-a3b", "24564", *flags) as server:
        status = status_of(server)
        assert (status["effective"]["load_mode"], status["changes"], len(status["attempts"])) == ("none", [], 1)
        assert status["attempts"][0]["actual"][-1]["mapped"] == 0
