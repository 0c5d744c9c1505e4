"""A card that charges each process for a context, and failures that only real cards have."""

import signal

import pytest

from fitserve.fit.budget import Limits
from fitserve.fit.sizes import MiB, parse_amount
from tests.supervisor.stage import CARD_MIB, Stage, on_a_loop, until
from tests.supervisor.stub_worker import GPU

CONTEXT_MIB = 700  # more than the margin, so that a loaded model leaves no room for another


def on_a_card(folder, models=None, **policy):
    stage = Stage(folder, models, **policy)
    stage.set("context", CONTEXT_MIB)
    return stage


@pytest.mark.parametrize("tenant", [0, 3000])
@on_a_loop
async def test_a_contexts_size_is_measured_and_not_laid_to_other_programs(tmp_path, tenant):
    stage = on_a_card(tmp_path)
    stage.set("tenant", tenant)
    async with stage:
        await stage.ready()
        status = stage.status()
        assert status.attempts[-1].actual[0].driver == CONTEXT_MIB * MiB
        assert status.devices[0].other_programs == tenant * MiB


@on_a_loop
async def test_models_swap_though_the_first_leaves_no_room_for_a_context(tmp_path):
    async with on_a_card(tmp_path, {"a": {}, "b": {}}) as stage:
        first = await stage.ready()
        for model in "baba":
            await stage.ask(model=model)
            status = stage.status(model)
            assert (status.effective, status.warnings, status.load_attempts["failed"]) == (first, (), 0)


@on_a_loop
async def test_models_that_share_a_card_leave_room_for_each_others_context(tmp_path):
    stage = on_a_card(tmp_path, {"a": {}, "b": {}})
    stage.set("card", 24000)
    async with stage:
        await stage.ready()
        a, b = (stage.status(model) for model in "ab")
        assert (a.state, b.state, a.effective.gpu_layers, b.effective.gpu_layers) == ("ready", "ready", 33, 33)
        assert a.effective.context == pytest.approx(b.effective.context, rel=0.02)


@pytest.mark.parametrize("free", [100, CONTEXT_MIB + 100])
@on_a_loop
async def test_a_full_card_is_left_alone_until_it_has_room(tmp_path, free):
    stage = on_a_card(tmp_path, {"a": {"context": 8192}}, comeback_seconds=0.02)
    stage.set("tenant", CARD_MIB - free)
    async with stage:
        assert (await stage.ready()).devices == ()
        await stage.ask()
        assert not (tmp_path / f"touched.{stage.life().snapshot.worker.pid}").exists()
        assert "the CPU serves" in stage.status().warnings[0]
        stage.set("tenant", 0)
        await until(lambda: stage.status().effective.gpu_layers == 33)
        await stage.ask()
        assert (stage.status().warnings, stage.status().degraded) == ((), False)


@on_a_loop
async def test_a_card_that_fills_while_the_worker_is_down_costs_no_answer(tmp_path):
    async with on_a_card(tmp_path, comeback_seconds=0.02) as stage:
        first = await stage.ready()
        stage.set("tenant", CARD_MIB)
        stage.signal(signal.SIGKILL)
        await stage.ask(tokens=50)
        assert stage.status().effective.devices == () and stage.status().degraded
        stage.set("tenant", 0)
        await until(lambda: stage.status().effective == first and not stage.status().degraded)


@pytest.mark.parametrize(("failures", "left"), [(1, 31), (2, 7), (4, 0)])
@on_a_loop
async def test_what_only_guesses_cost_is_paid_by_guessing_less(tmp_path, failures, left):
    stage = Stage(tmp_path)
    stage.arm("guesses", *["runtime_oom"] * failures)
    async with stage:
        settings, first = await stage.ready(), stage.status().attempts[0].settings
        assert (settings.speculation, settings.ubatch) == (left, 512) and settings.context >= first.context
        assert {each.cause for each in stage.status().fallbacks} == {"guesses"}


@on_a_loop
async def test_pinned_guesses_are_paid_for_with_margin(tmp_path):
    stage = Stage(tmp_path, {"a": {"speculation": 63, "pin": ("speculation",)}})
    stage.arm("guesses", "runtime_oom")
    async with stage:
        settings = await stage.ready()
        assert settings.speculation == 63 and settings.context < stage.status().attempts[0].settings.context


@pytest.mark.parametrize(("tenant", "margin"), [(2000, 512), (0, 1024)])
@on_a_loop
async def test_a_spill_doubles_the_margin_only_if_no_neighbour_explains_it(tmp_path, tenant, margin):
    async with Stage(tmp_path) as stage:
        await stage.ready()
        stage.set("tenant", tenant)
        stage.arm("step", "spill")
        await stage.ask()
        status = stage.status()
        assert (status.devices[0].name, status.devices[0].budget) == (GPU, (CARD_MIB - tenant - margin) * MiB)
        assert [(each.cause, each.setting) for each in status.fallbacks] == [("spill", "context")]


@on_a_loop
async def test_a_load_that_spills_with_no_margin_gets_one(tmp_path):
    stage = Stage(tmp_path, limits=Limits(margin=parse_amount("0")))
    stage.arm("load", "spill")
    async with stage:
        assert (await stage.ready()).context < stage.status().attempts[0].settings.context


@on_a_loop
async def test_a_load_that_waits_for_the_systems_shader_compiler_is_no_hang(tmp_path):
    stage = Stage(tmp_path, hang_seconds=0.4)
    stage.arm("load", "nap")
    async with stage:
        await stage.ready()
        assert stage.status().load_attempts == {"loaded": 1, "failed": 0}


@pytest.mark.parametrize("fault", ["segv", "kill"])
@on_a_loop
async def test_a_crash_while_bandwidth_is_measured_costs_no_setting(tmp_path, fault):
    stage = Stage(tmp_path)
    armed = stage.arm("measure", fault)
    async with stage:
        await stage.ask()
        assert not armed.exists()
        assert (stage.status().degraded, stage.status().load_attempts) == (False, {"loaded": 1, "failed": 0})
