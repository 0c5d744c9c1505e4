"""Why a load or a worker failed."""

from enum import StrEnum

from msgspec import Struct


class Cause(StrEnum):
    ESTIMATE = "estimate"
    COMPUTE = "compute"
    KV_CACHE = "kv_cache"
    RECURRENT_STATE = "recurrent_state"
    WEIGHTS = "weights"
    OUTPUT = "output"
    PINNED_HOST = "pinned_host"
    PROJECTOR = "projector"
    BUFFER_LIMIT = "buffer_limit"
    RUNTIME_OOM = "runtime_oom"
    OOM_KILLED = "oom_killed"
    GRAPH_SPLIT = "graph_split"
    GRAPH_REALLOC = "graph_realloc"
    BAD_OUTPUT = "bad_output"
    DEVICE_LOST = "device_lost"
    RPC = "rpc"
    UNKNOWN = "unknown"
    NOT_MEMORY = "not_memory"
    NONE = "none"


class Failure(Struct, frozen=True):
    cause: Cause
    device: str | None = None  # as the log names it: CUDA0, Vulkan1, CPU
    bytes: int | None = None  # the allocation that failed
    words: str = ""  # the engine's own lines about it
