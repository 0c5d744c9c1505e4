"""What crosses between the front process and a model's worker."""

from array import array
from typing import Any, Literal

import msgspec
from msgspec import Struct

from fitserve.fit.budget import Budget
from fitserve.fit.causes import Failure
from fitserve.fit.learned_limits import Ceilings
from fitserve.fit.memory import Device, Memory, ModelShape
from fitserve.fit.plan import Plan
from fitserve.fit.planner.throughput import Throughput
from fitserve.fit.settings import RequestedSettings, Settings
from fitserve.fit.sharing import Machine
from fitserve.protocol.sampling import Sampling
from fitserve.protocol.tokens import Media, Prompt, Token, TokenIds


class Adapter(Struct, frozen=True):
    path: str
    scale: float = 1.0


class TemplateFacts(Struct, frozen=True, kw_only=True):
    """What rendering probes through a chat template shows."""

    tool_format: str
    parallel_calls: bool


class ModelInfo(Struct, frozen=True, kw_only=True):
    architecture: str
    shape: ModelShape
    vocab_size: int
    chat_template: str | None = None
    tool_template: str | None = None  # the variant that some models ship for requests with tools
    template_source: str = ""  # in words, where the file has none and another was found
    bos: str = ""
    eos: str = ""
    control_tokens: dict[str, int] = {}
    sampling: dict[str, float] = {}  # the file's own defaults, under the names of `Sampling`
    embedding_size: int = 0
    file_name: str = ""
    reranks: bool = False
    rerank_template: str | None = None
    pair_tokens: tuple[list[int], list[int], list[int]] = ([], [], [])  # before, between and after two texts
    special_ids: tuple[list[int], list[int]] | None = None  # before and after a text; None without a tokenizer
    end_ids: list[int] = []
    infill_tokens: dict[str, int] = {}  # those of pre, suf, mid, rep and sep that it has
    adapters: tuple[Adapter, ...] = ()


class Stamp(Struct, frozen=True, array_like=True):
    inode: int
    size: int
    modified: int


class ModelFiles(Struct, frozen=True):
    model: str
    projector: str | None = None
    draft: str | None = None
    stamps: dict[str, Stamp | None] = {}  # of all of them and their shards, from before they were first read
    head: str | None = None
    adapters: tuple[Adapter, ...] = ()
    head_is_named: bool = False  # so it is used even if the model has one of its own
    ollama_template: str | None = None  # from its manifest, for a file that has no chat template


class DiskCache(Struct, frozen=True):
    folder: str
    capacity: int
    identity: str  # of the model and the engine's build
    weights: str = ""  # a digest of samples from its files


# Calls from the front. Each gets one `Reply` with the same id.


class Call(Struct, kw_only=True, tag=True):
    id: int = 0


class Start(Call):
    """Start the backends, touching no card."""


class Touch(Call):
    """Make the driver's context on a card. Where that does not fit, the worker refuses or aborts."""

    name: str
    engine_name: str  # differs where earlier cards are hidden from the worker


class Open(Call):
    """Read the model's metadata and vocabulary, allocating nothing on any device.

    A second `Open` is for another quantization of the same model, which is only planned for.
    """

    files: ModelFiles
    threads: int
    chat_template: str | None = None  # replaces the file's
    intake: int | None = None  # the descriptor on which the front will ask for intake processes
    pooling: str | None = None  # replaces the file's
    host_memory: int | None = None  # the descriptor of the file in which conversations outlive a worker


class TryHead(Call):
    """Dry-run it, apart from `Open`, so that an abort is known to be its doing."""

    problem: str = ""  # already known, so that it is only noted


class MeasureThroughput(Call):
    device: str
    size: int  # the most to allocate


class Survey(Call):
    trial: dict[str, int] = {}  # find out by trial allocations whether these devices give this much in all
    nodes: tuple[str, ...] = ()


class MakePlan(Call):
    requested: RequestedSettings
    budget: Budget
    ceilings: Ceilings


class ChooseVictims(Call):
    requested: RequestedSettings
    machine: Machine
    ceilings: Ceilings
    candidates: list[str]


class Probe(Call):
    """Allocate these sizes and free them at once. A device that cannot give its size loses nothing."""

    sizes: dict[str, int]


class Fill(Call):
    """Take up to these sizes and keep them until the next `Fill`, as another program would."""

    sizes: dict[str, int]


class DryRun(Call):
    settings: Settings


class Load(Call):
    """Load, prove and start serving. Requests in flight are forgotten."""

    settings: Settings
    disk_cache: DiskCache | None = None
    grammar_bytes: int = 0  # for the lexers of all running answers


class CatchUp(Call):
    """Write to the disk cache what it lacks, since the conversations are about to be lost."""

    seconds: float


class Pause(Call):
    """Stop every request, and save the conversations on the host, so that they go on after the next `Load`."""

    disk_seconds: float  # for a `CatchUp` first


class StartHead(Call):
    """Like the next, apart from `Load`, so that an abort is known to be its doing."""


class ProveDrafts(Call):
    """Compute the step with the most draft tokens, which can need more memory than any other."""


class Unload(Call):
    """Free the context, and keep the weights for a `Load` that can use them."""


class SplitMedia(Call):
    media: Media


class Embed(Call):
    inputs: list[TokenIds]


class OfferDevices(Call):
    """Serve devices over llama.cpp's RPC. It replies only if it cannot."""

    endpoint: str
    devices: tuple[str, ...]
    threads: int


# Orders from the front. They get no reply, only `Step`s.


class Generate(Struct, tag=True):
    """A replay is an ordinary request whose answer has already begun."""

    request: int
    prompt: Prompt
    answer: TokenIds
    sampling: Sampling
    max_tokens: int  # of the whole answer
    mu: float | None = None
    scored: int = 0  # how many of the prompt's tokens the front has the logprobs of


class Cancel(Struct, tag=True):
    request: int


# From the worker


class Reply(Struct, kw_only=True, tag=True):
    id: int = 0


class Done(Reply):
    pass


class Refused(Reply):
    """The call's input is at fault, and the worker is unharmed."""

    reason: str


class Failed(Reply):
    """With id 0, a step failed and the worker has dropped every request."""

    failure: Failure


class Opened(Reply):
    info: ModelInfo
    can_estimate: bool


class Started(Reply):
    engine: str  # identifies the build
    engine_source: str  # the same for builds that can work together over RPC
    backends: tuple[str, ...]
    cards: tuple[Device, ...] = ()
    failed: dict[str, str] = {}  # the backends that could not start, with the driver's reason


class Surveyed(Reply):
    devices: tuple[Device, ...]


class Planned(Reply):
    plan: Plan


class Measured(Reply):
    memory: Memory


class Chosen(Reply):
    victims: list[str]


class Probed(Reply):
    given: bool


class Tried(Reply):
    problem: str


class Timed(Reply):
    throughput: Throughput | None


class Split(Reply):
    ids: TokenIds


class Embedded(Reply):
    vectors: list[bytes]  # little-endian float32, of unit length; a reranker's is its one score


class Progress(Struct, array_like=True):
    request: int
    read: int  # how many of its tokens are in the cache
    cached: int  # how many of those were not computed for it
    tokens: list[Token]
    finish: Literal["stop", "length", "error"] | None = None
    error: str = ""
    admitted_at: float = 0.0  # when it first got a slot, on the monotonic clock, which the processes share


class Tally(Struct, kw_only=True):
    """The counts and times of speculative decoding since the last tally."""

    drafted: dict[str, int]  # draft tokens, by source
    accepted: dict[str, int]
    # Of steps that decoded one answer alone:
    tokens: int = 0
    seconds: float = 0.0
    depth: int = 0
    step_seconds: float | None = None  # without draft tokens
    head_gain: float | None = None


class Step(Struct, tag=True):
    """Everything that advanced since the last one. Quick decodes share a message."""

    progress: list[Progress]
    running: list[int]
    cells: int  # of the shared cache, held by running requests
    settled: int | None = None  # once it has nothing left to do: how many orders it has had
    tally: Tally | None = None


class Notice(Struct, tag=True):
    """A warning for the log, of trouble that fails nothing."""

    text: str


AboutDevices = Start | Touch | Survey | Probe | Fill | OfferDevices
AboutPlans = Open | TryHead | MeasureThroughput | MakePlan | ChooseVictims | DryRun
AboutLoads = Load | StartHead | ProveDrafts | CatchUp | Pause | Unload | SplitMedia | Embed
Findings = Started | Opened | Tried | Surveyed | Planned | Chosen | Probed | Measured | Timed | Split | Embedded
Replies = Done | Refused | Failed | Findings
ToWorker = AboutDevices | AboutPlans | AboutLoads | Generate | Cancel
ToFront = Replies | Step | Notice
CLIENTS_CALLS = (SplitMedia, Embed)  # like orders, these carry what a client sent

GENERIC_TOOLS = "generic"  # the tool format of a template whose own is unknown
NO_RPC = "this engine was built without RPC; rebuild it with CMAKE_ARGS=-DGGML_RPC=ON, as `make serve` does"
LENGTH_BYTES = 4
LOG_MARK = b"\x00"  # ends a line of the worker's stderr; what came before has no bearing on a later crash
FAILURE_MARK = b"\x01"  # ends such a line before each `Failed`, whose words are then all out


def frame(message: ToWorker | ToFront | Call | Reply) -> bytes:
    body = msgspec.msgpack.encode(message, enc_hook=array.tobytes)
    return len(body).to_bytes(LENGTH_BYTES, "little") + body


def decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind, dec_hook=lambda _, data: array("i", data))
