"""The example and the help agree with the table of keys."""

import argparse
import re
from pathlib import Path

from fitserve.config import Config, ModelConfig, add_flags
from fitserve.config.keys import GENERAL, KEYS, LIMITS, MODEL, SERVER, SETTINGS, Kind
from fitserve.fit.budget import Limits
from fitserve.fit.causes import Cause
from fitserve.fit.settings import RequestedSettings

ROOT = Path(__file__).parents[2]
EXAMPLE = (ROOT / "config.example.toml").read_text()


def names(keys):
    return {key.name for key in keys}


def test_every_field_has_a_key():
    assert names(SETTINGS) == set(RequestedSettings.__struct_fields__)
    assert names(LIMITS) == set(Limits.__struct_fields__)
    assert names(MODEL) - {"chat_template_file"} == set(ModelConfig.__struct_fields__) - {"sampling", "requested"}
    derived = {"api_keys", "limits", "models", "model_defaults", "warnings"}
    assert names(GENERAL + SERVER) - {"api_key", "api_key_file"} == set(Config.__struct_fields__) - derived


def test_the_stated_defaults_are_the_real_ones(configure):
    stated = {key.name.upper(): key.default for key in (*SETTINGS, *SERVER) if key.default != "none"}
    assert configure(**stated | {"MIN_CONTEXT": ""}) == Config()


def test_the_example_loads(configure):
    (model,) = configure(file=EXAMPLE).models
    assert (model.id, model.requested.context) == ("small", 8192)


def test_the_example_loads_with_every_key_switched_on(configure):
    config = configure(file=re.sub(r"^# (?=\w+ = |\[\[models\]\]$)", "", EXAMPLE, flags=re.MULTILINE))
    assert config.api_keys == ("change-me",)
    assert [(model.requested.kv_type, model.idle_unload) for model in config.models] == [("q8_0", None), ("q8_0", 600)]


def test_help_shows_every_flag():
    parser = argparse.ArgumentParser()
    add_flags(parser, server=True)
    assert {key.flag for key in KEYS.values()} <= set(parser.format_help().split())


def test_advice_names_flags_that_exist():
    ours = re.sub(r"\([^)]*\)", "", " ".join(cause.row.advice for cause in Cause))
    negations = {f"--no-{key.flag[2:]}" for key in KEYS.values() if key.kind is Kind.SWITCH}
    assert set(re.findall(r"--[a-z-]+", ours)) <= {key.flag for key in KEYS.values()} | negations
