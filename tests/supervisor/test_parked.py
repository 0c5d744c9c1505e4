"""The conversations of unloaded models stay within one prompt cache, and go when their memory is needed."""

import os

import pytest

from fitserve.fit.memory import Host
from fitserve.fit.sizes import GiB, MiB
from fitserve.supervisor import parked
from fitserve.worker.host_memory import HostMemory
from tests.supervisor.stage import Stage, on_a_loop, until


def holding(size, memory=None):
    memory = memory or HostMemory()
    memory.open()
    os.posix_fallocate(memory.descriptor, 0, size)
    return memory


def test_together_they_take_no_more_than_the_largest_prompt_cache():
    lot, memories = parked.ParkedConversations(), [holding(MiB) for _ in range(4)]
    for memory in memories:
        lot.add(memory, prompt_cache=2 * MiB)
    assert [memory.size for memory in memories] == [0, 0, MiB, MiB]
    lot.take_back(memories[2])
    lot.shrink_to(0)
    assert [memory.size for memory in memories] == [0, 0, MiB, 0]


@pytest.mark.parametrize("need", ["another program", "a limit", "a load", None])
@on_a_loop
async def test_they_go_only_when_the_memory_is_needed(tmp_path, monkeypatch, need):
    models = {"a": {"load": "demand", "prompt_cache": GiB}, "b": {"load": "demand", "context": 2048}}
    async with Stage(tmp_path, models) as stage:
        await stage.ask()
        memory = holding(MiB, stage.life().host_memory)
        await stage.fleet.unload("a")
        assert memory.size == MiB
        if need == "another program":
            monkeypatch.setattr(parked, "read_host", lambda: Host(total=16 * GiB, free=GiB))
        elif need == "a limit":
            await stage.limit(max_ram="4GiB")
        else:
            if need:
                monkeypatch.setattr("fitserve.supervisor.model.load.spare_host_bytes", lambda _: MiB // 2)
            await stage.ask(model="b")
        await until(lambda: memory.size == (0 if need else MiB))
