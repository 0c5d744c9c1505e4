"""Every cause for which a load or a worker can fail, each with its remedies and its advice."""

from dataclasses import dataclass
from enum import Flag, StrEnum, auto
from typing import Annotated, Self

from msgspec import Meta, Struct

from fitserve.fit.learned_limits import (
    Remedy,
    all_layers_or_none,
    cap_buffer,
    cap_ubatch,
    correct_budget,
    device_is_gone,
    double_margin,
    draft_fewer_tokens,
    drop_device,
    drop_draft_model,
    drop_head,
    drop_lost_device,
    drop_risky_options,
    measure_again,
    once_more,
    once_smaller,
    one_slot,
    projector_to_host,
    shrink_budget,
    shrink_scratch,
    stay_within_card,
    unpin_experts,
)

# The flags that advice names, in each program's spelling.
CONTEXT = "--context (llama.cpp: -c, Ollama: num_ctx)"
UBATCH = "--ubatch (llama.cpp: -ub, Ollama: num_batch)"
LAYERS = "--gpu-layers (llama.cpp: -ngl, Ollama: num_gpu)"
SLOTS = "--parallel (llama.cpp: -np, Ollama: OLLAMA_NUM_PARALLEL)"
KV_TYPE = "--kv-type q8_0 (llama.cpp: -ctk q8_0 -ctv q8_0, Ollama: OLLAMA_KV_CACHE_TYPE)"
MARGIN = "--margin (llama.cpp: --fit-target, Ollama: OLLAMA_GPU_OVERHEAD)"
DEVICES = "--devices (llama.cpp: --device, Ollama: CUDA_VISIBLE_DEVICES)"


class Blame(Flag):
    """Who can be at fault for a cause."""

    DEVICE = auto()
    HOST = auto()
    REQUEST = auto()  # one that was in the worker, which is then suspected before the settings are
    DRAFTER = auto()  # a head or a draft model that was computing, which is then blamed before anything else


@dataclass(frozen=True, kw_only=True)
class Row:
    """All that fitserve knows about one cause."""

    advice: str  # for `explain`. Its first sentence says what happened, and goes into the manual.
    # Every remedy of a group is applied. A later group is used only if no earlier one promised a change.
    remedies: tuple[tuple[Remedy, ...], ...] = ()
    out_of_memory: bool = False
    buffer: str = ""  # what could not be allocated
    blames: Blame = Blame.DEVICE | Blame.HOST


class Cause(StrEnum):
    # Each member is written as its name in JSON and metrics, and then its row.
    row: Row

    def __new__(cls, name: str, row: Row) -> Self:
        cause = str.__new__(cls, name)
        cause._value_, cause.row = name, row
        return cause

    ESTIMATE = (
        "estimate",
        Row(advice=f"The settings need more memory than is free. Lower {CONTEXT}, or free some memory."),
    )
    COMPUTE = (
        "compute",
        Row(
            out_of_memory=True,
            buffer="the workspace",
            remedies=((correct_budget, cap_ubatch),),
            advice=f"The workspace for processing prompts did not fit. Lower {UBATCH}: the workspace shrinks with it. "
            f"If it is already 256 or less, turn --flash-attn on (llama.cpp: -fa on) or lower {CONTEXT}.",
        ),
    )
    KV_CACHE = (
        "kv_cache",
        Row(
            out_of_memory=True,
            buffer="the cache",
            remedies=((correct_budget,),),
            advice=f"The KV cache did not fit. Lower {CONTEXT}, or nearly halve the cache with {KV_TYPE}. "
            "On a sliding-window model, leave --swa-full off.",
        ),
    )
    RECURRENT_STATE = (
        "recurrent_state",
        Row(
            out_of_memory=True,
            buffer="the recurrent state",
            remedies=((correct_budget,),),
            advice=f"The recurrent state did not fit. It grows with the number of slots, so lower {SLOTS}.",
        ),
    )
    WEIGHTS = (
        "weights",
        Row(
            out_of_memory=True,
            buffer="the weights",
            remedies=((correct_budget,),),
            advice=f"The model's weights did not fit. Lower {LAYERS}, raise --cpu-ffn-layers (llama.cpp: "
            "--n-cpu-ffn) or for a mixture of experts --cpu-moe-layers (llama.cpp: --n-cpu-moe), or use a smaller "
            "quantization.",
        ),
    )
    OUTPUT = (
        "output",
        Row(
            out_of_memory=True,
            buffer="the output buffer",
            remedies=((correct_budget,),),
            advice=f"The buffer for logits did not fit. Lower --batch (llama.cpp: -b, Ollama: num_batch) or {SLOTS}.",
        ),
    )
    PINNED_HOST = (
        "pinned_host",
        Row(
            out_of_memory=True,
            buffer="pinned host memory",
            blames=Blame.HOST,
            remedies=((unpin_experts,), (correct_budget,)),
            advice="Page-locked host memory ran out. Pass --no-host (llama.cpp: the same, Ollama: "
            "GGML_CUDA_NO_PINNED=1), keep --load-mode mmap, or free some RAM.",
        ),
    )
    PROJECTOR = (
        "projector",
        Row(
            out_of_memory=True,
            buffer="the projector",
            remedies=((projector_to_host,),),
            advice="The projector for images or audio did not fit. Keep it on the host (fitserve does so by itself; "
            f"llama.cpp: --no-mmproj-offload), send smaller images, or make room by lowering {CONTEXT}.",
        ),
    )
    BUFFER_LIMIT = (
        "buffer_limit",
        Row(
            out_of_memory=True,
            buffer="one buffer",
            remedies=((cap_buffer,), (shrink_budget,)),
            advice="One buffer is larger than the backend allows, however much memory is free. "
            f"Lower {UBATCH} or {CONTEXT}, or turn --flash-attn on (llama.cpp: -fa on).",
        ),
    )
    RUNTIME_OOM = (
        "runtime_oom",
        Row(
            out_of_memory=True,
            remedies=((measure_again, double_margin, shrink_scratch), (shrink_budget,)),
            advice="Memory ran out while computing, or in an allocation that the log does not place. Leave more "
            f"free with {MARGIN}, and lower {UBATCH}. Check whether another program took memory meanwhile.",
        ),
    )
    GUESSES = (
        "guesses",
        Row(
            out_of_memory=True,
            remedies=((draft_fewer_tokens,), (measure_again, double_margin), (shrink_budget,)),
            advice="Memory ran out in a step that verifies many draft tokens. Lower --speculation (llama.cpp: "
            "--spec-draft-n-max).",
        ),
    )
    HEAD = (
        "head",
        Row(
            remedies=((drop_head,),),
            advice="The MTP head, EAGLE3 or block draft does not work with this model or engine. Pass --no-mtp "
            "(llama.cpp: drop --spec-type), or get the head that belongs to the model.",
        ),
    )
    DRAFT = (
        "draft",
        Row(
            remedies=((drop_draft_model,),),
            advice="The draft model crashed the engine. Leave --draft out (llama.cpp: -md), or name another.",
        ),
    )
    SPILL = (
        "spill",
        Row(
            out_of_memory=True,
            blames=Blame.DEVICE,
            remedies=((stay_within_card,),),
            advice="The GPU is over its size, and its driver uses slow system memory for the rest. Close other "
            f"programs that use it, leave more free with {MARGIN}, or lower {CONTEXT}.",
        ),
    )
    OOM_KILLED = (
        "oom_killed",
        Row(
            out_of_memory=True,
            blames=Blame.HOST,
            remedies=((unpin_experts,), (shrink_budget,)),
            advice="The process was killed, most likely for using too much host memory. Raise the container's "
            f"limit, set --max-ram below it, or lower {CONTEXT} and --prompt-cache (llama.cpp: --cache-ram).",
        ),
    )
    GRAPH_SPLIT = (
        "graph_split",
        Row(
            blames=Blame.DEVICE | Blame.HOST | Blame.DRAFTER,
            remedies=((all_layers_or_none,),),
            advice="The scheduler could not split the graph between devices. This is not a lack of memory. "
            f"Set {LAYERS} to all layers or to none, or update the engine.",
        ),
    )
    GRAPH_REALLOC = (
        "graph_realloc",
        Row(
            blames=Blame.DEVICE | Blame.HOST | Blame.DRAFTER,
            remedies=((cap_ubatch,), (one_slot,)),
            advice="A later graph outgrew the workspace that was reserved for it. "
            f"Lower {UBATCH}; if that is not enough, set {SLOTS} to 1.",
        ),
    )
    BAD_OUTPUT = (
        "bad_output",
        Row(
            remedies=((drop_risky_options,), (drop_device,)),
            advice="The model computed numbers that are not finite. Use --kv-type f16 (llama.cpp: -ctk f16 -ctv f16, "
            f"Ollama: OLLAMA_KV_CACHE_TYPE), drop --no-host and --rpc, then leave the GPU out with {DEVICES}.",
        ),
    )
    DEVICE_LOST = (
        "device_lost",
        Row(
            remedies=((device_is_gone,), (once_more,), (drop_lost_device,)),
            advice="The driver reset or lost the GPU. Look in the kernel's log for why. A lower "
            f"{UBATCH} avoids the driver's timeouts; if it happens again, leave the GPU out with {DEVICES}.",
        ),
    )
    RPC = (
        "rpc",
        Row(
            remedies=((device_is_gone,), (once_more,), (drop_lost_device,)),
            advice="A remote device is gone or speaks another protocol. Check that its node runs the same engine "
            "build and has memory left, or take it out of --rpc (llama.cpp: the same).",
        ),
    )
    # Only `explain` names these two: fitserve checks a prompt's length before a worker sees it.
    CONTEXT_EXCEEDED = (
        "context_exceeded",
        Row(
            blames=Blame.REQUEST,
            advice="A prompt and its answer outgrew the context, and were refused or cut. This is not a lack of "
            f"memory. Raise {CONTEXT}, or send less. If requests share the context, lower {SLOTS}.",
        ),
    )
    BATCH_EXCEEDED = (
        "batch_exceeded",
        Row(
            blames=Blame.REQUEST,
            advice="An input that must be read in one piece, such as an embedding's or a picture, outgrew the batch. "
            f"This is not a lack of memory. Raise {UBATCH} and --batch (llama.cpp: -b) to its length, or split it.",
        ),
    )
    UNKNOWN = (
        "unknown",
        Row(
            blames=Blame.DEVICE | Blame.HOST | Blame.REQUEST | Blame.DRAFTER,
            remedies=((once_smaller,),),
            advice="Something failed in a way that no rule names. Run it again with --verbose (llama.cpp: -v, "
            "Ollama: OLLAMA_DEBUG=1, LocalAI: DEBUG=true) and read the lines before the failure.",
        ),
    )
    NOT_MEMORY = (
        "not_memory",
        Row(
            blames=Blame.REQUEST | Blame.DRAFTER,
            advice="This is not a lack of memory, and smaller settings will not help. Check that the file is whole, "
            "that the engine is new enough for the model and its settings, and that it was built for this GPU and "
            "driver.",
        ),
    )
    NONE = (
        "none",
        Row(advice="The log shows no failure, or only ones that the engine worked around. Nothing needs changing."),
    )


class Failure(Struct, frozen=True):
    """Why a load or a worker failed."""

    cause: Annotated[Cause, Meta(description="Its kind, which decides the remedy.")]
    device: Annotated[str | None, Meta(description="Where, if that is known.")] = None
    bytes: Annotated[int | None, Meta(description="The allocation that failed.")] = None
    words: Annotated[str, Meta(description="The engine's own lines about it.")] = ""
    buffer: Annotated[str | None, Meta(description="The field of Usage that was over a limit.")] = None

    @property
    def out_of_memory(self) -> bool:
        return self.cause.row.out_of_memory

    def can_blame(self, party: Blame) -> bool:
        return party in self.cause.row.blames
