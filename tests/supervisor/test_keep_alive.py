"""A client's wish for how long a model stays loaded."""

import math

import pytest

from fitserve.supervisor.states import State
from tests.supervisor.stage import Stage, on_a_loop, until


@on_a_loop
async def test_a_wish_to_unload_waits_for_every_answer_and_ends_with_the_load(tmp_path):
    async with Stage(tmp_path, {"a": {"load": "demand"}}) as stage:
        await stage.ask()
        stage.arm("step", "wait")
        running = stage.ask_meanwhile()
        await until(lambda: stage.status().requests)
        assert stage.fleet.keep_loaded("a", 0, by_operator=False)
        newcomer = stage.ask_meanwhile()
        await until(lambda: [request.waits_for != "load" for request in stage.status().requests] == [True, True])
        stage.open_gate()
        await running, await newcomer
        await stage.reaches(State.UNLOADED)

        assert stage.fleet.keep_loaded("a", 0, by_operator=False)
        await stage.ask()
        assert stage.life().idle.limit == 300


@pytest.mark.parametrize(
    ("options", "by_operator", "granted"),
    [({}, False, False), ({}, True, True), ({"load": "start"}, True, False), ({"idle_unload": 0}, True, False)],
)
@on_a_loop
async def test_the_configuration_beats_a_wish(tmp_path, options, by_operator, granted):
    async with Stage(tmp_path, {"a": options}) as stage:
        await stage.ready()
        assert stage.fleet.keep_loaded("a", 60, by_operator=by_operator) == granted
        assert stage.life().idle.limit == (60 if granted else math.inf)
