"""Read one value. Each parser takes text, or what TOML gave, and raises ValueError with the fix."""

import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from fitserve.config.schema import ConfigError, Lora
from fitserve.fit.settings import KV_BITS, PINNABLE

Parser = Callable[[Any], Any]

YES, NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
YEAR = 365 * 86400
_OF_A_BLOCK = ("attn_q", "attn_output", "ffn_up", "ffn_down", "ffn_gate", "ffn_gate_inp", "ffn_up_shexp", "ssm_out")
NOT_EXPERTS = ("output.weight", *(f"blk.{block}.{name}.weight" for block in range(128) for name in _OF_A_BLOCK))


def nearest(word: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word[:100], list(known), n=1)), None)


def shown(value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def word(value: object) -> str:
    """Any single value as lower-case text, so that `true` in TOML and "TRUE" in a variable read alike."""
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
    return _unicode(value.strip())


def _unicode(value: str) -> str:
    """Python hands on bytes that are not UTF-8, in an argument or a variable, as surrogates."""
    if re.search(r"[\ud800-\udfff]", value):
        raise ValueError("is not valid UTF-8; retype it, or rename the file")
    return value


def boolean(value: object) -> bool:
    if word(value) not in YES + NO:
        raise ValueError(f"{shown(value)} is neither true nor false")
    return word(value) in YES


def choice(*options: str, also: Mapping[str, str | None] | None = None) -> Parser:
    spellings = {option: option for option in options} | dict(also or {})

    def parse(value: object) -> str | None:
        if word(value) in spellings:
            return spellings[word(value)]
        guess = nearest(word(value), options)
        hint = f"; did you mean {guess}?" if guess else ""
        raise ValueError(f"{shown(value)} is not one of {', '.join(options)}{hint}")

    return parse


def count(least: int, most: int = 2**30, also: Mapping[str, int | None] | None = None) -> Parser:
    """`32k` is 32,768. A point is refused: `8.000` could be eight or eight thousand."""

    def parse(value: object) -> int | None:
        if also and word(value) in also:
            return also[word(value)]
        match = re.fullmatch(r"([+-]?(?:[0-9]{1,20}|[1-9][0-9]{0,2}(?:[,_][0-9]{3}){1,5})) ?([km]?)", word(value))
        if not match:
            raise ValueError(f"{shown(value)} is not a whole number" + ("; write one like 4096 or 4k" * (most > 2**16)))
        number: int = int(re.sub("[,_]", "", match[1])) * 1024 ** ("", "k", "m").index(match[2])
        if not least <= number <= most:
            raise ValueError(f"{shown(value)} is out of range; use {least} to {most}")
        return number

    return parse


def number(least: float, most: float) -> Parser:
    def parse(value: object) -> float:
        spelled = word(value)
        try:
            result = float(spelled)
        except ValueError:
            raise ValueError(f"{shown(value)} is not a number; write one like 0.5") from None
        if not (math.isfinite(result) and least <= result <= most):
            raise ValueError(f"{shown(value)} is out of range; use {least:g} to {most:g}")
        return result

    return parse


def seconds(*, zero: bool, also: Mapping[str, float] | None = None) -> Parser:
    def parse(value: object) -> float:
        if also and word(value) in also:
            return also[word(value)]
        match = re.fullmatch(r"([0-9]*\.?[0-9]+) ?(ms|s|m|h|)", word(value))
        if not match:
            raise ValueError(f"{shown(value)} is not a duration; write seconds, or one like 30s, 5m or 2h")
        result = float(match[1]) * {"ms": 0.001, "m": 60, "h": 3600}.get(match[2], 1)
        if result > YEAR or not (result or zero):
            raise ValueError(f"{shown(value)} is out of range; use {'0' if zero else 'more than 0'} up to a year")
        return result

    return parse


def size(parse: Callable[[str], object]) -> Parser:
    return lambda value: parse(value if isinstance(value, str) else word(value))


def automatic(parse: Parser) -> Parser:
    return lambda value: None if isinstance(value, str) and word(value) == "auto" else parse(value)


def several(parse: Parser) -> Parser:
    """A list, text with commas, or a repeated flag."""

    def parse_all(value: object) -> tuple[Any, ...]:
        items = value if isinstance(value, list) else [value]
        parts = [part for item in items if item != "" for part in text(item).split(",")]
        return tuple(dict.fromkeys(parse(part.strip()) for part in parts if part.strip()))

    return parse_all


def kv_type(value: object) -> str:
    parts = [choice(*KV_BITS, also={"fp16": "f16", "fp32": "f32"})(part) for part in word(value).split("/")]
    if len(parts) > 2:
        raise ValueError(f"{shown(value)} has more than two types; write one, or K/V as in q8_0/q5_1")
    return "/".join(dict.fromkeys(parts))


def devices(value: object) -> tuple[str, ...] | None:
    names: tuple[str, ...] = several(text)(value)
    words = [name.lower() for name in names]
    if len(names) > 1 and {"none", "auto"} & set(words):
        raise ValueError("none and auto cannot go with other names; list the devices that `fitserve devices` shows")
    if not names and value != []:
        raise ValueError("is empty; list devices, or write none or auto")
    return None if words == ["auto"] else () if words == ["none"] else names


def shares(value: object) -> tuple[float, ...] | None:
    parts = [part for item in (value if isinstance(value, list) else [value]) for part in re.split("[,/]", word(item))]
    found = () if parts == ["auto"] else tuple(map(number(0, 2**30), parts))
    return found if any(found) else None


def expert_patterns(value: object) -> tuple[str, ...] | None:
    """The regexes of `REGEX=CPU,...`, which may put nothing but experts on the CPU."""
    patterns = []
    for item in value if isinstance(value, list) else [value]:
        for pattern, place in re.findall(r",?(.+?)(?:=([^,=]*)(?=,|$)|$)", text(item)):
            try:
                moved = next(filter(re.compile(pattern).search, NOT_EXPERTS), None)
            except re.error as error:
                raise ValueError(f"{shown(pattern)} is not a regex ({error})") from None
            if place.upper() != "CPU" or moved:
                raise ValueError(
                    f"only experts can be placed, and only on the CPU, but {shown(pattern)} moves "
                    f"{moved or f'to {shown(place)}'}; write exps=CPU, or leave it out and fitserve places what fits"
                )
            patterns.append(pattern)
    return tuple(patterns) or None


def adapters(value: object) -> tuple[Lora, ...]:
    def adapter(spelled: str) -> Lora:
        scaled = re.fullmatch(r"(.+):([-+]?[\d.]+)", spelled)
        return Lora(Path(scaled[1]), number(-100, 100)(scaled[2])) if scaled else Lora(Path(spelled))

    found: tuple[Lora, ...] = several(adapter)(value)
    return found


def json_object(value: object) -> dict[str, Any]:
    try:
        return msgspec.json.decode(_unicode(str(value)), type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise ValueError(f"""is not a JSON object ({error}); write one like '{{"enable_thinking": false}}'""") from None


def pins(value: object) -> tuple[str, ...]:
    setting = choice(*PINNABLE, also={"none": None, "auto": None})
    return tuple(filter(None, several(lambda name: setting(name.lstrip("-").replace("-", "_")))(value)))


def host(value: object) -> str:
    name = text(value).removeprefix("[").removesuffix("]")
    if not re.fullmatch(r"[\w.-]+|[0-9a-fA-F.]*(?::[0-9a-fA-F.]*){2,}(?:%\w+)?", name):
        raise ValueError(f"{shown(value)} is not a host; write one like 127.0.0.1 or ::1, and set the port with port")
    return name


def port(value: object) -> int:
    if word(value).startswith("tcp://"):
        raise ValueError(
            f"{shown(value)} is what Kubernetes sets for a Service named fitserve; "
            "set enableServiceLinks: false in the pod's spec, or pass --port"
        )
    if not re.fullmatch(r"[0-9]{1,5}", word(value)) or int(word(value)) > 65535:
        raise ValueError(f"{shown(value)} is not a port; use a number up to 65535")
    return int(word(value))


def parse_endpoint(text: str) -> tuple[str, int]:
    """The host and port of `HOST:PORT` or `[IPv6]:PORT`."""
    match = re.fullmatch(r"(?:([\w.-]+)|\[([0-9a-fA-F:.]+(?:%\w+)?)\]):([0-9]{1,5})", text.strip())
    if not match or not 0 < int(match[3]) <= 65535:
        raise ConfigError(f"{shown(text)} is not HOST:PORT; write one like 192.168.1.20:50052")
    return match[1] or match[2], int(match[3])


def endpoint(value: str) -> str:
    parse_endpoint(value)
    return value


def origin(value: str) -> str:
    """As browsers send it, or it would never match."""
    if not re.fullmatch(r"\*|[a-zA-Z][\w+.-]*://[^/\s]+/?", value):
        raise ValueError(f"{shown(value)} is not an origin; write one like https://chat.example.com, or *")
    return value.rstrip("/").lower()


def host_pattern(value: str) -> str:
    if re.search(r"[/\s]", value):
        raise ValueError(f"{shown(value)} is not a host name; write one like llm.example.com")
    return value.lower()


def api_keys(value: object) -> tuple[str, ...]:
    """No message here may show the value."""
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        raise ValueError("takes text in quotes, or a list of such")
    keys = [key.strip() for item in items for key in str(item).split(",")]
    if not keys or not all(keys):
        raise ValueError("has an empty key; give one, or leave the setting out to serve without keys")
    return tuple(map(_sendable, keys))


def admin_key(value: object) -> str:
    """No message here may show the value."""
    if not isinstance(value, str):
        raise ValueError("takes one key, in quotes")
    if not value.strip():
        raise ValueError("is empty; give a key, or leave the setting out")
    return _sendable(value.strip())


def _sendable(key: str) -> str:
    if not re.fullmatch(r"[!-~]+", key):
        raise ValueError("has a key with spaces or characters outside ASCII, which no client could send")
    return key


def api_key_lines(content: str) -> tuple[str, ...]:
    lines = [line for line in map(str.strip, content.splitlines()) if line and not line.startswith("#")]
    if not lines:
        raise ValueError("the file holds no key; write one a line, or leave the setting out to serve without keys")
    return api_keys(lines)


def template(value: object) -> str:
    if isinstance(value, str) and re.search(r"\{[{%]", value):
        return _unicode(value)

    from fitserve.chat.render.named_templates import FORMATS  # its package is slow to import

    if turns := FORMATS.get(str(value).strip().lower()):
        return turns.template
    raise ValueError(
        "holds no Jinja template; give its text in chat_template, or its path in chat_template_file, "
        f"or one of the names {', '.join(FORMATS)}"
    )
