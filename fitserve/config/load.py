"""Read the flags, the variables and the file into a `Config`, and refuse what contradicts itself.

Each source becomes a layer of unparsed values. Later layers win: llama-server's variables, the top of the file, a
[[models]] entry or a section of llama-server's presets, our variables, and last the flags.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fitserve.config import parsers
from fitserve.config.llama_presets import read_presets
from fitserve.config.llama_translation import Values, translate_variables
from fitserve.config.options import (
    GENERAL,
    LIMITS,
    MODEL,
    OPTIONS,
    PER_MODEL,
    SAMPLING,
    SECRETS,
    SERVER,
    SETTINGS,
    VARIABLE_PREFIX,
    Config,
    Kind,
    ModelConfig,
    Option,
    nearest_option,
)
from fitserve.config.parsers import ConfigError, Lora
from fitserve.fit.budget import Limits
from fitserve.fit.settings import KV_BITS, RequestedSettings, kv_types
from fitserve.fit.sizes import MiB
from fitserve.models.names import model_id

Flags = Mapping[str, str | list[str]]  # by the option's name; "config" names the file

IDENTITY = ("model", "id", "aliases")  # these belong to one model, so they are no defaults for others
TEMPLATES = ("chat_template", "chat_template_file")
OTHER_VARIABLES = ("FITSERVE_CONFIG", "FITSERVE_CGROUP_DIR", "FITSERVE_RIG")
KUBERNETES_SERVICE_LINK = re.compile(r"FITSERVE_(?:\w+_)?(?:SERVICE_(?:HOST|PORT\w*)|PORT_\d+_(?:TCP|UDP)\w*)")
MAX_FILE_BYTES = 4 * MiB


class RawValue(NamedTuple):
    """A value as it was written. It is parsed late, so that one which a later layer replaces cannot be an error."""

    option: Option
    raw: object
    source: str  # where it was set, for error messages
    folder: Path | None = None  # of the file that sets it

    def parse(self) -> Any:
        try:
            match self.option.kind:
                case Kind.MODEL:
                    return self._model_name()
                case Kind.PATH | Kind.DIRECTORY:
                    return self._path()
                case Kind.FILE:
                    return self.option.parse(_read_text(self._path()))
            return self.option.parse(self.raw)
        except ValueError as error:
            raise ConfigError(f"{self.source}: {error}") from None

    def _model_name(self) -> str | None:
        name = self.option.parse(self.raw)
        if name is None:
            return None
        name = _expand_home(name)
        if self.folder and os.path.exists(self.folder / name):  # noqa: PTH110 (Path's raises if denied)
            return str(self.folder / name)
        return str(name)

    def _path(self) -> Path:
        path = (self.folder or Path()) / _expand_home(parsers.text(self.raw))
        if self.option.kind is Kind.DIRECTORY and not os.path.isdir(path):  # noqa: PTH112 (Path's raises if denied)
            raise ValueError(f"{path} is not a folder; create it or name another")
        return path


Layer = dict[str, RawValue]


def load_config(flags: Flags, environ: Mapping[str, str], model_names: Sequence[str] = ()) -> Config:
    """Build the configuration. `model_names` are the command's MODEL arguments."""
    top, entries = _file_layers(flags, environ)
    variables = _variable_layer(environ)
    from_flags = {
        name: RawValue(OPTIONS[name], raw, OPTIONS[name].flag) for name, raw in flags.items() if name != "config"
    }
    llama_variables, llama_warnings = _llama_variable_layer(environ)
    preset_defaults, preset_entries, preset_warnings = _preset_layers(
        _merged(llama_variables, top, variables, from_flags)
    )
    entries += preset_entries

    we_name_a_model = entries or model_names or any("model" in layer for layer in (top, variables, from_flags))
    if we_name_a_model:
        llama_variables = _without(llama_variables, IDENTITY)
    top = _merged(llama_variables, top)
    if "model" in top:
        entries = _with_top_level_model(entries, top)
        top = _without(top, IDENTITY)

    # Models that the command line or FITSERVE_MODEL names replace the file's list, but keep their entries in it.
    named = [RawValue(OPTIONS["model"], name, "MODEL") for name in model_names]
    if "model" in from_flags:
        named.append(from_flags.pop("model"))
    if model_variable := variables.pop("model", None):
        if not named:
            named = [model_variable]
        elif model_variable.parse() not in [name.parse() for name in named]:
            variables = _without(variables, IDENTITY)
    if named:
        entries = [_entry_for(name, entries) or {**preset_defaults, "model": name} for name in named]

    everything = _merged(top, preset_defaults, variables, from_flags)
    server = _parse_fields(everything, (*GENERAL, *SERVER))
    server["api_keys"] = parsers.distinct_keys(server.get("api_keys", ()))
    if any(key.secret == server.get("admin_key") for key in server["api_keys"]):
        source = everything["admin_key"].source
        raise ConfigError(f"{source}: it is also an API key, so every client could steer; choose another")

    models = tuple(_model_config(_merged(top, entry, variables, from_flags)) for entry in entries)
    _check_unique_names(models)
    serves_unlisted_models = any(map(server.get, ("models_dir", "library", "installed_models")))
    # With nothing else to serve, an id goes to the model that the command falls back on.
    defaults = _without(everything, IDENTITY) if models or serves_unlisted_models else everything
    return Config(
        **server,
        limits=Limits(**_parse_fields(everything, LIMITS)),
        models=models,
        model_defaults=_model_config(defaults, check=serves_unlisted_models or not models),
        warnings=(*_unknown_variables(environ), *llama_warnings, *preset_warnings),
    )


# Variables


def _variable_layer(environ: Mapping[str, str]) -> Layer:
    layer = {}
    for option in OPTIONS.values():
        raw = environ.get(option.variable)
        # Templates of deployments leave unused variables empty. An empty key, though, must not open the server.
        if raw is not None and (raw.strip() or option.name.startswith(SECRETS)):
            layer[option.name] = RawValue(option, raw, option.variable)
    return layer


def _llama_variable_layer(environ: Mapping[str, str]) -> tuple[Layer, list[str]]:
    """Return what llama-server's variables set, and a warning for each one that is ignored."""
    translation = translate_variables(environ)
    warnings = [f"ignored: {refusal.message}" for refusal in translation.refusals]
    return _translated_layer(translation.options, "llama-server's variables"), warnings


def _translated_layer(options: Values, origin: str) -> Layer:
    layer = {}
    for name, values in options.items():
        raw = values if OPTIONS[name].kind is Kind.LIST else values[0]
        layer[name] = RawValue(OPTIONS[name], raw, f"{name}, from {origin}")
    return layer


def _unknown_variables(environ: Mapping[str, str]) -> list[str]:
    """Return a warning for each mistyped variable. One for a key or TLS is an error, as the server would be open."""
    known = {*OTHER_VARIABLES, *(option.variable for option in OPTIONS.values())}
    warnings = []
    for name in sorted(environ):
        if not name.startswith(VARIABLE_PREFIX) or name in known or KUBERNETES_SERVICE_LINK.fullmatch(name):
            continue
        guess = nearest_option(name.removeprefix(VARIABLE_PREFIX))
        if guess and guess.name.startswith((*SECRETS, "ssl_")) and environ[name]:
            raise ConfigError(f"{name} is not a setting; did you mean {guess.variable}? If not, unset it")
        hint = f"; did you mean {guess.variable}?" if guess else ""
        warnings.append(f"{name} is not a setting and is ignored{hint}")
    return warnings


# The file


def _file_layers(flags: Flags, environ: Mapping[str, str]) -> tuple[Layer, list[Layer]]:
    """Return the top of the file, and each of its [[models]] entries."""
    if "config" in flags:
        path, document = _read_toml(flags["config"], "--config")
    elif environ.get("FITSERVE_CONFIG"):
        path, document = _read_toml(environ["FITSERVE_CONFIG"], "FITSERVE_CONFIG")
    else:
        return {}, []

    tables = document.pop("models", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict | str) for table in tables):
        raise ConfigError(f'models in {path}: start each model with [[models]], then model = "..." on the next line')
    folder = path.absolute().parent
    entries = []
    for position, table in enumerate(tables, 1):
        where = f"[[models]] entry {position} of {path}"
        entry = _table_layer({"model": table} if isinstance(table, str) else table, where, folder)
        if misplaced := sorted(entry.keys() - PER_MODEL):
            raise ConfigError(
                f"{misplaced[0]} in {where}: this is not set per model; move it above the first [[models]]"
            )
        if "model" not in entry:
            raise ConfigError(f'{where} names no model; add model = "a GGUF path or org/repo"')
        entries.append(entry)
    return _table_layer(document, str(path), folder), entries


def _preset_layers(server: Layer) -> tuple[Layer, list[Layer], list[str]]:
    """Return the shared section of --models-preset, an entry for each other section, and warnings."""
    if not (named := server.get("models_preset")):
        return {}, [], []
    path = named.parse()
    try:
        text = _read_text(path)
    except ValueError as error:
        raise ConfigError(f"{named.source}: {error}") from None
    presets = read_presets(text, str(path))
    folder = server["models_dir"].parse() if "models_dir" in server else None

    entries = []
    for name, options in presets.models.items():
        # Without a model of its own, a section's name is one in the folder of models, or a repository.
        in_folder = [folder / f"{name}.gguf", folder / name] if folder else []
        model = next((str(path) for path in in_folder if os.path.lexists(path)), name)
        entries.append(_translated_layer({"model": [model], **options, "id": [name]}, f"[{name}] of {path}"))
    shared = _without(_translated_layer(presets.shared, f"[*] of {path}"), IDENTITY)
    return shared, entries, presets.warnings


def _read_toml(name: object, source: str) -> tuple[Path, dict[str, Any]]:
    import tomllib  # slow to import, and most commands run without a file

    try:
        path = Path(_expand_home(parsers.text(name)))
        return path, tomllib.loads(_read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        # The line itself is not shown, as it may hold an API key.
        raise ConfigError(
            f"{path} is not valid TOML: {error}. Write key = value with plain spaces, text and sizes in "
            "straight quotes, and Windows paths in 'single' ones"
        ) from None
    except ValueError as error:
        raise ConfigError(f"{source}: {error}") from None


def _table_layer(table: dict[str, Any], where: str, folder: Path) -> Layer:
    """Turn one TOML table into a layer. Its values are checked at once, except for those that name files."""
    items = list(table.items())
    if isinstance(sampling := table.get("sampling"), dict):
        for name in sampling:
            if name in OPTIONS and OPTIONS[name] not in SAMPLING:
                raise ConfigError(f"{name} in {where}: this is not a sampling key; move it above the sampling table")
        items.remove(("sampling", sampling))
        items += sampling.items()

    layer: Layer = {}
    for name, raw in items:
        option = OPTIONS.get(name.replace("-", "_"))
        is_table = isinstance(raw, dict) or (isinstance(raw, list) and any(isinstance(item, dict) for item in raw))
        if is_table and not (option and option.takes_table):
            raise ConfigError(f"unknown table {parsers.shown(name)} in {where}; keys go at the top or under [[models]]")
        if option is None:
            guess = nearest_option(name)
            hint = f"did you mean {guess.name}?" if guess else "`fitserve serve --help` lists the keys"
            raise ConfigError(f"unknown key {parsers.shown(name)} in {where}; {hint}")
        if option.name in layer:
            raise ConfigError(f"{option.name} is set twice in {where}; keep one")
        layer[option.name] = RawValue(option, raw, f"{option.name} in {where}", folder)
        if option.kind not in (Kind.FILE, Kind.DIRECTORY):
            layer[option.name].parse()
    return layer


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"{path} is too large to be the right file; check the name")
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path} is not UTF-8 text (line {line}); save it as UTF-8") from None


def _expand_home(name: str) -> str:
    return os.path.expanduser(name)  # noqa: PTH111 (Path's raises for an unknown user, and drops a leading ./)


# Layers


def _without(layer: Layer, names: Sequence[str]) -> Layer:
    return {name: value for name, value in layer.items() if name not in names}


def _merged(*layers: Layer) -> Layer:
    """Lay later layers over earlier ones. The template's two options count as one."""
    merged: Layer = {}
    for layer in layers:
        templates = [layer[name].source for name in TEMPLATES if name in layer]
        if len(templates) > 1:
            raise ConfigError(f"{' and '.join(templates)} both give a template; keep one")
        if templates:
            merged = _without(merged, TEMPLATES)
        merged |= layer
    return merged


def _parse_fields(layer: Layer, options: Iterable[Option]) -> dict[str, Any]:
    """Parse those of the options that the layer sets, by the name of their field. Automatic ones are left out."""
    parsed: dict[str, Any] = {}
    for option in options:
        value = layer[option.name].parse() if option.name in layer else None
        if value is None:
            continue
        field = option.field_name or option.name
        if field in parsed:  # api_key and api_key_file add up
            value = parsed[field] + value
        parsed[field] = value
    return parsed


# Models


def _with_top_level_model(entries: list[Layer], top: Layer) -> list[Layer]:
    """Put the model that the top of the file names first among the entries."""
    identity = {name: top[name] for name in IDENTITY if name in top}
    own_entry = _entry_for(top["model"], entries)
    others = [entry for entry in entries if entry is not own_entry]
    return [identity | (own_entry or {}), *others]


def _entry_for(name: RawValue, entries: Sequence[Layer]) -> Layer | None:
    """Find the entry that has this id or alias, or else this model."""
    wanted = name.parse()
    for entry in entries:
        names = _parse_fields(entry, [OPTIONS["id"], OPTIONS["aliases"]])
        if wanted in (names.get("id"), *names.get("aliases", ())):
            return entry
    for entry in entries:
        model = entry["model"].parse()
        if wanted in (entry["model"].raw, model_id(model)) or os.path.realpath(wanted) == os.path.realpath(model):
            return entry
    return None


def _model_config(layer: Layer, *, check: bool = True) -> ModelConfig:
    fields = _parse_fields(layer, MODEL)
    if "lora" in fields:
        folder = layer["lora"].folder or Path()
        fields["lora"] = tuple(
            Lora((folder / _expand_home(str(path))).absolute(), scale) for path, scale in fields["lora"]
        )
    requested = RequestedSettings(**_parse_fields(layer, SETTINGS))
    if check:
        _check_settings(requested, layer)
    return ModelConfig(**fields, requested=requested, sampling=_parse_fields(layer, SAMPLING))


def _check_settings(requested: RequestedSettings, layer: Layer) -> None:
    def cited(name: str) -> str:
        return f"{layer[name].source} ({getattr(requested, name)})"

    if requested.context and requested.min_context and requested.min_context > requested.context:
        raise ConfigError(f"{cited('min_context')} is above {cited('context')}; lower the first or raise the second")
    if requested.batch and requested.ubatch and requested.batch < requested.ubatch:
        raise ConfigError(f"{cited('batch')} is below {cited('ubatch')}; raise it, or leave it automatic")
    if requested.kv_type and requested.flash_attn == "off":
        k_type, v_type = kv_types(requested.kv_type)
        if KV_BITS[v_type] < 16:
            raise ConfigError(
                f"{cited('kv_type')} quantizes the V cache, which needs the flash attention that "
                f"{cited('flash_attn')} forbids; turn it on, or use {k_type}/f16"
            )
    if requested.rope_scale and not requested.rope_scaling:
        raise ConfigError(f"{cited('rope_scale')} needs rope_scaling; set that to linear or yarn")


def _check_unique_names(models: Sequence[ModelConfig]) -> None:
    owners: dict[str, ModelConfig] = {}
    for model in models:
        for name in (model.id or model_id(model.model), *model.aliases):
            owner = owners.setdefault(name, model)
            if owner is not model:
                raise ConfigError(
                    f"{owner.model} and {model.model} would both be called {name!r}; "
                    "give each its own id and aliases in a [[models]] entry"
                )
