"""From the models' snapshots and their requests to what /status and /metrics show."""

import os
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from fitserve.fit.memory import HOST
from fitserve.hardware.devices import refresh
from fitserve.hardware.host import anonymous_bytes, read_host
from fitserve.supervisor.lifecycle import Lifecycle
from fitserve.supervisor.snapshot import Snapshot
from fitserve.supervisor.states import SERVING, State
from fitserve.supervisor.status import DeviceStatus, FallbackCount, ModelStatus, StateName

NAMES: dict[State, StateName] = {
    **dict.fromkeys((State.UNLOADED, State.STANDBY, State.UNLOADING, State.STOPPED), "unloaded"),
    **dict.fromkeys(SERVING, "ready"),
    **dict.fromkeys((State.RECOVERING, State.REFITTING), "recovering"),
    State.LOADING: "loading",
    State.FAILED: "failed",
}


def statuses(models: Sequence[Lifecycle]) -> list[ModelStatus]:
    devices = _devices([model.snapshot for model in models])
    return [_status(model, devices) for model in models]


def _devices(snapshots: Sequence[Snapshot]) -> list[DeviceStatus]:
    ours: Counter[str] = Counter()
    for snapshot in (each for each in snapshots if each.state is not State.UNLOADING):
        ours.update({usage.device: usage.footprint for usage in snapshot.memory})
    workers = sorted((snapshot.worker for snapshot in snapshots), key=lambda each: each.surveyed)
    ours[HOST] = sum(map(anonymous_bytes, [os.getpid(), *(each.pid for each in workers if each.pid)]))
    # Without NVML, other programs are taken to hold what they did at the latest survey, whichever model made it.
    seen = {
        device.name: replace(
            device, free=max(0, device.free + each.ours_when_surveyed[device.name] - ours[device.name])
        )
        for each in workers
        for device in (each.hardware.devices if each.hardware else ())
    }
    host = read_host()
    known = (each for each in refresh(list(seen.values())) if each.free_is_known)
    places = [(each.name, each.description, each.total, each.free) for each in known]
    return [
        DeviceStatus(
            name=name,
            description=description,
            total=total,
            free=free,
            other_programs=max(0, total - free - ours[name]),
            budget=0,
        )
        for name, description, total, free in [*places, (HOST, "Host memory", host.total, host.free)]
    ]


def _status(model: Lifecycle, devices: Sequence[DeviceStatus]) -> ModelStatus:
    snapshot, requests, leases = model.snapshot, model.requests, model.leases
    plan, totals, info = snapshot.fit and snapshot.fit.plan, snapshot.totals, snapshot.worker.info
    budgets = {each.name: each.bytes for each in plan.budget.devices} | {HOST: plan.budget.host} if plan else {}
    embeds = info is not None and info.shape.embedding
    running = min(1, leases.holding) if embeds and snapshot.state in SERVING else requests.running
    return ModelStatus(
        id=model.spec.id,
        state=NAMES[snapshot.state],
        error=snapshot.error,
        sees_pictures=info is not None and info.shape.has_projector,
        trained_context=info.shape.trained_context if info else None,
        stalled=model.stalled,
        engine=snapshot.worker.engine,
        embedding=embeds,
        degraded=snapshot.degraded,
        pages_from_disk=bool(plan and plan.pages_from_disk),
        warnings=snapshot.warnings,
        requested=snapshot.requested,
        effective=plan.settings if plan else None,
        changes=plan.changes if plan else (),
        attempts=snapshot.attempts,
        regressions=snapshot.regressions,
        devices=tuple(replace(each, budget=budgets.get(each.name, 0)) for each in devices),
        requests=requests.statuses(),
        requests_running=running,
        requests_waiting=len(requests) + leases.waiting + leases.holding - running,
        kv_cache_usage=requests.cells / snapshot.context if requests.running else 0.0,
        predicted_speed=snapshot.fit.speed if snapshot.fit else None,
        measured_speed=model.speeds.measured,
        drafted_tokens=dict(model.speeds.guessed),
        accepted_tokens=dict(model.speeds.accepted),
        load_attempts=dict(totals.loads),
        load_seconds=totals.load_seconds,
        fallbacks=tuple(FallbackCount(cause, setting, count) for (cause, setting), count in totals.fallbacks.items()),
        last_fallback=totals.last_fallback,
        refits=dict(totals.refits),
        worker_restarts=totals.worker_restarts,
        replays=requests.replays,
        evictions=totals.evictions,
    )
