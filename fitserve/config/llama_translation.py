"""Translate llama-server's flags and variables into our options, by the table in `llama_server.py`."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fitserve.config import parsers
from fitserve.config.llama_server import BY_NAME, BY_VARIABLE, OUR_FLAGS, VITAL_VARIABLES, Flag, valued
from fitserve.config.options import OPTIONS, Kind
from fitserve.config.parsers import ConfigError

# Flags that both programs spell alike, but which `_combine_parts` must see.
SHARED_FLAGS = {
    "--rpc": valued("--rpc", "rpc"),
    "--lora": valued("--lora", "lora"),
    "--chat-template-kwargs": valued("--chat-template-kwargs", "chat_template_kwargs"),
}
TAKE_TWO_VALUES = ("--control-vector-layer-range",)
JOINED_VALUE = re.compile(r"(-[a-z]+)(-?\d+k?)")  # as in -c4096

Values = dict[str, list[str]]  # by the name of an option or a part, in the order given


class Refusal(NamedTuple):
    name: str  # of the flag or variable, as it was written
    message: str
    changes_plan: bool = True


class Translation(NamedTuple):
    options: Values
    variables: dict[str, str]  # such as HF_TOKEN, for the hub's client
    refusals: list[Refusal]


class Translator:
    """Collects flags, and goes on after one that cannot be honoured, so that all of those are named at once."""

    def __init__(self) -> None:
        self._values: Values = defaultdict(list)
        self._refusals: list[Refusal] = []

    def add(self, flag: Flag, name: str, given: str) -> None:
        choices = [_plain(choice) for choice in given.split(",")]
        if flag.advice and not set(choices) <= flag.by_value.keys():
            spelled = f"{name} {parsers.shown(given)}" if flag.by_value else name
            message = f"llama-server's {spelled} cannot be honoured: {flag.advice}"
            self._refusals.append(Refusal(name, message, flag.changes_plan))
            return
        if flag.by_value:
            # Sorted, so that among several kinds of speculation the head's "true" comes last and wins.
            meanings = sorted(flag.by_value[choice] for choice in choices)
        else:
            meanings = [(flag.option, flag.value.replace("{}", given))]
        for option, value in meanings:
            if option:
                self._values[option].append(value)

    def finish(self) -> Translation:
        options = {name: given for name, given in self._values.items() if not name.startswith("+")}
        parts = {name.removeprefix("+"): given[-1] for name, given in self._values.items() if name.startswith("+")}
        try:
            options |= {name: [value] for name, value in _combine_parts(parts, options)}
            if "unapplied" in parts:
                adapters = _parse(OPTIONS["lora"].parse, options.get("lora", []), "--lora")
                options["lora"] = [f"{adapter.path}:0" for adapter in adapters]
        except ConfigError as error:
            self._refusals.append(Refusal("", str(error)))
        for name, given in options.items():
            if OPTIONS[name].kind is not Kind.LIST:
                options[name] = given[-1:]
        variables = {name: value for name, value in parts.items() if name.startswith("HF_")}
        return Translation(options, variables, self._refusals)


def translate_flags(words: Sequence[str], take_a_value: Collection[str]) -> tuple[list[str], Translation]:
    """Return the command line with our long flags only, and what else llama-server's flags came to.

    `take_a_value` are the command's flags whose next word is a value, and so must not be translated.
    """
    translated: list[str] = []
    translator = Translator()
    rest = deque(words)
    while rest and rest[0] != "--":
        word = rest.popleft()
        name, value = _split_flag(word)
        if name in ("-fa", "--flash-attn") and value is None and _is_bare_switch(rest):
            value = "on"
        if name == "--draft" and (value or (rest[0] if rest else "")).isdigit():  # ours takes a model
            name = "--draft-max"

        if flag := BY_NAME.get(name) or SHARED_FLAGS.get(name):
            if flag.takes_value and value is None:
                if not rest and not flag.advice:
                    raise ConfigError(f"{name} needs a value")
                value = rest.popleft() if rest else ""
            if name in TAKE_TWO_VALUES and rest:
                rest.popleft()
            translator.add(flag, name, value or "")
            continue

        if option := OUR_FLAGS.get(name):
            word = option.flag if value is None else f"{option.flag}={value}"
        elif name.startswith("--no-") and value is None:
            word = name
        translated.append(word)
        if word in take_a_value and rest:
            translated.append(rest.popleft())

    translation = translator.finish()
    for name, given in translation.options.items():
        translated += [f"{OPTIONS[name].flag}={value}" for value in given]
    return [*translated, *rest], translation


def translate_variables(environ: Mapping[str, str]) -> Translation:
    """Read llama-server's variables.

    They may be set for llama-server alone, so one that cannot be honoured is only a warning, unless it is vital.
    """
    translator = Translator()
    for name in sorted(environ.keys() & BY_VARIABLE.keys()):
        flag, value = BY_VARIABLE[name], environ[name].strip()
        is_off = not value or (not flag.takes_value and value.lower() in parsers.NO)
        if not is_off or flag.option == "api_key":  # an empty key must be an error, and not open the server
            translator.add(flag, name, value)
    translation = translator.finish()
    vital = [refusal for refusal in translation.refusals if refusal.name.removeprefix("LLAMA_ARG_") in VITAL_VARIABLES]
    raise_together([f"{refusal.message}, and unset it" for refusal in vital])
    return translation


def bad_values(options: Values) -> Iterator[tuple[str, str]]:
    """The name of each option whose value cannot be read, with the reason. Files are looked at later."""
    for name, given in options.items():
        option = OPTIONS[name]
        try:
            if option.kind is not Kind.FILE:
                option.parse(given if option.kind is Kind.LIST else given[-1])
        except ValueError as error:
            yield name, str(error)


def raise_together(problems: Sequence[str]) -> None:
    """Raise one error for all of them, if there are any."""
    different = list(dict.fromkeys(problems))
    if len(different) > 1:
        raise ConfigError("\n  ".join([f"{len(different)} things must change:", *different]))
    if different:
        raise ConfigError(different[0])


def _plain(value: str) -> str:
    """A value in the form that the table has, in which 1.00 is 1."""
    text = value.strip().lower()
    return text.rstrip("0").removesuffix(".") if re.fullmatch(r"-?\d+\.\d*", text) else text


def _split_flag(word: str) -> tuple[str, str | None]:
    """Split `--ctx_size=4096` or `-c4096` into the flag's usual name and its value."""
    joined = JOINED_VALUE.fullmatch(word)
    if joined and (joined[1] in OUR_FLAGS or joined[1] in BY_NAME):
        return joined[1], joined[2]
    name, equals, value = word.partition("=")
    if name.startswith("--"):
        name = name.replace("_", "-")
    return name, value if equals else None


def _is_bare_switch(following: Sequence[str]) -> bool:
    """Whether `-fa` is followed by nothing, a flag or a model, and so is meant as the switch that it once was."""
    return not following or following[0].startswith("-") or bool(re.search(r"[/.]", following[0]))


def _combine_parts(parts: Mapping[str, str], options: Values) -> Iterator[tuple[str, str]]:
    """Yield the options, with their values, that take several of llama-server's flags or some conversion."""
    if "repository" in parts and "file" in parts:
        repository = parts["repository"].partition(":")[0]
        yield "model", f"{repository}:{parts['file']}"
    elif "repository" in parts:
        yield "model", parts["repository"]
    elif "file" in parts:
        raise ConfigError("-hff names a file of a repository; name that with -hf")

    if "aliases" in parts:
        first, _, others = parts["aliases"].partition(",")
        yield "id", first
        if others:
            yield "aliases", others

    if "k" in parts or "v" in parts:
        yield "kv_type", f"{parts.get('k', 'f16')}/{parts.get('v', 'f16')}"

    if "devices" in parts:
        nodes = [node for given in options.get("rpc", []) for node in given.split(",")]
        our_names = {f"RPC{index}": f"{node}/0" for index, node in enumerate(nodes)}
        yield "devices", ",".join(our_names.get(name, name) for name in parts["devices"].split(","))

    if "one_gpu" in parts:
        main_gpu = _parse(parsers.count(0, 15), parts.get("main_gpu", "0"), "--main-gpu")
        yield "tensor_split", "0," * main_gpu + "1"

    if parts.get("projector_device") == "none":
        yield "projector_on_gpu", "false"

    if parts.get("cache_ram", "-1") != "-1":
        yield "prompt_cache", f"{parts['cache_ram']}MiB"

    if "fit_target" in parts:
        margins = _parse(parsers.several(parsers.count(0)), parts["fit_target"], "--fit-target")
        yield "margin", f"{max(margins, default=0)}MiB"

    if "idle" in parts:
        yield "idle_unload", "0" if parts["idle"] == "-1" else parts["idle"]

    implied: dict[str, object] = {}
    if "thinking" in parts:
        implied["enable_thinking"] = parts["thinking"] == "true"
    if "effort" in parts:
        implied["reasoning_effort"] = parts["effort"]
    if "preserve" in parts:  # templates have four names for it
        keeps = parts["preserve"] == "true"
        implied |= dict.fromkeys(("clear_thinking", "truncate_history_thinking", "drop_thinking"), not keeps)
        implied["preserve_thinking"] = keeps
    if implied:
        named = _parse(parsers.json_object, options.get("chat_template_kwargs", ["{}"])[-1], "--chat-template-kwargs")
        yield "chat_template_kwargs", json.dumps(implied | named)


def _parse(parse: parsers.Parser, value: object, flag: str) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise ConfigError(f"{flag}: {error}") from None
