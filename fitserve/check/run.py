"""The checks, in order."""

import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from pathlib import Path

from fitserve.check import serving
from fitserve.check.neighbour import Neighbour, can_be_filled, held_by_others
from fitserve.check.report import DeviceFacts, Finding, Report
from fitserve.fit.memory import Device
from fitserve.fit.sizes import mib
from fitserve.planning.spec import ModelSpec, Policy
from fitserve.protocol.errors import CannotServeError, ServeError
from fitserve.supervisor.fleet import Fleet
from fitserve.supervisor.ledger import Ledger
from fitserve.worker.gpus import worker_on_cards
from fitserve.worker.process import RefusedError, WorkerFailedError


async def findings(
    spec: ModelSpec, policy: Policy, report: Report, *, fill: bool | None
) -> AsyncGenerator[Finding, None]:
    """Fills in the facts of `report` on the way. With `fill` None, only a card that nothing else uses is filled."""
    try:
        async with worker_on_cards(policy.start_worker, spec.requested.devices) as (worker, cards):
            neighbour = Neighbour(worker, cards, spec.requested.devices)
            devices = await neighbour.devices()
            report.engine, report.backends = cards.engine.engine, cards.engine.backends
            report.devices = [DeviceFacts(each.name, each.description, each.total, each.unified) for each in devices]
            for finding in neighbour.contexts(devices):
                yield finding
            spared = {each.name: reason for each in devices if (reason := _why_spared(each, fill))}
            for name in (each.name for each in devices):
                yield (
                    Finding("overflow", "skipped", spared[name], name)
                    if name in spared
                    else await neighbour.overflow(name)
                )
            async for finding in _with_model(spec, policy, report, neighbour, spared):
                yield finding
    except (ServeError, RefusedError, WorkerFailedError) as error:
        yield Finding("run", "failed", str(error))


def _why_spared(device: Device, fill: bool | None) -> str | None:
    if not can_be_filled(device):
        return "it is full" if device.untouched else "its memory is the whole machine's"
    if fill is None and (held := held_by_others(device)):
        return f"other programs hold {mib(held)} of it; --fill fills it all the same"
    return "--no-fill" if fill is False else None


async def _with_model(
    spec: ModelSpec, policy: Policy, report: Report, neighbour: Neighbour, spared: dict[str, str]
) -> AsyncIterator[Finding]:
    with tempfile.TemporaryDirectory() as scratch:
        fleet, before = Fleet([spec], policy, Ledger(Path(scratch))), await neighbour.free()
        fleet.start()
        try:
            await fleet.started.wait()
            (status,) = fleet.status()
            for warning in status.warnings:
                yield Finding("slow path", "failed", warning)
            if status.error or not status.effective:
                raise CannotServeError(status.error)
            async with fleet.lease(None) as model:
                report.architecture, report.settings = model.info.architecture, status.effective
            yield serving.first_load(status)
            for finding in serving.memory(
                status, {name: before[name] - free for name, free in (await neighbour.free()).items()}
            ):
                yield finding
            if status.embedding:
                yield Finding("speed", "skipped", "speed, fallback and replay need a model that writes")
                return
            yield await serving.speed(fleet)
            reason = _why_no_fallback(status.effective.devices, spared)
            if reason:
                yield Finding("fallback", "skipped", reason)
            for finding in await serving.fault(fleet, neighbour, [] if reason else list(status.effective.devices)):
                yield finding
        finally:
            await fleet.stop()


def _why_no_fallback(used: Sequence[str], spared: dict[str, str]) -> str | None:
    return next((f"{name}: {spared[name]}" for name in used if name in spared), None if used else "no GPU is in use")
