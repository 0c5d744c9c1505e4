"""Every setting that a load can have, declared once, and which of them the user asked for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_type_hints

from msgspec import Struct, defstruct

from fitserve.fit.sizes import MiB


class Unit(Enum):
    COUNT = auto()
    BYTES = auto()
    FACTOR = auto()
    SWITCH = auto()
    CHOICE = auto()  # one of the words that its type lists
    CACHE_TYPE = auto()
    DEVICES = auto()


@dataclass(frozen=True, kw_only=True, eq=False)
class Row:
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

    step: int = 0  # the planner tries its multiples,
    doubles_from: int = 0  # or this value doubled again and again; with neither, only both ends
    moves_weights: bool = False  # so that a change needs them loaded anew

    # llama-server's flag, left out where the value is zero or off; or a function from all settings to flags.
    llama: str | Callable[[Any], Mapping[str, object]] | None = None


KV_BITS = {"f32": 32, "f16": 16, "bf16": 16, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5, "iq4_nl": 4.5}
CONTEXT_STEP = 256  # the engine pads its cache to this
SHORT_OF_VRAM, SHORT_OF_RAM = "there is too little GPU memory", "there is too little RAM"
LLAMA_LOAD_MODES = {"mlock": "mmap+mlock", "direct-io": "dio", "none": "none"}


def kv_types(kv_type: str) -> tuple[str, str]:
    """The K and V types of `q8_0` or `q8_0/q5_1`."""
    key, _, value = kv_type.partition("/")
    return key, value or key


def kv_bits(kv_type: str) -> float:
    return sum(KV_BITS[name] for name in kv_types(kv_type)) / 2


def is_quantized(kv_type: str) -> bool:
    return any(KV_BITS[name] < 16 for name in kv_types(kv_type))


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
            help="layers on the GPUs; all or -1 for every one",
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
    kv_type: Annotated[
        str,
        Row(
            unit=Unit.CACHE_TYPE,
            help="cache type such as f16 or q8_0, or K/V as in q8_0/q5_1",
            pinnable=True,
            rank=kv_bits,
            llama=lambda settings: dict(zip(("-ctk", "-ctv"), kv_types(settings.kv_type), strict=True)),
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
            unit=Unit.SWITCH, help="keep a full-size cache for sliding-window layers", pinnable=True, llama="--swa-full"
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
            llama=lambda settings: {"-ts": ",".join(map(str, settings.layer_split))} if settings.devices[1:] else {},
        ),
    ] = ()
    op_offload: Annotated[
        bool,
        Row(
            unit=Unit.SWITCH,
            help="let a GPU read prompts for the layers on the host",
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
            help="tokens guessed ahead in one step, 0 to 64; on a recurrent model, for each slot",
            bounds=(0, 64),
            pinnable=True,
            doubles_from=8,
        ),
    ] = 0
    mtp: Annotated[
        bool,
        Row(
            unit=Unit.SWITCH,
            help="guess ahead with the model's multi-token prediction head",
            pinnable=True,
            moves_weights=True,
            llama=lambda settings: {"--spec-type": "draft-mtp" if settings.mtp else None},
        ),
    ] = False
    # The wrong guesses that each slot can take back, where each takes a copy of a recurrent state.
    rollback: Annotated[int, Row(unit=Unit.COUNT, reported=False)] = 0
    prompt_cache: Annotated[
        int,
        Row(
            unit=Unit.BYTES,
            help="host memory for idle conversations",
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

    def all_on_gpus(self, layers: int) -> bool:
        return self.gpu_layers == layers and not self.cpu_moe_layers

    @property
    def placement(self) -> tuple[Any, ...]:
        """Settings with the same placement can share loaded weights."""
        return *(getattr(self, name) for name, row in ROWS.items() if row.moves_weights), self.repacks

    @property
    def repacks(self) -> bool:
        """The expert cache cannot upload repacked weights."""
        return self.repack and not self.moe_cache

    @property
    def outputs(self) -> int:
        """The most rows of logits that one step asks for. Every slot needs one; guesses share the rest."""
        return min(self.parallel + self.guesses, self.batch)

    @property
    def guesses(self) -> int:
        """In one step, by all slots together."""
        return self.parallel * self.rollback or self.speculation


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
    return bool(value < than if isinstance(value, int) else value != than)


DEFAULT_MIN_CONTEXT = 2048


class _Terms(Struct, frozen=True, kw_only=True, omit_defaults=True):
    threads: int | None = None
    tensor_split: tuple[float, ...] | None = None
    override_tensor: tuple[str, ...] | None = None  # regexes for experts that stay on the host
    min_context: int | None = None
    soft_min_context: int | None = None
    prefer: Literal["speed", "context"] | None = None
    pin: tuple[str, ...] = ()
    strict: bool = False

    def names(self, setting: str) -> bool:
        """A setting that is None is automatic."""
        # A draft model has no automatic form: it is there only because the user named one.
        return setting == "draft" or getattr(self, setting, None) is not None

    def pins(self, setting: str) -> bool:
        return setting in self.pin or (self.strict and self.names(setting))

    @property
    def named(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in NAMEABLE if self.names(name)}


if TYPE_CHECKING:

    class RequestedSettings(_Terms, frozen=True):
        def __init__(self, **fields: Any) -> None: ...
        def __getattr__(self, setting: str) -> Any: ...

else:
    _FIELDS = [(name, TYPES[name] | None, None) for name in NAMEABLE]
    RequestedSettings = defstruct("RequestedSettings", _FIELDS, bases=(_Terms,), module=__name__, kw_only=True)
