"""Collect what flags, variables and the file say, each value with where it came from."""

import argparse
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from fitserve.config import values
from fitserve.config.flags import destination
from fitserve.config.keys import KEYS, PER_MODEL, PREFIX, SAMPLING, SECRETS, Key, Kind, nearest_key
from fitserve.config.llama_words import translate_variables
from fitserve.config.schema import ConfigError
from fitserve.decoding import encoding_of
from fitserve.fit.sizes import MiB

OTHER_VARIABLES = ("FITSERVE_CONFIG", "FITSERVE_CGROUP_DIR", "FITSERVE_RIG")
SERVICE_LINK = re.compile(r"FITSERVE_(?:\w+_)?(?:SERVICE_(?:HOST|PORT\w*)|PORT_\d+_(?:TCP|UDP)\w*)")
LARGEST_FILE = 4 * MiB


class Given(Struct, frozen=True):
    """A value that is not read yet, so that one which a later source replaces cannot be an error."""

    key: Key
    raw: object
    source: str  # names the key too
    folder: Path | None = None  # of the file that says it

    def read(self) -> Any:
        try:
            match self.key.kind:
                case Kind.MODEL:
                    name = self.key.parse(self.raw)
                    return name and model_name(name, self.folder)
                case Kind.PATH | Kind.DIRECTORY:
                    return self._path()
                case Kind.FILE:
                    return self.key.parse(read_text(self._path()))
            return self.key.parse(self.raw)
        except ValueError as error:
            raise ConfigError(f"{self.source}: {error}") from None

    def _path(self) -> Path:
        path = (self.folder or Path()) / expand_home(values.text(self.raw))
        if self.key.kind is Kind.DIRECTORY and not os.path.isdir(path):  # noqa: PTH112 (Path's raises if denied)
            raise ValueError(f"{path} is not a folder; create it or name another")
        return path


Layer = dict[str, Given]


def expand_home(name: str) -> str:
    return os.path.expanduser(name)  # noqa: PTH111 (Path's raises for an unknown user, and drops a leading ./)


def model_name(name: str, folder: Path | None = None) -> str:
    name = expand_home(name)
    return str(folder / name) if folder and os.path.exists(folder / name) else name  # noqa: PTH110 (as above)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
        if len(data) > LARGEST_FILE:
            raise ValueError(f"{path} is too large to be the right file; check the name")
        return re.sub(r"\r\n?", "\n", data.decode(encoding_of(data)))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path} is not UTF-8 text (line {line}); save it as UTF-8") from None


def from_flags(arguments: argparse.Namespace) -> Layer:
    said = ((key, getattr(arguments, destination(key.name), None)) for key in KEYS.values())
    return {key.name: Given(key, raw, key.flag) for key, raw in said if raw is not None}


def from_environment(environ: Mapping[str, str]) -> Layer:
    # Templates of deployments leave unused variables empty. An empty key, though, must not open the server.
    return {
        key.name: Given(key, raw, key.variable)
        for key in KEYS.values()
        if (raw := environ.get(key.variable)) is not None and (raw.strip() or key.name.startswith(SECRETS))
    }


def from_llama_variables(environ: Mapping[str, str]) -> tuple[Layer, list[str]]:
    """With warnings."""
    (keys, _), warnings = translate_variables(environ)
    given = ((KEYS[name], raw) for name, raw in keys.items())
    layer = {
        key.name: Given(key, raw if key.kind is Kind.LIST else raw[0], f"{key.name}, from llama-server's variables")
        for key, raw in given
    }
    return layer, warnings


def unknown_variables(environ: Mapping[str, str]) -> tuple[str, ...]:
    known = {*OTHER_VARIABLES, *(key.variable for key in KEYS.values())}
    warnings = []
    for name in sorted(environ):
        if name.startswith(PREFIX) and name not in known and not SERVICE_LINK.fullmatch(name):
            key = nearest_key(name.removeprefix(PREFIX))
            if key and key.name in (*SECRETS, "api_key_file") and environ[name]:  # the server would be left open
                raise ConfigError(f"{name} is not a setting; did you mean {key.variable}? If not, unset it")
            warnings.append(
                f"{name} is not a setting and is ignored" + (f"; did you mean {key.variable}?" if key else "")
            )
    return tuple(warnings)


def from_file(name: str, source: str) -> tuple[Layer, list[Layer]]:
    """The top level and each [[models]] entry. Every value is read at once, but for those that name files."""
    import tomllib  # slow to import, and `--help` has no need of it

    try:
        path = Path(expand_home(values.text(name)))
        document = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        # The line itself is not shown, as it may hold an API key.
        raise ConfigError(
            f"{path} is not valid TOML: {error}. Write key = value with plain spaces, text and sizes in "
            "straight quotes, and Windows paths in 'single' ones"
        ) from None
    except ValueError as error:
        raise ConfigError(f"{source}: {error}") from None

    entries = document.pop("models", [])
    if not isinstance(entries, list) or not all(isinstance(entry, dict | str) for entry in entries):
        raise ConfigError(f'models in {path}: start each model with [[models]], then model = "..." on the next line')
    folder = path.absolute().parent
    layers = []
    for position, entry in enumerate(entries, 1):
        where = f"[[models]] entry {position} of {path}"
        layer = _from_table({"model": entry} if isinstance(entry, str) else entry, where, folder)
        if misplaced := sorted(layer.keys() - PER_MODEL):
            raise ConfigError(
                f"{misplaced[0]} in {where}: this is not set per model; move it above the first [[models]]"
            )
        if "model" not in layer:
            raise ConfigError(f'{where} names no model; add model = "a GGUF path or org/repo"')
        layers.append(layer)
    return _from_table(document, str(path), folder), layers


def _from_table(table: dict[str, Any], where: str, folder: Path) -> Layer:
    items = list(table.items())
    if isinstance(sampling := table.get("sampling"), dict):
        if strays := [name for name in sampling if name in KEYS and KEYS[name] not in SAMPLING]:
            raise ConfigError(f"{strays[0]} in {where}: this is not a sampling key; move it above the sampling table")
        items = [item for item in items if item[0] != "sampling"] + list(sampling.items())
    layer: Layer = {}
    for name, raw in items:
        key = KEYS.get(name.replace("-", "_"))
        if isinstance(raw, dict) or (isinstance(raw, list) and any(isinstance(item, dict) for item in raw)):
            raise ConfigError(f"unknown table {values.shown(name)} in {where}; keys go at the top or under [[models]]")
        if key is None:
            guess = nearest_key(name)
            hint = f"did you mean {guess.name}?" if guess else "`fitserve serve --help` lists the keys"
            raise ConfigError(f"unknown key {values.shown(name)} in {where}; {hint}")
        if key.name in layer:
            raise ConfigError(f"{key.name} is set twice in {where}; keep one")
        layer[key.name] = Given(key, raw, f"{key.name} in {where}", folder)
        if key.kind not in (Kind.FILE, Kind.DIRECTORY):
            layer[key.name].read()
    return layer
