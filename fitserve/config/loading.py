"""Lay the sources over each other, and refuse what contradicts itself."""

import argparse
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fitserve.config import sources
from fitserve.config.keys import GENERAL, KEYS, LIMITS, MODEL, SAMPLING, SERVER, SETTINGS, Key
from fitserve.config.schema import Config, ConfigError, Lora, ModelConfig
from fitserve.config.sources import Given, Layer
from fitserve.fit.budget import Limits
from fitserve.fit.settings import KV_BITS, RequestedSettings, kv_types
from fitserve.models.names import hub_name, is_address

NAMING = ("model", "id", "aliases")  # these belong to one model, so they are no defaults for others
TEMPLATES = ("chat_template", "chat_template_file")


def load(arguments: argparse.Namespace, environ: Mapping[str, str]) -> Config:
    top, entries = _file(getattr(arguments, "config", None), environ)
    variables, flags = sources.from_environment(environ), sources.from_flags(arguments)
    theirs, ignored = sources.from_llama_variables(environ)
    if entries or "model" in top or "model" in variables or "model" in flags or getattr(arguments, "models", None):
        theirs = _without(theirs, NAMING)
    top = _merged(theirs, top)
    if "model" in top:
        entries = _with_top_level_model(entries, top)
        top = _without(top, NAMING)

    names = [Given(KEYS["model"], name, "MODEL") for name in getattr(arguments, "models", None) or ()]
    names += [flags.pop("model")] if "model" in flags else []
    if from_variable := variables.pop("model", None):
        if not names:
            names = [from_variable]
        elif from_variable.read() not in [name.read() for name in names]:
            variables = _without(variables, NAMING)
    if names:
        entries = [_entry_for(name, entries) or {"model": name} for name in names]

    everything = _merged(top, variables, flags)
    server = _read(everything, (*GENERAL, *SERVER))
    api_keys = tuple(dict.fromkeys(server.pop("api_key", ()) + server.pop("api_key_file", ())))
    if server.get("admin_key") in api_keys:
        raise ConfigError(
            f"{everything['admin_key'].source}: it is also an API key, so every client could steer; choose another"
        )
    models = tuple(_model(_merged(top, entry, variables, flags)) for entry in entries)
    _check_names(models)
    serves_unlisted = bool(server.get("models_dir") or server.get("installed_models"))
    # With nothing else to serve, an id goes to the model that the command falls back on.
    defaults = _without(everything, NAMING) if models or serves_unlisted else everything
    return Config(
        **server,
        api_keys=api_keys,
        limits=Limits(**_read(everything, LIMITS)),
        models=models,
        model_defaults=_model(defaults, check=serves_unlisted or not models),
        warnings=(*sources.unknown_variables(environ), *ignored),
    )


def _file(flag: str | None, environ: Mapping[str, str]) -> tuple[Layer, list[Layer]]:
    if flag is not None:
        return sources.from_file(flag, "--config")
    if variable := environ.get("FITSERVE_CONFIG"):
        return sources.from_file(variable, "FITSERVE_CONFIG")
    return {}, []


def _with_top_level_model(entries: list[Layer], top: Layer) -> list[Layer]:
    naming = {name: top[name] for name in NAMING if name in top}
    listed = _entry_for(top["model"], entries)
    return [naming | (listed or {}), *(entry for entry in entries if entry is not listed)]


def _entry_for(name: Given, entries: Sequence[Layer]) -> Layer | None:
    wanted = name.read()
    for entry in entries:
        naming = _read(entry, [KEYS["id"], KEYS["aliases"]])
        if wanted in (naming.get("id"), *naming.get("aliases", ())):
            return entry
    for entry in entries:
        model = entry["model"].read()
        if wanted in (entry["model"].raw, _default_id(model)) or os.path.realpath(wanted) == os.path.realpath(model):
            return entry
    return None


def _without(layer: Layer, names: Sequence[str]) -> Layer:
    return {name: given for name, given in layer.items() if name not in names}


def _merged(*layers: Layer) -> Layer:
    """Later layers win. The template's two keys count as one."""
    merged: Layer = {}
    for layer in layers:
        templates = [layer[name].source for name in TEMPLATES if name in layer]
        if len(templates) > 1:
            raise ConfigError(f"{' and '.join(templates)} both give a template; keep one")
        merged = (_without(merged, TEMPLATES) if templates else merged) | layer
    return merged


def _read(layer: Layer, keys: Iterable[Key]) -> dict[str, Any]:
    """Leaves out what is automatic."""
    return {key.name: value for key in keys if key.name in layer and (value := layer[key.name].read()) is not None}


def _model(layer: Layer, check: bool = True) -> ModelConfig:
    fields: dict[str, Any] = {"model": ""} | _read(layer, MODEL)
    if "chat_template_file" in fields:
        fields["chat_template"] = fields.pop("chat_template_file")
    if "lora" in fields:
        folder = layer["lora"].folder or Path()
        fields["lora"] = tuple(
            Lora((folder / sources.expand_home(str(a.path))).absolute(), a.scale) for a in fields["lora"]
        )
    requested = RequestedSettings(**_read(layer, SETTINGS))
    if check:
        _check_wish(requested, layer)
    return ModelConfig(**fields, sampling=_read(layer, SAMPLING), requested=requested)


def _check_wish(requested: RequestedSettings, layer: Layer) -> None:
    def said(name: str) -> str:
        return f"{layer[name].source} ({getattr(requested, name)})"

    if requested.context and requested.min_context and requested.min_context > requested.context:
        raise ConfigError(f"{said('min_context')} is above {said('context')}; lower the first or raise the second")
    if requested.batch and requested.ubatch and requested.batch < requested.ubatch:
        raise ConfigError(f"{said('batch')} is below {said('ubatch')}; raise it, or leave it automatic")
    if requested.kv_type and requested.flash_attn == "off" and KV_BITS[kv_types(requested.kv_type)[1]] < 16:
        raise ConfigError(
            f"{said('kv_type')} quantizes the V cache, which needs the flash attention that {said('flash_attn')} "
            f"forbids; turn it on, or use {kv_types(requested.kv_type)[0]}/f16"
        )
    if requested.rope_scale and not requested.rope_scaling:
        raise ConfigError(f"{said('rope_scale')} needs rope_scaling; set that to linear or yarn")


def _default_id(model: str) -> str:
    if is_address(model) and (hub := hub_name(model)):
        return hub.id
    name = re.split(r"[/\\]", model.rstrip("/\\"))[-1]
    if name.lower().endswith(".gguf"):
        return re.sub(r"-\d{5}-of-\d{5}$", "", name[:-5])
    return name.partition(":")[0] if model.count("/") == 1 else model


def _check_names(models: Sequence[ModelConfig]) -> None:
    owners: dict[str, ModelConfig] = {}
    for model in models:
        for name in (model.id or _default_id(model.model), *model.aliases):
            if (owner := owners.setdefault(name, model)) is not model:
                raise ConfigError(
                    f"{owner.model} and {model.model} would both be called {name!r}; "
                    "give each its own id and aliases in a [[models]] entry"
                )
