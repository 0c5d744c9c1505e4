"""What the status says while things change, and what it looks at again."""

import asyncio

import pytest

from fitserve.fit.settings import is_lower
from fitserve.fit.sizes import MiB
from fitserve.protocol.errors import BadInputError
from fitserve.supervisor import fleet
from fitserve.supervisor.lookout import Lookout
from tests.supervisor.stage import Stage, on_a_loop, stubs, until


def awaited(stage):
    return [request.waits_for for request in stage.status().requests]


@on_a_loop
async def test_changes_are_never_backwards_while_a_limit_is_lowered(tmp_path):
    async with Stage(tmp_path) as stage:
        await stage.ready()
        before = stage.status()
        stage.arm("load", "wait")
        limit = asyncio.create_task(stage.limit(max_vram="3GiB"))
        during = await until(lambda: stage.status().state == "refitting" and stage.status())
        assert (during.requested, during.changes) == (before.requested, before.changes)
        stage.open_gate()
        await limit
        changes = stage.status().changes
        assert changes and all(is_lower(each.setting, each.effective, each.requested) for each in changes)


@on_a_loop
async def test_a_refused_limit_advises_no_flags(tmp_path):
    async with Stage(tmp_path) as stage:
        await stage.ready()
        with pytest.raises(BadInputError, match="Allow it at least that much more") as refusal:
            await stage.limit(max_vram="2MiB", max_ram="2MiB")
        assert "--" not in str(refusal.value)


@on_a_loop
async def test_a_request_waits_for_a_slot_only_if_none_is_free(tmp_path):
    async with Stage(tmp_path, {"a": {"parallel": 2}}) as stage:
        context = (await stage.ready()).context
        stage.arm("step", "wait")
        async with stage.answer([1] * 100):
            assert awaited(stage) == ["engine"]
            async with stage.answer([1] * (context - 50)), stage.answer(), stage.answer():
                assert awaited(stage) == ["engine", "kv_cache", "engine", "slot"]


@pytest.mark.parametrize("context_mib", [0, 700])
@on_a_loop
async def test_an_idle_card_is_read_only_on_request_and_is_then_left_alone(tmp_path, monkeypatch, context_mib):
    monkeypatch.setattr(fleet, "CARDS_SECONDS", 0)
    stage = Stage(tmp_path)
    stage.set("context", context_mib)
    async with stage:
        await stage.ready()
        await stage.fleet.unload("a")
        stage.set("tenant", 3000)
        await stage.fleet.refresh_status(idle_cards=False)
        assert stage.status().devices[0].other_programs == 0

        await stage.fleet.refresh_status(idle_cards=True)
        await until(lambda: stage.status().devices[0].other_programs == 3000 * MiB)
        await until(lambda: not stubs(tmp_path))
        assert stage.held_mib() == 0


@on_a_loop
async def test_a_look_that_hangs_or_fails_holds_no_reader_up_and_is_not_repeated_at_once():
    looks, disk = [], asyncio.Event()

    async def look():
        looks.append(asyncio.current_task())
        await disk.wait()
        raise OSError("stale file handle")

    lookout = Lookout("a folder", look, 60, asyncio.create_task)
    await asyncio.gather(lookout.ask(), lookout.ask())
    disk.set()
    await looks[0]
    await lookout.ask()
    assert len(looks) == 1
