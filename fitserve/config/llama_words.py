"""Read llama-server's flags and variables into our keys."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fitserve.config import values
from fitserve.config.keys import KEYS, Kind
from fitserve.config.llama_flags import FLAGS, VITAL_VARIABLES, Flag
from fitserve.config.schema import ConfigError

BY_NAME = {name: flag for flag in FLAGS for name in flag.names.split() if name.startswith("-")}
BY_VARIABLE = {
    name if name.startswith("LLAMA_") else f"LLAMA_ARG_{name}": flag
    for flag in FLAGS
    for name in flag.names.split()
    if not name.startswith("-")
}
OURS = {name: key for key in KEYS.values() for name in (key.flag, key.short) if name}
JOINED = re.compile(r"(-[a-z]+)(-?\d+k?)")  # as in -c4096
# Ours, which parts of theirs are put together with.
NEEDED = {"--rpc": "rpc", "--lora": "lora", "--chat-template-kwargs": "chat_template_kwargs"}

Said = defaultdict[str, list[str]]


class Translation(NamedTuple):
    keys: Mapping[str, list[str]]
    environment: Mapping[str, str]  # for the hub's client


def translate_words(words: Sequence[str], with_values: Collection[str]) -> tuple[list[str], Mapping[str, str]]:
    """With our flags for llama-server's. `with_values` are the command's own flags that take a value."""
    kept, left, said = [], list(words), Said(list)
    while left and left[0] != "--":
        word = left.pop(0)
        name, has_value, value = word.partition("=")
        name = name.replace("_", "-") if name.startswith("--") else name
        if (joined := JOINED.fullmatch(word)) and (joined[1] in OURS or joined[1] in BY_NAME):
            name, has_value, value = joined[1], "=", joined[2]
        if name in ("-fa", "--flash-attn") and not has_value and _is_bare_switch(left):
            has_value, value = "=", "on"
        flag = BY_NAME.get(name) or (Flag(name, True, NEEDED[name]) if name in NEEDED else None)
        if not flag:
            takes_next = not has_value and (
                name in with_values or (name in OURS and OURS[name].kind is not Kind.SWITCH)
            )
            kept += [f"{name}={value}" if has_value and name in OURS else name if name in OURS else word]
            kept += [left.pop(0)] if takes_next and left else []
            continue
        if flag.takes_value and not has_value:
            if not left:
                raise ConfigError(f"{name} needs a value")
            value = left.pop(0)
        _note(flag, name, value, said)
    keys, environment = _put_together(said)
    return [*kept, *(f"{KEYS[key].flag}={each}" for key in keys for each in keys[key]), *left], environment


def translate_variables(environ: Mapping[str, str]) -> tuple[Translation, list[str]]:
    """With warnings. They may be set for llama-server alone, so only a vital one that cannot be honoured stops us."""
    said, warnings = Said(list), []
    for name in sorted(environ.keys() & BY_VARIABLE.keys()):
        flag, value = BY_VARIABLE[name], environ[name].strip()
        if flag.key == "api_key" or (value and (flag.takes_value or value.lower() not in values.NO)):
            try:
                _note(flag, name, value, said)
            except ConfigError as error:
                if name.removeprefix("LLAMA_ARG_") in VITAL_VARIABLES:
                    raise ConfigError(f"{error}, and unset it") from None
                warnings.append(f"ignored: {error}")
    return _put_together(said), warnings


def _is_bare_switch(following: list[str]) -> bool:
    return not following or following[0].startswith("-") or bool(re.search(r"[/.]", following[0]))


def _note(flag: Flag, name: str, given: str, said: Said) -> None:
    choices = [each.strip().lower() for each in given.split(",")]
    if flag.advice and not set(choices) <= flag.by_value.keys():
        spelled = f"{name} {values.shown(given)}" if flag.by_value else name
        raise ConfigError(f"llama-server's {spelled} cannot be honoured: {flag.advice}")
    meant = (
        [flag.by_value[each] for each in choices] if flag.by_value else [(flag.key, flag.value.replace("{}", given))]
    )
    for key, value in sorted(meant):  # of several kinds of guesses, the head's "true" comes last
        said[key].append(value)


def _put_together(said: Said) -> Translation:
    keys = {key: each for key, each in said.items() if key and not key.startswith("+")}
    part = {key[1:]: each[-1] for key, each in said.items() if key.startswith("+")}
    keys |= {key: [value] for key, value in _from_parts(part, keys)}
    keys = {key: each if KEYS[key].kind is Kind.LIST else each[-1:] for key, each in keys.items()}
    if "unapplied" in part:
        keys["lora"] = [f"{each.path}:0" for each in _read(values.adapters, keys.get("lora", []), "--lora")]
    return Translation(keys, {name: value for name, value in part.items() if name.startswith("HF_")})


def _from_parts(part: Mapping[str, str], keys: Mapping[str, list[str]]) -> Iterable[tuple[str, str]]:
    if "repository" in part:
        yield (
            "model",
            f"{part['repository'].partition(':')[0]}:{part['file']}" if "file" in part else part["repository"],
        )
    elif "file" in part:
        raise ConfigError("-hff names a file of a repository; name that with -hf")
    if "aliases" in part:
        first, _, others = part["aliases"].partition(",")
        yield from (("id", first), *[("aliases", others)] * bool(others))
    if part.keys() & {"k", "v"}:
        yield "kv_type", f"{part.get('k', 'f16')}/{part.get('v', 'f16')}"
    if "devices" in part:
        nodes = [node for each in keys.get("rpc", []) for node in each.split(",")]
        names = {f"RPC{index}": f"{node}/0" for index, node in enumerate(nodes)}
        yield "devices", ",".join(names.get(name, name) for name in part["devices"].split(","))
    if "one_gpu" in part:
        yield "tensor_split", "0," * _read(values.count(0, 15), part.get("main_gpu", "0"), "--main-gpu") + "1"
    if part.get("cache_ram", "-1") != "-1":
        yield "prompt_cache", f"{part['cache_ram']}MiB"
    if "fit_target" in part:
        yield "margin", f"{max(_read(values.several(values.count(0)), part['fit_target'], '--fit-target') or [0])}MiB"
    if "idle" in part:
        yield "idle_unload", "0" if part["idle"] == "-1" else part["idle"]
    if part.keys() & {"thinking", "effort"}:
        named = _read(values.json_object, keys.get("chat_template_kwargs", ["{}"])[-1], "--chat-template-kwargs")
        implied: dict[str, object] = {"enable_thinking": part["thinking"] == "true"} if "thinking" in part else {}
        implied |= {"reasoning_effort": part["effort"]} if "effort" in part else {}
        yield "chat_template_kwargs", json.dumps(implied | named)


def _read(parse: values.Parser, value: object, name: str) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise ConfigError(f"{name}: {error}") from None
