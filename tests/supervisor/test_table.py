"""Every move of a model's life cycle, walked with a real process."""

import asyncio
import signal
from dataclasses import replace

import pytest

from fitserve.fit.budget import Limits
from fitserve.fit.sizes import Amount
from fitserve.supervisor.arbiter import NeedsRoomError
from fitserve.supervisor.model import moves
from fitserve.supervisor.states import State
from tests.supervisor.stage import Stage, on_a_loop, until

LONG = 70_000  # tokens: more than the first plan holds

# For each state: what /status calls it, and where each event leads. `Stop` leads from all of them to STOPPED.
EXPECTED = {
    "UNLOADED": (
        "unloaded",
        "Load>LOADING Size>SIZING TryLimits>SIZING Unload>UNLOADED LimitsChanged>UNLOADED Forget>UNLOADED",
    ),
    "SIZING": ("unloaded", "Load>LOADING Released>UNLOADED Unload>UNLOADED"),
    "LOADING": ("loading", "Loaded>READY NeedsRoom>WAITING GaveUp>FAILED"),
    "WAITING": (
        "loading",
        "RoomMade>LOADING Abandoned>UNLOADED Unload>UNLOADED LimitsChanged>UNLOADED Forget>UNLOADED TryLimits>SIZING",
    ),
    "READY": (
        "ready",
        "Crashed>RECOVERING Unload>DRAINING UnloadDue>DRAINING Grow>PLANNING ReviewDue>PLANNING RoomWanted>PLANNING "
        "TryLimits>PLANNING LimitsChanged>PLANNING Forget>PLANNING",
    ),
    "PLANNING": (
        "ready",
        "PlanFound>REFITTING NoBetterPlan>READY NeedsRoom>READY Unload>DRAINING RefitFailed>RECOVERING",
    ),
    "REFITTING": ("refitting", "Loaded>READY RefitFailed>RECOVERING"),
    "RECOVERING": ("recovering", "Loaded>READY GaveUp>FAILED"),
    "DRAINING": (
        "unloading",
        "Drained>UNLOADING EvictionWithdrawn>READY Crashed>RECOVERING Unload>DRAINING Grow>PLANNING "
        "TryLimits>PLANNING LimitsChanged>PLANNING Forget>PLANNING",
    ),
    "UNLOADING": ("unloading", "Released>UNLOADED"),
    "FAILED": (
        "failed",
        "Load>LOADING Grow>FAILED Unload>FAILED TryLimits>FAILED LimitsChanged>FAILED Forget>FAILED",
    ),
}
CELLS = [
    (state, *cell.split(">")) for state, (_, cells) in EXPECTED.items() for cell in [*cells.split(), "Stop>STOPPED"]
]


def post(stage, event, model="a"):
    return asyncio.create_task(stage.life(model).ask(event))


async def reach(stage, state, event):
    """Bring the model to this state, where a gate or a lease holds it."""
    await stage.fleet.started.wait()
    if "b" in stage.states():  # which is in the way
        await stage.fleet.load("b")
    if state not in ("UNLOADED", "SIZING", "LOADING", "WAITING", "FAILED"):
        await stage.fleet.load("a")

    match state, event:
        case "SIZING", "Released":
            stage.arm("plan", "wait")
            post(stage, moves.TryLimits(Limits()))
        case "SIZING", _:
            post(stage, moves.Size())
        case "LOADING", _:
            stage.arm("plan" if event != "NeedsRoom" else "victims", "wait")
            post(stage, moves.Load())
        case "WAITING", _:
            stage.lease_on_b = stage.life("b").leases.request(granted=True)
            stage.lease = stage.life().leases.request(granted=False)
        case "FAILED", _:
            stage.arm("load", "not_memory")
            post(stage, moves.Load())
        case "PLANNING", "Unload":  # it plans for limits that it cannot meet
            stage.arm("plan", "wait")
            stage.arbiter.limits = Limits(max_ram=Amount(1), max_vram=Amount(1))
            post(stage, moves.LimitsChanged())
        case "PLANNING" | "REFITTING", _:
            stage.arm("load" if state == "REFITTING" else "victims" if event == "NeedsRoom" else "plan", "wait")
            post(stage, moves.Grow(LONG))
        case "RECOVERING", _:
            stage.arm("load", "wait")
            stage.signal(signal.SIGKILL)
        case "DRAINING", _:
            stage.lease = stage.life().leases.request(granted=True)
            stage.arbiter.make_room(NeedsRoomError(["a"]), claimant="another")
        case "UNLOADING", _:
            post(stage, moves.Unload("for the test"))
    await stage.reaches(State[state])


async def cause(stage, state, event):
    match event:
        case "Size" | "Load" | "LimitsChanged" | "Forget":
            post(stage, getattr(moves, event)())
        case "TryLimits":
            post(stage, moves.TryLimits(Limits()))
        case "Unload" if state != "PLANNING":
            post(stage, moves.Unload("for the test"))
        case "UnloadDue":
            stage.arbiter.make_room(NeedsRoomError(["a"]), claimant="another")
        case "RoomWanted":
            stage.arbiter.make_room(NeedsRoomError(["a"], need={}), claimant="another")
        case "EvictionWithdrawn":
            stage.arbiter.end_evictions("another")
        case "Grow":
            post(stage, moves.Grow(LONG))
        case "Crashed":
            stage.signal(signal.SIGKILL)
        case "Drained" | "Abandoned":
            stage.life().leases.give_back(stage.lease)
        case "RoomMade":
            stage.life("b").leases.give_back(stage.lease_on_b)
        case "NoBetterPlan":
            stage.set("tenant", 12000)
            stage.arm("load", "wait")
        case "GaveUp" | "RefitFailed":
            stage.arm("plan" if state == "PLANNING" else "load", "not_memory")
        case "Stop":
            await stage.fleet.stop()
    stage.open_gate()


def models_for(state, event):
    a = {"load": "demand"}
    if event == "NoBetterPlan":
        return {"a": a | {"pin": ("gpu_layers", "kv_type")}}
    if event == "ReviewDue":
        return {"a": a | {"context": 131072}}  # which does not fit, so the model is degraded
    if (state, event) == ("PLANNING", "NeedsRoom"):
        return {"a": a, "b": a | {"context": 4096}}
    if state == "WAITING" or event == "NeedsRoom":
        return {"a": a, "b": a}
    return {"a": a}


@pytest.mark.parametrize(("state", "event", "then"), CELLS)
@on_a_loop
async def test_cell(tmp_path, monkeypatch, state, event, then):
    made, move = [], moves.move

    def recorded(before, event):
        after = move(before, event)
        if asyncio.current_task().get_coro().cr_frame.f_locals.get("self") is stage.life():
            made.append((before.name, type(event).__name__, after.name))
        return after

    monkeypatch.setattr(moves, "move", recorded)
    stage = Stage(tmp_path, models_for(state, event), comeback=event == "ReviewDue", comeback_seconds=0.01)
    if (state, event) == ("PLANNING", "NeedsRoom"):
        stage.set("card", 16000)
    stage.arbiter.add(replace(stage.life().spec, id="another"), wake=lambda: None)  # a model to make room for
    async with stage:
        await reach(stage, state, event)
        assert stage.status().state == EXPECTED[state][0]
        await cause(stage, state, event)
        await until(lambda: any(move[:2] == (state, event) for move in made))
        assert (state, event, then) in made


def test_the_table_has_no_other_moves():
    in_table = {(state.name, event.__name__) for state, row in moves.MOVES.items() for event in row}
    assert in_table == {(state, event) for state, event, _ in CELLS if event != "Stop"}
    assert {then for _, _, then in CELLS} == {state.name for state in State}


def test_a_move_that_is_not_in_the_table_raises():
    with pytest.raises(moves.IllegalMoveError, match="UNLOADED cannot take Loaded"):
        moves.move(State.UNLOADED, moves.Loaded())
