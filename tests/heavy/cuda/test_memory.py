"""What the backend really takes, and what happens past the card's size."""

import pytest

from tests import rig
from tests.heavy.cuda.support import answer, on_cuda, status_of
from tests.heavy.support import MIB, plan
from tests.rig.cuda import cuda_environment
from tests.rig.drafts import KINDS
from tests.rig.server import wait_until
from tests.serving.support import in_workers

MODELS = ["llama3-8b", "gemma4-12b", "qwen3-30b-a3b", "qwen35-9b-1m", "smollm2-135m"]
DRAFTED = [*(("llama3-8b", kind) for kind in KINDS), ("qwen35-9b-1m", "dflash")]


@pytest.mark.parametrize(("name", "draft"), [*((name, None) for name in MODELS), *DRAFTED])
def test_the_prediction_is_within_two_percent_of_what_the_driver_handed_out(tmp_path, name, draft):
    flags = [f"--draft={rig.model(f'{draft}-{name}')}", "-c=8192"] if draft else []
    with on_cuda(tmp_path, name, "24564", *flags, context_mib=400) as server:
        answer(server, tokens=100)
        assert status_of(server)["effective"]["mtp"] == bool(draft)
        predicted = server.metric("memory_bytes", device="CUDA0", stage="predicted") / MIB
        driver, scratch = (server.metric("overhead_bytes", kind=kind) / MIB for kind in ("driver", "scratch"))
        held, pool = rig.held_mib(tmp_path), rig.held_mib(tmp_path, pool=True)
        print(f"{name}: {predicted:.0f} MiB predicted, {held - 400 - pool:.0f} handed out, {pool:.0f} in the pool")
        assert predicted == pytest.approx(held - 400 - pool, rel=0.02)
        assert (driver, scratch) == (400, pytest.approx(pool, abs=48))


@pytest.mark.parametrize(("capability", "overcommit"), [(70, False), (70, True), (60, False)])
def test_an_old_card_pays_for_guesses_by_guessing_less(tmp_path, capability, overcommit):
    with on_cuda(tmp_path, "gemma4-12b", "12288", capability=capability, overcommit=overcommit) as server:
        ready = status_of(server)
        answer(server, tokens=300)
        assert status_of(server)["attempts"] == ready["attempts"]
        assert ready["effective"]["context"] >= ready["attempts"][0]["settings"]["context"]
        assert (ready["effective"]["ubatch"], {fallback["cause"] for fallback in ready["fallbacks"]}) == (
            512,
            {"guesses"},
        )


def test_a_spill_costs_context_until_it_ends(tmp_path):
    with on_cuda(tmp_path, "llama3-8b", "12288", "--comeback-seconds=1", context_mib=300, overcommit=True) as server:
        first = status_of(server)["effective"]
        rig.set_tenant(tmp_path, 2500)
        wait_until(lambda: status_of(server)["effective"] != first, 90)
        answer(server)
        assert (
            server.metric("fallbacks_total") == server.metric("fallbacks_total", cause="spill", setting="context") == 1
        )
        assert 12288 - 2500 - 600 < rig.held_mib(tmp_path) < 12288 - 2500
        rig.set_tenant(tmp_path, 0)
        wait_until(lambda: status_of(server)["effective"] == first, 90)


@pytest.mark.parametrize(("overcommit", "tenant"), [(True, 400), (False, 4000)])
def test_a_neighbour_that_causes_no_spill_changes_nothing(tmp_path, overcommit, tenant):
    eager = in_workers(tmp_path, "from fitserve.engine.measure import spill; spill.LOOK_EVERY_SECONDS = 0")
    with on_cuda(tmp_path, "smollm2-135m", "800", "--margin=450MiB", env=eager, overcommit=overcommit) as server:
        rig.set_tenant(tmp_path, tenant)
        answer(server, tokens=200)
        assert len(status_of(server)["attempts"]) == 1


@pytest.mark.parametrize(("name", "mib"), [("gemma4-12b", 8704), ("llama3-8b", 8192), ("qwen35-9b-1m", 12288)])
def test_an_assumed_gpu_promises_a_little_less_than_cuda_holds(tmp_path, name, mib):
    model = rig.model(name), "--kv-type=q8_0"
    real = plan(*model, folder=tmp_path, env=cuda_environment(str(mib), tmp_path, context_mib=400))["settings"]
    assumed = plan(*model, f"--assume-gpu={mib}MiB", folder=tmp_path)["settings"]
    assert 0.7 * real["context"] <= assumed["context"] <= real["context"]


def test_a_named_cache_type_without_a_kernel_is_warned_of(tmp_path):
    with on_cuda(tmp_path, "smollm2-135m", "8192", "--kv-type=iq4_nl") as server:
        (warning,) = status_of(server)["warnings"]
        assert "attention is computed on the CPU" in warning and warning in server.log()


def test_no_cache_type_is_chosen_that_would_put_attention_on_the_cpu(tmp_path):
    env = cuda_environment("1500", tmp_path)
    chosen, named = (
        plan(rig.model("wide-heads"), *flags, folder=tmp_path, env=env) for flags in ((), ("--kv-type=q8_0",))
    )
    assert (chosen["settings"]["kv_type"], chosen["warnings"]) == ("f16", [])
    assert chosen["settings"]["context"] < 32768, "so a quantized cache was the next step"
    assert "attention is computed on the CPU" in named["warnings"][0]
