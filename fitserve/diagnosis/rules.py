"""What the messages of llama.cpp, Ollama and LocalAI mean. A new wording is a new row.

A pattern is written in lower case and starts with plain text, which is what makes the search fast. It may capture
`bytes` (exact), `size` and `unit` (rounded), `device` (a name), `index` (a CUDA-like device) or `backend`.
Where two matches overlap, the one that starts first counts, then the one listed first.
"""

from enum import Enum, auto

from msgspec import Struct

from fitserve.fit.causes import Cause
from fitserve.fit.memory import HOST


class Role(Enum):
    SHORTAGE = auto()  # an allocation failed; what it was for, and whether that is fatal, comes later
    VERDICT = auto()  # names the cause
    GAVE_UP = auto()  # the run failed; `cause` holds only if nothing says more
    DETAIL = auto()  # says where the failure just before happened
    BACKEND = auto()  # says what a device index belongs to
    PROGRESS = auto()  # the run got this far; `stage` is what it allocates next
    STARTED = auto()  # another run begins
    RECOVERED = auto()  # the engine works around the failure just before
    WARNING = auto()  # harmless, and so is the driver's error that may follow it
    STOPPING = auto()  # a kill that follows is deliberate
    IGNORED = auto()  # looks like another rule's message


class Rule(Struct, frozen=True):
    role: Role
    pattern: str
    cause: Cause | None = None
    stage: Cause | None = None
    device: str | None = None  # implied by the wording; for BACKEND, the prefix of its devices
    cased: bool = False  # the pattern is matched as written, capitals included


def _rules(
    role: Role, *patterns: str, cause: Cause | None = None, stage: Cause | None = None, device: str | None = None
) -> tuple[Rule, ...]:
    return tuple(Rule(role, pattern, cause, stage, device) for pattern in patterns)


def _verdicts(cause: Cause, *patterns: str, device: str | None = None) -> tuple[Rule, ...]:
    return _rules(Role.VERDICT, *patterns, cause=cause, device=device)


BYTES = r"(?P<bytes>\d{1,20})"
SIZE = r" {0,12}(?P<size>\d{1,15}(?:[.,]\d{1,6})?) ?(?P<unit>[kmgt])i?b"
DEVICE = r"(?P<device>[a-z][\w.-]{0,40}(?:\[[^\s]{1,100}\]|\([^\s]{0,100}\))?)"
SHELL_KILLED = r'Killed(?<!OOMKilled)(?=\Z|[\r\n\x1b"]|  |: 9|\\n)'

HARMLESS = (
    *_rules(
        Role.IGNORED,
        r"failed to allocate graph, reserving",
        r"failed to allocate memory for prompt cache state: (?:std::bad_alloc|bad allocation)",
        r"failed to initialize the context: [^\n]{0,100}this warning is normal",
    ),
    *_rules(Role.WARNING, rf"failed to allocate(?:{SIZE} of)? pinned memory"),
    *_rules(
        Role.RECOVERED,
        r"retrying without pipeline parallelism",
        r"did not fit, applying backoff",
        r"bytes for reorder temp buffer, skipping",
    ),
    *_rules(
        Role.STOPPING,
        r"stopping llama server",
        r"before server finished loading",
        r"timed out\. killing",
    ),
)

COURSE = (
    *_rules(
        Role.STARTED,
        r"loaded meta data with \d",
        r"starting (?:llama server|llama-server|runner|ollama engine|go runner)",
        r"build(?:: | = |_info: b)\d{3,6}[ -]",
    ),
    *_rules(Role.PROGRESS, r"loading model tensors", r"ggml ctx size", stage=Cause.WEIGHTS),
    *_rules(Role.PROGRESS, r"constructing llama_context", r"freq_scale +=", stage=Cause.KV_CACHE),
    *_rules(Role.PROGRESS, r" kv buffer size", r" rs buffer size", stage=Cause.COMPUTE),
    *_rules(
        Role.PROGRESS,
        r"clip using \S{1,40} backend",
        r"has (?:vision|audio) encoder",
        r"warmup with (?:image|audio) size",
        r"encoding (?:image|audio|mtmd batch)",
        stage=Cause.PROJECTOR,
    ),
    *_rules(
        Role.PROGRESS,
        r"reserve took \d",
        r"graph nodes  = ",
        r"warming up the model",
        r"model loaded\b",
        r"loaded multimodal model",
        r"runner started in \d",
        r"encoded in +\d",
        r"decoding (?:image|audio) batch",
    ),
)

SHORTAGES = (
    *_verdicts(Cause.OUTPUT, rf"failed to allocate output buffer of size{SIZE}"),
    *_rules(
        Role.SHORTAGE,
        rf"allocating{SIZE} on device (?P<index>\d{{1,3}}): (?P<backend>cuda|hip|musa|aclrt)malloc failed",
        rf"failed to allocate (?:input|hbm) buffer of size {BYTES}",
        rf"failed to allocate {DEVICE} buffer of size {BYTES}",
        rf"failed to allocate{SIZE}",
        rf"memory allocation of size {BYTES} failed",
        rf"failed to allocate buffer, size ={SIZE}",
        rf"failed to allocate metal buffer of {BYTES} bytes",
        rf"malloc {BYTES} bytes (?:of )?memory on device",
        rf"allocate {BYTES} bytes of memory on device",
        r"malloc failed: out of memory",
        r"erroroutof(?:device|host)memory",
        r"error_out_of_(?:device_memory|host_memory|resources)",
        r"error_mem_object_allocation_failure",
        r"out of memory for virtual memory pool",
        r"insufficient memory - required allocations",
        r"failed to (?:commit|allocate) memory for model",
    ),
    *_rules(
        Role.SHORTAGE,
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
        r"mem_buffer != null\) failed",
        device=HOST,
    ),
    *_rules(
        Role.SHORTAGE,
        r"exceeds device (?:buffer size|memory allocation) limit",
        r"requested preallocation size is too large",
        rf"is too large to fit in a {DEVICE} buffer \(tensor size: {BYTES}",
        r"is larger than (?:buffer maximum|the maximum buffer)",
        cause=Cause.BUFFER_LIMIT,
    ),
)

BUFFERS = (
    *_verdicts(
        Cause.KV_CACHE,
        r"failed to allocate buffer for (?:\w+ ){0,2}kv cache",
        r"failed for self-attention cache",
        r"cache:\[[\dau ]{0,1500}\df",  # Ollama marks the allocation that failed with an F
    ),
    *_verdicts(Cause.RECURRENT_STATE, r"failed to allocate buffer for (?:rs cache|recurrent|(?:\w+ ){1,2}state)"),
    *_verdicts(
        Cause.GRAPH_REALLOC,
        r"unexpected graph reallocation",
        r"failed to allocate (?:graph\b|compute graph for k-shift)",
        r"failed to reserve graph (?:buffers|after the memory update)",
    ),
    *_verdicts(Cause.COMPUTE, r"failed to allocate compute (?:pp |tg )?buffers", rf"graph:{BYTES}f\b"),
    *_verdicts(
        Cause.WEIGHTS,
        rf"unable to allocate (?:backend(?: \w+)?|{DEVICE})(?: hadamard \w+)? buffer",
        r"failed to allocate buffer for (?:moe cache|lora adapter|control vector)",
        r"weights:\[[\dau ]{0,1500}\df",
    ),
    *_verdicts(Cause.WEIGHTS, rf"requires more system memory(?: \({SIZE})?", device=HOST),
    *_verdicts(Cause.OUTPUT, r"failed to reserve initial output buffer", r"could not reserve space for batch with"),
    *_verdicts(Cause.PROJECTOR, r"failed to allocate (?:compute graph|the (?:gen|encoder) state)"),
)

CRASHES = (
    *_verdicts(
        Cause.RUNTIME_OOM,
        r"error: (?:out of memory|the resource allocation failed)",
        r"error 2 at \S{1,300} out of memory",
        r"erroroutofmemory",
        r"cublas_status_alloc_failed",
        r"error_out_of_memory",
    ),
    *_rules(Role.DETAIL, r"current device: (?P<index>\d{1,3})"),
    *_rules(Role.DETAIL, r"cuda(?:mallochost|hostalloc|hostregister)\(", cause=Cause.PINNED_HOST),
    *_rules(Role.BACKEND, r"rocm(?= error| devices|\d{1,2} )", device="ROCm"),
    *_rules(Role.BACKEND, r"musa(?= error| devices|\d{1,2} )", device="MUSA"),
    *_verdicts(Cause.GRAPH_SPLIT, r"_max_split(?:_inputs|s)\b(?!=)"),
    *_verdicts(
        Cause.BAD_OUTPUT,
        r"encountered nan\b",
        r"logits (?:sum to nan|(?:are|were) (?:not finite|nan)|contain nan)",
        r"unsupported value: nan\b",
        r"isnan\([^\n]{0,60} failed",
    ),
    *_verdicts(
        Cause.DEVICE_LOST,
        r"errordevicelost",
        r"error_device_lost",
        r"device lost on (?P<device>vulkan\d{1,3})?",
        r"error: (?:unspecified launch failure|the launch timed out|uncorrectable ecc|gpu is lost)",
        r"fallen off the bus",
        r"callbackerror(?:timeout|hang|innocentvictim|impactinginteractivity)",
        r"gpu hang\b",
    ),
    *_verdicts(
        Cause.RPC,
        r"remote rpc server crashed",
        r"rpc (?:handshake failed|server version mismatch|hello exchange with the server failed)",
        r"failed to connect to [\w.-]{1,100}:\d{1,5}(?![\d:/])",
        r"rpc\.cpp:\d+: ggml_assert\(status\)",
    ),
    *_verdicts(
        Cause.NOT_MEMORY,
        r"error: (?:an illegal (?:memory access|instruction)|misaligned address|invalid (?:device function|configur))",
        r"error: (?:the provided ptx was compiled|cuda driver version is insufficient|device kernel image is invalid)",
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

ENDINGS = (
    *_rules(
        Role.GAVE_UP,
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
    Rule(Role.GAVE_UP, SHELL_KILLED, Cause.OOM_KILLED, device=HOST, cased=True),
    *_rules(Role.GAVE_UP, r"failed with status 5\b", cause=Cause.RUNTIME_OOM),
    *_rules(Role.GAVE_UP, r"memory layout cannot be allocated", cause=Cause.WEIGHTS),
    *_rules(Role.GAVE_UP, r"error loading model: ", cause=Cause.NOT_MEMORY, stage=Cause.WEIGHTS),
    *_rules(
        Role.GAVE_UP,
        r"failed to load (?:multimodal|mmproj|vision) model",
        r"failed to encode (?:image|audio|mtmd)",
        r"ggml_assert\(buffer\) failed",  # only a projector's loader leaves a failed allocation unchecked
        cause=Cause.UNKNOWN,
        stage=Cause.PROJECTOR,
    ),
    *_rules(Role.GAVE_UP, r"failed to initialize the context", cause=Cause.UNKNOWN, stage=Cause.COMPUTE),
    *_rules(
        Role.GAVE_UP,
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

RULES = (*HARMLESS, *COURSE, *SHORTAGES, *BUFFERS, *CRASHES, *ENDINGS)
