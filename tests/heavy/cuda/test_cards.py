"""Touching a card costs memory."""

import json
import re

import pytest

from tests import rig
from tests.heavy.cuda.support import answer, on_cuda, status_of
from tests.heavy.support import MIB, fitserve
from tests.rig.cuda import cuda_environment
from tests.rig.server import wait_until

with_and_without_nvml = pytest.mark.parametrize("nvml", [False, True])


@pytest.mark.parametrize(("mib", "context_mib", "nvml"), [("10240", 550, False), ("6144,6144", 900, True)])
def test_models_swap_on_full_cards(tmp_path, mib, context_mib, nvml):
    with on_cuda(tmp_path, "llama3-8b gemma4-12b", mib, context_mib=context_mib, nvml=nvml) as server:
        first = status_of(server)["effective"]
        for model in ("gemma4-12b", "llama3-8b"):
            answer(server, model)
        assert (status_of(server)["effective"], status_of(server, 1)["effective"]["gpu_layers"]) == (first, 49)
        assert server.metric("fallbacks_total") == server.metric("load_attempts_total", outcome="failed") == 0
        assert "warning" not in server.log()


@with_and_without_nvml
@pytest.mark.parametrize("full", [0, 1])
def test_a_full_card_is_passed_over_and_the_others_keep_their_names(tmp_path, full, nvml):
    tenants = [8000 * (card == full) for card in range(3)]
    with on_cuda(tmp_path, "llama3-8b", "8192,8192,4096", tenants=tenants, context_mib=300, nvml=nvml) as server:
        answer(server)
        used = [f"CUDA{card}" for card in range(3) if card != full]
        assert status_of(server)["effective"]["devices"] == used
        assert [server.metric("overhead_bytes", device=name, kind="driver") for name in used] == [300 * MIB] * 2
        assert f"CUDA{full} has no room" in status_of(server)["warnings"][0]
        assert not rig.was_touched(tmp_path, full)


@with_and_without_nvml
def test_a_card_that_is_not_named_is_never_touched_and_failures_name_the_right_one(tmp_path, nvml):
    rig.set_hidden(tmp_path, 3000, 0)
    reordered = {"CUDA_VISIBLE_DEVICES": "2,0"}
    with on_cuda(
        tmp_path, "llama3-8b", "12288,8192,24564", "--devices=CUDA1", env=reordered, context_mib=400, nvml=nvml
    ) as server:
        answer(server)
        status = status_of(server)
        failure = status["attempts"][0]["failure"]
        assert failure["device"] == "CUDA1"
        assert set(re.findall(r"(?:CUDA|device:? )(\d)", failure["words"])) == {"1"}
        assert [rig.was_touched(tmp_path, card) for card in range(3)] == [True, False, False]
        assert [device["name"] for device in status["devices"]] == ["CUDA0"] * nvml + ["CUDA1", "CPU"]


@with_and_without_nvml
def test_with_the_only_card_full_the_cpu_serves_until_it_is_free(tmp_path, nvml):
    flags = "--comeback-seconds=0.2", "-c=2048"
    with on_cuda(tmp_path, "smollm2-135m", "8192", *flags, tenants=[8100], context_mib=400, nvml=nvml) as server:
        answer(server)
        assert "the CPU serves" in server.log() and not rig.was_touched(tmp_path)
        rig.set_tenant(tmp_path, 1000)
        wait_until(lambda: status_of(server)["effective"]["gpu_layers"] == 31, 60)
        answer(server)
        assert (status_of(server)["warnings"], server.metric("device_other_programs_bytes", device="CUDA0")) == (
            [],
            pytest.approx(1000 * MIB, abs=8 * MIB),
        )


def test_max_vram_holds_the_context_too(tmp_path):
    with on_cuda(tmp_path, "llama3-8b", "24564", "--max-vram=8GiB", context_mib=1000):
        assert 8000 < rig.held_mib(tmp_path) <= 8192


def test_devices_survives_a_full_card(tmp_path):
    env = cuda_environment("8192,8192", tmp_path, context_mib=400)
    rig.set_tenant(tmp_path, 8000, 1)
    seen = json.loads(fitserve("devices", "--json", folder=tmp_path, env=env).stdout)["devices"]
    assert [(device["name"], device["total"] // MIB, device["free"] // MIB) for device in seen] == [
        ("CUDA0", 8192, 7792),
        ("CUDA1", 8192, 0),
    ]


def test_a_failed_start_gives_the_drivers_reason_everywhere(tmp_path):
    with on_cuda(tmp_path, "tiny-sliding", "8192", env={"CUDA_VISIBLE_DEVICES": "7"}) as server:
        (warning,) = status_of(server)["warnings"]
        assert "no CUDA-capable device" in warning and "CUDA_VISIBLE_DEVICES is set to '7'" in warning
        assert server.log().count(warning) == 1
    env = cuda_environment("", tmp_path)
    assert "no CUDA-capable device" in fitserve("plan", rig.model("tiny-sliding"), folder=tmp_path, env=env).stdout
