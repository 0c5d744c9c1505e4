"""The messages that only `fitserve explain` looks for: those of other servers, of the kernel and of fitserve itself."""

from fitserve.diagnosis.rules.rule import Role, Rule, cause_rules, rules
from fitserve.fit.causes import Cause
from fitserve.fit.memory import HOST

# Prompts that outgrew the context or the batch.
LONG_PROMPTS = (
    *rules(
        Role.REQUEST_FAILED,
        r"context size (?:has been )?exceeded",
        r"exceeds? (?:the )?(?:available |maximum |max |model.?s? )?context (?:size|length|window)",
        r"exceed_context_size_error",
        r"context_length_exceeded",
        r"maximum context length is \d",
        r"larger than the max context size",
        r"longer than the context length",
        r"prompt (?:is )?too (?:long(?: \(|: )\d|big compared to kv)",
        r"prompt exceeds n_ctx",
        r"embedding input too long",
        r"not fit in the (?:slot )?context",
        r"context full and ",
        r"error: ?context shift is disabled",
        r"cache is full - try increasing",
        r"failed to decode the batch, n_batch = 1, ret = 1\b",
        r"llama_decode returned 1\b",
        cause=Cause.CONTEXT_EXCEEDED,
    ),
    *cause_rules(
        Cause.CONTEXT_EXCEEDED,
        r"could not find a kv (?:cache )?slot",
        r"does not support k-shift",
    ),
    *rules(
        Role.HINT,
        r"truncating input (?:prompt|messages?)",
        r"input truncated\b",
        r"input too long: skipped",
        cause=Cause.CONTEXT_EXCEEDED,
    ),
    *rules(
        Role.REQUEST_FAILED,
        r"too large to process\b",
        r"increase the (?:physical )?batch size",
        r"exceeds? batch size",
        r"must fit in one batch",
        cause=Cause.BATCH_EXCEEDED,
    ),
    *cause_rules(
        Cause.BATCH_EXCEEDED,
        r"n_tokens(?:_all)? \S{1,8} (?:cparams\.)?n_batch\b",
        r"requires n_ubatch \S{1,8} n_tokens",
        r"reads the batch in one pass",
        r"unable to fit entire input in a batch",
        r"llama_batch size exceeded",
    ),
)

# Models and devices that the engine does not support.
# For a worker of our own these stay `unknown`, as a smaller plan or another device may get past them.
UNSUPPORTED = rules(
    Role.RUN_FAILED,
    r"unsupported (?:model )?architecture",
    r"not supported by your version of ollama",
    r"invalid (?:file magic|ggml type)",
    r"failed to read (?:magic|tensor info|key-value pairs)",
    r"wrong number of tensors",
    r"missing tensor '",
    r"has wrong shape; expected",
    r"key not found in model: \w",
    r"ggufv1 is no longer supported",
    r"this software only supports up to version",
    r"error: ?(?:unsupported op|op not supported|missing (?:op:|multi_add)|vulkan 1\.\d required)",
    r"failed to (?:create library|initialize the metal library|compile pipeline)",
    r"kernel not found in any metal library",
    r"compute pipeline creation failed",
    r"shared memory size too small",
    r"kernel compile error",
    r"hsa_status_error_(?:memory_aperture_violation|memory_fault|illegal_instruction|invalid_isa)",
    r"error while loading shared libraries",
    r"symbol lookup error",
    cause=Cause.NOT_MEMORY,
)

# Said by a server around the engine, which our own workers do not have.
SERVER_ERRORS = (
    *rules(Role.RUN_FAILED, r"unable to load full model on gpu", cause=Cause.WEIGHTS),
    *rules(Role.REQUEST_FAILED, r"send_error\b", cause=Cause.UNKNOWN),
    *rules(
        Role.RUN_FAILED,
        r"error starting (?:runner|llama|the external llama)",
        r"timed out waiting for llama",
        r"process no longer running: ",
        r"an error was encountered while running the model",
        cause=Cause.UNKNOWN,
    ),
    # These are logged as warnings or news.
    *rules(
        Role.ERROR,
        r"got exception: ",
        r'msg=\\?"(?:load failed|newllamaserver failed|failed to create server)',
        r"gin\] [^|\n]{10,40}\|  ?500 ",
    ),
)

# In a log of more than the engine, these would pass for a lost node, a GPU's failed step or a kill for memory.
LOOKALIKES = (
    *rules(
        Role.ERROR,
        r"failed to connect to [\w.-]{1,100}:(?:80|443|3128|8080|11434)(?![\d:/])",
        r"failed with status 5\b(?<!buffer \d failed with status 5)(?<!buffer \d\d failed with status 5)",
    ),
    *rules(Role.STOPPING, r"failed (?:liveness|startup) probe", r"failed to exit within \d"),
)


XID = r"xid \((?:pci:)?[\da-f:.]{4,16}(?: gpu-[^)\n]{1,60})?\): "

# By the codes of NVIDIA's Xid catalogue.
XID_NOTICES = (45, 63, 92)  # a killed program was cleaned up, or memory was mended
XID_PROGRAM_FAULTS = (13, 31)  # a bad instruction or address
XID_CHANNEL_RESETS = (43,)  # often follows a program's fault
XID_HANGS = (8, 38, 61, 62, 109, 119, 120, 154)  # the card or its firmware stopped answering
XID_HARDWARE = (32, 48, 64, 74, 79, 94, 95, 140)  # the bus, the links or the card's memory


def xid(*codes: int) -> str:
    return rf"{XID}(?:{'|'.join(map(str, codes))})\b"


# What the kernel, its GPU drivers and the killers of large processes log.
KERNEL = (
    *rules(Role.IGNORED, xid(*XID_NOTICES)),
    *cause_rules(
        Cause.DEVICE_LOST,
        xid(*XID_HANGS, *XID_HARDWARE),
        r"rminitadapter failed",
        r"gpu is probably locked",
        r"nvlddmkm stopped responding",
        # amdgpu
        r"ring \w[\w.]{1,30} (?:timeout(?=, (?:signaled|but soft))|reset (?:succe|fail))",
        r"amdgpu_job_timedout",
        r"gpu reset(?: begin| succeeded| failed|\(\d+\))",
        r"mes (?:failed to respon|might be in unrecoverable state)",
        r"vram is lost",
        r"device lost from bus",
        r"queue preemption (?:time out|failed)",
        # i915 and xe
        r"resetting \w{2,8} for (?:preemption time out|stopped heartbeat|hang|no progress|cs error)",
        r"fence expiration time out",
        r"engine reset: engine_class",
        r"timedout job: ",
        r"device wedged",
        r"declared device \S{1,20} as wedged",
    ),
    *rules(Role.RUN_FAILED, xid(*XID_CHANNEL_RESETS), cause=Cause.DEVICE_LOST),
    *rules(
        Role.RUN_FAILED,
        xid(*XID_PROGRAM_FAULTS),
        r"hub\d?\] (?:no-retry |retry )?page fault",
        r"gpu fault detected",
        r"trap invalid opcode",
        r"nvrm: api mismatch",
        cause=Cause.NOT_MEMORY,
    ),
    *rules(Role.RUN_FAILED, XID, r"segfault at [\da-f]+ ip ", r"general protection fault", cause=Cause.UNKNOWN),
    *rules(Role.ALLOCATION_FAILED, r"nv_err_no_memory"),
    *rules(Role.ALLOCATION_FAILED, r"exceeds resident system memory limit", device=HOST),
    *rules(
        Role.RUN_FAILED,
        r"sending sig(?:term|kill) to process \d+ uid",
        r"due to memory (?:pressure|used) ",
        r"low on resource: memory",
        cause=Cause.OOM_KILLED,
        device=HOST,
    ),
)


MIB = r"(?P<mib>\d[\d,]{0,20}) mib"
DEVICE = r'(?P<device>[^\s;,"\\]{1,100})'  # a node's is HOST:PORT/0
ON_DEVICE = rf"(?: on {DEVICE})?"
NOTHING_FITS = r"nothing fits: even context [^\n]{1,80} gpu layers need "

# How fitserve itself words a failure: in its log, its termination log and its commands' errors.
OWN_MESSAGES = (
    *(
        Rule(Role.NAMES_CAUSE, rf"could not allocate (?:{MIB} for )?{cause.row.buffer}{ON_DEVICE}", cause)
        for cause in Cause
        if cause.row.buffer
    ),
    *cause_rules(Cause.RUNTIME_OOM, rf"ran out of memory{ON_DEVICE} while computing"),
    *cause_rules(Cause.GUESSES, rf"ran out of memory{ON_DEVICE} in a step with many draft tokens"),
    *cause_rules(Cause.SPILL, r"is over its size, and its driver is using slow system memory"),
    *cause_rules(Cause.BAD_OUTPUT, r"output is not finite \(nan or infinity\)"),
    *cause_rules(Cause.RPC, r"a node is gone"),
    *cause_rules(
        Cause.OOM_KILLED,
        r"the worker was killed for memory",
        r"the worker keeps dying while loading",
        r"the server was killed while (?:loading|memory was nearly full)",
        r"was killed, most likely for lack of memory",
        device=HOST,
    ),
    *rules(Role.RUN_FAILED, rf"{NOTHING_FITS}{MIB} more of ram", cause=Cause.ESTIMATE, device=HOST),
    *rules(Role.RUN_FAILED, rf"{NOTHING_FITS}[\d,]{{1,20}} mib more than the largest", cause=Cause.BUFFER_LIMIT),
    *rules(
        Role.RUN_FAILED,
        rf"{NOTHING_FITS}(?:{MIB} more on {DEVICE})?",
        r"has no room for the driver's context",
        r"no card has room to offer",
        r"the card has less room than it seemed",
        cause=Cause.ESTIMATE,
    ),
    *rules(
        Role.RUN_FAILED,
        r"is not a gguf file",
        r"is a diffusion or encoder-decoder model",
        r"the engine refuses these settings",
        r"the driver refuses \S{1,100} \(",
        r"min-context is [\d,]{1,20}, but",
        r"cannot serve (?:ollama|lm studio)'s ",
        cause=Cause.NOT_MEMORY,
    ),
    *rules(
        Role.RUN_FAILED,
        r"the worker (?:hung|exited with|was killed, with no sign)",
        r"the engine used an instruction that this cpu lacks",
        cause=Cause.UNKNOWN,
    ),
)
