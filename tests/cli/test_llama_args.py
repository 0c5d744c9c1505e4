"""llama-server's flags, through real plans."""

import json
import shlex

import pytest

from tests import rig
from tests.cli.support import fitserve


def settings(*words, env):
    return json.loads(fitserve("plan", "--json", *words, env=env).stdout)["settings"]


def assert_they_read_back(tmp_path, name, mib, *flags):
    env = rig.gpu_environment(mib, tmp_path, hollow=True) | {"FITSERVE_MAX_RAM": "14GiB"}
    words = shlex.split(fitserve("plan", rig.model(name), "--llama-args", *flags, env=env).stdout)
    assert settings(*words, env=env) == settings(rig.model(name), *flags, env=env)


def test_they_read_back_to_the_same_plan(tmp_path):
    assert_they_read_back(tmp_path, "llama3-8b", "3000,2500")


def test_shares_and_patterns_place_the_weights(tmp_path):
    env = rig.gpu_environment("16000,16000", tmp_path, hollow=True)
    from_block_6 = r"\.([6-9]|[0-9]{2,3})\.ffn_(up|down)_exps.=CPU"
    found = settings("-m", rig.model("qwen3-30b-a3b"), "-c4096", "-ts", "3,1", "-ot", from_block_6, env=env)
    assert (found["layer_split"], found["cpu_moe_layers"]) == ([37, 12], 42 * 2 // 3)


def test_feed_forward_weights_move_without_their_cache(tmp_path):
    env = rig.gpu_environment("16000", tmp_path, hollow=True)
    planned = fitserve("plan", "--json", rig.model("llama3-8b"), "-c8192", "-ub512", "-ncffn", "16", env=env)
    gpu, host = json.loads(planned.stdout)["memory"]
    one_ffn = 3 * 4096 * 14336 * 4.5 / 8
    assert gpu["weights"] == pytest.approx(4027 * 2**20 - 16 * one_ffn, rel=0.01)
    assert (gpu["cache"], host["cache"]) == (2**30, 0)
