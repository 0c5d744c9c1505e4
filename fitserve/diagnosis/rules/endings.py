"""Signs that a run or a request failed, whatever the reason."""

from fitserve.diagnosis.rules.rule import Role, Rule, rules
from fitserve.fit.causes import Cause
from fitserve.fit.memory import HOST

SHELL_KILLED = r'Killed(?<!OOMKilled)(?=\Z|[\r\n"]|  |: 9|\\n)'

ENDINGS = (
    *rules(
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
    *rules(Role.GAVE_UP, r"failed with status 5\b", cause=Cause.RUNTIME_OOM),
    *rules(Role.GAVE_UP, r"memory layout cannot be allocated", cause=Cause.WEIGHTS),
    *rules(Role.GAVE_UP, r"error loading model: ", cause=Cause.NOT_MEMORY, stage=Cause.WEIGHTS),
    *rules(
        Role.GAVE_UP,
        r"failed to load (?:multimodal|mmproj|vision) model",
        r"failed to encode (?:image|audio|mtmd)",
        r"ggml_assert\(buffer\) failed",  # only a projector's loader leaves a failed allocation unchecked
        cause=Cause.UNKNOWN,
        stage=Cause.PROJECTOR,
    ),
    *rules(Role.GAVE_UP, r"failed to initialize the context", cause=Cause.UNKNOWN, stage=Cause.COMPUTE),
    *rules(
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

# Said by a server around the engine, which our own workers do not have.
SERVER_ERRORS = (
    *rules(Role.GAVE_UP, r"unable to load full model on gpu", cause=Cause.WEIGHTS),
    *rules(Role.REFUSAL, r"send_error\b", cause=Cause.UNKNOWN),
    *rules(
        Role.GAVE_UP,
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
