"""What /status and /metrics show of one model."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from fitserve.fit.attempt import Attempt, Change, Regression
from fitserve.fit.causes import Cause
from fitserve.fit.planner.speed import Speed
from fitserve.fit.settings import Settings

StateName = Literal["unloaded", "loading", "ready", "refitting", "recovering", "unloading", "failed"]
RefitReason = Literal["comeback", "longer_prompt", "limit", "newcomer"]
Awaited = Literal["slot", "load", "replay", "context", "kv_cache", "reader", "engine"]
Stage = Literal["queue", "prefill", "decode", "replay", "ended"]  # in a replay it waits to be carried on
Phase = Literal["starting", "serving", "draining", "failed"]


class DeviceStatus(Struct, frozen=True, kw_only=True):
    """The memory of one GPU, or of the host, in bytes."""

    name: Annotated[str, Meta(description="As the engine and --devices name it. The host is CPU.")]
    description: Annotated[str, Meta(description="What the driver calls it.")]
    total: Annotated[int, Meta(description="Its size. For the host, the container's limit if that is lower.")]
    free: Annotated[int, Meta(description="What nobody holds. On the host, page cache counts as free.")]
    other_programs: Annotated[int, Meta(description="What is used, less what fitserve holds.")]
    budget: Annotated[int, Meta(description="What this model's plan was allowed; 0 without a plan.")]
    unusable: Annotated[int, Meta(description="Reported as free, but refused when asked for. Not part of free.")]
    traffic: Annotated[int, Meta(description="On the host, the most that requests and connections may hold.")]
    reading_age: Annotated[float, Meta(description="Seconds since free was read.")]


class RequestStatus(Struct, frozen=True, kw_only=True):
    """One answer on its way."""

    id: Annotated[str, Meta(description="As in the log and in X-Request-Id.")]
    state: Annotated[
        Literal["waiting", "reading", "writing"],
        Meta(description="`reading` is prefill, and `writing` is decode. It may wait at any point."),
    ]
    prompt_tokens: Annotated[int, Meta(description="The prompt's length; 0 until a model has tokenized it.")]
    prompt_read: Annotated[int, Meta(description="Tokens of the prompt that are computed or reused.")]
    answer_tokens: Annotated[int, Meta(description="Written so far. They are kept through a replay.")]
    tokens_per_second: Annotated[float, Meta(description="Since the answer's first token.")]
    seconds: Annotated[float, Meta(description="How long it has been here.")]
    waits_for: Annotated[
        Awaited | None,
        Meta(
            description="While it is waiting: a free slot, the model's load, its replay after a crash or refit, a "
            "longer context, room in the KV cache, a client that reads slowly, or only the engine's next step."
        ),
    ] = None


class StageStart(Struct, frozen=True):
    """One entry of an answer's timeline. A stage lasts until the next entry."""

    stage: Stage
    at: float  # on the monotonic clock


class Happening(Struct, frozen=True):
    """An unload or a reload by choice, in the words of the log."""

    at: Annotated[float, Meta(description="Unix time.")]
    kind: Annotated[
        Literal["unloaded", "evicted", "comeback", "longer_prompt", "limit", "newcomer"],
        Meta(description="An unload, an eviction for another model, or what a refit was for."),
    ]
    why: Annotated[str, Meta(description="The reason, as the log gives it.")]


class Pause(Struct, frozen=True):
    """How long one refit held the answers up."""

    at: Annotated[float, Meta(description="Unix time of its end.")]
    reason: Annotated[RefitReason, Meta(description="What the refit was for.")]
    seconds: Annotated[float, Meta(description="From planning until an answer went on, or else until it could.")]


class FallbackCount(Struct, frozen=True):
    """How often one cause changed one setting."""

    cause: Annotated[Cause, Meta(description="The kind of failure.")]
    setting: Annotated[str, Meta(description="A field of Settings.")]
    count: Annotated[int, Meta(description="Since the server started.")]


class PodLoad(Struct, frozen=True, kw_only=True):
    """How busy all the models are together."""

    requests_waiting: int
    requests_running: int
    kv_cache_usage_ratio: float
    degraded: bool


class ModelStatus(Struct, frozen=True, kw_only=True):
    """One model. Totals are since the server started."""

    id: Annotated[str, Meta(description="The name that requests use.")]
    state: Annotated[
        StateName,
        Meta(description="It is refitting by choice, recovering after a failure, and unloading until its answers end."),
    ]
    error: Annotated[str | None, Meta(description="Why the state is failed.")]
    stalled: Annotated[bool, Meta(description="Its worker has got nowhere for half of the time allowed.")]
    engine: Annotated[str, Meta(description="The engine's version; empty until a worker has started.")]
    embedding: Annotated[bool, Meta(description="It embeds or reranks, and writes no text.")]
    sees_pictures: Annotated[bool, Meta(description="Its projector takes images.")]
    hears_audio: Annotated[bool, Meta(description="Its projector takes audio.")] = False
    tool_format: Annotated[
        str | None, Meta(description="That of its chat template, or generic. Null until loaded, or if it cannot chat.")
    ]
    trained_context: Annotated[int | None, Meta(description="In tokens; null until its file has been read.")]
    layers: Annotated[
        int | None, Meta(description="As gpu_layers counts them, with the output; null until its file has been read.")
    ] = None
    degraded: Annotated[bool, Meta(description="It runs below a named setting, under a fallback, or from disk.")]
    outlook: Annotated[
        tuple[str, ...], Meta(description="While it is degraded: what happens next, and what the user can do.")
    ] = ()
    pages_from_disk: Annotated[bool, Meta(description="The weights do not fit in RAM, and are read from disk.")]
    warnings: Annotated[tuple[str, ...], Meta(description="Slow paths, such as a GPU that is not used.")]
    requested: Annotated[
        Settings | None,
        Meta(description="Named settings as named, and automatic ones as first planned, which nobody asked for."),
    ]
    effective: Annotated[Settings | None, Meta(description="Those of the latest successful load.")]
    reachable_context: Annotated[
        int | None, Meta(description="The tokens that a request may have. The effective context grows to it on demand.")
    ]
    changes: Annotated[tuple[Change, ...], Meta(description="Each setting that was changed, and why.")]
    attempts: Annotated[
        tuple[Attempt, ...], Meta(description="The latest 50, oldest first. The last loaded one has the memory in use.")
    ]
    regressions: Annotated[tuple[Regression, ...], Meta(description="Buffers that grew with a new engine.")]
    devices: Annotated[tuple[DeviceStatus, ...], Meta(description="Every device of the server, the host last.")]
    requests: Annotated[tuple[RequestStatus, ...], Meta(description="Those that are running or waiting.")]
    requests_running: Annotated[int, Meta(description="How many the engine is working on.")]
    requests_waiting: Annotated[int, Meta(description="How many wait for a slot, a load or a replay.")]
    kv_cache_usage: Annotated[float, Meta(description="The share of the context in use, from 0 to 1.")]
    predicted_speed: Annotated[Speed | None, Meta(description="As predicted when it was loaded.")]
    measured_speed: Annotated[float | None, Meta(description="Tokens a second lately, of a lone answer.")]
    load_attempts: Annotated[dict[str, int], Meta(description="Totals under loaded and failed.")]
    load_seconds: Annotated[
        tuple[float, ...], Meta(description="How long each of the latest 1,000 successful loads took.")
    ]
    fallbacks: Annotated[tuple[FallbackCount, ...], Meta(description="Totals, with those inherited from the ledger.")]
    last_fallback: Annotated[float | None, Meta(description="Unix time of the latest fallback.")]
    refits: Annotated[
        dict[str, int], Meta(description="Totals by reason: comeback, longer_prompt, limit and newcomer.")
    ]
    refit_pauses: Annotated[tuple[Pause, ...], Meta(description="Of the latest 50 refits, oldest first.")]
    worker_restarts: Annotated[int, Meta(description="How often a worker that failed was replaced.")]
    replays: Annotated[int, Meta(description="How often a request was carried on after a crash or refit.")]
    recomputed_tokens: Annotated[int, Meta(description="Prompt tokens that those requests had to prefill again.")]
    evictions: Annotated[int, Meta(description="How often it was unloaded for another model.")]
    drafted_tokens: Annotated[
        dict[str, int], Meta(description="Draft tokens by source: ngram, draft, or the kind of head.")
    ]
    accepted_tokens: Annotated[dict[str, int], Meta(description="Draft tokens that were accepted, by source.")]
    happenings: Annotated[tuple[Happening, ...], Meta(description="The latest 50, oldest first.")]
