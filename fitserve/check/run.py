"""Run the checks in order: first those of the bare devices, and then those that need a loaded model."""

import tempfile
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from fitserve.check.neighbour import Neighbour, why_not_to_fill
from fitserve.check.report import DeviceFacts, Finding, Report, verdict_on
from fitserve.fit.attempt import Attempt
from fitserve.fit.budget import default_margin
from fitserve.fit.memory import HOST, usage_on
from fitserve.fit.planner.reasons import transition
from fitserve.fit.sizes import MiB, mib
from fitserve.planning.spec import ModelSpec, Policy
from fitserve.protocol.errors import CannotServeError, ServeError
from fitserve.protocol.sampling import Sampling
from fitserve.protocol.status import ModelStatus
from fitserve.protocol.tokens import Text
from fitserve.supervisor.fleet import Fleet
from fitserve.supervisor.interface import Answer
from fitserve.supervisor.ledger import Ledger
from fitserve.worker.gpus import worker_on_cards
from fitserve.worker.process import RefusedError, WorkerFailedError

TOLERANCE = 0.02
LEAST_TOLERANCE = 16 * MiB
PROMPT_TOKENS = 512
TIMED_SECONDS = 3
INTERRUPTED_LENGTHS = (48, 256, 1024)  # a fast device can finish the first before it is interrupted


async def findings(
    spec: ModelSpec, policy: Policy, report: Report, *, fill: bool | None
) -> AsyncGenerator[Finding, None]:
    """Yield each finding as it is made, and fill in the facts of `report` on the way.

    With `fill` None, only a card that nothing else uses is filled.
    """
    try:
        async with worker_on_cards(policy.start_worker, spec.requested.devices, policy.limits) as (worker, cards):
            neighbour = Neighbour(worker, cards, spec.requested.devices)
            devices = await neighbour.devices()
            report.engine = cards.engine.engine
            report.backends = cards.engine.backends
            report.devices = [DeviceFacts.of(device) for device in devices]

            for device in devices:
                if cards.among([device.name]):
                    yield neighbour.check_driver_context(device)

            spared = {}  # the reason, for each device that is not to be filled
            for device in devices:
                if reason := why_not_to_fill(device, fill):
                    spared[device.name] = reason
                    yield Finding("overflow", "skipped", reason, device.name)
                else:
                    yield await neighbour.check_overflow(device.name)

            if len(cards.touched) > 1 and spec.requested.devices is None:  # a small model would get only one
                spec = replace(spec, requested=structs.replace(spec.requested, devices=tuple(cards.touched)))
            async for finding in _check_with_model(spec, policy, report, neighbour, spared):
                yield finding
    except (ServeError, RefusedError, WorkerFailedError) as error:
        yield Finding("run", "failed", str(error))


async def _check_with_model(
    spec: ModelSpec, policy: Policy, report: Report, neighbour: Neighbour, spared: Mapping[str, str]
) -> AsyncIterator[Finding]:
    free_before = await neighbour.free()
    async with _serving(spec, policy) as fleet:
        status = _status(fleet)
        for warning in status.warnings:
            yield Finding("slow path", "failed", warning)
        if status.error or not status.effective:
            raise CannotServeError(status.error)
        async with fleet.lease(None) as model:
            report.architecture = model.info.architecture
        report.settings = status.effective
        gpus = status.effective.devices

        yield _check_load(status)
        handed_out = {name: free_before[name] - free for name, free in (await neighbour.free()).items()}
        for name in gpus or (HOST,):
            yield _check_memory(status, name, handed_out.get(name))
        if status.embedding:
            yield Finding("speed", "skipped", "speed, fallback and replay need a model that writes")
            return
        yield await _check_speed(fleet)

        if reason := _why_no_fallback(gpus, spared):
            yield Finding("fallback", "skipped", reason)
            yield await _check_replay(fleet, neighbour, gpus_to_fill=())
        else:
            replay = await _check_replay(fleet, neighbour, gpus_to_fill=gpus)
            yield _check_fallback(_latest_load(fleet))
            yield replay


@asynccontextmanager
async def _serving(spec: ModelSpec, policy: Policy) -> AsyncIterator[Fleet]:
    """Load the model with a ledger of its own, so that the staged faults teach the real server nothing."""
    with tempfile.TemporaryDirectory() as scratch:
        fleet = Fleet([spec], policy, Ledger(Path(scratch)))
        fleet.start()
        try:
            await fleet.started.wait()
            yield fleet
        finally:
            await fleet.stop()


def _check_load(status: ModelStatus) -> Finding:
    load = status.attempts[-1]
    detail = f"context {load.settings.context:,} and {load.settings.gpu_layers} GPU layers in {load.seconds:.1f} s"
    if failures := [attempt.failure.cause.value for attempt in status.attempts if attempt.failure]:
        detail += f", after {', '.join(failures)}"
    return Finding("load", "ok", detail, figures={"seconds": load.seconds, "attempts": len(status.attempts)})


def _check_memory(status: ModelStatus, name: str, handed_out: int | None) -> Finding:
    """Compare the plan with the engine's count, and with what the device lost as another process saw it."""
    load = status.attempts[-1]
    planned, actual = usage_on(load.predicted, name), usage_on(load.actual, name)
    figures: dict[str, float] = {"predicted": planned.total, "reported": actual.total, "scratch": actual.scratch}
    detail = f"{mib(planned.total)} predicted, {mib(actual.total)} by the engine's count"
    tolerance = max(TOLERANCE * planned.total, LEAST_TOLERANCE)

    if handed_out is None:
        # On the host, and on Metal, the engine counts the whole mapped span of the file as weights.
        error = (actual.total - actual.weights) - (planned.total - planned.weights)
        return Finding("memory", verdict_on(abs(error) <= tolerance), detail, name, figures)

    buffers = handed_out - actual.driver - actual.scratch
    figures["handed_out"] = buffers
    detail += f", {mib(max(0, buffers))} by the driver's, besides {mib(actual.scratch)} of scratch"
    total = next(device.total for device in status.devices if device.name == name)
    engine_agrees = abs(actual.total - planned.total) <= tolerance
    driver_agrees = abs(buffers - planned.total) <= max(tolerance, default_margin(total) / 2)
    return Finding("memory", verdict_on(engine_agrees and driver_agrees), detail, name, figures)


async def _check_speed(fleet: Fleet) -> Finding:
    context = _latest_load(fleet).settings.context
    prompt_tokens = min(PROMPT_TOKENS, context // 2)
    decoded = 0
    async with _answer(fleet, prompt_tokens, context - prompt_tokens, seed=0) as (answer, started):
        await answer.read()
        first_token_at = last_token_at = time.monotonic()
        while last_token_at - first_token_at < TIMED_SECONDS and (tokens := await answer.read()):
            decoded += len(tokens)
            last_token_at = time.monotonic()
    prefill_rate = prompt_tokens / (first_token_at - started)
    decode_rate = decoded / max(last_token_at - first_token_at, 1e-6)
    detail = f"prefill {prefill_rate:,.0f} and decode {decode_rate:,.1f} tokens a second"
    return Finding("speed", verdict_on(decoded > 0), detail, figures={"prompt": prefill_rate, "answer": decode_rate})


async def _check_replay(fleet: Fleet, neighbour: Neighbour, gpus_to_fill: Sequence[str]) -> Finding:
    """Kill the worker in the middle of an answer, and take half of its cache's memory before it is back."""
    for longest in INTERRUPTED_LENGTHS:
        before, load = _status(fleet), _latest_load(fleet)
        length = min(longest, load.settings.context // 2)
        async with _answer(fleet, 16, length, seed=length) as (answer, _):
            received = len(await answer.read())
            async with fleet.without_worker(before.id):
                was_interrupted = bool(_status(fleet).requests)
                if was_interrupted:
                    await neighbour.leave_only(_with_half_the_cache(load, gpus_to_fill))
            while tokens := await answer.read():
                received += len(tokens)
        if was_interrupted:
            break
    replayed = received == length and _status(fleet).replays > before.replays
    return Finding("replay", verdict_on(replayed), f"{received} of {length} tokens came, across a killed worker")


def _with_half_the_cache(load: Attempt, gpus: Sequence[str]) -> dict[str, int]:
    usages = [usage_on(load.actual, name) for name in gpus]
    return {usage.device: usage.driver + usage.total - usage.cache // 2 for usage in usages if usage.cache}


def _why_no_fallback(gpus: Sequence[str], spared: Mapping[str, str]) -> str | None:
    if not gpus:
        return "no GPU is in use"
    for name in gpus:
        if name in spared:
            return f"{name}: {spared[name]}"
    return None


def _check_fallback(load: Attempt) -> Finding:
    if not load.fallbacks:
        return Finding("fallback", "failed", "the card was filled, yet the same settings loaded")
    changes = [transition(fallback.setting, fallback.before, fallback.after) for fallback in load.fallbacks]
    return Finding("fallback", "ok", f"{load.fallbacks[0].cause}: {', '.join(changes)}")


@asynccontextmanager
async def _answer(fleet: Fleet, prompt_tokens: int, tokens: int, seed: int) -> AsyncIterator[tuple[Answer, float]]:
    """Start an answer of exactly `tokens`, and give it with the time at which it was asked for."""
    async with fleet.lease(None) as model:
        text = " ".join(str(seed + number) for number in range(prompt_tokens))
        prompt = await model.tokenize([Text(text, trusted=False)], add_special=True, most_tokens=len(text) + 8)
        del prompt.ids[prompt_tokens:]
        # Hot sampling keeps the answer from repeating itself, which speculative decoding would make look faster.
        sampling = Sampling(seed=seed, temperature=2, min_p=0, ignore_eos=True)
        started = time.monotonic()
        (answer,) = await model.start("check", [(prompt, sampling)], tokens)
        with closing(answer):
            yield answer, started


def _status(fleet: Fleet) -> ModelStatus:
    (status,) = fleet.status()
    return status


def _latest_load(fleet: Fleet) -> Attempt:
    return _status(fleet).attempts[-1]
