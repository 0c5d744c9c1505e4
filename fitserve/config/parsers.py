"""Parse one option's value. A parser takes text, or whatever TOML gave, and raises ValueError with the fix."""

import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from fitserve.fit.settings import KV_BITS, PINNABLE

Parser = Callable[[Any], Any]

YES = ("true", "yes", "on", "1")
NO = ("false", "no", "off", "0")
MULTIPLIERS = {"": 1, "k": 1024, "m": 1024**2}
SECONDS_PER_UNIT = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600}
YEAR = 365 * 86400
MOST_STOPS, LONGEST_STOP = 64, 1024  # as in a request

# Samples of the tensors that override_tensor must not match.
_DENSE = ("attn_q", "attn_output", "ffn_up", "ffn_down", "ffn_gate", "ffn_gate_inp", "ffn_up_shexp", "ssm_out")
NOT_EXPERTS = ("output.weight", *(f"blk.{block}.{name}.weight" for block in range(128) for name in _DENSE))


class ConfigError(ValueError):
    """A mistake in the configuration. The message names the option, where it was set, and the fix."""


class Lora(NamedTuple):
    path: Path
    scale: float = 1.0


class ApiKey(NamedTuple):
    secret: str
    name: str = ""  # under which its requests are counted and logged

    def __repr__(self) -> str:
        return f"ApiKey({self.name!r})"  # keys stay out of tracebacks


def nearest(mistyped: str, known: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(mistyped[:100], list(known), n=1)
    return matches[0] if matches else None


def shown(value: object) -> str:
    """Quote a value for an error message, and cut it short."""
    quoted = str(value).lower() if isinstance(value, bool) else repr(value)
    return quoted if len(quoted) <= 80 else quoted[:77] + "..."


# Single values


def word(value: object) -> str:
    """Turn any single value into lower-case text, so that `true` in TOML and "TRUE" in a variable read alike."""
    if not isinstance(value, str | int | float):
        raise ValueError(f"takes one value, not {shown(value)}")
    return str(value).strip().lower()


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"takes one piece of text in quotes, not {shown(value)}")
    if not value.strip():
        raise ValueError("is empty; give a value or leave the key out")
    if re.search(r"[\x00-\x1f]", value.strip()):
        raise ValueError(f"{shown(value)} holds a control character; write Windows paths in 'single quotes'")
    return _valid_unicode(value.strip())


def _valid_unicode(value: str) -> str:
    """Refuse surrogates, which is how Python passes on the bytes of an argument that are not UTF-8."""
    if re.search(r"[\ud800-\udfff]", value):
        raise ValueError("is not valid UTF-8; retype it, or rename the file")
    return value


def boolean(value: object) -> bool:
    if word(value) not in YES + NO:
        raise ValueError(f"{shown(value)} is neither true nor false")
    return word(value) in YES


def choice(*choices: str, also: Mapping[str, str | None] | None = None) -> Parser:
    """Accept one of these words. `also` maps further spellings to their values, here and below."""
    spellings = {name: name for name in choices} | dict(also or {})

    def parse(value: object) -> str | None:
        if word(value) in spellings:
            return spellings[word(value)]
        guess = nearest(word(value), choices)
        hint = f"; did you mean {guess}?" if guess else ""
        raise ValueError(f"{shown(value)} is not one of {', '.join(choices)}{hint}")

    return parse


def count(minimum: int, maximum: int = 2**30, also: Mapping[str, int | None] | None = None) -> Parser:
    """Accept a whole number, where `32k` is 32,768. A point is refused: `8.000` could be eight or eight thousand."""

    def parse(value: object) -> int | None:
        if also and word(value) in also:
            return also[word(value)]
        match = re.fullmatch(r"([+-]?(?:[0-9]{1,20}|[1-9][0-9]{0,2}(?:[,_][0-9]{3}){1,5})) ?([km]?)", word(value))
        if not match:
            hint = "; write one like 4096 or 4k" if maximum > 2**16 else ""
            raise ValueError(f"{shown(value)} is not a whole number{hint}")
        digits, suffix = match.groups()
        result = int(re.sub("[,_]", "", digits)) * MULTIPLIERS[suffix]
        if not minimum <= result <= maximum:
            raise ValueError(f"{shown(value)} is out of range; use {minimum} to {maximum}")
        return result

    return parse


def number(minimum: float, maximum: float) -> Parser:
    def parse(value: object) -> float:
        spelled = word(value)
        try:
            result = float(spelled)
        except ValueError:
            raise ValueError(f"{shown(value)} is not a number; write one like 0.5") from None
        if not (math.isfinite(result) and minimum <= result <= maximum):
            raise ValueError(f"{shown(value)} is out of range; use {minimum:g} to {maximum:g}")
        return result

    return parse


def seconds(*, allow_zero: bool = False, also: Mapping[str, float] | None = None) -> Parser:
    def parse(value: object) -> float:
        if also and word(value) in also:
            return also[word(value)]
        match = re.fullmatch(r"([0-9]*\.?[0-9]+) ?(ms|s|m|h|)", word(value))
        if not match:
            raise ValueError(f"{shown(value)} is not a duration; write seconds, or one like 30s, 5m or 2h")
        result = float(match[1]) * SECONDS_PER_UNIT[match[2]]
        if result > YEAR or (result == 0 and not allow_zero):
            shortest = "0" if allow_zero else "more than 0"
            raise ValueError(f"{shown(value)} is out of range; use {shortest} up to a year")
        return result

    return parse


def size(parse: Callable[[str], object]) -> Parser:
    """Let one of the parsers of `fit.sizes` take a number from TOML too."""
    return lambda value: parse(value if isinstance(value, str) else word(value))


def or_auto(parse: Parser) -> Parser:
    """Also accept `auto`, which gives None."""

    def parse_or_auto(value: object) -> Any:
        if isinstance(value, str) and word(value) == "auto":
            return None
        return parse(value)

    return parse_or_auto


# Lists


def _items(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def several(parse: Parser) -> Callable[[object], tuple[Any, ...]]:
    """Accept a TOML array, text with commas, or a repeated flag. Repeated values are dropped."""

    def parse_all(value: object) -> tuple[Any, ...]:
        parts: list[str] = []
        for item in _items(value):
            if item != "":
                parts += [part.strip() for part in text(item).split(",")]
        return tuple(dict.fromkeys(parse(part) for part in parts if part))

    return parse_all


# The options of a model


def kv_type(value: object) -> str:
    parse_type = choice(*KV_BITS, also={"fp16": "f16", "fp32": "f32"})
    types = [parse_type(part) for part in word(value).split("/")]
    if len(types) > 2:
        raise ValueError(f"{shown(value)} has more than two types; write one, or K/V as in q8_0/q5_1")
    return "/".join(dict.fromkeys(types))


def devices(value: object) -> tuple[str, ...] | None:
    names = several(text)(value)
    lower_case = [name.lower() for name in names]
    if lower_case == ["auto"]:
        return None
    if lower_case == ["none"]:
        return ()
    if "none" in lower_case or "auto" in lower_case:
        raise ValueError("none and auto cannot go with other names; list the devices that `fitserve devices` shows")
    if not names and value != []:
        raise ValueError("is empty; list devices, or write none or auto")
    return names


def shares(value: object) -> tuple[float, ...] | None:
    parts = [part for item in _items(value) for part in re.split("[,/]", word(item))]
    if parts == ["auto"]:
        return None
    parsed = tuple(map(number(0, 2**30), parts))
    return parsed if any(parsed) else None


def expert_patterns(value: object) -> tuple[str, ...] | None:
    """Return the regexes of `REGEX=CPU,...`, which may put nothing but experts on the CPU."""
    patterns = []
    for item in _items(value):
        for pattern, place in re.findall(r",?(.+?)(?:=([^,=]*)(?=,|$)|$)", text(item)):
            try:
                regex = re.compile(pattern)
            except re.error as error:
                raise ValueError(f"{shown(pattern)} is not a regex ({error})") from None
            other_tensor = next(filter(regex.search, NOT_EXPERTS), None)
            if other_tensor or place.upper() != "CPU":
                moved = other_tensor or f"to {shown(place)}"
                raise ValueError(
                    f"only experts can be placed, and only on the CPU, but {shown(pattern)} moves {moved}; "
                    "write exps=CPU, use --cpu-ffn-layers, or leave it out and fitserve places what fits"
                )
            patterns.append(pattern)
    return tuple(patterns) or None


def adapter(value: str) -> Lora:
    if scaled := re.fullmatch(r"(.+):([-+]?[\d.]+)", value):
        return Lora(Path(scaled[1]), number(-100, 100)(scaled[2]))
    return Lora(Path(value))


def pins(value: object) -> tuple[str, ...]:
    parse_setting = choice(*PINNABLE, also={"none": None, "auto": None})
    names = several(lambda name: parse_setting(name.lstrip("-").replace("-", "_")))(value)
    return tuple(name for name in names if name)


def prompt(value: object) -> str:
    """Accept any text, over several lines too. An empty one turns off a prompt that would be inherited."""
    if not isinstance(value, str):
        raise ValueError(f"takes one piece of text in quotes, not {shown(value)}")
    return _valid_unicode(value).strip()


def stop_strings(value: object) -> tuple[str, ...]:
    """Accept one text or a list, as they are: a comma or a new line can be a stop string."""
    stops = _items(value)
    if not all(isinstance(stop, str) for stop in stops):
        raise ValueError(f"takes text in quotes, or a list of such, not {shown(value)}")
    if len(stops) > MOST_STOPS or any(len(stop) > LONGEST_STOP for stop in stops):
        raise ValueError(f"takes at most {MOST_STOPS} strings of {LONGEST_STOP} characters; give fewer or shorter ones")
    return tuple(dict.fromkeys(_valid_unicode(stop) for stop in stops if stop))


def json_object(value: object) -> dict[str, Any]:
    try:
        return msgspec.json.decode(_valid_unicode(str(value)), type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise ValueError(f"""is not a JSON object ({error}); write one like '{{"enable_thinking": false}}'""") from None


def template(value: object) -> str:
    """Accept the text of a Jinja template, or the name of a well-known one."""
    if isinstance(value, str) and re.search(r"\{[{%]", value):
        return _valid_unicode(value)

    from fitserve.chat.render.named_templates import FORMATS  # its package is slow to import

    if named := FORMATS.get(str(value).strip().lower()):
        return named.template
    raise ValueError(
        "holds no Jinja template; give its text in chat_template, or its path in chat_template_file, "
        f"or one of the names {', '.join(FORMATS)}"
    )


# Addresses


def host(value: object) -> str:
    name = text(value).removeprefix("[").removesuffix("]")
    if not re.fullmatch(r"[\w.-]+|[0-9a-fA-F.]*(?::[0-9a-fA-F.]*){2,}(?:%\w+)?", name):
        raise ValueError(f"{shown(value)} is not a host; write one like 127.0.0.1 or ::1, and set the port with port")
    return name


def port(value: object) -> int:
    spelled = word(value)
    if spelled.startswith("tcp://"):
        raise ValueError(
            f"{shown(value)} is what Kubernetes sets for a Service named fitserve; "
            "set enableServiceLinks: false in the pod's spec, or pass --port"
        )
    if not re.fullmatch(r"[0-9]{1,5}", spelled) or int(spelled) > 65535:
        raise ValueError(f"{shown(value)} is not a port; use a number up to 65535")
    return int(spelled)


def endpoint(value: str) -> str:
    """Accept `HOST:PORT` or `[IPv6]:PORT`."""
    match = re.fullmatch(r"(?:[\w.-]+|\[[0-9a-fA-F:.]+(?:%\w+)?\]):([0-9]{1,5})", value)
    if not match or not 0 < int(match[1]) <= 65535:
        raise ValueError(f"{shown(value)} is not HOST:PORT; write one like 192.168.1.20:50052")
    return value


def origin(value: str) -> str:
    """Spell an origin as browsers send it, or it would never match."""
    if not re.fullmatch(r"\*|[a-zA-Z][\w+.-]*://[^/\s]+/?", value):
        raise ValueError(f"{shown(value)} is not an origin; write one like https://chat.example.com, or *")
    return value.rstrip("/").lower()


def host_pattern(value: str) -> str:
    if re.search(r"[/\s]", value):
        raise ValueError(f"{shown(value)} is not a host name; write one like llm.example.com")
    return value.lower()


# Keys. No message below may show the value.


def api_keys(value: object) -> tuple[ApiKey, ...]:
    items = _items(value)
    if not all(isinstance(item, str) for item in items):
        raise ValueError("takes text in quotes, or a list of such")
    keys = [key.strip() for item in items for key in item.split(",")]
    if not keys or not all(keys) or any(re.fullmatch(r"[\w.@ -]+(?::| =)", key) for key in keys):
        raise ValueError("has an empty key; give one, or leave the setting out to serve without keys")
    return tuple(dict.fromkeys(map(_api_key, keys)))


def _api_key(text: str) -> ApiKey:
    """Read `KEY` or `NAME: KEY`. It is the space that marks a name, since a key may hold `:` and `=`."""
    named = re.fullmatch(r"([^:=]+?)(?:\s*:\s+|\s+=\s+)(.*)", text)
    if not named:
        return ApiKey(_sendable(text, "; to name one, write `NAME: KEY`"))
    if not re.fullmatch(r"\w[\w.@ -]{0,63}", named[1]):
        raise ValueError("has a key with an unusable name; use up to 64 letters, digits, spaces and . _ - @")
    return ApiKey(_sendable(named[2]), named[1])


def distinct_keys(keys: Iterable[ApiKey]) -> tuple[ApiKey, ...]:
    """Keep each key once, with its name if it has one anywhere. Several keys may share a name."""
    names: dict[str, str] = {}
    for secret, name in keys:
        if name and names.get(secret) not in (None, "", name):
            raise ConfigError("one API key has two names; give each name a key of its own")
        names[secret] = name or names.get(secret, "")
    if not names.keys().isdisjoint(names.values()):
        raise ConfigError("an API key is also the name of one, and names are shown; write `NAME: KEY`")
    return tuple(ApiKey(secret, name) for secret, name in names.items())


def api_key_lines(content: str) -> tuple[ApiKey, ...]:
    lines = [line for line in map(str.strip, content.splitlines()) if line and not line.startswith("#")]
    if not lines:
        raise ValueError("the file holds no key; write one a line, or leave the setting out to serve without keys")
    return api_keys(lines)


def admin_key(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("takes one key, in quotes")
    if not value.strip():
        raise ValueError("is empty; give a key, or leave the setting out")
    return _sendable(value.strip())


def _sendable(key: str, advice: str = "") -> str:
    if not re.fullmatch(r"[!-~]+", key):
        raise ValueError(f"has a key with spaces or characters outside ASCII, which no client could send{advice}")
    return key
