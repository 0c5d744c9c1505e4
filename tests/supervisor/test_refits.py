"""Growing, coming back and making room: whatever goes wrong, what worked returns."""

import asyncio
import signal

import pytest

from fitserve.protocol.errors import ContextExceededError, QueueFullError, UnavailableError
from fitserve.supervisor.requests import in_flight
from fitserve.supervisor.states import State
from tests.supervisor.stage import Stage, expected, on_a_loop, read_all, until

LONG = [1] * 70_000
TWO = {name: {"load": "demand", "context": 32768} for name in "ab"}  # of which the card holds one


@pytest.mark.parametrize("fault", ["segv", "kill", "stop", "not_memory", "kv_cache"])
@on_a_loop
async def test_a_longer_context_that_will_not_load_costs_only_that_prompt(tmp_path, fault):
    async with Stage(tmp_path, hang_seconds=0.3) as stage:
        first = await stage.ready()
        other = stage.ask_meanwhile(tokens=300)
        stage.arm("load", *[fault] * {"segv": 2, "not_memory": 1}.get(fault, 4))
        with pytest.raises(ContextExceededError):
            await stage.ask(LONG)
        await other
        assert (stage.status().effective, stage.status().degraded, stage.fleet.ready) == (first, False, True)


@pytest.mark.parametrize(
    ("moment", "fault"), [("plan", "kill"), ("plan", "segv"), ("load", "kill"), ("load", "kv_cache")]
)
@on_a_loop
async def test_one_fault_while_growing_does_not_refuse_the_prompt(tmp_path, moment, fault):
    async with Stage(tmp_path) as stage:
        await stage.ready()
        stage.arm(moment, fault)
        await stage.ask(LONG)
        assert stage.status().refits["longer_prompt"] == 1


@on_a_loop
async def test_a_large_token_limit_takes_no_memory_before_it_is_used(tmp_path):
    async with Stage(tmp_path) as stage:
        first = await stage.ready()
        async with stage.answer([1] * (first.context - 2000), 32_000, logprobs=20) as answer:
            await until(lambda: answer.parked)
        assert (stage.status().effective, stage.status().refits["longer_prompt"]) == (first, 0)


@on_a_loop
async def test_a_longer_context_goes_once_only_short_requests_come(tmp_path):
    async with Stage(tmp_path, comeback_seconds=0.02) as stage:
        first = await stage.ready()
        await stage.ask(LONG)
        while stage.status().effective != first:
            await stage.ask()
        assert stage.status().refits == {"longer_prompt": 1, "comeback": 1, "limit": 0, "newcomer": 0}


@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize("cause", ["runtime_oom", "bad_output", "graph_split", "oom_killed", "buffer_limit"])
@on_a_loop
async def test_every_lesson_is_dropped_once_it_no_longer_holds(tmp_path, cause, busy):
    async with Stage(tmp_path, comeback_seconds=0.02) as stage:
        first = await stage.ready()
        stage.arm("step", cause)
        await stage.ask()
        assert stage.status().fallbacks
        async with stage.answer(tokens=50_000 if busy else 1) as answer:
            while stage.status().effective != first:
                await answer.read() if busy else await asyncio.sleep(0.01)
        assert not stage.status().degraded


@on_a_loop
async def test_a_lesson_from_the_ledger_is_tried_again_too(tmp_path):
    stage = Stage(tmp_path)
    stage.arm("load", "bad_output")
    async with stage:
        assert (await stage.ready()).gpu_layers == 0
    async with Stage(tmp_path, comeback_seconds=0.02) as stage:
        await until(lambda: stage.status().refits["comeback"] and stage.status().effective.gpu_layers)
        assert stage.status().attempts[0].settings.gpu_layers == 0
        await stage.ask()
    async with Stage(tmp_path, comeback=False) as stage:
        assert (await stage.ready()).gpu_layers == 33


@on_a_loop
async def test_a_lesson_that_still_holds_is_kept_and_one_beside_it_is_dropped(tmp_path):
    async with Stage(tmp_path, comeback_seconds=0.1) as stage:
        await stage.ready()
        stage.arm("step", "graph_realloc", "bad_output")
        await stage.ask()
        stage.arm("load", "graph_realloc")
        await until(lambda: stage.status().effective.gpu_layers)
        assert stage.status().effective.ubatch == 256


@on_a_loop
async def test_a_comeback_that_fails_goes_back_and_waits_longer_even_after_a_restart(tmp_path):
    stage = Stage(tmp_path, comeback_seconds=0.1)
    stage.arm("load", "bad_output")
    async with stage:
        worked = await stage.ready()
        stage.arm("load", "not_memory")
        await stage.reaches(State.RECOVERING)
        await stage.reaches(State.READY)
        assert stage.status().effective == worked
    async with Stage(tmp_path, comeback=False) as stage:
        await stage.ready()
        assert stage.life().snapshot.load.learned.retrials.tries >= 1


@on_a_loop
async def test_memory_that_is_still_withheld_causes_no_reload_and_each_part_that_returns_is_used(tmp_path):
    stage = Stage(tmp_path, comeback_seconds=0.01)
    stage.set("hidden", 4000)
    async with stage:
        squeezed = await stage.ready()
        for _ in range(5):
            await stage.reaches(State.PLANNING)
            await stage.reaches(State.READY)
        assert stage.status().refits["comeback"] == 0
        stage.set("hidden", 1900)
        await until(lambda: stage.status().effective != squeezed)
        stage.set("hidden", 0)
        await until(lambda: stage.status().effective == stage.status().requested)
        assert stage.status().load_attempts == {"loaded": 3, "failed": 1}


@on_a_loop
async def test_a_neighbour_that_was_there_only_at_the_start_leaves_no_layers_on_the_host(tmp_path):
    stage = Stage(tmp_path, comeback_seconds=0.02)
    stage.set("tenant", 9000)
    async with stage:
        assert not (await stage.ready()).all_on_gpus(33)
        stage.set("tenant", 0)
        await until(lambda: stage.status().effective.all_on_gpus(33))


@on_a_loop
async def test_a_model_that_was_pushed_off_the_gpu_gets_it_back_from_one_that_is_used_less(tmp_path):
    async with Stage(tmp_path, TWO, comeback_seconds=0.2) as stage:
        await stage.ask()
        stage.arm("step", "bad_output")
        async with stage.fleet.lease("a"):
            await stage.ask()
            await stage.ask(model="b")
        await until(lambda: stage.status().effective.gpu_layers == 33)
        assert stage.status("b").evictions == 1


@on_a_loop
async def test_the_least_recently_used_goes_and_only_if_it_must(tmp_path):
    async with Stage(tmp_path, {name: {"load": "demand", "context": 4096} for name in "abc"}) as stage:
        for name in "abac":
            await stage.ask(model=name)
        assert stage.states() == {"a": "ready", "b": "unloaded", "c": "ready"}


@pytest.mark.parametrize("fault", [None, "victim's crash", "claimant's crash"])
@on_a_loop
async def test_an_eviction_waits_for_the_answers_and_happens_whatever_fails_meanwhile(tmp_path, fault):
    async with Stage(tmp_path, TWO) as stage:
        stage.arm("step", "wait")
        answering = stage.ask_meanwhile()
        await until(lambda: stage.status().requests)
        if fault == "claimant's crash":
            stage.arm("victims", "segv", model="b")
        claiming = stage.ask_meanwhile(model="b")
        await stage.reaches(State.DRAINING)
        if fault == "victim's crash":
            stage.signal(signal.SIGKILL)
        stage.open_gate()
        await asyncio.gather(answering, claiming)
        assert stage.states() == {"a": "unloaded", "b": "ready"}
        assert (stage.status().evictions, stage.status("b").degraded) == (1, False)


@on_a_loop
async def test_a_model_that_waits_for_room_holds_up_no_other_load(tmp_path):
    async with Stage(tmp_path, TWO | {"c": {"load": "demand", "devices": (), "context": 2048}}) as stage:
        async with stage.fleet.lease("a"):
            claiming = stage.ask_meanwhile(model="b")
            await stage.reaches(State.DRAINING)
            await stage.ask(model="c")
        await claiming


@on_a_loop
async def test_a_stalled_reader_holds_no_model_and_misses_nothing(tmp_path):
    async with Stage(tmp_path, TWO) as stage, stage.answer(tokens=400, logprobs=20) as stalled:
        await stage.ask(model="b")
        assert stage.states()["a"] == "unloaded"
        assert await read_all(stalled) == expected([1], 400)


@on_a_loop
async def test_a_stalled_reader_gives_up_its_place_in_a_full_queue(tmp_path, monkeypatch):
    async with (
        Stage(tmp_path, {"a": {"parallel": 1}}, max_queue=0) as stage,
        stage.answer(tokens=400, logprobs=20) as stalled,
    ):
        await until(lambda: stalled.parked)
        with pytest.raises(QueueFullError):
            await stage.ask()
        monkeypatch.setattr(in_flight, "STALLED_READER_SECONDS", 0)
        await stage.ask()
        with pytest.raises(UnavailableError, match="not being read"):
            await stalled.read()
