"""The example and the help agree with the table of options."""

import re
from pathlib import Path

from fitserve.config.options import LIMITS, OPTIONS, SERVER, SETTINGS, Config, Kind
from fitserve.fit.budget import Limits
from fitserve.fit.causes import Cause
from fitserve.fit.settings import RequestedSettings
from fitserve.planning.spec import Policy
from tests.cli.support import fitserve

ROOT = Path(__file__).parents[2]
EXAMPLE = (ROOT / "config.example.toml").read_text()


def test_every_requested_setting_and_limit_has_an_option():
    assert {option.name for option in SETTINGS} == set(RequestedSettings.__struct_fields__)
    assert {option.name for option in LIMITS} == set(Limits.__struct_fields__)


def test_the_stated_defaults_are_the_real_ones(configure):
    stated = {option.name.upper(): option.default for option in (*SETTINGS, *SERVER) if option.default != "none"}
    assert configure(**stated | {"MIN_CONTEXT": ""}) == Config()


def test_a_servers_option_reaches_the_supervisor(configure):
    policy = Policy.of(configure("--max-queue 3 --rpc a:1 --disk-cache 1MiB"))
    assert (policy.max_queue, policy.nodes, policy.disk_cache.capacity) == (3, ("a:1",), 2**20)


def test_the_example_loads(configure):
    (model,) = configure(file=EXAMPLE).models
    assert (model.id, model.requested.context) == ("small", 8192)


def test_the_example_loads_with_every_key_switched_on(configure):
    config = configure(file=re.sub(r"^# (?=\w+ = |\[\[models\]\]$)", "", EXAMPLE, flags=re.MULTILINE))
    assert config.client_key == "change-me"
    assert [(model.requested.kv_type, model.idle_unload) for model in config.models] == [("q8_0", None), ("q8_0", 600)]


def test_help_shows_every_flag():
    assert {option.flag for option in OPTIONS.values()} <= set(fitserve("serve", "--help").stdout.split())


def test_advice_names_flags_that_exist():
    ours = re.sub(r"\([^)]*\)", "", " ".join(cause.row.advice for cause in Cause))
    negations = {f"--no-{option.flag[2:]}" for option in OPTIONS.values() if option.kind is Kind.SWITCH}
    assert set(re.findall(r"--[a-z-]+", ours)) <= {option.flag for option in OPTIONS.values()} | negations
