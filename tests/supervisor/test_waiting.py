"""Waits for memory and for slots: each can be withdrawn, holds up nothing else, and ends."""

import asyncio
import contextlib
from array import array

import pytest

from fitserve.fit.budget import Limits
from fitserve.protocol.errors import BadInputError, UnavailableError
from fitserve.protocol.sampling import Sampling
from fitserve.protocol.tokens import Prompt
from fitserve.supervisor.states import State
from tests.supervisor.stage import Stage, expected, on_a_loop, read_all, until

TWO = {name: {"load": "demand", "context": 32768} for name in "ab"}  # of which the card holds one
ALL_ON_GPU = {"gpu_layers": -1, "pin": ("gpu_layers",)}


@contextlib.asynccontextmanager
async def b_waiting_for_a(stage):
    async with stage.fleet.lease("a"):
        claiming = stage.ask_meanwhile(model="b")
        await until(lambda: stage.states() == {"a": "unloading", "b": "loading"})
        yield claiming


@on_a_loop
async def test_a_request_that_leaves_gives_the_other_model_back_to_everyone(tmp_path):
    async with Stage(tmp_path, TWO) as stage, b_waiting_for_a(stage) as claiming:
        held_back = stage.ask_meanwhile()
        await until(lambda: stage.status().requests)
        claiming.cancel()
        await held_back
        assert stage.states() == {"a": "ready", "b": "unloaded"}
        assert (stage.status().evictions, stage.status().load_attempts["loaded"]) == (0, 1)
        await until(lambda: stage.life("b").snapshot.worker.pid is None)


@on_a_loop
async def test_the_wait_lasts_while_any_request_wants_the_model(tmp_path):
    async with Stage(tmp_path, TWO) as stage:
        async with b_waiting_for_a(stage) as first:
            second = stage.ask_meanwhile(model="b")
            await until(lambda: stage.status("b").requests_waiting == 2)
            first.cancel()
            await until(lambda: stage.status("b").requests_waiting == 1)
            assert stage.states() == {"a": "unloading", "b": "loading"}
        await second


@pytest.mark.parametrize("action", ["unload", "forget", "limit"])
@on_a_loop
async def test_an_operator_need_not_wait_behind_a_model_that_waits_for_room(tmp_path, action):
    async with Stage(tmp_path, TWO) as stage:
        async with b_waiting_for_a(stage) as claiming:
            await (stage.limit(max_vram="11GiB") if action == "limit" else getattr(stage.fleet, action)("b"))
        await claiming
        assert stage.states() == {"a": "unloaded", "b": "ready"}


@on_a_loop
async def test_what_a_load_learnt_before_it_waited_is_not_learnt_twice(tmp_path):
    async with Stage(tmp_path, TWO) as stage:
        stage.set("card", 24000)
        stage.set("hidden", 9000)
        await stage.ask()
        await stage.ask(model="b")
        status = stage.status("b")
        assert (stage.status().evictions, status.load_attempts) == (1, {"loaded": 1, "failed": 1})
        assert (status.effective.context, status.degraded) == (32768, False)


@on_a_loop
async def test_a_longer_prompt_evicts_an_idle_model(tmp_path):
    async with Stage(tmp_path, {"a": {"load": "demand"}, "b": {"load": "demand", "context": 4096}}) as stage:
        stage.set("card", 16000)
        await stage.ask(model="b")
        await stage.ask()
        await stage.ask([1] * 70_000)
        assert (stage.status("b").evictions, stage.status().effective.gpu_layers) == (1, 33)
        await stage.ask(model="b")


@on_a_loop
async def test_a_request_that_meets_a_lent_card_is_refused_and_the_server_lives(tmp_path):
    async with Stage(tmp_path, {"a": ALL_ON_GPU}) as stage:
        await stage.fleet.unload("a")
        stage.set("tenant", 11000)
        with pytest.raises(UnavailableError, match="nothing fits"):
            await stage.ask()
        stage.set("tenant", 0)
        assert stage.fleet.ready
        await stage.ask()
        assert not stage.fleet.all_failed.is_set()


@on_a_loop
async def test_a_limit_is_tried_on_a_few_unloaded_models_and_on_the_smallest_first(tmp_path):
    models = {f"m{index}": {"load": "demand", **ALL_ON_GPU} for index in range(10)}
    for name in models:
        (tmp_path / name).write_text("001")
    async with Stage(tmp_path, models | {"small": {"load": "demand"}}) as stage:
        with pytest.raises(BadInputError, match="small cannot be served with"):
            await stage.limit(max_vram="1MiB", max_ram="1MiB")
        assert sum(bool(status.engine) for status in stage.fleet.status()) == 3
        await stage.limit(max_vram="1MiB")


@on_a_loop
async def test_a_limit_that_waits_for_an_answer_can_be_taken_back(tmp_path):
    async with Stage(tmp_path, {"a": ALL_ON_GPU}) as stage:
        first = await stage.ready()
        async with stage.answer(
            [1] * (first.context - 6000), 400, logprobs=20
        ):  # which stays unread, and so cannot end
            limit = asyncio.create_task(stage.limit(max_vram="6GiB"))
            await until(lambda: stage.status().warnings)
            with pytest.raises(BadInputError):
                await stage.limit(max_vram="1GiB")
            assert not limit.done()
            await stage.limit(max_vram=None)
            await limit
            status = stage.status()
            assert (stage.fleet.limits, status.effective, status.warnings) == (Limits(), first, ())


@on_a_loop
async def test_an_unload_that_is_due_shows_through_a_refit(tmp_path):
    async with Stage(tmp_path) as stage, stage.answer(tokens=50_000) as answer:
        reader = asyncio.create_task(read_all(answer))
        unload = asyncio.create_task(stage.fleet.unload("a"))
        await stage.reaches(State.DRAINING)
        stage.arm("plan", "wait")
        limit = asyncio.create_task(stage.limit(max_vram="11GiB"))
        await stage.reaches(State.PLANNING)
        assert stage.states() == {"a": "unloading"}
        answer.close()
        stage.open_gate()
        await asyncio.gather(reader, unload, limit)
        assert stage.states() == {"a": "unloaded"}


@on_a_loop
async def test_a_small_request_gets_the_next_slot_that_many_choices_free(tmp_path):
    async with Stage(tmp_path, {"a": {"parallel": 4}}) as stage, stage.fleet.lease("a") as model:
        stage.arm("step", "wait")
        many = await model.start("many", [(Prompt(array("i", [1])), Sampling())] * 128, 20)
        async with stage.answer(tokens=1) as small:
            stage.open_gate()
            await read_all(small)
        assert sum(answer.ended for answer in many) <= 8
        assert [await read_all(answer) for answer in many] == [expected([1], 20)] * 128
