"""Take each model's status."""

import os
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from fitserve.fit.memory import HOST
from fitserve.hardware.devices import refresh
from fitserve.hardware.host import anonymous_bytes, read_host
from fitserve.supervisor.runner import Runner
from fitserve.supervisor.status import DeviceStatus, FallbackCount, ModelStatus


def snapshot(runners: Sequence[Runner]) -> list[ModelStatus]:
    ours: Counter[str] = Counter()
    for runner in runners:
        ours.update({usage.device: usage.total for usage in runner.memory if usage.device != HOST})
    ours[HOST] = sum(map(anonymous_bytes, [os.getpid(), *(r.model.worker.pid for r in runners if r.model.worker)]))
    host = read_host()
    places = {HOST: ("Host memory", host.total, host.free)}
    # Without NVML, other programs are taken to hold what they did at the latest survey, whichever model made it.
    seen = {
        device.name: replace(
            device, free=max(0, device.free + model.ours_when_surveyed[device.name] - ours[device.name])
        )
        for model in sorted((runner.model for runner in runners), key=lambda each: each.surveyed)
        for device in (model.hardware.devices if model.hardware else ())
    }
    places |= {each.name: (each.description, each.total, each.free) for each in refresh(list(seen.values()))}
    return [_status(runner, places, ours) for runner in runners]


def _status(runner: Runner, places: dict[str, tuple[str, int, int]], ours: Counter[str]) -> ModelStatus:
    record, requests, plan = runner.record, runner.requests, runner.record.plan
    budgets = {each.name: each.bytes for each in plan.budget.devices} | {HOST: plan.budget.host} if plan else {}
    devices = tuple(
        DeviceStatus(
            name=name,
            description=description,
            total=total,
            free=free,
            other_programs=max(0, total - free - ours[name]),
            budget=budgets.get(name, 0),
        )
        for name, (description, total, free) in sorted(places.items(), key=lambda place: place[0] == HOST)
    )
    embeds = runner.state == "ready" and runner.model.embeds
    running = min(1, len(runner.leases.held)) if embeds else requests.running
    return ModelStatus(
        id=runner.spec.id,
        state=runner.state,
        error=runner.error,
        engine=runner.model.engine,
        embedding=runner.model.embeds,
        degraded=runner.loaded and record.degraded,
        pages_from_disk=bool(plan and plan.pages_from_disk),
        requested=record.requested,
        effective=plan.settings if plan else None,
        changes=plan.changes if plan else (),
        attempts=tuple(record.attempts),
        regressions=record.regressions,
        devices=devices,
        requests=requests.statuses(),
        requests_running=running,
        requests_waiting=max(len(requests), runner.leases.count) - running,
        kv_cache_usage=requests.cells / runner.context if requests.running else 0.0,
        load_attempts=dict(record.loads),
        load_seconds=tuple(record.load_seconds),
        fallbacks=tuple(FallbackCount(cause, setting, count) for (cause, setting), count in record.fallbacks.items()),
        last_fallback=record.last_fallback,
        refits=dict(record.refits),
        worker_restarts=record.worker_restarts,
        replays=requests.replays,
        evictions=record.evictions,
    )
