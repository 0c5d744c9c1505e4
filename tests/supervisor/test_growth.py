"""Context on demand: it grows for prompts and in mid-answer, comes back, and goes to newcomers that need the memory."""

import asyncio

import pytest

from fitserve.protocol.errors import ContextExceededError
from fitserve.supervisor.states import State
from tests.supervisor.stage import Stage, expected, on_a_loop, read_all, until

PROMISED = 32768


def small_card(folder, policy=None, **requested):
    """It holds the whole model with about 12,000 tokens."""
    stage = Stage(folder, {"a": requested or {"context": PROMISED}}, **policy or {})
    stage.set("card", 5700)
    return stage


@pytest.mark.parametrize("asked", ["context", "soft_min_context"])
@on_a_loop
async def test_it_starts_on_the_card_and_keeps_its_promise_in_steps(tmp_path, asked):
    async with small_card(tmp_path, **{asked: PROMISED}) as stage:
        plans = [await stage.ready()]
        assert plans[0].all_on_gpus(33) and stage.status().reachable_context == PROMISED
        while (context := plans[-1].context) < PROMISED:
            await stage.ask([1] * (context - 3), tokens=min(10, PROMISED - context + 3))
            plans.append(stage.status().effective)
            assert context < plans[-1].context < 1.6 * context
        status = stage.status()
        assert status.refits["longer_prompt"] == len(status.refit_pauses) == status.replays == len(plans) - 1 > 2
        assert not status.degraded and status.reachable_context >= PROMISED


@pytest.mark.parametrize(
    "requested",
    [{"context": PROMISED, "pin": ("context",)}, {"min_context": PROMISED}, {"context": PROMISED, "strict": True}],
)
@on_a_loop
async def test_a_pin_allocates_it_at_once(tmp_path, requested):
    async with small_card(tmp_path, **requested) as stage:
        assert (await stage.ready()).context >= PROMISED


@on_a_loop
async def test_without_growth_only_what_is_allocated_is_promised(tmp_path):
    async with small_card(tmp_path, {"grow_context": False}) as stage:
        context = (await stage.ready()).context
        assert stage.status().reachable_context == context < PROMISED
        async with stage.answer([1] * (context - 3), 10) as answer:
            assert (len(await read_all(answer)), answer.finish) == (3, "length")
    async with small_card(tmp_path, {"grow_context": False}, soft_min_context=PROMISED) as stage:
        assert (await stage.ready()).context >= PROMISED


@on_a_loop
async def test_a_named_context_is_never_passed(tmp_path):
    async with small_card(tmp_path) as stage:
        with pytest.raises(ContextExceededError, match=f"length is {PROMISED} tokens"):
            await stage.ask([1] * PROMISED)
        async with stage.answer([1] * (PROMISED - 3), 10) as answer:
            assert (len(await read_all(answer)), answer.finish) == (3, "length")
        assert stage.status().effective.context == PROMISED


@on_a_loop
async def test_an_answer_without_a_limit_ends_soon_after_the_promise(tmp_path):
    async with Stage(tmp_path) as stage:
        context = (await stage.ready()).context
        async with stage.answer([1] * (context - 3), None) as answer:
            assert (len(await read_all(answer)), answer.finish) == (1024, "length")


@pytest.mark.parametrize(("moment", "fault"), [("plan", "kill"), ("pause", "segv"), ("load", "kv_cache")])
@on_a_loop
async def test_one_fault_while_growing_costs_the_answer_nothing(tmp_path, moment, fault):
    async with small_card(tmp_path) as stage:
        context = (await stage.ready()).context
        armed = stage.arm(moment, fault)
        await stage.ask([1] * (context - 3), tokens=10)
        assert not armed.exists()


@on_a_loop
async def test_growth_that_fails_goes_back_and_ends_only_that_answer(tmp_path):
    async with small_card(tmp_path) as stage:
        first = await stage.ready()
        other = stage.ask_meanwhile(tokens=300)
        stage.arm("load", "not_memory")
        prompt, ids = [1] * (first.context - 3), []
        with pytest.raises(ContextExceededError, match=f"could not grow to {PROMISED}"):
            async with stage.answer(prompt, 10) as answer:
                while True:
                    ids += [token.id for token in await answer.read()]
        await other
        assert (ids, stage.status().effective) == (expected(prompt, 3), first)


@on_a_loop
async def test_one_long_conversation_among_short_ones_causes_one_refit(tmp_path):
    async with small_card(tmp_path, {"comeback_seconds": 0.5}) as stage:
        first = await stage.ready()
        for turn in range(5):
            await stage.ask([1] * (20_000 + 20 * turn))
            await asyncio.gather(*(stage.ask() for _ in range(6)))
        assert sum(stage.status().refits.values()) == 1
        stage.life().answers.lengths._seen.clear()  # as after ten periods
        await until(lambda: stage.status().effective == first)


@on_a_loop
async def test_it_comes_back_to_the_stage_that_the_conversations_still_need(tmp_path):
    async with small_card(tmp_path, {"comeback_seconds": 0.02}) as stage:
        first = await stage.ready()
        async with stage.answer([1] * (first.context + 500), 400, logprobs=20):  # which stays unread
            await stage.ask([1] * 32_000)
            stage.life().answers.lengths._seen.clear()
            async with stage.answer([1] * (first.context + 500), 5) as shorter:
                await read_all(shorter)
        while stage.status().effective.context > 24_000:
            await stage.ask([1] * (first.context + 500))
        assert stage.status().effective.context > first.context + 500


@on_a_loop
async def test_a_model_that_is_too_large_anyway_starts_short_and_is_not_degraded(tmp_path):
    stage = small_card(tmp_path)
    stage.set("card", 4000)
    async with stage:
        assert (await stage.ready()).context < 12_000
        assert (stage.status().reachable_context, stage.status().degraded, stage.status().fallbacks) == (
            PROMISED,
            0,
            (),
        )


@on_a_loop
async def test_only_what_some_plan_holds_is_promised(tmp_path):
    async with small_card(
        tmp_path, context=131072, kv_type="f16", pin=("kv_type", "gpu_layers", "cpu_ffn_layers")
    ) as stage:
        await stage.ready()
        promised = stage.status().reachable_context
        assert promised < 12_000
        await stage.ask([1] * (promised - 5))


@pytest.mark.parametrize(("tokens", "kv_type"), [(10, "q8_0"), (3000, "f16")])
@on_a_loop
async def test_a_limit_keeps_the_cache_type_of_a_conversation(tmp_path, tokens, kv_type):
    async with Stage(tmp_path, {"a": {"prompt_cache": 2**30}}) as stage:
        assert (await stage.ready()).kv_type == "f16"
        await stage.ask([1] * tokens)
        await stage.limit(max_vram="7GiB")
        status = stage.status()
        assert (status.effective.kv_type, status.effective.all_on_gpus(33)) == (kv_type, True)
        assert status.reachable_context > 32_000


@pytest.mark.parametrize("load", ["demand", "start"])
@on_a_loop
async def test_a_newcomer_takes_unused_context_and_is_not_evicted_for_it(tmp_path, load):
    stage = Stage(tmp_path, {"a": {"load": load}, "b": {"load": "demand", "context": 4096}}, comeback_seconds=0.01)
    async with stage:
        await stage.ask()
        alone = stage.status().effective
        answering = stage.ask_meanwhile(tokens=300)
        await stage.ask(model="b")
        await answering
        for _ in range(3):
            await stage.reaches(State.PLANNING)
            await stage.reaches(State.READY)
        status = stage.status()
        assert stage.states() == {"a": "ready", "b": "ready"} and not stage.status("b").changes
        assert (status.refits["newcomer"], status.evictions, status.degraded) == (1, 0, False)
        assert status.effective.context < alone.context and status.effective.all_on_gpus(33)


@on_a_loop
async def test_a_model_that_would_have_to_move_weights_for_a_newcomer_is_evicted_instead(tmp_path):
    async with Stage(tmp_path, {"a": {"load": "demand"}, "b": {"load": "demand", "context": 32768}}) as stage:
        await stage.ask()
        await stage.ask(model="b")
        assert (stage.status().state, stage.status().refits["newcomer"]) == ("unloaded", 0)
