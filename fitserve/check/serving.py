"""The checks that need a loaded model: its memory, its speed, and a fault in the middle of an answer."""

import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, closing

from fitserve.check.neighbour import Neighbour
from fitserve.check.report import Finding, verdict_on
from fitserve.fit.attempt import Attempt
from fitserve.fit.budget import default_margin
from fitserve.fit.memory import HOST, usage_on
from fitserve.fit.planner.reasons import transition
from fitserve.fit.sizes import MiB, mib
from fitserve.protocol.sampling import Sampling
from fitserve.protocol.status import ModelStatus
from fitserve.protocol.tokens import Text
from fitserve.supervisor.fleet import Fleet
from fitserve.supervisor.interface import Answer

TOLERANCE, LEAST_TOLERANCE = 0.02, 16 * MiB
PROMPT_TOKENS = 512
TIMED_SECONDS = 3
INTERRUPTED_LENGTHS = (48, 256, 1024)  # a fast device can finish the first before it is interrupted


def memory(status: ModelStatus, handed_out: Mapping[str, int]) -> Iterator[Finding]:
    """`handed_out` is what each device lost to the load, as another process saw it."""
    load, totals = status.attempts[-1], {device.name: device.total for device in status.devices}
    for name in load.settings.devices or (HOST,):
        planned, actual = usage_on(load.predicted, name), usage_on(load.actual, name)
        figures: dict[str, float] = {"predicted": planned.total, "reported": actual.total, "scratch": actual.scratch}
        detail = f"{mib(planned.total)} predicted, {mib(actual.total)} by the engine's count"
        # On the host, and on Metal, the engine counts the whole mapped span of the file as weights.
        exact = name in handed_out
        wanted, got = (each.total - (0 if exact else each.weights) for each in (planned, actual))
        allowed = max(TOLERANCE * planned.total, LEAST_TOLERANCE)
        passed = abs(got - wanted) <= allowed
        if exact:
            buffers = figures["handed_out"] = handed_out[name] - actual.driver - actual.scratch
            detail += f", {mib(max(0, buffers))} by the driver's, besides {mib(actual.scratch)} of scratch"
            passed &= abs(buffers - planned.total) <= max(allowed, default_margin(totals[name]) / 2)
        yield Finding("memory", verdict_on(passed), detail, name, figures)


def first_load(status: ModelStatus) -> Finding:
    load = status.attempts[-1]
    failures = [each.failure.cause.value for each in status.attempts if each.failure]
    detail = f"context {load.settings.context:,} and {load.settings.gpu_layers} GPU layers in {load.seconds:.1f} s"
    detail += f", after {', '.join(failures)}" if failures else ""
    return Finding("load", "ok", detail, figures={"seconds": load.seconds, "attempts": len(status.attempts)})


async def speed(fleet: Fleet) -> Finding:
    context = _load(fleet).settings.context
    length, written = min(PROMPT_TOKENS, context // 2), 0
    async with _answer(fleet, length, context - length, seed=0) as (answer, started):
        await answer.read()
        first = last = time.monotonic()
        while last - first < TIMED_SECONDS and (tokens := await answer.read()):
            written, last = written + len(tokens), time.monotonic()
    reading, writing = length / (first - started), written / max(last - first, 1e-6)
    detail = f"reads {reading:,.0f} and writes {writing:,.1f} tokens a second"
    return Finding("speed", verdict_on(written > 0), detail, figures={"prompt": reading, "answer": writing})


async def fault(fleet: Fleet, neighbour: Neighbour, fillable: list[str]) -> list[Finding]:
    """Kill the worker in the middle of an answer, and take half of its cache's memory before it is back."""
    for length in INTERRUPTED_LENGTHS:
        before, load = fleet.status()[0], _load(fleet)
        length, usages = min(length, load.settings.context // 2), [usage_on(load.actual, name) for name in fillable]
        async with _answer(fleet, 16, length, seed=length) as (answer, _):
            received = len(await answer.read())
            async with fleet.without_worker(before.id):
                if cut_short := bool(fleet.status()[0].requests):
                    await neighbour.leave_only({u.device: u.driver + u.total - u.cache // 2 for u in usages if u.cache})
            while tokens := await answer.read():
                received += len(tokens)
        if cut_short:
            break
    after = fleet.status()[0]
    replayed = received == length and after.replays > before.replays
    replay = Finding("replay", verdict_on(replayed), f"{received} of {length} tokens came, across a killed worker")
    return [_fallback(_load(fleet)), replay] if fillable else [replay]


def _fallback(load: Attempt) -> Finding:
    if not load.fallbacks:
        return Finding("fallback", "failed", "the card was filled, yet the same settings loaded")
    changes = ", ".join(transition(each.setting, each.before, each.after) for each in load.fallbacks)
    return Finding("fallback", "ok", f"{load.fallbacks[0].cause}: {changes}")


def _load(fleet: Fleet) -> Attempt:
    return fleet.status()[0].attempts[-1]


@asynccontextmanager
async def _answer(fleet: Fleet, prompt_tokens: int, tokens: int, seed: int) -> AsyncIterator[tuple[Answer, float]]:
    """With the time at which it was asked for. Hot sampling keeps it from repeating itself, which would be quicker."""
    async with fleet.lease(None) as model:
        text = " ".join(str(seed + number) for number in range(prompt_tokens))
        prompt = await model.tokenize([Text(text, trusted=False)], add_special=True, most_tokens=len(text) + 8)
        del prompt.ids[prompt_tokens:]
        sampling, started = Sampling(seed=seed, temperature=2, min_p=0, ignore_eos=True), time.monotonic()
        (answer,) = await model.start("check", [(prompt, sampling)], tokens)
        with closing(answer):
            yield answer, started
