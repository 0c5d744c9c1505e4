"""Who is blamed when a worker dies or hangs, and what that costs the others."""

import asyncio
import signal
from array import array

import pytest

from fitserve.protocol.errors import PoisonousRequestError, UnavailableError
from fitserve.protocol.tokens import Prompt
from tests.supervisor.stage import Stage, expected, on_a_loop, read_all, until
from tests.supervisor.stub_worker import POISON


def unharmed(stage, first):
    status = stage.status()
    return (status.effective, status.fallbacks, status.degraded, stage.fleet.ready) == (first, (), False, True)


@pytest.mark.parametrize("fault", ["kill", "segv", "stop", "block", "spin", "garble", "orphan"])
@on_a_loop
async def test_an_answer_outlives_a_worker_that_fails_in_any_way(tmp_path, fault):
    async with Stage(tmp_path, hang_seconds=0.1 if fault == "spin" else 0.4) as stage:
        first = await stage.ready()
        async with stage.answer(tokens=200) as answer:
            begun = [token.id for token in await answer.read()]
            stage.arm("step", fault)
            assert begun + await read_all(answer) == expected([1], 200)
        assert unharmed(stage, first)
        assert stage.status().worker_restarts >= stage.status().replays >= 1


@pytest.mark.parametrize(
    ("fault", "with_progress"), [("kill", True), ("kill", False), ("block", False), ("segv", True)]
)
@on_a_loop
async def test_a_lone_request_is_not_blamed_for_outside_faults_or_for_crashes_that_it_got_past(
    tmp_path, fault, with_progress
):
    async with Stage(tmp_path, hang_seconds=0.4) as stage:
        first, said = await stage.ready(), []
        stage.arm("step", *[fault] * (1 if with_progress else 3))
        async with stage.answer(tokens=500) as answer:
            for restarts in (1, 2) if with_progress else ():
                await until(lambda: stage.status().worker_restarts >= restarts and stage.status().requests_running)  # noqa: B023
                stage.arm("step", fault)
            assert said + await read_all(answer) == expected([1], 500)
        assert unharmed(stage, first)
        assert stage.status().worker_restarts >= 3


@on_a_loop
async def test_requests_that_crash_the_engine_lower_nothing_and_never_end_the_server(tmp_path):
    async with Stage(tmp_path) as stage:
        first = await stage.ready()
        others = [stage.ask_meanwhile([7], 300) for _ in range(2)]
        for _ in range(5):  # more crashes without a token than a model is given up after
            with pytest.raises(PoisonousRequestError):
                await stage.ask([POISON, 1])
            await asyncio.gather(*others)
        await stage.ask()
        assert unharmed(stage, first)


@on_a_loop
async def test_an_input_to_embed_that_crashes_the_engine_is_the_only_one_refused(tmp_path):
    async def embed(token):
        async with stage.fleet.lease("a") as model:
            return await model.embed([Prompt(array("i", [token]))])

    async with Stage(tmp_path) as stage:
        first = await stage.ready()
        stage.arm("embed", "kill", "kill", "kill")
        results = await asyncio.gather(*map(embed, [1, POISON, 2]), return_exceptions=True)
        assert list(map(type, results)) == [list, PoisonousRequestError, list]
        assert unharmed(stage, first)


@on_a_loop
async def test_a_failure_with_a_remedy_is_the_settings_fault(tmp_path):
    async with Stage(tmp_path) as stage:
        await stage.ready()
        stage.arm("step", "graph_realloc", "graph_realloc")
        await stage.ask()
        assert [(each.cause, each.setting) for each in stage.status().fallbacks if each.setting != "context"] == [
            ("graph_realloc", "ubatch"),
            ("graph_realloc", "parallel"),
        ]


@on_a_loop
async def test_a_worker_that_keeps_dying_is_given_up_on(tmp_path):
    async with Stage(tmp_path) as stage:
        stage.arm("loaded", *["kill"] * 9)
        await stage.fleet.all_failed.wait()
        assert "the worker keeps failing" in stage.status().error
        assert (stage.status().load_attempts["loaded"], stage.fleet.ready) == (9, False)


@pytest.mark.parametrize("moment", ["open", "plan", "load", "loaded"])
@on_a_loop
async def test_a_kill_at_any_moment_of_the_start_costs_only_time(tmp_path, moment):
    stage = Stage(tmp_path)
    fault = stage.arm(moment, "kill")
    async with stage:
        await stage.ask()
        assert not fault.exists()
        assert unharmed(stage, stage.status().requested)


@pytest.mark.parametrize("patient", [True, False])
@on_a_loop
async def test_traffic_does_not_hide_a_hang_and_readiness_fails_meanwhile(tmp_path, patient):
    async with Stage(tmp_path, hang_seconds=0.6) as stage:
        await stage.ready()
        stage.arm("step", "block")
        asked, readiness = [], set()
        while not stage.status().worker_restarts:
            asked.append(stage.ask_meanwhile())
            await asyncio.sleep(0.02)
            readiness.add((stage.fleet.ready, stage.status().stalled))
            if not patient:
                asked.pop().cancel()
                await asyncio.sleep(0.02)
        await asyncio.gather(stage.ask(), *asked)
        assert (readiness, stage.fleet.ready) == ({(True, False), (False, True)}, True)


@on_a_loop
async def test_a_request_that_ends_in_an_error_was_not_replayed(tmp_path):
    async with Stage(tmp_path) as stage:
        await stage.ready()
        async with stage.answer(tokens=5000) as answer:
            await answer.read()
            stage.arm("load", "not_memory")
            stage.signal(signal.SIGKILL)
            with pytest.raises(UnavailableError, match="not_memory"):
                await read_all(answer)
        assert stage.status().replays == 0


@on_a_loop
async def test_an_engine_built_for_another_cpu_is_named_with_its_fix(tmp_path):
    stage = Stage(tmp_path)
    stage.arm("open", *["ill"] * 12)
    async with stage:
        with pytest.raises(UnavailableError, match=r"instruction that this CPU lacks.*GGML_NATIVE=OFF"):
            await stage.ask()
