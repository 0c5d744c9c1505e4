"""`fitserve check`."""

import json

import pytest

from tests import rig
from tests.heavy.support import MIB, ONE_THREAD, fitserve
from tests.rig.cuda import cuda_environment


def check(folder, *flags, env, status=0, model=None):
    result = fitserve("check", model or rig.model("smollm2-135m"), "--json", ONE_THREAD, *flags, folder=folder, env=env)
    assert result.returncode == status, result.stderr
    assert result.stderr.startswith("This "), "it says first what it will do"
    assert not (folder / "state").exists()
    assert "/" not in result.stdout and "smollm" not in result.stdout.lower()
    return {finding["check"]: finding for finding in json.loads(result.stdout)["findings"]}


def verdicts(findings):
    return {name: finding["verdict"] for name, finding in findings.items() if finding["verdict"] != "ok"}


@pytest.mark.parametrize(("overcommit", "cause"), [(False, ("kv_cache", "compute")), (True, "spill")])
def test_every_check_passes_on_an_idle_card(tmp_path, overcommit, cause):
    found = check(tmp_path, env=cuda_environment("8192", tmp_path, context_mib=350, overcommit=overcommit))
    assert (list(found), verdicts(found)) == (
        ["context", "overflow", "load", "memory", "speed", "fallback", "replay"],
        {},
    )
    assert (found["context"]["figures"], found["overflow"]["figures"]) == ({"bytes": 350 * MIB}, {"spills": overcommit})
    assert found["fallback"]["detail"].startswith(cause)
    assert rig.held_mib(tmp_path) == 0


def test_a_card_that_others_use_is_filled_only_on_request(tmp_path):
    env = cuda_environment("8192,4096", tmp_path, context_mib=350, nvml=True)
    rig.set_tenant(tmp_path, 1000, 1)
    assert verdicts(check(tmp_path, env=env)) == {"overflow": "skipped", "fallback": "skipped"}
    assert verdicts(check(tmp_path, "--fill", env=env)) == {}


def test_without_a_gpu_it_checks_what_it_can(tmp_path):
    assert verdicts(check(tmp_path, "--devices=none", env={})) == {"fallback": "skipped"}


def test_a_backend_that_cannot_start_fails_the_check(tmp_path):
    found = check(tmp_path, env=cuda_environment("", tmp_path), status=1)
    assert "no CUDA-capable device" in found["slow path"]["detail"]


def test_a_model_that_does_not_load_is_reported_without_its_path(tmp_path):
    (tmp_path / "Jo Bloggs").mkdir()
    damaged = tmp_path / "Jo Bloggs/private.gguf"
    damaged.write_bytes(rig.model("tiny-sliding").read_bytes().replace(b"gemma4", b"gemmaX"))
    found = check(tmp_path, env={}, status=1, model=damaged)
    assert verdicts(found) == {"run": "failed"}
    assert "gemmaX" in found["run"]["detail"] and "Bloggs" not in found["run"]["detail"]
