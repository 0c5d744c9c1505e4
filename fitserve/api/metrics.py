"""What /metrics exports: series that are read from each model's status, and those that requests count as they run."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from typing import get_args

from msgspec import Struct
from msgspec.structs import asdict
from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fitserve.fit.attempt import Attempt
from fitserve.fit.budget import Limits
from fitserve.fit.memory import HEAD_KINDS, HOST
from fitserve.protocol.status import ModelStatus, Pause, PodLoad, RefitReason, StateName
from fitserve.supervisor.interface import Answer, Models

BUFFERS = ("weights", "cache", "compute")
INFO_SETTINGS = ("kv_type", "flash_attn", "swa_full", "parallel", "load_mode", "devices")
DRAFT_SOURCES = ("ngram", *HEAD_KINDS, "draft")
SERVING_STATES = ("ready", "unloading")  # in which a worker holds the model and answers

WAIT_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
TOKEN_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 2.5)
LOAD_BUCKETS = (0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)

# By the field of `PodLoad`.
POD_GAUGES = {
    "requests_waiting": "Requests that wait for a slot or a load, of any model.",
    "requests_running": "Answers that have a slot, of any model.",
    "kv_cache_usage_ratio": "The share of the loaded models' context that running answers hold.",
    "degraded": "1 when any loaded model is degraded.",
}


@lru_cache(maxsize=256)  # the figures seldom change between scrapes
def render_pod_load(load: PodLoad) -> bytes:
    """What /metrics/picker exports."""
    lines = []
    for field, meaning in POD_GAUGES.items():
        name = f"fitserve_pod_{field}"
        lines += [f"# HELP {name} {meaning}", f"# TYPE {name} gauge", f"{name} {float(getattr(load, field))}"]
    return "\n".join([*lines, ""]).encode()


class Metrics:
    """One app's metrics, in a registry of its own."""

    def __init__(self, models: Models) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._models = models
        self._configured_limits = models.limits
        self._limits_changed = 0.0
        self._collector = StatusCollector()
        self._registry = CollectorRegistry()
        self._registry.register(self._collector)
        self.requests = RequestMetrics(self._registry)

    def note_limits_changed(self) -> None:
        self._limits_changed = 0 if self._models.limits == self._configured_limits else time.time()

    def render(self, key_names: Collection[str]) -> bytes:
        """Render from one snapshot, so that the series agree with each other."""
        self._collector.statuses = [
            StatusWithLimits(**asdict(status), limits=self._models.limits, limits_changed=self._limits_changed)
            for status in self._models.status()
        ]
        for status in self._collector.statuses:
            self.requests.of(status.id).observe_new_loads(status)
            self.requests.of(status.id).observe_new_pauses(status)
            # Zeroes are exported too, so that `increase()` sees the first tokens. A library's idle models get only one.
            for key_name in ("", *key_names) if status.state in SERVING_STATES else ("",):
                self.requests.tokens_of(status.id, key_name)
        return generate_latest(self._registry)


# Counted as requests run


class RequestMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"fitserve_{name}", meaning, ["model", *labels], registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(f"fitserve_{name}", meaning, ["model", *labels], registry=registry, buckets=buckets)

        self.requests = counter(
            "requests_total",
            "Finished requests to models, and any that access control refused. A stream that failed has its error's "
            "status, and a client that left has 499.",
            "route",
            "status",
            "key_name",
        )
        self.prompt_tokens = counter("prompt_tokens_total", "Prompt tokens, cached ones included.", "key_name")
        self.cached_tokens = counter(
            "prefix_cache_tokens_total", "Prompt tokens that were reused, not computed.", "key_name"
        )
        self.cache_hits = counter("prefix_cache_hits_total", "Prompts of which some was reused.")
        self.completion_tokens = counter("completion_tokens_total", "Generated tokens.", "key_name")
        self.request_time = histogram(
            "request_seconds", "From a request's arrival to its end, however it ended.", WAIT_BUCKETS, "route"
        )
        self.time_to_first_token = histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token.", WAIT_BUCKETS
        )
        self.time_per_token = histogram(
            "time_per_token_seconds", "Each finished answer's mean time between tokens.", TOKEN_BUCKETS
        )
        self.queue_time = histogram("queue_seconds", "How long an answer waited for a slot.", WAIT_BUCKETS)
        self.load_time = histogram("load_seconds", "How long each successful load took.", LOAD_BUCKETS)
        self.refit_pause = histogram("refit_pause_seconds", "How long each refit held the answers up.", LOAD_BUCKETS)
        self._models: dict[str, ModelMetrics] = {}
        self._tokens: dict[tuple[str, str], TokenCounters] = {}

    def of(self, model: str) -> "ModelMetrics":
        if model not in self._models:
            self._models[model] = ModelMetrics(self, model)
        return self._models[model]

    def tokens_of(self, model: str, key_name: str) -> "TokenCounters":
        labels = model, key_name
        if labels not in self._tokens:
            counters = self.prompt_tokens, self.cached_tokens, self.completion_tokens
            self._tokens[labels] = TokenCounters(*(counter.labels(*labels) for counter in counters))
        return self._tokens[labels]

    def count_request(self, model: str, route: str, status: int, key_name: str = "") -> None:
        self.requests.labels(model, route, status, key_name).inc()


class TokenCounters(Struct, frozen=True):
    """What the keys of one name have used of one model."""

    prompt: Counter
    cached: Counter
    completion: Counter


class ModelMetrics:
    """One model's series, looked up once so that counting a token is cheap."""

    def __init__(self, metrics: RequestMetrics, model: str) -> None:
        self.time_per_token = metrics.time_per_token.labels(model)
        self._cache_hits = metrics.cache_hits.labels(model)
        self._time_to_first_token = metrics.time_to_first_token.labels(model)
        self._queue_time = metrics.queue_time.labels(model)
        self._load_time = metrics.load_time.labels(model)
        self._refit_pause = metrics.refit_pause.labels(model)
        self._loads_seen = 0
        self._pauses_seen: tuple[Pause, ...] = ()

    def count_prompt(self, answer: Answer, prompt_tokens: int, tokens: TokenCounters) -> None:
        tokens.prompt.inc(prompt_tokens)
        tokens.cached.inc(answer.cached_tokens)
        self._cache_hits.inc(answer.cached_tokens > 0)

    def count_first_token(self, answer: Answer, seconds_since_arrival: float) -> None:
        self._time_to_first_token.observe(seconds_since_arrival)
        self._queue_time.observe(answer.queue_seconds or 0)

    def observe_new_loads(self, status: ModelStatus) -> None:
        """Add the loads since the last scrape. The status keeps only the latest, and a histogram must never shrink."""
        loads = status.load_attempts.get("loaded", 0)
        if loads < self._loads_seen:  # it left the folder of models and came back
            self._loads_seen = 0
        if new_loads := loads - self._loads_seen:
            for seconds in status.load_seconds[-new_loads:]:
                self._load_time.observe(seconds)
            self._loads_seen = loads

    def observe_new_pauses(self, status: ModelStatus) -> None:
        for pause in status.refit_pauses:
            if pause not in self._pauses_seen:
                self._refit_pause.observe(pause.seconds)
        self._pauses_seen = status.refit_pauses


# Read from each model's status


class StatusWithLimits(ModelStatus, frozen=True, kw_only=True):
    limits: Limits
    limits_changed: float  # Unix time; 0 while they are as configured


Sample = tuple[tuple[str, ...], float]  # the values of the labels after `model`, and the number
Reader = Callable[[StatusWithLimits], Iterable[Sample]]


class Series(Struct, frozen=True):
    """A counter if its name ends in `_total`, and otherwise a gauge."""

    name: str
    meaning: str
    read: Reader
    labels: tuple[str, ...] = ()


class StatusCollector(Collector):
    def __init__(self) -> None:
        self.statuses: list[StatusWithLimits] = []

    def collect(self) -> Iterator[Metric]:
        for series in SERIES:
            family_type = CounterMetricFamily if series.name.endswith("_total") else GaugeMetricFamily
            family = family_type(f"fitserve_{series.name}", series.meaning, labels=["model", *series.labels])
            for status in self.statuses:
                for labels, value in series.read(status):
                    family.add_metric([status.id, *labels], float(value))
            yield family


def _field(name: str) -> Reader:
    return lambda status: [((), getattr(status, name) or 0)]


def _counts(name: str, keys: tuple[str, ...]) -> Reader:
    """Read a dict of totals. Zeroes are exported too, so that `increase()` sees the first event."""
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


def _is_up(status: ModelStatus) -> list[Sample]:
    return [((), status.state in SERVING_STATES)]


def _states(status: ModelStatus) -> list[Sample]:
    return [((state,), status.state == state) for state in get_args(StateName)]


def _settings_info(status: ModelStatus) -> Iterator[Sample]:
    if status.effective:
        values = [getattr(status.effective, name) for name in INFO_SETTINGS]
        labels = [",".join(value) if isinstance(value, tuple) else str(value).lower() for value in values]
        yield (status.engine, *labels), 1


def _current_load(status: ModelStatus) -> Attempt | None:
    """The load whose memory the model holds now."""
    loads = [attempt for attempt in status.attempts if attempt.outcome == "loaded"]
    return loads[-1] if loads and status.state in SERVING_STATES else None


def _memory(status: ModelStatus) -> Iterator[Sample]:
    if load := _current_load(status):
        for stage, memory in (("predicted", load.predicted), ("actual", load.actual)):
            for usage in memory:
                for buffer in BUFFERS:
                    yield (usage.device, buffer, stage), getattr(usage, buffer)


def _overhead(status: ModelStatus) -> Iterator[Sample]:
    if load := _current_load(status):
        for usage in load.actual:
            if usage.device != HOST:
                yield (usage.device, "driver"), usage.driver
                yield (usage.device, "scratch"), usage.scratch


def _regressions(status: ModelStatus) -> Iterable[Sample]:
    growth: dict[tuple[str, ...], float] = {(device.name, buffer): 0 for device in status.devices for buffer in BUFFERS}
    for regression in status.regressions:
        growth[regression.device, regression.buffer] = regression.after - regression.before
    return growth.items()


def _limits(status: StatusWithLimits) -> Iterator[Sample]:
    for device in status.devices:
        ceiling = "max_ram" if device.name == HOST else "max_vram"
        amounts = {ceiling: status.limits.ceiling_on(device.name), "margin": status.limits.margin_on(device.name)}
        for name, amount in amounts.items():
            if amount:
                yield (device.name, name), amount.of(device.total)


def _fallbacks(status: ModelStatus) -> list[Sample]:
    return [((fallback.cause.value, fallback.setting), fallback.count) for fallback in status.fallbacks]


def _speeds(status: ModelStatus) -> Iterator[Sample]:
    if status.state not in SERVING_STATES:
        return
    if status.predicted_speed and not status.predicted_speed.disturbed:
        yield ("predicted",), status.predicted_speed.generation
    if status.measured_speed:
        yield ("measured",), status.measured_speed


SERIES = (
    Series("model_up", "1 when the model is loaded and serving.", _is_up),
    Series("model_state", "1 for the state that the model is in.", _states, ("state",)),
    _setting("context_tokens", "context", "The allocated context."),
    Series(
        "context_reachable_tokens", "The reachable context, to which it grows on demand.", _field("reachable_context")
    ),
    _setting("ubatch_tokens", "ubatch", "The tokens computed at once."),
    _setting("gpu_layers", "gpu_layers", "The layers on GPUs."),
    _setting("cpu_moe_layers", "cpu_moe_layers", "The layers whose experts stay on the host."),
    _setting("cpu_ffn_layers", "cpu_ffn_layers", "The layers whose dense feed-forward weights stay on the host."),
    _setting("speculation_tokens", "speculation", "The most draft tokens in one step."),
    _setting("mtp_enabled", "mtp", "1 when the MTP head, EAGLE3 or block draft is loaded."),
    Series("settings_info", "The other settings in force, as labels.", _settings_info, ("engine", *INFO_SETTINGS)),
    Series(
        "load_attempts_total",
        "Real loads by this process; dry runs do not count.",
        _counts("load_attempts", ("loaded", "failed")),
        ("outcome",),
    ),
    Series(
        "fallbacks_total",
        "Fallbacks, counted once for each setting that they lowered.",
        _fallbacks,
        ("cause", "setting"),
    ),
    Series(
        "degraded",
        "1 when a named setting was lowered, a failure lowered any, or the weights page from disk.",
        _field("degraded"),
    ),
    Series("last_fallback_timestamp_seconds", "When the latest fallback was; 0 if none.", _field("last_fallback")),
    Series("memory_bytes", "What the loaded model takes.", _memory, ("device", "buffer", "stage")),
    Series(
        "overhead_bytes",
        "GPU memory besides the model's: the driver's context, and the backend's scratch pool after the load.",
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
    Series("kv_cache_usage_ratio", "The share of the KV cache that running answers hold.", _field("kv_cache_usage")),
    Series(
        "generation_tokens_per_second",
        "Decode speed of one answer alone: `predicted` at an empty context, `measured` from recent answers.",
        _speeds,
        ("stage",),
    ),
    Series(
        "drafted_tokens_total",
        "Draft tokens of speculative decoding.",
        _counts("drafted_tokens", DRAFT_SOURCES),
        ("source",),
    ),
    Series(
        "accepted_tokens_total",
        "Draft tokens that were accepted.",
        _counts("accepted_tokens", DRAFT_SOURCES),
        ("source",),
    ),
    Series(
        "refits_total",
        "Reloads that no failure forced.",
        _counts("refits", get_args(RefitReason)),
        ("reason",),
    ),
    Series("worker_restarts_total", "Workers that were replaced.", _field("worker_restarts")),
    Series("replays_total", "Answers that were continued after a failure or a refit.", _field("replays")),
    Series(
        "recomputed_tokens_total", "Prompt tokens that replayed answers prefilled again.", _field("recomputed_tokens")
    ),
    Series("evictions_total", "Unloads that made room for another model.", _field("evictions")),
)
