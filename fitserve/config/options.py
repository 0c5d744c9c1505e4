"""Every option, declared once. Its flag, variable, key in the file, help and row in the manual follow from that.

To add an option of the server, add a field to `Config`; for one that each model has, add it to `ModelConfig`. The
supervisor's `Policy` and `ModelSpec` inherit those fields. The settings that the planner chooses are declared in
`fit/settings.py`, and the sampling parameters in `protocol/sampling.py`.
"""

from dataclasses import MISSING, dataclass, field, fields, replace
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from fitserve.config import parsers
from fitserve.config.parsers import Lora, Parser, boolean, choice, count, number, or_auto, seconds, several, size, text
from fitserve.fit.budget import Limits
from fitserve.fit.device_amounts import parse_device_amounts
from fitserve.fit.settings import DEFAULT_MIN_CONTEXT, NAMEABLE, ROWS, TYPES, RequestedSettings, Unit
from fitserve.fit.sizes import parse_amount, parse_bytes
from fitserve.protocol.preset import Preset
from fitserve.protocol.sampling import SAMPLING_FIELDS, SamplingField

VARIABLE_PREFIX = "FITSERVE_"
PRESET_FIELDS = ("system", "stop", "sampling", "template_kwargs", "prefill_assistant")  # they do not bear on a load


class Kind(Enum):
    VALUE = auto()
    SWITCH = auto()  # its flag takes no value
    LIST = auto()  # its flag may be repeated
    MODEL = auto()  # a path, if there is such a file
    PATH = auto()
    DIRECTORY = auto()  # which must exist
    FILE = auto()  # whose content is the value


@dataclass(frozen=True)
class Option:
    """How users set one value. On a field of a class, it takes its name and its default from that field."""

    parse: Parser  # None from it leaves the default in place
    metavar: str
    help: str
    kind: Kind = Kind.VALUE
    name: str = ""
    short_flag: str | None = None
    default: str = ""  # in words, for the help and the manual
    choices: tuple[str, ...] = ()  # for the shell to complete
    field_name: str = ""
    takes_table: bool = False  # in the file

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return VARIABLE_PREFIX + self.name.upper()


def switch(help: str, short_flag: str | None = None) -> Option:
    return Option(boolean, "", help, Kind.SWITCH, short_flag=short_flag)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The options of one model."""

    model: Annotated[str, Option(text, "MODEL", "a GGUF path or org/repo[:QUANT]", Kind.MODEL, short_flag="-m")] = ""
    id: Annotated[
        str | None, Option(text, "NAME", "the name that clients ask for", default="the file's or repository's name")
    ] = None
    aliases: Annotated[
        tuple[str, ...], Option(several(text), "NAME,...", "other names that reach the model", Kind.LIST)
    ] = ()
    revision: Annotated[
        str | None, Option(text, "REV", "branch, tag or commit of the repository", default="the latest")
    ] = None
    projector: Annotated[
        str | None,
        Option(or_auto(text), "MODEL", "for images or audio, or none", Kind.MODEL, default="one beside the model"),
    ] = None
    draft: Annotated[str | None, Option(text, "MODEL", "smaller model, head, EAGLE3 or block draft", Kind.MODEL)] = None
    load: Annotated[
        Literal["auto", "start", "demand"],
        Option(choice("auto", "start", "demand"), "WHEN", "start, demand, or auto: at start if it fits"),
    ] = "auto"
    idle_unload: Annotated[
        float | None,
        Option(
            or_auto(seconds(allow_zero=True, also={"never": 0.0})),
            "TIME",
            "unload when idle this long; 0 is never",
            default="5m if loaded on demand, else never",
        ),
    ] = None
    system: Annotated[
        str | None, Option(parsers.prompt, "TEXT", "system prompt for conversations that have none of their own")
    ] = None
    stop: Annotated[
        tuple[str, ...] | None,
        Option(parsers.stop_strings, "TEXT", "strings that end an answer, for requests that name none", Kind.LIST),
    ] = None
    chat_template: Annotated[
        str | None,
        Option(
            parsers.template, "JINJA", "text of the chat template, or a name such as chatml", default="the model's own"
        ),
        Option(parsers.template, "FILE", "file that holds the chat template", Kind.FILE, name="chat_template_file"),
    ] = None
    template_kwargs: Annotated[
        dict[str, Any],
        Option(
            parsers.json_object,
            "JSON",
            "variables for the chat template, as a JSON object",
            name="chat_template_kwargs",
        ),
    ] = field(default_factory=dict)
    prefill_assistant: Annotated[bool, switch("continue a last assistant turn instead of answering it")] = False
    pooling: Annotated[
        str | None,
        Option(
            or_auto(choice("mean", "cls", "last", "rank")),
            "KIND",
            "mean, cls or last to embed; rank to rerank",
            default="auto",
        ),
    ] = None
    lora: Annotated[
        tuple[Lora, ...],
        Option(
            several(parsers.adapter), "FILE[:SCALE],...", "LoRA adapters; a request may give other scales", Kind.LIST
        ),
    ] = ()

    requested: RequestedSettings = field(default_factory=RequestedSettings)  # from SETTINGS
    sampling: dict[str, float] = field(default_factory=dict)  # from SAMPLING

    @property
    def preset(self) -> Preset:
        return Preset(**{name: getattr(self, name) for name in PRESET_FIELDS})

    @property
    def wants_head(self) -> bool:
        """Whether to look for a multi-token prediction head."""
        return self.requested.mtp is not False and self.requested.speculation != 0


def _default_state_dir() -> Path:
    import platformdirs  # slow to import, and --help has no need of it

    return platformdirs.user_state_path("fitserve", appauthor=False)


@dataclass(frozen=True, kw_only=True)
class _GeneralConfig:
    """The options that matter without a server too, as to `plan` and `pull`."""

    state_dir: Annotated[
        Path,
        Option(text, "DIR", "where the ledger and caches are kept", Kind.PATH, default="the user's state directory"),
    ] = field(default_factory=_default_state_dir)
    engine: Annotated[
        Path | None,
        Option(text, "DIR", "folder with another build of the engine", Kind.DIRECTORY, default="the installed one"),
    ] = None
    verbose: Annotated[bool, switch("show the engine's own log", "-v")] = False


@dataclass(frozen=True, kw_only=True)
class Config(_GeneralConfig):
    """The whole configuration, read and checked: the server's options, and the models."""

    host: Annotated[str, Option(parsers.host, "HOST", "address to listen on")] = "127.0.0.1"
    port: Annotated[int, Option(parsers.port, "PORT", "port to listen on")] = 8080
    api_keys: Annotated[
        tuple[parsers.ApiKey, ...],
        Option(
            parsers.api_keys, "KEY,...", "keys that clients must send; `NAME: KEY` names one", Kind.LIST, name="api_key"
        ),
        Option(parsers.api_key_lines, "FILE", "file with more such keys, one a line", Kind.FILE, name="api_key_file"),
    ] = field(default=(), repr=False)
    admin_key: Annotated[
        str | None, Option(parsers.admin_key, "KEY", "key that may load, unload and change limits")
    ] = field(default=None, repr=False)
    ssl_cert_file: Annotated[
        Path | None, Option(text, "FILE", "serve HTTPS with this PEM certificate and its chain", Kind.PATH)
    ] = None
    ssl_key_file: Annotated[Path | None, Option(text, "FILE", "the certificate's private key", Kind.PATH)] = None
    cors_origins: Annotated[
        tuple[str, ...],
        Option(several(parsers.origin), "ORIGIN,...", "origins of web pages that may call the server", Kind.LIST),
    ] = ()
    allowed_hosts: Annotated[
        tuple[str, ...],
        Option(several(parsers.host_pattern), "HOST,...", "more names under which the server is reached", Kind.LIST),
    ] = ()
    log_format: Annotated[Literal["text", "json"], Option(choice("text", "json"), "FORMAT", "text or json")] = "text"
    termination_log: Annotated[
        Path | None, Option(text, "FILE", "file that gets the reason for a fatal exit", Kind.PATH)
    ] = None
    drain_seconds: Annotated[
        float, Option(seconds(allow_zero=True), "TIME", "time that running answers get at shutdown")
    ] = 30
    hang_seconds: Annotated[
        float, Option(seconds(), "TIME", "time without progress after which a worker counts as hung")
    ] = 30
    max_queue: Annotated[int, Option(count(0), "N", "requests that may wait; more are refused")] = 256
    comeback: Annotated[bool, switch("go back to better settings when memory is free again")] = True
    comeback_seconds: Annotated[float, Option(seconds(), "TIME", "time between checks for that")] = 30
    grow_context: Annotated[bool, switch("grow the context when a prompt or an answer needs it")] = True
    disk_cache_bytes: Annotated[
        int,
        Option(
            size(parse_bytes),
            "SIZE",
            "keep this much of conversations, with their text, in the state folder",
            name="disk_cache",
        ),
    ] = 0
    default_model: Annotated[
        str | None,
        Option(
            or_auto(text),
            "NAME",
            "the model that answers to `any`, or to no name; else the first that can",
            default="auto",
        ),
    ] = None
    models_dir: Annotated[
        Path | None, Option(text, "DIR", "also serve the GGUF files in this folder", Kind.DIRECTORY)
    ] = None
    models_preset: Annotated[
        Path | None, Option(text, "FILE", "also serve the models in this .ini file of llama-server's", Kind.PATH)
    ] = None
    library: Annotated[bool, switch("also serve all that `fitserve list` shows, and follow `pull` and `rm`")] = False
    installed_models: Annotated[bool, switch("also serve the models that Ollama and LM Studio hold")] = False
    nodes: Annotated[
        tuple[str, ...],
        Option(several(parsers.endpoint), "HOST:PORT,...", "nodes whose devices may be used", Kind.LIST, name="rpc"),
    ] = ()

    limits: Limits = field(default_factory=Limits)  # from LIMITS
    models: tuple[ModelConfig, ...] = ()
    model_defaults: ModelConfig = field(default_factory=ModelConfig)
    warnings: tuple[str, ...] = ()  # about the configuration itself

    @property
    def client_key(self) -> str | None:
        """The API key that commands send."""
        return self.api_keys[0].secret if self.api_keys else None

    @property
    def discovers_models(self) -> bool:
        return bool(self.models_dir or self.library or self.installed_models)

    @property
    def names_models(self) -> bool:
        return bool(self.models) or self.discovers_models

    def model_config(self, name: str) -> ModelConfig:
        """Return the options of a model that the configuration does not list."""
        return replace(self.model_defaults, model=name)


def _options_of(config_class: type[ModelConfig | _GeneralConfig]) -> tuple[Option, ...]:
    """Collect the options on the fields that this class itself declares."""
    defaults = {declared.name: declared.default for declared in fields(config_class)}
    options = []
    for field_name, annotation in config_class.__annotations__.items():
        for option in getattr(annotation, "__metadata__", ()):
            default = option.default or _in_words(defaults[field_name])
            options.append(replace(option, name=option.name or field_name, default=default, field_name=field_name))
    return tuple(options)


def _in_words(default: object) -> str:
    if default in (None, "", (), MISSING):
        return "none"
    return str(default).lower()


def _automatic(
    name: str, parse: Parser, metavar: str, help: str, *, short_flag: str | None = None, default: str = "auto"
) -> Option:
    """Declare an option that is chosen automatically when it is left out or set to `auto`."""
    return Option(or_auto(parse), metavar, help, name=name, short_flag=short_flag, default=default)


def _setting_option(name: str) -> Option:
    """Make the option for a field of `Settings` from its row."""
    row = ROWS[name]
    match row.unit:
        case Unit.SWITCH:
            return replace(_automatic(name, boolean, "", row.help, short_flag=row.short_flag), kind=Kind.SWITCH)
        case Unit.DEVICES:
            return Option(parsers.devices, "NAME,...", row.help, Kind.LIST, name, default="auto")
        case Unit.COUNT:
            parse, metavar = count(*row.bounds, also=row.spellings), "N"
        case Unit.BYTES:
            parse, metavar = size(parse_bytes), "SIZE"
        case Unit.FACTOR:
            parse, metavar = number(*row.bounds), "X"
        case Unit.CACHE_TYPE:
            parse, metavar = parsers.kv_type, "TYPE"
        case Unit.CHOICE:
            words = _literal_words(TYPES[name])
            spellings = dict(row.spellings)
            if "on" in words:
                spellings |= dict.fromkeys(parsers.YES, "on") | dict.fromkeys(parsers.NO, "off")
            option = _automatic(
                name, choice(*words, also=spellings), row.metavar or "MODE", row.help, short_flag=row.short_flag
            )
            return replace(option, choices=tuple(words))
    return _automatic(name, parse, row.metavar or metavar, row.help, short_flag=row.short_flag)


def _literal_words(annotation: object) -> list[str]:
    """List the words of a type such as `Literal["a", "b"] | None`."""
    if isinstance(annotation, str):
        return [annotation]
    return [word for part in get_args(annotation) for word in _literal_words(part)]


def _sampling_option(parameter: SamplingField) -> Option:
    if parameter.type is int:
        return _automatic(parameter.name, count(int(parameter.minimum), int(parameter.maximum)), "N", parameter.help)
    return _automatic(parameter.name, number(parameter.minimum, parameter.maximum), "X", parameter.help)


def _limit_by_device(name: str, help: str, default: str) -> Option:
    return Option(parse_device_amounts, "[DEVICE=]SIZE,...", help, Kind.LIST, name, default=default, takes_table=True)


MODEL = _options_of(ModelConfig)
GENERAL = _options_of(_GeneralConfig)
SERVER = _options_of(Config)

# The fields of RequestedSettings: first the settings themselves, then the terms on which the planner chooses them.
SETTINGS = (
    *map(_setting_option, NAMEABLE),
    _automatic("threads", count(1, 4096, also={"-1": None, "0": None}), "N", "CPU threads", short_flag="-t"),
    Option(
        parsers.shares,
        "SHARE,...",
        "each GPU's share of the layers, as in 3,1",
        Kind.LIST,
        name="tensor_split",
        default="auto",
    ),
    Option(
        parsers.expert_patterns,
        "REGEX=CPU,...",
        "as cpu_moe_layers, by llama.cpp's patterns",
        Kind.LIST,
        name="override_tensor",
        default="none",
    ),
    _automatic(
        "min_context", count(1), "N", "the context is never lowered below this", default=f"{DEFAULT_MIN_CONTEXT}"
    ),
    _automatic("soft_min_context", count(1), "N", "context to promise, which is allocated on demand", default="none"),
    _automatic("prefer", choice("speed", "context"), "GOAL", "speed or context: what automatic settings favour"),
    Option(parsers.pins, "NAME,...", "settings that must never be lowered", Kind.LIST, name="pin", default="none"),
    Option(boolean, "", "pin every setting that is named", Kind.SWITCH, name="strict", default="false"),
)

SAMPLING = (
    *map(_sampling_option, SAMPLING_FIELDS.values()),
    _automatic("seed", count(0, 2**63 - 1, also={"-1": None}), "N", "seed of the random draws"),
    _automatic("max_tokens", count(1, also={"-1": None, "-2": None}), "N", "the longest answer"),
    _automatic("reasoning_budget", count(0, also={"-1": None}), "N", "the most tokens of reasoning; -1 is no limit"),
)

LIMITS = (
    _limit_by_device("max_vram", "the most to use of each GPU; a size or a share", "all that is free"),
    _automatic(
        "max_ram",
        size(parse_amount),
        "SIZE",
        "the most to use of the host; a size or a share",
        default="all that is free",
    ),
    _limit_by_device("margin", "memory left free on each device and the host", "512MiB, at most 10%"),
)

GROUPS = {
    "Model": MODEL,
    "Settings": SETTINGS,
    "Sampling defaults": SAMPLING,
    "Limits": LIMITS,
    "General": GENERAL,
    "Server": SERVER,
}
OPTIONS = {option.name: option for group in GROUPS.values() for option in group}
PER_MODEL = frozenset(option.name for option in (*MODEL, *SETTINGS, *SAMPLING))
WITHOUT_A_SERVER = (*MODEL, *SETTINGS, *SAMPLING, *LIMITS, *GENERAL)
SECRETS = ("api_key", "admin_key")

# What llama.cpp, Ollama and LocalAI call our options. In a file or a variable these are suggested, not accepted.
FOREIGN_NAMES = {
    "context": ("ctx", "ctx_size", "n_ctx", "num_ctx", "context_size", "context_length", "max_model_len"),
    "ubatch": ("ubatch_size", "n_ubatch"),
    "batch": ("batch_size", "n_batch", "num_batch"),
    "gpu_layers": ("ngl", "n_gpu_layers", "num_gpu"),
    "kv_type": ("cache_type", "cache_type_k", "cache_type_v", "kv_cache_type"),
    "parallel": ("slots", "n_parallel", "num_parallel"),
    "devices": ("tensor_parallel_size",),
    "max_vram": ("gpu_memory_utilization",),
    "model": ("path", "file", "model_path", "repo"),
    "id": ("name",),
    "projector": ("mmproj",),
    "draft": ("draft_model", "model_draft"),
    "idle_unload": ("keep_alive", "ttl"),
    "temperature": ("temp",),
    "system": ("system_prompt", "system_message"),
    "stop": ("stopwords", "stop_sequences"),
}


def nearest_option(mistyped: str) -> Option | None:
    """Find the option that a mistyped name, or another server's name for it, most likely means."""
    spellings = dict(OPTIONS)
    for name, foreign_names in FOREIGN_NAMES.items():
        spellings |= dict.fromkeys(foreign_names, OPTIONS[name])
    guess = parsers.nearest(mistyped.lower().replace("-", "_"), spellings)
    return spellings[guess] if guess else None
