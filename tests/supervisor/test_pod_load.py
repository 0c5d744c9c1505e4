"""The totals that a router scrapes, over stub workers."""

from contextlib import AsyncExitStack

import pytest

from tests.supervisor.stage import Stage, on_a_loop, until


@on_a_loop
async def test_they_add_up_the_models_statuses(tmp_path):
    models = {"a": {"context": 2048, "parallel": 1}, "b": {"context": 4096, "parallel": 1}, "c": {"load": "demand"}}
    async with Stage(tmp_path, models) as stage, AsyncExitStack() as answers:
        await stage.ready()
        for model in "aaab":
            await answers.enter_async_context(stage.answer(tokens=2000, model=model))
        await until(lambda: stage.fleet.pod_load().requests_running == 2)
        stage.life("a").answers.cells, stage.life("b").answers.cells = 1024, 512  # the stub has no cache
        load, (a, b, _) = stage.fleet.pod_load(), stage.fleet.status()
        assert (load.requests_waiting, load.degraded) == (a.requests_waiting, False) == (2, False)
        assert 0.25 == load.kv_cache_usage_ratio == pytest.approx((a.kv_cache_usage + 2 * b.kv_cache_usage) / 3)

        await answers.aclose()
        load = stage.fleet.pod_load()
        assert (load.requests_waiting, load.requests_running, load.kv_cache_usage_ratio) == (0, 0, 0)


@on_a_loop
async def test_one_degraded_model_marks_the_pod_while_it_is_loaded(tmp_path):
    async with Stage(tmp_path, {"a": {"context": 131072}, "b": {"load": "demand"}}) as stage:
        await stage.ready()
        assert stage.fleet.pod_load().degraded
        await stage.fleet.unload("a")
        assert not stage.fleet.pod_load().degraded
