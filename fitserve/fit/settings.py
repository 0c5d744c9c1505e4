"""Every setting that a load can have, declared once, and which of them the user asked for.

Each field of `Settings` carries a `Row`. Its flag, its help, its place in reports and how the planner searches it
all come from that row.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_type_hints

from msgspec import Struct, defstruct

from fitserve.fit.sizes import MiB


class Unit(Enum):
    """How a setting's value is parsed and shown."""

    COUNT = auto()
    BYTES = auto()
    FACTOR = auto()
    SWITCH = auto()
    CHOICE = auto()  # one of the words that its type lists
    CACHE_TYPE = auto()
    DEVICES = auto()


@dataclass(frozen=True, kw_only=True, eq=False)
class Row:
    """All that fitserve knows about one setting, besides its type and its default."""

    unit: Unit

    # With a help text, users can name it: it has a flag, a variable, a key and a field of `RequestedSettings`.
    help: str = ""
    short_flag: str | None = None
    metavar: str | None = None  # if not the unit's
    bounds: tuple[int, int] = (0, 2**30)
    spellings: Mapping[str, Any] = field(default_factory=dict)  # further words that it takes; None is automatic
    pinnable: bool = False

    reported: bool = True  # off for one that follows from others, or that is never changed
    rank: Callable[[Any], float] | None = None  # more is better; by default a number's own value
    lowered_because: str = ""  # where one reason always holds

    # Which values the planner tries between two ends. With neither of these, it tries only the ends.
    step: int = 0  # the multiples of this
    doubles_from: int = 0  # this, doubled again and again

    moves_weights: bool = False  # so that a change needs them loaded anew

    # llama-server's flag, left out where the value is zero or off; or a function from all settings to flags.
    llama: str | Callable[[Any], Mapping[str, object]] | None = None


KV_BITS = {"f32": 32, "f16": 16, "bf16": 16, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5, "iq4_nl": 4.5}
CONTEXT_STEP = 256  # the engine pads its cache to this
DEFAULT_MIN_CONTEXT = 2048
SHORT_OF_VRAM = "there is too little GPU memory"
SHORT_OF_RAM = "there is too little RAM"
LLAMA_LOAD_MODES = {"mlock": "mmap+mlock", "direct-io": "dio", "none": "none"}
NO_TENSOR = "^$"  # any tensor override turns the engine's pipeline off, even this one that matches nothing


def kv_types(kv_type: str) -> tuple[str, str]:
    """The K and V types of `q8_0` or `q8_0/q5_1`."""
    key, _, value = kv_type.partition("/")
    return key, value or key


def kv_bits(kv_type: str) -> float:
    return sum(KV_BITS[name] for name in kv_types(kv_type)) / 2


def is_quantized(kv_type: str) -> bool:
    return any(KV_BITS[name] < 16 for name in kv_types(kv_type))


def _llama_tensor_split(settings: "Settings") -> dict[str, str]:
    if len(settings.devices) < 2:
        return {}
    return {"-ts": ",".join(str(layers) for layers in settings.layer_split)}


def _llama_pipeline(settings: "Settings") -> dict[str, str]:
    return {} if settings.pipeline else {"-ot": f"{NO_TENSOR}=CPU"}


def _llama_cache_types(settings: "Settings") -> dict[str, str]:
    key, value = kv_types(settings.kv_type)
    return {"-ctk": key, "-ctv": value}


class Settings(Struct, frozen=True, kw_only=True):
    """Everything that decides how much memory a load takes, and where. Reports keep this order."""

    context: Annotated[
        int,
        Row(
            unit=Unit.COUNT,
            help="tokens of context, shared by all slots",
            short_flag="-c",
            bounds=(1, 2**30),
            spellings={"0": None},
            pinnable=True,
            step=CONTEXT_STEP,
            llama="-c",
        ),
    ]
    ubatch: Annotated[
        int,
        Row(
            unit=Unit.COUNT,
            help="prompt tokens computed at once; sets the workspace's size",
            short_flag="-ub",
            bounds=(1, 2**30),
            pinnable=True,
            doubles_from=1,
            llama="-ub",
        ),
    ] = 512
    batch: Annotated[
        int,
        Row(
            unit=Unit.COUNT,
            help="tokens handed to the engine in one step; with a sliding window, one ubatch",
            short_flag="-b",
            bounds=(1, 2**30),
            reported=False,
            llama="-b",
        ),
    ] = 512
    gpu_layers: Annotated[
        int,
        Row(
            unit=Unit.COUNT,
            help="layers to offload to the GPUs; all or -1 for every one",
            short_flag="-ngl",
            bounds=(-1, 2**63),
            spellings={"all": -1},
            pinnable=True,
            lowered_because=SHORT_OF_VRAM,
            step=1,
            moves_weights=True,
            llama=lambda settings: {"-ngl": settings.gpu_layers},
        ),
    ] = 0
    cpu_moe_layers: Annotated[
        int,
        Row(
            unit=Unit.COUNT,
            help="layers whose experts stay on the host",
            pinnable=True,
            rank=lambda layers: -layers,
            lowered_because=SHORT_OF_VRAM,
            step=1,
            moves_weights=True,
            llama="--n-cpu-moe",
        ),
    ] = 0
    cpu_ffn_layers: Annotated[
        int,
        Row(
            unit=Unit.COUNT,
            help="layers whose dense feed-forward weights stay on the host",
            pinnable=True,
            rank=lambda layers: -layers,
            lowered_because=SHORT_OF_VRAM,
            step=1,
            moves_weights=True,
            llama="--n-cpu-ffn",
        ),
    ] = 0
    kv_type: Annotated[
        str,
        Row(
            unit=Unit.CACHE_TYPE,
            help="KV cache type such as f16 or q8_0, or K/V as in q8_0/q5_1",
            pinnable=True,
            rank=kv_bits,
            llama=_llama_cache_types,
        ),
    ] = "f16"
    parallel: Annotated[
        int,
        Row(
            unit=Unit.COUNT,
            help="requests answered at once, at most 256",
            short_flag="-np",
            bounds=(1, 256),
            spellings={"-1": None},
            pinnable=True,
            step=1,
            llama="-np",
        ),
    ] = 4
    swa_full: Annotated[
        bool,
        Row(
            unit=Unit.SWITCH,
            help="keep a full-size KV cache for sliding-window layers",
            pinnable=True,
            llama="--swa-full",
        ),
    ] = False
    draft: Annotated[bool, Row(unit=Unit.SWITCH, pinnable=True)] = False
    moe_cache: Annotated[
        int,
        Row(
            unit=Unit.BYTES,
            help="GPU memory that caches experts kept on the host",
            pinnable=True,
            step=64 * MiB,
            llama=lambda settings: {"--moe-cache-mib": settings.moe_cache // MiB or None},
        ),
    ] = 0
    projector_on_gpu: Annotated[bool, Row(unit=Unit.SWITCH, help="keep the projector on a GPU")] = False
    devices: Annotated[
        tuple[str, ...],
        Row(
            unit=Unit.DEVICES,
            help="the GPUs to use, or none",
            pinnable=True,
            rank=len,
            lowered_because=SHORT_OF_VRAM,
            moves_weights=True,
        ),
    ] = ()
    layer_split: Annotated[  # how many layers each of `devices` holds
        tuple[int, ...],
        Row(
            unit=Unit.COUNT,
            reported=False,
            moves_weights=True,
            llama=_llama_tensor_split,
        ),
    ] = ()
    pipeline: Annotated[
        bool,
        Row(
            unit=Unit.SWITCH,
            help="pipeline the prefill over several GPUs, which takes more workspace",
            pinnable=True,
            lowered_because=SHORT_OF_VRAM,
            moves_weights=True,
            llama=_llama_pipeline,
        ),
    ] = True
    op_offload: Annotated[
        bool,
        Row(
            unit=Unit.SWITCH,
            help="offload the prefill of the host's layers to a GPU",
            lowered_because=SHORT_OF_VRAM,
            llama=lambda settings: {"--no-op-offload": not settings.op_offload},
        ),
    ] = True
    repack: Annotated[
        bool,
        Row(
            unit=Unit.SWITCH,
            help="repack the host's weights for its CPU",
            lowered_because=SHORT_OF_RAM,
            moves_weights=True,
            llama=lambda settings: {"--no-repack": not settings.repacks},
        ),
    ] = True
    load_mode: Annotated[
        Literal["mmap", "mlock", "direct-io", "none"],
        Row(
            unit=Unit.CHOICE,
            help="how weights are read: mmap, mlock, direct-io or none",
            spellings={"direct_io": "direct-io", "dio": "direct-io", "mmap+mlock": "mlock"},
            pinnable=True,
            rank=lambda mode: mode != "mmap",  # the others keep the weights in RAM
            moves_weights=True,
            llama=lambda settings: {"--load-mode": LLAMA_LOAD_MODES.get(settings.load_mode)},
        ),
    ] = "mmap"
    no_host: Annotated[
        bool,
        Row(
            unit=Unit.SWITCH,
            help="keep host weights out of page-locked memory",
            pinnable=True,
            moves_weights=True,
            llama="--no-host",
        ),
    ] = False
    speculation: Annotated[
        int,
        Row(
            unit=Unit.COUNT,
            help="most draft tokens in one step, 0 to 64; on a recurrent model, for each slot",
            bounds=(0, 64),
            pinnable=True,
            doubles_from=8,
        ),
    ] = 0
    mtp: Annotated[
        bool,
        Row(
            unit=Unit.SWITCH,
            help="draft tokens with the model's head: MTP, EAGLE3 or a block draft",
            pinnable=True,
            moves_weights=True,
        ),
    ] = False
    # On a recurrent model, the draft tokens that each slot can take back. Each costs a copy of the state.
    rollback: Annotated[int, Row(unit=Unit.COUNT, reported=False)] = 0
    prompt_cache: Annotated[
        int,
        Row(
            unit=Unit.BYTES,
            help="host memory for the KV cache of idle conversations",
            pinnable=True,
            lowered_because=SHORT_OF_RAM,
            doubles_from=16 * MiB,
            llama=lambda settings: {"--cache-ram": settings.prompt_cache // MiB},
        ),
    ] = 0
    flash_attn: Annotated[
        Literal["on", "off", "auto"],
        Row(unit=Unit.CHOICE, help="flash attention: on or off", short_flag="-fa", reported=False, llama="-fa"),
    ] = "auto"
    rope_scaling: Annotated[
        Literal["linear", "yarn"] | None,
        Row(
            unit=Unit.CHOICE,
            help="RoPE scaling: linear or yarn",
            metavar="KIND",
            spellings={"none": None},
            reported=False,
            llama="--rope-scaling",
        ),
    ] = None
    rope_scale: Annotated[
        float | None,
        Row(
            unit=Unit.FACTOR,
            help="by how much rope_scaling stretches the trained context",
            bounds=(1, 4096),
            reported=False,
            llama="--rope-scale",
        ),
    ] = None
    yarn_orig_ctx: Annotated[
        int | None,
        Row(
            unit=Unit.COUNT,
            help="the context that YaRN stretches, if not the file's",
            bounds=(1, 2**30),
            spellings={"0": None},
            reported=False,
            llama="--yarn-orig-ctx",
        ),
    ] = None

    def all_on_gpus(self, layers: int) -> bool:
        return self.gpu_layers == layers and not self.cpu_moe_layers and not self.cpu_ffn_layers

    @property
    def placement(self) -> tuple[Any, ...]:
        """Settings with the same placement can share loaded weights."""
        values = [getattr(self, name) for name, row in ROWS.items() if row.moves_weights]
        return (*values, self.repacks)

    @property
    def repacks(self) -> bool:
        """Whether weights are really repacked: the expert cache could not upload them."""
        return self.repack and not self.moe_cache

    @property
    def outputs(self) -> int:
        """The most rows of logits that one step asks for. Every slot needs one; draft tokens share the rest."""
        return min(self.parallel + self.most_draft_tokens, self.batch)

    @property
    def most_draft_tokens(self) -> int:
        """The most draft tokens in one step, of all slots together."""
        if self.rollback:
            return self.parallel * self.rollback
        return self.speculation


_HINTS = get_type_hints(Settings, include_extras=True)
ROWS: dict[str, Row] = {name: _HINTS[name].__metadata__[0] for name in Settings.__struct_fields__}
TYPES: dict[str, Any] = {name: _HINTS[name].__origin__ for name in ROWS}
NAMEABLE = tuple(name for name, row in ROWS.items() if row.help)
PINNABLE = tuple(name for name, row in ROWS.items() if row.pinnable)
REPORTED = tuple(name for name, row in ROWS.items() if row.reported)


def is_lower(setting: str, value: Any, than: Any) -> bool:
    """Whether going from `than` to `value` gives something up. Between words, any change does."""
    if rank := ROWS[setting].rank:
        return rank(value) < rank(than)
    if isinstance(value, int):
        return bool(value < than)
    return bool(value != than)


class _PlanningOptions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The part of `RequestedSettings` that steers the planner, and is no setting of a load."""

    threads: int | None = None
    tensor_split: tuple[float, ...] | None = None
    override_tensor: tuple[str, ...] | None = None  # regexes for experts that stay on the host
    min_context: int | None = None
    soft_min_context: int | None = None
    prefer: Literal["speed", "context"] | None = None
    pin: tuple[str, ...] = ()
    strict: bool = False

    def names(self, setting: str) -> bool:
        """Whether the user gave the setting a value. Otherwise it is automatic."""
        # A draft model has no automatic form: it is there only because the user named one.
        return setting == "draft" or getattr(self, setting, None) is not None

    def pins(self, setting: str) -> bool:
        """Whether the planner must keep the setting, and rather refuse than lower it."""
        return setting in self.pin or (self.strict and self.names(setting))

    @property
    def named(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in NAMEABLE if self.names(name)}


# What the user asked for: the options above, and a field for each nameable setting, where None means automatic.
# The fields come from `Settings` at run time, so the type checker gets a stand-in.
if TYPE_CHECKING:

    class RequestedSettings(_PlanningOptions, frozen=True):
        def __init__(self, **fields: Any) -> None: ...
        def __getattr__(self, setting: str) -> Any: ...

else:
    _FIELDS = [(name, TYPES[name] | None, None) for name in NAMEABLE]
    RequestedSettings = defstruct(
        "RequestedSettings", _FIELDS, bases=(_PlanningOptions,), module=__name__, kw_only=True
    )
