"""Made-up logs in the wording of each backend and wrapper, with the cause, device and size that each shows."""

from fitserve.fit.causes import Cause
from fitserve.fit.sizes import GiB, MiB

SIZE = 1536 * MiB + 128
MALLOC = "allocating 1536.00 MiB on device 1: cudaMalloc failed: out of memory\n"
VULKAN = f"Device memory allocation of size {SIZE} failed.\nvk::Device::allocateMemory: ErrorOutOfDeviceMemory\n"
HOST_MALLOC = f"insufficient memory (attempted to allocate 1536.00 MB)\nfailed to allocate buffer of size {SIZE}\n"
START = "loaded meta data with 31 key-value pairs\nloading model tensors, this can take a while...\n"
CONTEXT = START + "constructing llama_context\n"
CACHE = CONTEXT + "     CUDA1 KV buffer size =   256.00 MiB\n"
SERVING = CACHE + "reserve took 9.10 ms, sched copies = 1\nmodel loaded\n"
NO_CONTEXT = "failed to initialize the context: "
NO_MODEL = "error loading model: "
NO_CACHE = NO_CONTEXT + "failed to allocate buffer for kv cache\n"
NO_WORKSPACE = "failed to allocate compute buffers\n" + NO_CONTEXT + "failed to allocate compute pp buffers\n"
ABORT = "CUDA error: out of memory\n  current device: 2, in function f at x.cu:4\n"
TERMINATED = 'level=ERROR msg="error loading llama server" error="llama runner process has terminated: '


def buffer(name):
    return f"failed to allocate {name} buffer of size {SIZE}\n"


CUDA = MALLOC + buffer("CUDA1")

LOGS = {
    Cause.KV_CACHE: [
        (CONTEXT + CUDA + NO_CACHE + "failed to load model\nexiting due to model loading error", "CUDA1", SIZE),
        ("found 2 ROCm devices:\n" + MALLOC + NO_CACHE, "ROCm1", 1536 * MiB),
        (MALLOC + "llama_kv_cache_init() failed for self-attention cache", "CUDA1", 1536 * MiB),
        (HOST_MALLOC + NO_CACHE, "CPU", SIZE),
        ("error: failed to allocate buffer, size =  1536.00 MiB\n" + buffer("MTL0") + NO_CACHE, "MTL0", SIZE),
        (buffer("RPC0[10.0.0.2:50052]") + NO_CACHE, "RPC0[10.0.0.2:50052]", SIZE),
        (CUDA + buffer("Meta()") + NO_CACHE, "Meta()", SIZE),
        (CONTEXT + CUDA, "CUDA1", SIZE),
        (CONTEXT + NO_CONTEXT + "std::bad_alloc", "CPU", None),
        (CUDA + NO_CACHE + TERMINATED + 'signal: killed"', "CUDA1", SIZE),
    ],
    Cause.RECURRENT_STATE: [
        (VULKAN + buffer("Vulkan0") + NO_CONTEXT + "failed to allocate buffer for rs cache", "Vulkan0", SIZE),
        (CUDA + NO_CONTEXT + "failed to allocate buffer for DSV4 compressor state", "CUDA1", SIZE),
    ],
    Cause.COMPUTE: [
        (CACHE + CUDA + NO_WORKSPACE + "Segmentation fault (core dumped)", "CUDA1", SIZE),
        (HOST_MALLOC + buffer("CUDA_Host") + NO_WORKSPACE, "CUDA_Host", SIZE),
        (f"can't allocate {SIZE} Bytes of memory on device\n" + NO_WORKSPACE, None, SIZE),
        (CACHE + CUDA + TERMINATED + 'cudaMalloc failed: out of memory"', "CUDA1", SIZE),
        (CUDA + NO_WORKSPACE + TERMINATED + buffer("CUDA1"), "CUDA1", SIZE),
        (
            MALLOC + NO_WORKSPACE + "retrying without pipeline parallelism\n" + buffer("CUDA0") + NO_WORKSPACE,
            "CUDA0",
            SIZE,
        ),
        ("panic: insufficient memory - required allocations: {Weights:[8A 8A] Cache:[4A] Graph:900F}", None, 900),
    ],
    Cause.WEIGHTS: [
        (START + MALLOC + NO_MODEL + "unable to allocate backend buffer", "CUDA1", 1536 * MiB),
        (buffer("CPU_REPACK") + NO_MODEL + "unable to allocate CPU_REPACK buffer", "CPU_REPACK", SIZE),
        (TERMINATED + NO_MODEL + 'unable to allocate ROCm0 buffer"', "ROCm0", None),
        (NO_MODEL + "mmap failed: Cannot allocate memory", "CPU", None),
        (NO_MODEL + "MapViewOfFile failed: Not enough memory resources are available", "CPU", None),
        (NO_MODEL + "std::bad_alloc\nfailed to load model", "CPU", None),
        ("Failed to allocate pinned memory\n" + NO_MODEL + "allocateMemory: ErrorOutOfDeviceMemory", None, None),
        (CUDA + NO_CONTEXT + "failed to allocate buffer for MoE cache", "CUDA1", SIZE),
        ("model requires more system memory (12.5 GiB) than is available (7.1 GiB)", "CPU", int(12.5 * GiB)),
        ("memory layout cannot be allocated with num_gpu = 40", None, None),
        (MALLOC + "unable to load model\n" + NO_MODEL + "unable to allocate backend buffer", "CUDA1", 1536 * MiB),
    ],
    Cause.OUTPUT: [(HOST_MALLOC + "failed to allocate output buffer of size 1536.00 MiB", "CPU", SIZE)],
    Cause.PINNED_HOST: [
        (buffer("CUDA_Host") + NO_MODEL + "unable to allocate CUDA_Host buffer", "CUDA_Host", SIZE),
        (ABORT + "  cudaMallocHost(&p, n)\nx.cu:9: CUDA error", "CUDA2", None),
    ],
    Cause.PROJECTOR: [
        (CACHE + "has vision encoder\n" + CUDA + "Aborted (core dumped)", "CUDA1", SIZE),
        (CUDA + "x.cpp:3: GGML_ASSERT(buffer) failed", "CUDA1", SIZE),
        (SERVING + "encoding image slice...\n" + VULKAN + buffer("Vulkan1") + "Segmentation fault", "Vulkan1", SIZE),
        (CUDA + "failed to allocate compute graph\nfailed to encode image", "CUDA1", SIZE),
    ],
    Cause.BUFFER_LIMIT: [
        (VULKAN + "Requested buffer size exceeds device memory allocation limit\n" + NO_CACHE, None, SIZE),
        (f"tensor t is too large to fit in a SYCL0 buffer (tensor size: {SIZE}, max buffer size: 9)", "SYCL0", SIZE),
    ],
    Cause.RUNTIME_OOM: [
        (SERVING + ABORT + "x.cu:9: CUDA error\nSIGABRT: abort\n" + TERMINATED + 'CUDA error"', "CUDA2", None),
        (ABORT.replace("CUDA", "ROCm"), "ROCm2", None),
        ("CUDA error 2 at /src/x.cu:70: out of memory\ncurrent device: 0", "CUDA0", None),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED", None, None),
        (SERVING + "terminate called after throwing\n  what():  std::bad_alloc", "CPU", None),
        (SERVING + VULKAN + "terminate called after throwing", None, SIZE),
        (CACHE + "Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)\nException caught at file", None, None),
        ("command buffer 1 failed with status 5\nfailed to decode, ret = -3", None, None),
        (CACHE + "has vision encoder\nmodel loaded\n" + ABORT, "CUDA2", None),
    ],
    Cause.OOM_KILLED: [
        (START + "Killed", "CPU", None),
        ("run.sh: line 4:  812 Killed     ./server -m m.gguf", "CPU", None),
        ("Last State: Terminated\n Reason: OOMKilled\n Exit Code: 137", "CPU", None),
        ("kernel: Out of memory: Killed process 77 (server)", "CPU", None),
        ("llm.service: Failed with result 'oom-kill'.", "CPU", None),
        (TERMINATED + 'signal: killed"', "CPU", None),
    ],
    Cause.GRAPH_SPLIT: [
        (CACHE + "GGML_ASSERT(i_split < GGML_SCHED_MAX_SPLITS) failed\nAborted (core dumped)", None, None),
        ("GGML_ASSERT(n_graph_inputs \\u003c GGML_SCHED_MAX_SPLIT_INPUTS) failed", None, None),
    ],
    Cause.GRAPH_REALLOC: [(SERVING + CUDA + "failed to allocate graph\nfailed to decode, ret = -2", "CUDA1", SIZE)],
    Cause.BAD_OUTPUT: [
        ("panic: failed to sample token: sample: logits sum to NaN, check model output", None, None),
        ("Assertion `!isnan(x)' failed.", None, None),
    ],
    Cause.DEVICE_LOST: [
        ("device lost on Vulkan1, likely caused by previous submission", "Vulkan1", None),
        ("Native API returns: 20 (UR_RESULT_ERROR_DEVICE_LOST)", None, None),
        ("CUDA error: unspecified launch failure\n current device: 1, in f", "CUDA1", None),
        ("command buffer 0 failed with status 5\nerror: (kIOGPUCommandBufferCallbackErrorTimeout)", None, None),
    ],
    Cause.RPC: [
        ("recv failed (bytes_recv=0, size_to_recv=8)\nRemote RPC server crashed or returned nonsense", None, None),
        ("Failed to connect to 10.0.0.2:50052\nfailed to load model", None, None),
    ],
    Cause.NOT_MEMORY: [
        (NO_MODEL + "missing tensor 'blk.0.attn_q.weight'\nfailed to load model", None, None),
        ("encountered bad_alloc error while reading key 3\n" + NO_MODEL + "failed to load model from m", None, None),
        ("ROCm error: invalid device function\n  current device: 0, in f", "ROCm0", None),
        (NO_CONTEXT + "quantized V cache was requested, but this requires Flash Attention", None, None),
        ("unknown projector type: next\nfailed to load multimodal model", None, None),
        ("Illegal instruction (core dumped)", None, None),
    ],
    Cause.UNKNOWN: [
        (SERVING + "x.c:12: GGML_ASSERT(a->ne[0] == b->ne[0]) failed", None, None),
        (SERVING + "Segmentation fault (core dumped)", None, None),
        ("could not load model: rpc error: code = Unavailable desc = error reading from server: EOF", None, None),
        ("CUDA error: something new\n current device: 3, in f", "CUDA3", None),
        (CACHE + "has vision encoder\nGGML_ASSERT(n > 0) failed", None, None),
    ],
    Cause.NONE: [
        (log, None, None)
        for log in (
            "",
            SERVING,
            "failed to allocate 900.00 MiB of pinned memory: out of memory\n",
            "Failed to allocate pinned memory (Requested buffer size exceeds device buffer size limit: "
            "ErrorOutOfDeviceMemory)",
            "warning: posix_madvise(.., POSIX_MADV_WILLNEED) failed: Cannot allocate memory",
            "failed to allocate graph, reserving (backend_ids_changed = 1)",
            "failed to allocate memory for prompt cache state: std::bad_alloc",
            "failed to fit params to free device memory: n_gpu_layers already set by user to 99, abort",
            NO_CONTEXT + "the draft requires ctx_other to be set (this warning is normal during memory fitting)",
            CUDA + 'msg="model layout did not fit, applying backoff"\nllama runner started in 3.10 seconds',
            SERVING + 'msg="stopping llama server"\nmsg="llama runner terminated" error="signal: killed"',
            '"OOMKilled": false, "ExitCode": 0',
            "prompt: Who Killed the radio star? He ran out of memory and was killed\n",
            "failed to decode, ret = 1\ncmake -DGGML_SCHED_MAX_SPLIT_INPUTS=64",
        )
    ],
}
