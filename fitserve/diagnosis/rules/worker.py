"""The messages of llama.cpp and its backends. These decide what the supervisor does about a worker."""

from fitserve.diagnosis.rules.rule import BYTES, DEVICE, SIZE, Role, Rule, cause_rules, rules
from fitserve.fit.causes import Cause
from fitserve.fit.memory import HOST

# What only looks like a failure.
HARMLESS = (
    *rules(
        Role.IGNORED,
        r"failed to allocate graph, reserving",
        r"failed to allocate memory for prompt cache state: (?:std::bad_alloc|bad allocation)",
        r"failed to initialize the context: [^\n]{0,100}this warning is normal",
    ),
    *rules(Role.WARNING, rf"failed to allocate(?:{SIZE} of)? pinned memory"),
    *rules(
        Role.RECOVERED,
        r"retrying without pipeline parallelism",
        r"did not fit, applying backoff",
        r"bytes for reorder temp buffer, skipping",
        r"the tensor api (?:is not supported|does not support)",
    ),
    *rules(
        Role.STOPPING,
        r"stopping llama server",
        r"before server finished loading",
        r"timed out\. killing",
    ),
)

# How far a run got.
PROGRESS = (
    *rules(
        Role.STARTED,
        r"loaded meta data with \d",
        r"starting (?:llama server|llama-server|runner|ollama engine|go runner)",
        r"build(?:: | = |_info: b)\d{3,6}[ -]",
    ),
    *rules(Role.PROGRESS, r"loading model tensors", r"ggml ctx size", stage=Cause.WEIGHTS),
    *rules(Role.PROGRESS, r"constructing llama_context", r"freq_scale +=", stage=Cause.KV_CACHE),
    *rules(Role.PROGRESS, r" kv buffer size", r" rs buffer size", stage=Cause.COMPUTE),
    *rules(
        Role.PROGRESS,
        r"clip using \S{1,40} backend",
        r"has (?:vision|audio) encoder",
        r"warmup with (?:image|audio) size",
        r"encoding (?:image|audio|mtmd batch)",
        stage=Cause.PROJECTOR,
    ),
    *rules(
        Role.PROGRESS,
        r"reserve took \d",
        r"graph nodes  = ",
        r"warming up the model",
        r"model loaded(?<!no model loaded)\b",
        r"loaded multimodal model",
        r"runner started in \d",
        r"encoded in +\d",
        r"decoding (?:image|audio) batch",
    ),
)


# An allocation failed.
FAILED_ALLOCATIONS = (
    *cause_rules(Cause.OUTPUT, rf"failed to allocate output buffer of size{SIZE}"),
    *rules(
        Role.ALLOCATION_FAILED,
        rf"gallocr_reserve_n\w{{0,20}}: ?failed to allocate {DEVICE} buffer of size {BYTES}",
        stage=Cause.COMPUTE,
    ),
    *rules(
        Role.ALLOCATION_FAILED,
        rf"allocating{SIZE} on device (?P<index>\d{{1,3}}): (?P<backend>cuda|hip|musa|aclrt)malloc failed",
        rf"failed to allocate (?:input|hbm) buffer of size {BYTES}",
        rf"failed to allocate {DEVICE} buffer of size {BYTES}",
        rf"failed to allocate{SIZE}",
        rf"memory allocation of size {BYTES} failed",
        rf"failed to allocate buffer, size ={SIZE}",
        rf"failed to allocate metal buffer of {BYTES} bytes",
        rf"malloc {BYTES} bytes (?:of )?memory on device",
        rf"allocate {BYTES} bytes of memory on device",
        rf"cannot allocate{SIZE}: \d+ mib already allocated",
        rf"size:{SIZE} -> failed",
        r"malloc failed: out of memory",
        r"error -[46] at \S{1,300}opencl",
        r"erroroutof(?:device|host)memory",
        r"error_out_of_(?:device_memory|host_memory|resources)",
        r"error_mem_object_allocation_failure",
        r"out of memory for virtual memory pool",
        r"insufficient memory - required allocations",
        r"failed to (?:commit|allocate) memory for model",
    ),
    *rules(
        Role.ALLOCATION_FAILED,
        rf"failed to allocate buffer of size {BYTES}",
        rf"failed to allocate a {BYTES}-byte staging buffer",
        rf"insufficient memory \(attempted to allocate{SIZE}",
        rf"allocate {BYTES} bytes of memory (?:on|for) host",
        r"bad_alloc(?! error while reading)",
        r"bad allocation",
        r"memoryerror(?<![a-z:]memoryerror)\b",
        r"mmap failed: (?:cannot allocate|out of) memory",
        r"file(?:mappinga)? failed: (?:not enough (?:memory|storage)|the paging file is too small)",
        r"out of memory(?<=runtime: out of memory)",
        r"error: ?(?:vm_allocate|posix_memalign) failed",
        r"errno 12\] cannot allocate memory",
        r"mem_buffer != null\) failed",
        device=HOST,
    ),
    *rules(
        Role.ALLOCATION_FAILED,
        r"exceeds device (?:buffer size|memory allocation) limit",
        r"requested preallocation size is too large",
        rf"is too large to fit in a {DEVICE} buffer \(tensor size: {BYTES}",
        r"is larger than (?:buffer maximum|the maximum buffer)",
        rf"allocate {BYTES} bytes which is greater than the maximum allowed buffer",
        cause=Cause.BUFFER_LIMIT,
    ),
)

# What a failed allocation was for.
BUFFERS = (
    *cause_rules(
        Cause.KV_CACHE,
        r"failed to allocate buffer for (?:\w+ ){0,2}kv cache",
        r"failed for self-attention cache",
        r"cache:\[[\dau ]{0,1500}\df",  # Ollama marks the allocation that failed with an F
    ),
    *cause_rules(Cause.RECURRENT_STATE, r"failed to allocate buffer for (?:rs cache|recurrent|(?:\w+ ){1,2}state)"),
    *cause_rules(
        Cause.GRAPH_REALLOC,
        r"unexpected graph reallocation",
        r"failed to allocate (?:graph\b|compute graph for k-shift)",
        r"failed to reserve graph (?:buffers|after the memory update)",
    ),
    *cause_rules(Cause.COMPUTE, r"failed to allocate compute (?:pp |tg )?buffers", rf"graph:{BYTES}f\b"),
    *cause_rules(
        Cause.WEIGHTS,
        rf"unable to allocate (?:backend(?: \w+)?|{DEVICE})(?: hadamard \w+)? buffer",
        r"failed to allocate buffer for (?:moe cache|lora adapter|control vector)",
        r"weights:\[[\dau ]{0,1500}\df",
    ),
    *cause_rules(
        Cause.WEIGHTS,
        rf"requires more system memory(?! than is currently available, evicting)(?: \({SIZE})?",
        rf'too large for system(?:[\\", ]{{1,6}}requested[\\":= ]{{1,7}}{SIZE})?',
        device=HOST,
    ),
    *cause_rules(Cause.WEIGHTS, rf"model requires{SIZE} but only"),
    *cause_rules(Cause.OUTPUT, r"failed to reserve initial output buffer", r"could not reserve space for batch with"),
    *cause_rules(Cause.PROJECTOR, r"failed to allocate (?:compute graph|the (?:gen|encoder) state)"),
)


# What the backends and the loader say when they cannot go on.
CRASHES = (
    *cause_rules(
        Cause.RUNTIME_OOM,
        r"error: ?(?:out of memory|the resource allocation failed|insufficient memory(?! -| \(attempted))",
        r"not enough memory for command submission",
        r"error 2 at \S{1,300} out of memory",
        r"erroroutofmemory",
        r"cublas_status_alloc_failed",
        r"error_out_of_memory",
    ),
    *rules(Role.DETAIL, r"current device: (?P<index>\d{1,3})"),
    *rules(Role.DETAIL, r"cuda(?:mallochost|hostalloc|hostregister)\(", cause=Cause.PINNED_HOST),
    *rules(Role.BACKEND, r"rocm(?= error| devices|\d{1,2} )", device="ROCm"),
    *rules(Role.BACKEND, r"musa(?= error| devices|\d{1,2} )", device="MUSA"),
    *cause_rules(Cause.GRAPH_SPLIT, r"_max_split(?:_inputs|s)\b(?!=)"),
    *cause_rules(
        Cause.BAD_OUTPUT,
        r"encountered nan\b",
        r"logits (?:sum to nan|(?:are|were) (?:not finite|nan)|contain nan)",
        r"unsupported value: nan\b",
        r"isnan\([^\n]{0,60} failed",
    ),
    *cause_rules(
        Cause.DEVICE_LOST,
        r"errordevicelost",
        r"error_device_lost",
        r"device lost on (?P<device>vulkan\d{1,3})?",
        r"device lost!",
        r"because the context is lost",
        r"error: ?(?:unspecified launch failure|the launch timed out|uncorrectable ecc|gpu is lost)",
        r"fallen off the bus",
        r"callbackerror(?:timeout|hang|innocentvictim|impactinginteractivity|submissionsignored|accessrevoked)",
        r"caused gpu timeout error",
        r"victim of gpu error",
        r"gpu hang\b",
    ),
    *cause_rules(
        Cause.RPC,
        r"remote rpc server crashed",
        r"cannot resolve host '",
        r"rpc (?:handshake failed|server version mismatch|hello exchange with the server failed)",
        r"failed to connect to [\w.-]{1,100}:\d{1,5}(?![\d:/])",
        r"rpc\.cpp:\d+: ggml_assert\(status\)",
    ),
    *cause_rules(
        Cause.NOT_MEMORY,
        r"error: ?(?:an illegal (?:memory access|instruction)|misaligned address|invalid (?:device function|configur))",
        r"error: ?(?:the provided ptx was compiled|cuda driver version is insufficient|device kernel image is invalid)",
        r"no kernel image is available",
        r"has no device code compatible",
        r"errornobinaryforgpu",
        r"cannot read \S{1,200}tensilelibrary",
        r"memory access fault by gpu",
        r"callbackerrorpagefault",
        r"illegal instruction(?:: 4| +\(core dumped\)|(?<=signal: illegal instruction))",
        r"sigill\b",
        r"exit status 0xc000001d",
        r"unknown (?:model architecture|pre-tokenizer type|(?:vision )?projector type)",
        r"not within the file bounds",
        r"invalid magic",
        r"failed to open gguf file",
        r"does this file exist\?",
        r"mismatch between text model",
        r"cache (?:quantization requires|requires|was requested, but this requires) flash",
        r"with block size \d+ does not divide",
        r"moe cache (?:requires|does not support|is too small)",
        r"that cannot run the operation",
    ),
)


SHELL_KILLED = r'Killed(?<!OOMKilled)(?=\Z|[\r\n"]|  |: 9|\\n)'

# Signs that a run failed, whatever the reason.
ENDINGS = (
    *rules(
        Role.RUN_FAILED,
        r"signal: killed",
        r"oomkilled(?!\\?\"?[:=] ?false)",
        r"oom[- ]kill(?:er\b|:|\')",
        r"out of memory: kill",
        r"status=9/kill",
        r"exit(?: code|code| status|ed with code)\"?:? {1,12}137\b",
        r"by signal (?:9\b|sigkill)",
        cause=Cause.OOM_KILLED,
        device=HOST,
    ),
    Rule(Role.RUN_FAILED, SHELL_KILLED, Cause.OOM_KILLED, device=HOST, cased=True),
    *rules(Role.RUN_FAILED, r"failed with status 5\b", cause=Cause.RUNTIME_OOM),
    *rules(Role.RUN_FAILED, r"memory layout cannot be allocated", cause=Cause.WEIGHTS),
    *rules(Role.RUN_FAILED, r"error loading model: ", cause=Cause.NOT_MEMORY, stage=Cause.WEIGHTS),
    *rules(
        Role.RUN_FAILED,
        r"failed to load (?:multimodal|mmproj|vision) model",
        r"failed to encode (?:image|audio|mtmd)",
        r"ggml_assert\(buffer\) failed",  # only a projector's loader leaves a failed allocation unchecked
        cause=Cause.UNKNOWN,
        stage=Cause.PROJECTOR,
    ),
    *rules(Role.RUN_FAILED, r"failed to initialize the context", cause=Cause.UNKNOWN, stage=Cause.COMPUTE),
    *rules(
        Role.RUN_FAILED,
        r"ggml_assert[(:]",
        r"error\b(?:(?<=(?:cuda|rocm|musa|sycl|cann) error)|(?<=fatal error))",
        r"failed to (?:load model|create (?:llama_)?context|compute graph|(?:de|en)code, ret = -[2-9])",
        r"failed with status \d",
        r"could not load model",
        r"unable to load model",
        r"exception caught at",
        r"terminate called ",
        r"terminating (?:due to|with) uncaught",
        r"what\(\): ",
        r"segmentation (?:fault|violation)",
        r"core dumped",
        r"abort trap",
        r"sigabrt\b",
        r"signal: (?:aborted|bus error)",
        r"panic: ",
        r"process has terminated(?!: signal: killed)",
        r"runner has unexpectedly stopped",
        r"exit(?: code|code| status|ed with code)\"?:? {1,12}(?:13[2-69]\b|0xc0000)",
        r"traceback \(most recent call last\)",
        cause=Cause.UNKNOWN,
    ),
)
