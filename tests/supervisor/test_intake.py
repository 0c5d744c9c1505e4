"""What a client's input does to the processes that read it, and that it does nothing else."""

import asyncio
import dataclasses
import signal

import psutil
import pytest

from fitserve.chat import ChatError, Conversation, Message
from fitserve.protocol.errors import BadInputError, ContextExceededError
from fitserve.protocol.tokens import Text
from fitserve.supervisor import routing
from fitserve.worker.intake import pool
from tests.supervisor.stage import Stage, on_a_loop, until


@pytest.fixture(autouse=True)
def short_lanes(monkeypatch, request):
    last = getattr(request, "param", 60)

    def short(bounds):
        lanes = pool.Lanes(bounds)
        lanes.quick = [dataclasses.replace(lane, seconds=s) for lane, s in zip(lanes.quick, (0.2, 0.02), strict=True)]
        lanes.slow = dataclasses.replace(lanes.slow, seconds=last)
        return lanes

    monkeypatch.setattr(routing, "Lanes", short)


async def tokenize(stage, text):
    async with stage.fleet.lease("a") as model:
        return bytes((await model.tokenize([Text(text, False)], add_special=True)).ids.tolist()).decode()


def intake_processes(stage):
    (forker,) = psutil.Process(stage.life().snapshot.worker.pid).children()
    return forker.children()


@pytest.mark.parametrize(
    ("text", "short_lanes", "says"),
    [("<crash>", 60, "crashes"), ("<swell>", 60, r"needs over \d+ MiB"), ("<spin>", 0.02, "takes over 0.02 s")],
    indirect=["short_lanes"],
)
@on_a_loop
async def test_input_that_crashes_swells_or_never_ends_is_refused_and_nobody_else_notices(tmp_path, text, says):
    async with Stage(tmp_path) as stage:
        await stage.ready()
        other = stage.ask_meanwhile(tokens=200)
        with pytest.raises(BadInputError, match=f"the prompt .*{says}"):
            await tokenize(stage, text)
        async with stage.fleet.lease("a") as model:
            with pytest.raises(BadInputError, match=f"the schema .*{says}"):
                await model.check_grammar(text)
        await other
        assert (stage.status().worker_restarts, stage.status().replays) == (0, 0)


@on_a_loop
async def test_slow_input_holds_up_no_quick_input_and_stops_when_its_client_leaves(tmp_path):
    async with Stage(tmp_path) as stage:
        assert await tokenize(stage, "first") == "first"
        slow = [asyncio.create_task(tokenize(stage, "<spin>" + "x" * 100_000)) for _ in range(4)]
        await until(lambda: len(intake_processes(stage)) >= 2)
        assert await tokenize(stage, "quick") == "quick"
        for task in slow:
            task.cancel()
        await until(lambda: len(intake_processes(stage)) <= 1)


@on_a_loop
async def test_a_prompt_far_past_the_context_is_refused_before_its_end_is_read(tmp_path):
    text = "x" * 2**21 + "<crash>"
    async with Stage(tmp_path) as stage, stage.fleet.lease("a") as model:
        with pytest.raises(ContextExceededError, match="has more than 131072 tokens"):
            await model.tokenize([Text(text, False)], add_special=True)
        with pytest.raises(ContextExceededError, match="has more than 131072 tokens"):
            await model.render(Conversation([Message("user", text)]))
        with pytest.raises(ContextExceededError, match="has 200000 tokens"):
            await model.tokenize([Text(text[:200_000], False)], add_special=True)
        with pytest.raises(ChatError, match="no chat template"):
            await model.render(Conversation([Message("user", "Hi")]))


@pytest.mark.parametrize("victim", ["worker", "forker", "intake process"])
@on_a_loop
async def test_input_is_not_blamed_for_a_kill_from_outside(tmp_path, victim):
    async with Stage(tmp_path) as stage:
        assert await tokenize(stage, "one") == "one"
        (process,) = intake_processes(stage)
        {"worker": process.parent().parent(), "forker": process.parent()}.get(victim, process).send_signal(
            signal.SIGKILL
        )
        await until(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)
        assert await tokenize(stage, "two") == "two"
        assert not stage.status().fallbacks
