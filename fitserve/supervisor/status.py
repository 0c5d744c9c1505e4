"""From the models' snapshots and their requests to what /status and /metrics show."""

import os
import time
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from fitserve.fit.attempt import Change
from fitserve.fit.memory import HOST, Device
from fitserve.fit.plan import Plan
from fitserve.fit.recovery.fallbacks import explained
from fitserve.hardware.devices import nvml_free
from fitserve.hardware.host import anonymous_bytes, read_host
from fitserve.planning.surveyor import WorkerFacts
from fitserve.protocol.status import DeviceStatus, FallbackCount, ModelStatus, PodLoad, StateName
from fitserve.supervisor.model.lifecycle import Lifecycle
from fitserve.supervisor.record.snapshot import Snapshot
from fitserve.supervisor.states import LOADED, NAMES, SERVING, State


def statuses(models: Sequence[Lifecycle], scouted: WorkerFacts) -> list[ModelStatus]:
    """`scouted` is the latest reading of the cards that no model's worker reads."""
    snapshots = [model.snapshot for model in models]
    devices = _devices(snapshots, scouted, sum(model.host_memory.size for model in models))
    return [_status(model, devices) for model in models]


def unwatched_cards(snapshots: Sequence[Snapshot], scouted: WorkerFacts, seconds: float) -> list[Device]:
    """This machine's GPUs that hold none of our models, that NVML does not see, and that nobody read for so long."""
    in_use = {usage.device for snapshot in snapshots for usage in snapshot.memory}
    readings = _latest_readings([*(snapshot.worker for snapshot in snapshots), scouted], Counter())
    old = [card for card, age in readings if age >= seconds and card.free_is_known and card.name not in in_use]
    local = [card for card in old if not card.endpoint and not card.maps_weights]
    return [card for card, free in zip(local, nvml_free(local), strict=True) if free is None]


def pod_load(models: Sequence[Lifecycle]) -> PodLoad:
    """Unlike `statuses`, this reads no file and asks no driver, since a router wants it many times a second."""
    waiting = running = cells = context = 0
    for model in models:
        model_running, model_waiting = _running_and_waiting(model)
        running += model_running
        waiting += model_waiting
        if model.snapshot.state in LOADED and not _embeds(model.snapshot):
            cells += model.answers.cells if model_running else 0
            context += model.snapshot.context
    return PodLoad(
        requests_waiting=waiting,
        requests_running=running,
        kv_cache_usage_ratio=cells / context if context else 0.0,
        degraded=any(model.snapshot.degraded for model in models),
    )


def _embeds(snapshot: Snapshot) -> bool:
    return snapshot.worker.info is not None and snapshot.worker.info.shape.embedding


def _running_and_waiting(model: Lifecycle) -> tuple[int, int]:
    answers, leases = model.answers, model.leases
    serves_embeddings = _embeds(model.snapshot) and model.snapshot.state in SERVING
    running = min(1, leases.holding) if serves_embeddings else answers.running
    return running, len(answers) + leases.waiting_requests + leases.holding - running


def _devices(snapshots: Sequence[Snapshot], scouted: WorkerFacts, conversation_bytes: int) -> list[DeviceStatus]:
    ours, withheld = Counter[str](), Counter[str]()
    for snapshot in snapshots:
        if snapshot.state is not State.UNLOADING:
            ours.update({usage.device: usage.footprint for usage in snapshot.memory})
            withheld |= Counter(snapshot.withheld)
    workers = [snapshot.worker for snapshot in snapshots]
    pids = [os.getpid(), *(worker.pid for worker in workers if worker.pid)]
    ours[HOST] = sum(map(anonymous_bytes, pids)) + conversation_bytes

    def status(name: str, description: str, total: int, free: int, age: float) -> DeviceStatus:
        free = max(0, min(free, total - ours[name]))
        unusable = min(free, withheld[name])
        return DeviceStatus(
            name=name,
            description=description,
            total=total,
            free=free - unusable,
            other_programs=max(0, total - free - ours[name]),
            budget=0,
            unusable=unusable,
            traffic=0,
            reading_age=round(age, 1),
        )

    readings, found = _latest_readings([*workers, scouted], ours), []
    for (device, age), fresh in zip(readings, nvml_free([device for device, _ in readings]), strict=True):
        if fresh is not None:
            found.append(status(device.name, device.description, device.total, fresh, 0))
        elif device.free_is_known:
            found.append(status(device.name, device.description, device.total, device.free, age))
    host = read_host()
    return [*found, status(HOST, "Host memory", host.total, host.free, 0)]


def _latest_readings(workers: Sequence[WorkerFacts], ours: Counter[str]) -> list[tuple[Device, float]]:
    """The latest reading of each device, and its age. Other programs are taken to hold what they did then."""
    latest: dict[str, tuple[Device, float]] = {}
    for facts in workers:
        for device in facts.hardware.devices if facts.hardware else ():
            age = time.monotonic() - facts.read_at[device.name]
            if device.name not in latest or age < latest[device.name][1]:
                free = device.free + facts.ours_when_surveyed[device.name] - ours[device.name]
                latest[device.name] = replace(device, free=free), age
    return list(latest.values())


def _changes(snapshot: Snapshot) -> tuple[Change, ...]:
    if not (load := snapshot.load):
        return ()
    return explained(load.plan, load.reference, load.fallbacks, stretched=bool(load.usual_context))


def _state_name(model: Lifecycle) -> StateName:
    if model.snapshot.state in SERVING and model.unload_is_due:  # also while it plans for a request that it still has
        return "unloading"
    return NAMES[model.snapshot.state]


def _as_planned(device: DeviceStatus, plan: Plan | None) -> DeviceStatus:
    if not plan:
        return device
    if device.name == HOST:
        return replace(device, budget=plan.budget.host, traffic=plan.budget.for_traffic)
    budgets = {budget.name: budget.bytes for budget in plan.budget.devices}
    return replace(device, budget=budgets.get(device.name, 0))


def _limit_waits(context: int | None) -> list[str]:
    return [f"the new limits wait for running answers, and will leave a context of {context:,}"] if context else []


def _status(model: Lifecycle, devices: Sequence[DeviceStatus]) -> ModelStatus:
    snapshot, answers, leases = model.snapshot, model.answers, model.leases
    plan = snapshot.load.plan if snapshot.load else None
    totals, info = snapshot.totals, snapshot.worker.info
    running, waiting = _running_and_waiting(model)
    return ModelStatus(
        id=model.spec.id,
        state=_state_name(model),
        error=snapshot.error,
        sees_pictures=info is not None and info.shape.sees_pictures,
        hears_audio=info is not None and info.shape.hears_audio,
        tool_format=model.template.facts.tool_format if model.template.facts else None,
        trained_context=info.shape.trained_context if info else None,
        layers=info.shape.layers if info else None,
        stalled=model.stalled,
        engine=snapshot.worker.engine,
        embedding=_embeds(snapshot),
        degraded=snapshot.degraded,
        outlook=snapshot.load.outlook if snapshot.load and snapshot.degraded else (),
        pages_from_disk=bool(plan and plan.pages_from_disk),
        warnings=(*snapshot.warnings, *_limit_waits(answers.coming_context)),
        requested=snapshot.load.reference if snapshot.load else snapshot.reference,
        effective=plan.settings if plan else None,
        reachable_context=plan.promised_context if plan else None,
        changes=_changes(snapshot),
        attempts=snapshot.attempts,
        regressions=snapshot.regressions,
        devices=tuple(_as_planned(device, plan) for device in devices),
        requests=(*answers.statuses(), *leases.statuses()),
        requests_running=running,
        requests_waiting=waiting,
        kv_cache_usage=answers.cells / snapshot.context if answers.running else 0.0,
        predicted_speed=snapshot.load.speed if snapshot.load else None,
        measured_speed=model.speeds.measured,
        drafted_tokens=dict(model.speeds.drafted),
        accepted_tokens=dict(model.speeds.accepted),
        load_attempts=dict(totals.loads),
        load_seconds=totals.load_seconds,
        fallbacks=tuple(FallbackCount(cause, setting, count) for (cause, setting), count in totals.fallbacks.items()),
        last_fallback=totals.last_fallback,
        refits=dict(totals.refits),
        refit_pauses=tuple(model.pauses.latest),
        worker_restarts=totals.worker_restarts,
        replays=answers.replays,
        recomputed_tokens=answers.recomputed_tokens,
        evictions=totals.evictions,
        happenings=snapshot.happenings,
    )
