"""A head in a running server, and predicted beside measured speed."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests import rig
from tests.cli.support import fitserve
from tests.rig.server import serve, wait_until
from tests.serving.support import NO_END, complete, effective, hollow, in_workers, kill_worker, read, real, stream

pytestmark = pytest.mark.slow

ABORT_IN_THE_HEAD = "import os; from fitserve.engine.measure import proof; proof.prove_head = lambda *_: os.abort()"


def test_a_head_guesses_and_its_answer_survives_the_worker(tmp_path):
    env = rig.gpu_environment("4096", tmp_path, hollow=False, gbps=2)  # slow, so that a guess pays on any machine
    with serve(rig.model("guessable-hybrid"), "-c=1024", "-ub=16", "--threads=1", folder=tmp_path, env=env) as server:
        whole = complete(server, "Once", 20).choices[0].text
        wait_until(lambda: server.metric("accepted_tokens_total", source="mtp"))
        assert server.metric("accepted_tokens_total") <= server.metric("drafted_tokens_total")
        assert read(stream(server, "Once", 20), lambda: kill_worker(server)) == whole
        assert (effective(server, "mtp_enabled"), server.metric("fallbacks_total")) == (1, 0)


@pytest.mark.parametrize("harm", [None, "cut short", "another model's", "aborts"])
def test_a_head_beside_the_model_is_used_or_is_a_fallback(tmp_path, harm):
    path = shutil.copy(rig.model("tiny-headless"), tmp_path)
    head = rig.model("mtp-tiny-sliding" if harm == "another model's" else "mtp-tiny-headless").read_bytes()
    (tmp_path / "mtp-tiny-headless.gguf").write_bytes(head[:5000] if harm == "cut short" else head)
    env = in_workers(tmp_path, ABORT_IN_THE_HEAD) if harm == "aborts" else None
    with serve(path, "-c=1024", "--threads=1", folder=tmp_path, env=env) as server:
        assert complete(server, [5, 6, 7]).usage.completion_tokens == 4
        assert (effective(server, "mtp_enabled"), effective(server, "context_tokens")) == (not harm, 1024)
        assert server.metric("fallbacks_total", cause="head") == server.metric("fallbacks_total") == bool(harm)


def test_answers_correct_the_prediction_and_the_next_plan_measures_nothing(tmp_path):
    with hollow(tmp_path, "llama3-8b", "-c=4096", "--speculation=0", knobs={"gbps": 200}) as server:
        if server.status()["models"][0]["predicted_speed"]["disturbed"]:
            pytest.skip("the machine is busy, so nothing is stored")
        assert server.metric("generation_tokens_per_second", stage="predicted") > 0
        assert server.status()["models"][0]["measured_speed"] is None
        complete(server, tokens=20, logit_bias=NO_END)
        wait_until(lambda: server.metric("generation_tokens_per_second", stage="measured"))

        def is_stored():
            complete(server, tokens=20, logit_bias=NO_END)
            return len(list(tmp_path.glob("state/speeds/*.json"))) == 2

        wait_until(is_stored)
        corrected = server.status()["models"][0]["predicted_speed"]
    env = rig.gpu_environment("16303", tmp_path, hollow=True, gbps=2) | {"FITSERVE_STATE_DIR": str(tmp_path / "state")}
    planned = fitserve("plan", rig.model("llama3-8b"), "-c=4096", "--threads=1", "--json", env=env)
    assert json.loads(planned.stdout)["speed"] == pytest.approx(corrected, rel=0.3)  # and not a hundredth


def test_a_fallback_says_what_it_costs_and_what_comes_next(tmp_path):
    rig.set_hidden(tmp_path, 1950)
    with real(tmp_path, "-c=2048", "-ub=32", mib="2048") as server:
        assert re.search(r"fallback .* gpu_layers 31 -> \d+.* \[(still|[\d,.]+ ->) [\d,.]+ tokens a", server.log())
        *_, next_step, remedy = server.status()["models"][0]["outlook"]
        assert "looks for better settings" in next_step and "of SIM0" in remedy
        wait_until(lambda: f"{next_step} {remedy}" in server.log())


def test_an_assumed_gpu_has_a_speed_only_with_a_bandwidth(tmp_path):
    def plan(card, *flags):
        env = {"FITSERVE_STATE_DIR": str(tmp_path)}
        return fitserve("plan", rig.model("llama3-8b"), f"--assume-gpu={card}", "-c=65536", *flags, env=env).stdout

    assert "speed" not in json.loads(plan("8GiB", "--json"))
    speed = json.loads(plan("8GiB@100GB/s", "--json"))["speed"]
    assert speed["full_context"] < speed["generation"] == pytest.approx(0.8 * 100e9 / (4027 * 2**20), rel=0.05)
    given_up_and_nearby = plan("8GiB@100GB/s").partition("Given up")[2]
    lines = [line for line in given_up_and_nearby.splitlines() if line.startswith("  ")]
    assert "--prefer speed" in given_up_and_nearby and all("tokens a second" in line for line in lines)


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="only Linux counts the wait for a core")
def test_a_measurement_on_a_busy_machine_is_marked_and_not_stored(tmp_path):
    cores = os.sched_getaffinity(0)
    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, {min(cores)})  # which the worker and the other program inherit
        other = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
        stack.callback(other.kill)
        report = fitserve("plan", rig.model("smollm2-135m"), "-c=512", f"--state-dir={tmp_path}").stdout
    assert "a second" not in report.splitlines()[0] and "the machine was busy" in report
    assert not list(tmp_path.glob("speeds/*"))
