"""An operator's loads, unloads, limits and forgetting."""

import asyncio
import signal

import pytest

from fitserve.fit.budget import Limits
from fitserve.fit.learned_limits import LearnedLimits
from fitserve.protocol.errors import BadInputError, ContextExceededError, UnavailableError, UnknownModelError
from fitserve.supervisor.ledger import Ledger
from fitserve.supervisor.states import State
from tests.supervisor.stage import Stage, expected, on_a_loop, read_all, until


def kinds(stage, model="a"):
    return [each.kind for each in stage.status(model).happenings]


@on_a_loop
async def test_an_unload_waits_for_answers_frees_the_card_and_a_request_loads_again(tmp_path):
    async with Stage(tmp_path, {"a": {"load": "start"}}) as stage:
        stage.set("context", 400)
        first = await stage.ready()
        stage.arm("step", "wait")
        answer = stage.ask_meanwhile()
        await until(lambda: stage.status().requests)
        unload = asyncio.create_task(stage.fleet.unload("a"))
        await stage.reaches(State.DRAINING)
        assert not unload.done()
        stage.open_gate()
        await asyncio.gather(answer, unload)
        assert (stage.held_mib(), stage.fleet.ready, kinds(stage)) == (0, True, ["unloaded"])

        stage.arm("load", "wait")
        answer = stage.ask_meanwhile()
        assert [each.waits_for for each in await until(lambda: stage.status().requests)] == ["load"]
        stage.open_gate()
        await answer
        assert (stage.status().effective, stage.status().evictions) == (first, 0)


@on_a_loop
async def test_a_load_names_a_model_exactly_is_no_request_and_tries_a_failed_model_at_once(tmp_path):
    async with Stage(tmp_path, {"a": {"load": "demand"}}) as stage:
        for action in (stage.fleet.load, stage.fleet.unload, stage.fleet.forget):
            with pytest.raises(UnknownModelError):
                await action("org/repo")
        stage.arm("load", "wait", "not_memory")
        load = asyncio.create_task(stage.fleet.load("a"))
        await stage.reaches(State.LOADING)
        assert (stage.status().requests, stage.status().requests_waiting) == ((), 0)
        stage.open_gate()
        with pytest.raises(UnavailableError, match="not_memory"):
            await load
        assert [await stage.fleet.load("a"), await stage.fleet.load("a")] == ["a", "a"]
        assert stage.status().load_attempts == {"loaded": 1, "failed": 1}


@pytest.mark.parametrize("requested", [{}, {"context": 50000}])
@on_a_loop
async def test_a_limit_is_a_choice_that_answers_survive_and_that_can_be_lifted(tmp_path, requested):
    async with Stage(tmp_path, {"a": requested}, comeback=False) as stage:
        first = await stage.ready()
        async with stage.answer(tokens=5000, logprobs=20) as answer:  # nobody reads it yet, so it cannot end
            await stage.limit(max_vram="8GiB")
            assert 7000 < stage.held_mib() <= 8192
            assert {each.reason.partition(";")[0] for each in stage.status().changes} == {"to stay within max_vram"}
            await stage.fleet.unload("a")
            await stage.fleet.load("a")
            assert stage.held_mib() <= 8192
            await stage.limit(max_vram=None)
            assert [token.id for token in await answer.read()][:50] == expected((1,), 50)
        status = stage.status()
        assert (status.effective, status.fallbacks, status.degraded) == (first, (), False)
        assert kinds(stage) == ["limit", "unloaded", "limit"] and status.refits["limit"] == 2
        assert status.happenings[0].why.startswith("refitting for new limits (max_vram 8GiB): ")


@on_a_loop
async def test_a_limit_that_changes_no_setting_costs_no_reload(tmp_path):
    async with Stage(tmp_path, {"a": {"context": 4096}}) as stage:
        await stage.limit(max_vram="10GiB")
        status = stage.status()
        assert (len(status.attempts), status.happenings, status.devices[0].budget) == (1, (), 10 * 2**30)


@pytest.mark.parametrize("load", ["start", "demand"])
@on_a_loop
async def test_a_limit_that_nothing_can_meet_changes_nothing(tmp_path, load):
    async with Stage(tmp_path, {"a": {"load": load, "gpu_layers": 99, "pin": ("gpu_layers",)}}) as stage:
        await stage.ready()
        before, held = stage.status().attempts, stage.held_mib()
        with pytest.raises(BadInputError, match=r"a cannot be served with max_vram 1GiB: nothing fits.*gpu_layers"):
            await stage.limit(max_vram="1GiB")
        assert (stage.fleet.limits, stage.status().attempts, stage.held_mib()) == (Limits(), before, held)
        await stage.ask()


@on_a_loop
async def test_a_limit_can_be_set_while_another_program_has_the_card(tmp_path):
    async with Stage(tmp_path, {"a": {"gpu_layers": 99, "pin": ("gpu_layers",)}}) as stage:
        await stage.fleet.unload("a")
        stage.set("tenant", 11000)
        await stage.limit(max_vram="8GiB")
        stage.set("tenant", 0)
        await stage.ask()
        assert 7000 < stage.held_mib() <= 8192


@pytest.mark.parametrize("limit", [{"max_vram": "14GiB"}, {"margin": "9GiB"}])
@on_a_loop
async def test_models_share_a_limit_and_get_back_what_they_had(tmp_path, limit):
    async with Stage(tmp_path, {"a": {}, "b": {}}) as stage:
        stage.set("card", 24000)
        await stage.ready()
        first = [stage.status(each).effective.context for each in "ab"]
        await stage.limit(**limit)
        contexts = [stage.status(each).effective.context for each in "ab"]
        assert 13000 < stage.held_mib() <= (14336 if "max_vram" in limit else 24000 - 9216)
        assert contexts[0] == pytest.approx(contexts[1], rel=0.1)
        await stage.limit(**dict.fromkeys(limit))
        assert [stage.status(each).effective.context for each in "ab"] == pytest.approx(first, rel=0.02)
        assert not any(each.fallbacks or each.load_attempts["failed"] for each in stage.fleet.status())


@pytest.mark.parametrize(
    "faults", [("plan", "kill"), ("plan", "wait", "kill"), ("load", "kill"), ("load", "not_memory")], ids=str
)
@on_a_loop
async def test_a_limit_holds_whatever_befalls_the_refit(tmp_path, faults):
    async with Stage(tmp_path) as stage:
        await stage.ready()
        stage.arm(*faults)
        stage.open_gate()
        await stage.limit(max_vram="8GiB")
        assert stage.status().state == "ready" and 7000 < stage.held_mib() <= 8192
        stage.signal(signal.SIGKILL)
        await stage.ask()
        assert stage.held_mib() <= 8192


@on_a_loop
async def test_what_fails_under_a_limit_is_not_taught_to_a_start_without_it(tmp_path):
    async with Stage(tmp_path, comeback=False) as stage:
        first = await stage.ready()
        stage.arm("load", "compute")
        await stage.limit(margin="0")
        assert stage.status().degraded
    async with Stage(tmp_path) as stage:
        assert (await stage.ready(), stage.status().degraded) == (first, False)


@on_a_loop
async def test_lessons_outlast_a_limit_and_go_when_they_are_forgotten(tmp_path):
    async with Stage(tmp_path, comeback=False) as stage:
        stage.set("hidden", 3000)
        taught = await stage.ready()
        gpu = stage.status().devices[0]
        assert gpu.unusable == 3000 * 2**20 and gpu.free < 600 * 2**20
        assert "after a failure (kv_cache)" in [each.reason for each in stage.status().changes]
        for size in ("10GiB", "6GiB", None):
            await stage.limit(max_vram=size)
        await stage.fleet.unload("a")
        await stage.fleet.load("a")
        status = stage.status()
        assert (status.effective, status.degraded, status.load_attempts["failed"]) == (taught, True, 1)
        assert {each.count for each in status.fallbacks} == {1}

        stage.set("hidden", 0)
        assert await stage.fleet.forget(None) == ["a"]
        assert stage.status().effective.context > taught.context and not stage.status().degraded
        assert stage.life().snapshot.load.learned == LearnedLimits()
        assert [each.attempt.outcome for each in Ledger(tmp_path / "state").history()] == ["loaded"]


@on_a_loop
async def test_only_an_answer_that_went_on_counts_as_replayed(tmp_path):
    async with Stage(tmp_path) as stage:
        await stage.ready()
        stage.arm("step", "kill", "kill")
        await stage.ask()
        assert stage.status().replays == 1

        last = stage.arm("step", "kill", "wait", "kill")
        async with stage.answer() as answer:
            await until(lambda: stage.status().load_attempts["loaded"] == 4 and stage.status().state == "ready")
            assert [each.waits_for for each in stage.status().requests] == ["replay"] and last.exists()
            stage.arm("load", "not_memory")
            stage.open_gate()
            with pytest.raises(UnavailableError):
                await read_all(answer)
        assert stage.status().replays == 1


@on_a_loop
async def test_a_limit_waits_for_an_answer_that_it_would_cut_and_newcomers_must_fit_it(tmp_path):
    async with Stage(tmp_path, {"a": {"gpu_layers": -1, "pin": ("gpu_layers",)}}) as stage:
        first = (await stage.ready()).context
        long_prompt = [1] * (first - 6000)
        async with stage.answer(long_prompt, 400, logprobs=20) as answer:  # which stays unread, and so cannot end
            limit = asyncio.create_task(stage.limit(max_vram="6GiB"))
            coming = await until(lambda: stage.life().answers.coming_context)
            await stage.ask()
            with pytest.raises(ContextExceededError):
                await stage.ask([1] * coming)
            assert (limit.done(), stage.status().effective.context) == (False, first)
            assert stage.status().requested.context == first and "limits wait" in stage.status().warnings[0]
            assert await read_all(answer) == expected(long_prompt, 400)
        await limit
        assert not stage.status().warnings
        with pytest.raises(ContextExceededError, match="to stay within max_vram"):
            await stage.ask([1] * first)
        assert stage.status().effective.context == coming < len(long_prompt)
