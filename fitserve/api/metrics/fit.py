"""Metrics that are views of each model's status."""

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import get_args

from msgspec import Struct
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fitserve.fit.attempt import Attempt
from fitserve.fit.budget import Limits
from fitserve.fit.memory import HOST
from fitserve.protocol.status import ModelStatus, StateName

BUFFERS = ("weights", "cache", "compute")
INFO_SETTINGS = ("kv_type", "flash_attn", "swa_full", "parallel", "load_mode", "devices")
GUESSERS = ("ngram", "mtp", "draft")


class Scraped(ModelStatus, frozen=True, kw_only=True):
    """A model's status, with the limits that it lives under."""

    limits: Limits
    limits_changed: float  # Unix time; 0 while they are as configured


Sample = tuple[tuple[str, ...], float]  # the values of the labels after `model`, and the number
Reader = Callable[[Scraped], Iterable[Sample]]


class Series(Struct, frozen=True):
    """A counter if its name ends in `_total`, and otherwise a gauge."""

    name: str
    meaning: str
    read: Reader
    labels: tuple[str, ...] = ()


def _field(name: str) -> Reader:
    return lambda status: [((), getattr(status, name) or 0)]


def _counts(name: str, keys: tuple[str, ...]) -> Reader:
    """Zeroes are exported too, so that `increase()` sees the first event."""
    return lambda status: [((key,), getattr(status, name).get(key, 0)) for key in keys]


def _setting(name: str, setting: str, meaning: str) -> Series:
    def read(status: ModelStatus) -> Iterator[Sample]:
        for stage, settings in (("requested", status.requested), ("effective", status.effective)):
            if settings:
                yield (stage,), getattr(settings, setting)

    return Series(name, meaning, read, ("stage",))


def _device(name: str, field: str, meaning: str) -> Series:
    def read(status: ModelStatus) -> list[Sample]:
        return [((device.name,), getattr(device, field)) for device in status.devices]

    return Series(name, meaning, read, ("device",))


def _label(value: object) -> str:
    return ",".join(value) if isinstance(value, tuple) else str(value).lower()


def _settings_info(status: ModelStatus) -> Iterator[Sample]:
    if status.effective:
        yield (status.engine, *map(_label, attrgetter(*INFO_SETTINGS)(status.effective))), 1


def _load_in_force(status: ModelStatus) -> Attempt | None:
    loads = [attempt for attempt in status.attempts if attempt.outcome == "loaded"]
    return loads[-1] if loads and status.state == "ready" else None


def _memory(status: ModelStatus) -> Iterator[Sample]:
    if load := _load_in_force(status):
        for stage, memory in (("predicted", load.predicted), ("actual", load.actual)):
            for usage in memory:
                yield from (((usage.device, buffer, stage), getattr(usage, buffer)) for buffer in BUFFERS)


def _overhead(status: ModelStatus) -> Iterator[Sample]:
    if load := _load_in_force(status):
        for usage in (each for each in load.actual if each.device != HOST):
            yield from (((usage.device, kind), getattr(usage, kind)) for kind in ("driver", "scratch"))


def _regressions(status: ModelStatus) -> Iterable[Sample]:
    growth: dict[tuple[str, ...], float] = {(device.name, buffer): 0 for device in status.devices for buffer in BUFFERS}
    for regression in status.regressions:
        growth[regression.device, regression.buffer] = regression.after - regression.before
    return growth.items()


def _limits(status: Scraped) -> Iterator[Sample]:
    for device in status.devices:
        for name in ("max_ram" if device.name == HOST else "max_vram", "margin"):
            if amount := getattr(status.limits, name):
                yield (device.name, name), amount.of(device.total)


def _fallbacks(status: ModelStatus) -> list[Sample]:
    return [((fallback.cause.value, fallback.setting), fallback.count) for fallback in status.fallbacks]


def _speeds(status: ModelStatus) -> list[Sample]:
    predicted = status.predicted_speed
    speeds = {"predicted": predicted and predicted.generation, "measured": status.measured_speed}
    return [((stage,), speed) for stage, speed in speeds.items() if speed and status.state == "ready"]


def _states(status: ModelStatus) -> list[Sample]:
    return [((state,), status.state == state) for state in get_args(StateName)]


SERIES = (
    Series("model_up", "1 when the model is loaded and serving.", lambda status: [((), status.state == "ready")]),
    Series("model_state", "1 for the state that the model is in.", _states, ("state",)),
    _setting("context_tokens", "context", "The context."),
    _setting("ubatch_tokens", "ubatch", "The tokens computed at once."),
    _setting("gpu_layers", "gpu_layers", "The layers on GPUs."),
    _setting("cpu_moe_layers", "cpu_moe_layers", "The layers whose experts stay on the host."),
    _setting("speculation_tokens", "speculation", "The most tokens guessed in one step."),
    _setting("mtp_enabled", "mtp", "1 when the multi-token prediction head is loaded."),
    Series("settings_info", "The other settings in force, as labels.", _settings_info, ("engine", *INFO_SETTINGS)),
    Series(
        "load_attempts_total",
        "Real loads by this process; dry runs do not count.",
        _counts("load_attempts", ("loaded", "failed")),
        ("outcome",),
    ),
    Series("fallbacks_total", "One for each setting that a cause changed.", _fallbacks, ("cause", "setting")),
    Series(
        "degraded",
        "1 when a named setting was lowered, a failure lowered any, or the weights page from disk.",
        _field("degraded"),
    ),
    Series("last_fallback_timestamp_seconds", "When the latest fallback was; 0 if none.", _field("last_fallback")),
    Series("memory_bytes", "What the loaded model takes.", _memory, ("device", "buffer", "stage")),
    Series(
        "overhead_bytes",
        "What it takes of a GPU besides: the driver's context, and the backend's scratch pool after the proof.",
        _overhead,
        ("device", "kind"),
    ),
    Series(
        "engine_regression_bytes",
        "How much more a buffer takes than the ledger recorded for the same model, settings and devices.",
        _regressions,
        ("device", "buffer"),
    ),
    _device("device_total_bytes", "total", "The device's memory."),
    _device("device_free_bytes", "free", "What is free on the device."),
    _device("device_unusable_bytes", "unusable", "What the device reports as free, but refused when asked for."),
    _device("device_reading_age_seconds", "reading_age", "How long ago the device's free memory was read."),
    _device("device_other_programs_bytes", "other_programs", "What other programs hold on the device."),
    _device("device_budget_bytes", "budget", "What the model's plan was allowed on the device."),
    Series(
        "device_limit_bytes", "Each of `max_vram`, `max_ram` and `margin` that is set.", _limits, ("device", "limit")
    ),
    Series(
        "limits_changed_timestamp_seconds",
        "When an operator last changed the limits; 0 while they are as configured.",
        _field("limits_changed"),
    ),
    Series("requests_running", "Answers that have a slot.", _field("requests_running")),
    Series("requests_waiting", "Requests that wait for a slot or a load.", _field("requests_waiting")),
    Series("kv_cache_usage_ratio", "The share of the cache that running answers hold.", _field("kv_cache_usage")),
    Series(
        "generation_tokens_per_second",
        "Of one answer alone: `predicted` for an empty context, and `measured` lately at any depth.",
        _speeds,
        ("stage",),
    ),
    Series("drafted_tokens_total", "Tokens guessed ahead.", _counts("drafted_tokens", GUESSERS), ("source",)),
    Series("accepted_tokens_total", "Guesses that were right.", _counts("accepted_tokens", GUESSERS), ("source",)),
    Series(
        "refits_total",
        "Reloads that no failure forced.",
        _counts("refits", ("comeback", "longer_prompt", "limit")),
        ("reason",),
    ),
    Series("worker_restarts_total", "Workers that were replaced.", _field("worker_restarts")),
    Series("replays_total", "Answers that were continued after a failure or a refit.", _field("replays")),
    Series("evictions_total", "Unloads that made room for another model.", _field("evictions")),
)


class FitCollector(Collector):
    def __init__(self) -> None:
        self.statuses: list[Scraped] = []

    def collect(self) -> Iterator[Metric]:
        for series in SERIES:
            kind = CounterMetricFamily if series.name.endswith("_total") else GaugeMetricFamily
            family = kind(f"fitserve_{series.name}", series.meaning, labels=["model", *series.labels])
            for status in self.statuses:
                for labels, value in series.read(status):
                    family.add_metric([status.id, *labels], float(value))
            yield family
