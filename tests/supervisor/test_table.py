"""Every cell of the table of moves, walked with a real process."""

import asyncio
import signal

import pytest

from fitserve.fit.budget import Limits
from fitserve.fit.sizes import Amount
from fitserve.supervisor import states as s
from fitserve.supervisor.report import NAMES
from fitserve.supervisor.states import MOVES, IllegalMoveError, State
from tests.supervisor.stage import Stage, on_a_loop, until

LONG = 70_000  # tokens: more than the first plan holds


def post(stage, event):
    return asyncio.create_task(stage.life().ask(event))


async def reach(stage, state, event):
    """Bring the model to this state, where a gate or a lease holds it."""
    await stage.fleet.started.wait()
    if state is State.STANDBY:
        if event is s.Released:
            stage.arm("plan", "wait")
        post(stage, s.TryLimits(Limits()) if event is s.Released else s.Size())
    elif state in (State.LOADING, State.FAILED):
        stage.arm("load", "wait" if state is State.LOADING else "not_memory")
        post(stage, s.Load())
    elif state is not State.UNLOADED:
        await post(stage, s.Load())
    if state is State.PLANNING and event is s.Evict:
        stage.arm("plan", "wait")
        stage.fleet._neighbours.limits = Limits(max_ram=Amount(1), max_vram=Amount(1))
        post(stage, s.LimitsChanged())
    elif state in (State.PLANNING, State.REFITTING):
        stage.arm("plan" if state is State.PLANNING else "load", "wait")
        post(stage, s.LongerPrompt(LONG, 1))
    elif state is State.RECOVERING:
        stage.arm("load", "wait")
        stage.signal(signal.SIGKILL)
    elif state in (State.DRAINING, State.UNLOADING):
        stage.ticket = stage.life().leases.request(granted=True) if state is State.DRAINING else None
        post(stage, s.Evict("for the test"))
    await stage.reaches(state)


async def cause(stage, state, event):
    match event:
        case s.Size | s.Load | s.LimitsChanged | s.Forget:
            post(stage, event())
        case s.TryLimits:
            post(stage, s.TryLimits(Limits()))
        case s.Evict if state is State.PLANNING:  # it is held there as it plans for limits that it cannot meet
            pass
        case s.Evict:
            post(stage, s.Evict("for the test"))
        case s.LongerPrompt:
            post(stage, s.LongerPrompt(LONG, 1))
        case s.Crashed:
            stage.signal(signal.SIGKILL)
        case s.Drained:
            stage.life().leases.give_back(stage.ticket)
        case s.NoBetterPlan:
            stage.set("tenant", 12000)
            stage.arm("load", "wait")
        case s.GaveUp | s.RefitFailed:
            stage.arm("plan" if state is State.PLANNING else "load", "not_memory")
        case s.Stop:
            await stage.fleet.stop()
    stage.open_gate()


@pytest.mark.parametrize(("state", "event"), MOVES, ids=[f"{state.name}-{event.__name__}" for state, event in MOVES])
@on_a_loop
async def test_cell(tmp_path, monkeypatch, state, event):
    moves, move = [], s.move
    monkeypatch.setattr(s, "move", lambda *cell: moves.append((cell[0], type(cell[1]), move(*cell))) or moves[-1][2])
    requested = {"pin": ("gpu_layers", "kv_type")} if event is s.NoBetterPlan else {}
    requested |= {"context": 131072} if event is s.ReviewDue else {}  # which does not fit, so the model is degraded
    async with Stage(tmp_path, {"a": {"load": "demand", **requested}}, comeback_seconds=0.01) as stage:
        await reach(stage, state, event)
        assert stage.status().state == NAMES[state]
        await cause(stage, state, event)
        await until(lambda: (state, event, MOVES[state, event]) in moves)


def test_a_move_that_is_not_in_the_table_raises():
    with pytest.raises(IllegalMoveError, match="UNLOADED cannot take Loaded"):
        s.move(State.UNLOADED, s.Loaded())


def test_every_state_can_be_reached_left_and_named():
    assert set(MOVES.values()) == NAMES.keys() == set(State)
    assert {state for state, _ in MOVES} == set(State) - {State.STOPPED}
