"""Read the .ini file of llama-server's --models-preset, whose keys are its flags and whose sections are models."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from fitserve.config import parsers
from fitserve.config.llama_server import BY_NAME, BY_VARIABLE, OUR_FLAGS, Flag, only, switch, valued
from fitserve.config.llama_translation import Translator, Values, bad_values, raise_together
from fitserve.config.options import PER_MODEL, Kind
from fitserve.config.parsers import ConfigError

SHARED = "*"
COMMENT = re.compile(r"[;#].*")  # anywhere in a line, which `configparser` cannot be told
SECTION = re.compile(r"\[([^\]]+)\]")
ASSIGNMENT = re.compile(r"-{0,2}([A-Za-z_][\w.-]*)\s*=\s*(.*)")
WITHOUT_EFFECT = ("version", "stop-timeout", "dedup-cache-models")
LOAD_ON_STARTUP = only(
    "--load-on-startup",
    "write true or false",
    dict.fromkeys(parsers.YES, ("load", "auto")) | dict.fromkeys(parsers.NO, ("load", "demand")),
)
ALIASES = valued("--alias", "aliases")  # the section's name is the id


class Presets(NamedTuple):
    shared: Values
    models: dict[str, Values]  # by name, each with what it takes over from the shared section
    warnings: list[str]


class Line(NamedTuple):
    where: str
    key: str
    value: str


def read_presets(text: str, file_name: str) -> Presets:
    """Raises `ConfigError` with every key that cannot be honoured."""
    sections = _sections(text, file_name)
    shared_lines = sections.pop(SHARED, [])
    problems: list[str] = []
    warnings: list[str] = []
    shared: Values = {}

    def translate(section: str, lines: list[Line]) -> Values:
        translator = Translator()
        translator.add(valued("", "load"), "", "demand")
        for line, flag, value in _flags_in_force(lines, problems):
            translator.add(flag, f"{line.key} in {line.where}", value)
        translation = translator.finish()
        problems.extend(refusal.message for refusal in translation.refusals)
        own = {name: values for name, values in translation.options.items() if values != shared.get(name)}
        problems.extend(f"{name} in [{section}] of {file_name}: {why}" for name, why in bad_values(own))
        for name in (translation.options.keys() - PER_MODEL) | translation.variables.keys():
            warnings.append(f"{file_name} sets {name}, which is ignored there; set it for the whole server")
        return {name: values for name, values in translation.options.items() if name in PER_MODEL}

    shared = translate(SHARED, shared_lines)
    del shared["load"]
    models = {name: translate(name, [*shared_lines, *lines]) for name, lines in sections.items()}
    raise_together(problems)
    return Presets(shared, models, sorted(set(warnings)))


def _sections(text: str, file_name: str) -> dict[str, list[Line]]:
    sections: dict[str, list[Line]] = {}
    lines = None
    for number, raw in enumerate(text.split("\n"), 1):
        where = f"line {number} of {file_name}"
        content = COMMENT.sub("", raw).strip()
        if section := SECTION.fullmatch(content):
            lines = sections.setdefault(section[1].strip(), [])
        elif assignment := ASSIGNMENT.fullmatch(content):
            key, value = assignment.groups()
            if key in WITHOUT_EFFECT:
                continue
            if lines is None:
                raise ConfigError(f"{key} in {where} is in no section; put it under [*] or a model's [NAME]")
            lines.append(Line(where, key, _unquoted(value)))
        elif content:  # the line itself is not shown, as it may hold an API key
            raise ConfigError(f"{where} is neither [NAME] nor KEY = VALUE; write a switch as KEY = true")
    return sections


def _unquoted(value: str) -> str:
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
    return value[1:-1] if is_quoted else value


def _flags_in_force(lines: list[Line], problems: list[str]) -> Iterator[tuple[Line, Flag, str]]:
    """Each flag with its value. A line replaces an earlier one for the same thing, and a false switch withdraws it."""
    in_force: dict[str, tuple[Line, Flag, str]] = {}
    for line in lines:
        name = _flag_name(line.key)
        flag = _flag(name)
        if flag is None:
            problems.append(f"unknown key {parsers.shown(line.key)} in {line.where}; use a flag without its dashes")
            continue
        opposite = next(filter(None, map(_flag, _opposites(name))), None) if not flag.takes_value else None
        for replaced in (flag, opposite):
            if replaced:
                in_force.pop(_identity(replaced), None)
        if not flag.takes_value and line.value.lower() not in (*parsers.YES, *parsers.NO):
            problems.append(f"{line.key} in {line.where} is a switch; write true or false")
        elif flag.takes_value or line.value.lower() in parsers.YES:
            in_force[_identity(flag)] = line, flag, line.value
        elif opposite:
            in_force[_identity(opposite)] = line, opposite, ""
    yield from in_force.values()


def _identity(flag: Flag) -> str:
    """Equal for the spellings of one flag. Adapters come from two flags, which add up."""
    return flag.option if flag.takes_value and flag.option not in ("", "lora") else flag.names


def _flag_name(key: str) -> str:
    """A key is a long or a short flag without its dashes, or a variable."""
    if key.startswith("LLAMA_"):
        return key if key in BY_VARIABLE else "--" + key.removeprefix("LLAMA_ARG_").lower().replace("_", "-")
    return f"-{key}" if _flag(f"-{key}") else f"--{key.replace('_', '-')}"


def _flag(name: str) -> Flag | None:
    if name == LOAD_ON_STARTUP.names:
        return LOAD_ON_STARTUP
    if flag := BY_NAME.get(name) or BY_VARIABLE.get(name):
        return ALIASES if flag.option == "+aliases" else flag
    if option := OUR_FLAGS.get(name):
        return (switch if option.kind is Kind.SWITCH else valued)(option.flag, option.name)
    if name.startswith("--no-") and (option := OUR_FLAGS.get(f"--{name[5:]}")) and option.kind is Kind.SWITCH:
        return switch(name, option.name, "false")
    return None


def _opposites(name: str) -> list[str]:
    """The names that the negation of a switch may have, as in --no-mmap, -nocb, -no-kvu and -nkvo."""
    if name.startswith("--no-"):
        return [f"--{name[5:]}"]
    if name.startswith("--"):
        return [f"--no-{name[2:]}"]
    return [f"-{prefix}{name[1:]}" for prefix in ("n", "no", "no-")]
