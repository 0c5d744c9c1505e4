"""Every key, declared once. Flags, variables, the file and the documentation all follow from this table."""

from enum import Enum, auto
from typing import get_args

from msgspec import Struct

from fitserve.config import values
from fitserve.config.values import Parser, automatic, boolean, choice, count, number, seconds, several, size, text
from fitserve.fit.settings import NAMEABLE, ROWS, TYPES, Unit
from fitserve.fit.sizes import parse_amount, parse_bytes

PREFIX = "FITSERVE_"


class Kind(Enum):
    VALUE = auto()
    SWITCH = auto()  # its flag takes no value
    LIST = auto()  # its flag may be repeated
    MODEL = auto()  # a path, if there is such a file
    PATH = auto()
    DIRECTORY = auto()  # which must exist
    FILE = auto()  # whose content is the value


class Key(Struct, frozen=True):
    name: str
    parse: Parser
    metavar: str
    default: str  # in words; the values are the defaults of Config, ModelConfig and Wish
    help: str
    kind: Kind = Kind.VALUE
    short: str | None = None

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return PREFIX + self.name.upper()


def _switch(name: str, default: str, help: str, short: str | None = None) -> Key:
    return Key(name, automatic(boolean) if default == "auto" else boolean, "", default, help, Kind.SWITCH, short)


def _setting(name: str, parse: Parser, metavar: str, help: str, short: str | None = None) -> Key:
    return Key(name, automatic(parse), metavar, "auto", help, short=short)


def _list(name: str, parse: Parser, metavar: str, default: str, help: str) -> Key:
    return Key(name, parse, f"{metavar},...", default, help, Kind.LIST)


def _duration(name: str, default: str, help: str, *, zero: bool = False) -> Key:
    return Key(name, seconds(zero=zero), "TIME", default, help)


_amount, _bytes = size(parse_amount), size(parse_bytes)
_idle = automatic(seconds(zero=True, also={"never": 0.0}))


def _key_of_row(name: str) -> Key:
    row = ROWS[name]
    match row.unit:
        case Unit.SWITCH:
            return _switch(name, "auto", row.help, row.short_flag)
        case Unit.DEVICES:
            return _list(name, values.devices, "NAME", "auto", row.help)
        case Unit.COUNT:
            parse, metavar = count(*row.bounds, also=row.spellings), "N"
        case Unit.BYTES:
            parse, metavar = _bytes, "SIZE"
        case Unit.FACTOR:
            parse, metavar = number(*row.bounds), "X"
        case Unit.CACHE_TYPE:
            parse, metavar = values.kv_type, "TYPE"
        case Unit.CHOICE:
            words = _words_of(TYPES[name])
            on_off = dict.fromkeys(values.YES, "on") | dict.fromkeys(values.NO, "off") if "on" in words else {}
            parse, metavar = choice(*words, also={**on_off, **row.spellings}), "MODE"
    return _setting(name, parse, row.metavar or metavar, row.help, row.short_flag)


def _words_of(kind: object) -> list[str]:
    return [kind] if isinstance(kind, str) else [word for part in get_args(kind) for word in _words_of(part)]


SETTINGS = (
    *map(_key_of_row, NAMEABLE),
    _setting("threads", count(1, 4096, also={"-1": None, "0": None}), "N", "CPU threads", "-t"),
    _list("tensor_split", values.shares, "SHARE", "auto", "each GPU's share of the layers, as in 3,1"),
    _list("override_tensor", values.expert_patterns, "REGEX=CPU", "none", "as cpu_moe_layers, by llama.cpp's patterns"),
    Key("min_context", automatic(count(1)), "N", "2048", "the context is never lowered below this"),
    Key("soft_min_context", automatic(count(1)), "N", "none", "as min_context, but only while some settings hold it"),
    _setting("prefer", choice("speed", "context"), "GOAL", "speed or context: what automatic settings favour"),
    _list("pin", values.pins, "NAME", "none", "settings that must never be lowered"),
    _switch("strict", "false", "pin every setting that is named"),
)

MODEL = (
    Key("model", text, "MODEL", "none", "a GGUF path or org/repo[:QUANT]", Kind.MODEL, "-m"),
    Key("id", text, "NAME", "the file's or repository's name", "the name that clients ask for"),
    _list("aliases", several(text), "NAME", "none", "other names that reach the model"),
    Key("revision", text, "REV", "the latest", "branch, tag or commit of the repository"),
    Key("projector", automatic(text), "MODEL", "one beside the model", "projector for images, or none", Kind.MODEL),
    Key("draft", text, "MODEL", "none", "smaller model or MTP head that drafts tokens", Kind.MODEL),
    Key("load", choice("auto", "start", "demand"), "WHEN", "auto", "start, demand, or auto: at start if it fits"),
    Key("idle_unload", _idle, "TIME", "5m if loaded on demand, else never", "unload when idle this long; 0 is never"),
    Key(
        "chat_template",
        values.template,
        "JINJA",
        "the model's own",
        "text of the chat template, or a name such as chatml",
    ),
    Key("chat_template_file", values.template, "FILE", "none", "file that holds the chat template", Kind.FILE),
    Key(
        "chat_template_kwargs", values.json_object, "JSON", "none", "variables for the chat template, as a JSON object"
    ),
    _switch("prefill_assistant", "false", "continue a last assistant turn instead of answering it"),
    _setting("pooling", choice("mean", "cls", "last", "rank"), "KIND", "mean, cls or last to embed; rank to rerank"),
    _list("lora", values.adapters, "FILE[:SCALE]", "none", "LoRA adapters; a request may give other scales"),
)

SAMPLING = (
    _setting("temperature", number(0, 100), "X", "randomness; 0 always takes the likeliest token"),
    _setting("top_k", count(0, also={"-1": 0}), "N", "keep this many tokens; 0 keeps all"),
    _setting("top_p", number(0, 1), "X", "keep the likeliest tokens up to this total probability"),
    _setting("min_p", number(0, 1), "X", "drop tokens below this share of the likeliest one's probability"),
    _setting("repeat_penalty", number(0.01, 100), "X", "divides the odds of recent tokens; 1 is off"),
    _setting("presence_penalty", number(-2, 2), "X", "penalty for a token that has appeared"),
    _setting("frequency_penalty", number(-2, 2), "X", "penalty for each time that a token has appeared"),
    _setting("repeat_last_n", count(-1), "N", "tokens that repeat_penalty looks back; -1 is all"),
    _setting("typical_p", number(0, 1), "X", "locally typical sampling; 1 is off"),
    _setting("top_n_sigma", number(-1, 100), "X", "keep logits within so many deviations of the best; -1 is off"),
    _setting("xtc_probability", number(0, 1), "X", "how often the likeliest tokens are dropped; 0 is off"),
    _setting("xtc_threshold", number(0, 1), "X", "the probability from which they are"),
    _setting("dynatemp_range", number(0, 10), "X", "how far the temperature follows the entropy; 0 is off"),
    _setting("dynatemp_exponent", number(0, 100), "X", "how steeply it does"),
    _setting("dry_multiplier", number(0, 100), "X", "DRY's penalty for repeating a sequence; 0 is off"),
    _setting("dry_base", number(1, 100), "X", "its growth with each further token"),
    _setting("dry_allowed_length", count(0), "N", "the longest repeat that is free"),
    _setting("dry_penalty_last_n", count(-1), "N", "tokens that it looks back; -1 is all"),
    _setting("mirostat", count(0, 2), "N", "mirostat 1 or 2; 0 is off"),
    _setting("mirostat_tau", number(0, 100), "X", "its target surprise"),
    _setting("mirostat_eta", number(0, 10), "X", "its learning rate"),
    _setting("seed", count(0, 2**63 - 1, also={"-1": None}), "N", "seed of the random draws"),
    _setting("max_tokens", count(1, also={"-1": None, "-2": None}), "N", "the longest answer"),
    _setting("reasoning_budget", count(0, also={"-1": None}), "N", "the most tokens of reasoning; -1 is no limit"),
)

LIMITS = (
    Key("max_vram", automatic(_amount), "SIZE", "all that is free", "the most to use of each GPU; a size or a share"),
    Key("max_ram", automatic(_amount), "SIZE", "all that is free", "the most to use of the host; a size or a share"),
    Key("margin", automatic(_amount), "SIZE", "512MiB, at most 10%", "memory left free on each device and the host"),
)

GENERAL = (
    Key("state_dir", text, "DIR", "the user's state directory", "where the ledger and caches are kept", Kind.PATH),
    Key("engine", text, "DIR", "the installed one", "folder with another build of the engine", Kind.DIRECTORY),
    _switch("verbose", "false", "show the engine's own log", "-v"),
)

SERVER = (
    Key("host", values.host, "HOST", "127.0.0.1", "address to listen on"),
    Key("port", values.port, "PORT", "8080", "port to listen on"),
    _list("api_key", values.api_keys, "KEY", "none", "keys that clients must send"),
    Key("api_key_file", values.api_key_lines, "FILE", "none", "file with more such keys, one a line", Kind.FILE),
    Key("admin_key", values.admin_key, "KEY", "none", "key that may load, unload and change limits"),
    _list("cors_origins", several(values.origin), "ORIGIN", "none", "origins of web pages that may call the server"),
    _list(
        "allowed_hosts", several(values.host_pattern), "HOST", "none", "more names under which the server is reached"
    ),
    Key("log_format", choice("text", "json"), "FORMAT", "text", "text or json"),
    Key("termination_log", text, "FILE", "none", "file that gets the reason for a fatal exit", Kind.PATH),
    _duration("drain_seconds", "30", "time that running answers get at shutdown", zero=True),
    _duration("hang_seconds", "30", "time without progress after which a worker counts as hung"),
    Key("max_queue", count(0), "N", "256", "requests that may wait; more are refused"),
    _switch("comeback", "true", "go back to better settings when memory is free again"),
    _duration("comeback_seconds", "30", "time between checks for that"),
    _switch("grow_context", "true", "refit with a larger automatic context when a prompt needs it"),
    Key("disk_cache", _bytes, "SIZE", "0", "keep this much of conversations, with their text, in the state folder"),
    Key(
        "default_model",
        automatic(text),
        "NAME",
        "auto",
        "the model that answers to `any`, or to no name; else the first that can",
    ),
    Key("models_dir", text, "DIR", "none", "also serve the GGUF files in this folder", Kind.DIRECTORY),
    _switch("installed_models", "false", "also serve the models that Ollama and LM Studio hold"),
    _list("rpc", several(values.endpoint), "HOST:PORT", "none", "nodes whose devices may be used"),
)

GROUPS = {
    "Model": MODEL,
    "Settings": SETTINGS,
    "Sampling defaults": SAMPLING,
    "Limits": LIMITS,
    "General": GENERAL,
    "Server": SERVER,
}
KEYS = {key.name: key for group in GROUPS.values() for key in group}
SECRETS = ("api_key", "admin_key")
PER_MODEL = frozenset(key.name for key in (*MODEL, *SETTINGS, *SAMPLING))

# What llama.cpp, Ollama and LocalAI call our keys. In a file or a variable these are suggested, not accepted.
FOREIGN_NAMES = {
    "context": ("ctx", "ctx_size", "n_ctx", "num_ctx", "context_size", "context_length", "max_model_len"),
    "ubatch": ("ubatch_size", "n_ubatch"),
    "batch": ("batch_size", "n_batch", "num_batch"),
    "gpu_layers": ("ngl", "n_gpu_layers", "num_gpu"),
    "kv_type": ("cache_type", "cache_type_k", "cache_type_v", "kv_cache_type"),
    "parallel": ("slots", "n_parallel", "num_parallel"),
    "model": ("path", "file", "model_path", "repo"),
    "id": ("name",),
    "projector": ("mmproj",),
    "draft": ("draft_model", "model_draft"),
    "idle_unload": ("keep_alive", "ttl"),
    "temperature": ("temp",),
}


def nearest_key(name: str) -> Key | None:
    spellings = {other: ours for ours, others in FOREIGN_NAMES.items() for other in others} | {key: key for key in KEYS}
    guess = values.nearest(name.lower().replace("-", "_"), spellings)
    return KEYS[spellings[guess]] if guess else None
