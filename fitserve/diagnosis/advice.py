"""What to change after a failure, in the terms of fitserve, llama.cpp and Ollama."""

from fitserve.fit.causes import Cause, Failure
from fitserve.fit.memory import HOST

CONTEXT = "--context (llama.cpp: -c, Ollama: num_ctx)"
UBATCH = "--ubatch (llama.cpp: -ub, Ollama: num_batch)"
LAYERS = "--gpu-layers (llama.cpp: -ngl, Ollama: num_gpu)"
SLOTS = "--parallel (llama.cpp: -np, Ollama: OLLAMA_NUM_PARALLEL)"
KV_TYPE = "--kv-type q8_0 (llama.cpp: -ctk q8_0 -ctv q8_0, Ollama: OLLAMA_KV_CACHE_TYPE)"
MARGIN = "--margin (llama.cpp: --fit-target, Ollama: OLLAMA_GPU_OVERHEAD)"
DEVICES = "--devices (llama.cpp: --device, Ollama: CUDA_VISIBLE_DEVICES)"

ADVICE = {
    Cause.ESTIMATE: f"The settings need more memory than is free. Lower {CONTEXT}, or free some memory.",
    Cause.COMPUTE: f"The workspace for processing prompts did not fit. Lower {UBATCH}: the workspace shrinks with it. "
    f"If it is already 256 or less, turn --flash-attn on (llama.cpp: -fa on) or lower {CONTEXT}.",
    Cause.KV_CACHE: f"The KV cache did not fit. Lower {CONTEXT}, or nearly halve the cache with {KV_TYPE}. "
    "On a sliding-window model, leave --swa-full off.",
    Cause.RECURRENT_STATE: f"The recurrent state did not fit. It grows with the number of slots, so lower {SLOTS}.",
    Cause.WEIGHTS: f"The model's weights did not fit. Lower {LAYERS}, for a mixture of experts raise --cpu-moe-layers "
    "(llama.cpp: --n-cpu-moe), or use a smaller quantization.",
    Cause.OUTPUT: f"The buffer for logits did not fit. Lower --batch (llama.cpp: -b, Ollama: num_batch) or {SLOTS}.",
    Cause.PINNED_HOST: "Page-locked host memory ran out. Pass --no-host (llama.cpp: the same, Ollama: "
    "GGML_CUDA_NO_PINNED=1), keep --load-mode mmap, or free some RAM.",
    Cause.PROJECTOR: "The projector for images or audio did not fit. Keep it on the host (fitserve does so by itself; "
    f"llama.cpp: --no-mmproj-offload), send smaller images, or make room by lowering {CONTEXT}.",
    Cause.BUFFER_LIMIT: "One buffer is larger than the backend allows, however much memory is free. "
    f"Lower {UBATCH} or {CONTEXT}, or turn --flash-attn on (llama.cpp: -fa on).",
    Cause.RUNTIME_OOM: "Memory ran out while computing, or in an allocation that the log does not place. "
    f"Leave more free with {MARGIN}, and lower {UBATCH}. Check whether another program took memory meanwhile.",
    Cause.OOM_KILLED: "The process was killed, most likely for using too much host memory. Raise the container's "
    f"limit, set --max-ram below it, or lower {CONTEXT} and --prompt-cache (llama.cpp: --cache-ram).",
    Cause.GRAPH_SPLIT: "The scheduler could not split the graph between devices. This is not a lack of memory. "
    f"Set {LAYERS} to all layers or to none, or update the engine.",
    Cause.GRAPH_REALLOC: "A later graph outgrew the workspace that was reserved for it. "
    f"Lower {UBATCH}; if that is not enough, set {SLOTS} to 1.",
    Cause.BAD_OUTPUT: "The model computed numbers that are not finite. Use --kv-type f16 (llama.cpp: -ctk f16 -ctv "
    f"f16, Ollama: OLLAMA_KV_CACHE_TYPE), drop --no-host and --rpc, then leave the GPU out with {DEVICES}.",
    Cause.DEVICE_LOST: "The driver reset or lost the GPU. Look in the kernel's log for why. A lower "
    f"{UBATCH} avoids the driver's timeouts; if it happens again, leave the GPU out with {DEVICES}.",
    Cause.RPC: "A remote device is gone or speaks another protocol. Check that its node runs the same engine build "
    "and has memory left, or take it out of --rpc (llama.cpp: the same).",
    Cause.UNKNOWN: "The engine failed in a way that no rule names. Run it again with --verbose (llama.cpp: -v, Ollama: "
    f"OLLAMA_DEBUG=1, LocalAI: DEBUG=true) and read the lines before the failure. A lower {CONTEXT} rules out memory.",
    Cause.NOT_MEMORY: "This is not a lack of memory, and smaller settings will not help. Check that the file is whole, "
    "that the engine is new enough for the model and its settings, and that it was built for this GPU and driver.",
    Cause.NONE: "The log shows no failure, or only ones that the engine worked around. Nothing needs changing.",
}

WEIGHTS_ON_HOST = (
    "The model did not fit in host memory. Use a smaller quantization, put more of it on a GPU with "
    f"{LAYERS}, or let it page from disk with --load-mode mmap (llama.cpp: also --no-repack, Ollama: use_mmap)."
)
EXPERT_CACHE = "The cache of experts did not fit. Lower --moe-cache (llama.cpp: --moe-cache-mib)."
RUNTIME_ON_HOST = f"Host memory ran out. Free some RAM, set --max-ram, or lower {UBATCH} and {CONTEXT}."


def advice(failure: Failure) -> str:
    on_host = (failure.device or "").startswith(HOST)
    if failure.cause is Cause.WEIGHTS and "moe cache" in failure.words.lower():
        return EXPERT_CACHE
    if failure.cause is Cause.WEIGHTS and on_host:
        return WEIGHTS_ON_HOST
    if failure.cause is Cause.RUNTIME_OOM and on_host:
        return RUNTIME_ON_HOST
    return ADVICE[failure.cause]
