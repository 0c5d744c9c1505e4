"""One model, and two that swap, under seeded random traffic, faults and steering."""

import asyncio
import contextlib
import os
import random
import signal

import pytest

from fitserve.protocol.errors import BadInputError, ContextExceededError, PoisonousRequestError, UnavailableError
from tests.supervisor.stage import Stage, expected, on_a_loop, read_all, until
from tests.supervisor.stub_worker import POISON

SEEDS = int(os.environ.get("RANDOM_EVENT_SEEDS", 6))
EVENTS = 50
LIMITS = [{"max_vram": size} for size in ("8GiB", "3GiB", None)] + [{"margin": "2GiB"}, {"max_ram": "1MiB"}]
FAULTS = {
    "open": ["kill", "segv"],
    "touch": ["kill", "segv"],
    "guesses": ["kill", "runtime_oom"],
    "plan": ["kill", "segv", "block"],
    "victims": ["kill", "segv"],
    "load": ["kill", "segv", "stop", "kv_cache", "compute", "bad_output", "not_memory", "device_lost"],
    "pause": ["kill", "segv", "block"],
    "loaded": ["kill", "garble"],
    "step": ["kill", "segv", "stop", "runtime_oom", "bad_output", "graph_realloc", "oom_killed", "spill", "garble"],
}


async def client(stage, rng, model):
    """Its request must end: with the right tokens and for good, or in an error that suits it."""
    kind = rng.choice(["plain"] * 5 + ["long", "grows", "poison", "leaves", "stalls"])
    context = stage.life(model).snapshot.context or 100  # an answer that "grows" reaches its end
    prompt = {"long": [3] * 70_000, "grows": [3] * (context - 3), "poison": [POISON, 3]}.get(kind, [rng.randrange(100)])
    tokens = 250 if kind == "stalls" else rng.randrange(1, 60)
    try:
        async with asyncio.timeout(rng.uniform(0, 0.2) if kind == "leaves" else None):
            async with stage.answer(prompt, tokens, model, logprobs=20) as answer:
                await asyncio.sleep(rng.uniform(0, 0.6) if kind == "stalls" else 0)
                ids = await read_all(answer)
                assert ids == expected(prompt, len(ids) if kind in ("long", "grows") else tokens)
                assert answer.promised_tokens <= len(ids) <= tokens
                assert (answer.finish, await answer.read()) == ("length", [])
    except TimeoutError:
        assert kind == "leaves"
    except ContextExceededError:
        assert kind in ("long", "grows")
    except (PoisonousRequestError, UnavailableError):
        pass  # the faults can crash a worker twice under any request, or keep a model from loading


def standing(stage, model):
    """On a small card, a named context is lowered from the start."""
    return stage.status(model).effective, stage.status(model).degraded


async def operator(stage, rng, model):
    """Each action must end too."""
    action = rng.choice(["load", "unload", "forget", "limit", "limit"])
    with contextlib.suppress(BadInputError, UnavailableError):
        if action != "limit":
            await getattr(stage.fleet, action)(model)
            return
        await stage.limit(**rng.choice(LIMITS))


@pytest.mark.parametrize("seed", range(SEEDS))
@on_a_loop
async def test_every_request_ends_once_no_process_is_left_and_the_first_plan_returns(tmp_path, seed):
    rng, names = random.Random(seed), "ab" if seed % 2 else "a"
    # Two models may come to share the card, and then neither would have all of an automatic context.
    models = {name: {"load": "demand", "context": 40000 if seed % 2 else None} for name in names}
    async with Stage(tmp_path, models, hang_seconds=0.3, comeback_seconds=0.005) as stage:
        if seed % 3 == 2:
            stage.set("card", 5700)  # so that a named context is lowered, and every step of growth moves weights
        stage.set("context", 600 * (seed // 2 % 2))
        await stage.ask()
        first, clients = standing(stage, "a"), []
        for _ in range(EVENTS):
            model = rng.choice(names)
            match rng.choice(["ask"] * 4 + ["fault"] * 2 + ["signal", "squeeze", "steer", "steer"]):
                case "ask":
                    clients.append(asyncio.create_task(client(stage, random.Random(rng.random()), model)))
                case "steer":
                    clients.append(asyncio.create_task(operator(stage, random.Random(rng.random()), model)))
                case "fault":
                    stage.arm(moment := rng.choice(list(FAULTS)), rng.choice(FAULTS[moment]), model=model)
                case "signal":
                    stage.signal(rng.choice([signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP]), model)
                case "squeeze":
                    stage.set(rng.choice(["hidden", "tenant"]), rng.choice([0, 0, 2000, 7000, 12000]))
            await asyncio.sleep(rng.expovariate(30))
        await asyncio.gather(*clients)

        stage.disarm()
        stage.set("hidden", 0)
        stage.set("tenant", 0)
        for model in names:
            stage.signal(signal.SIGCONT, model)
        await until(lambda: not any(each.requests_running or each.requests_waiting for each in stage.fleet.status()))
        assert not any(stage.life(model).answers.queued for model in names)
        if most := stage.fleet.limits.max_vram:
            await until(lambda: stage.held_mib() * 2**20 <= most.bytes)
        await stage.limit(max_vram=None, max_ram=None, margin=None)
        for model in names:
            with contextlib.suppress(UnavailableError):  # a load may have met the last of the faults
                await stage.ask(model=model)
            await stage.ask(model=model)
            await until(lambda: standing(stage, model) == first)  # noqa: B023
