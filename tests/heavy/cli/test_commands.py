"""The commands' slower scenarios, each of which takes several workers or servers."""

import json
import re
import shutil
from pathlib import Path

import pexpect
import pytest

from fitserve.engine.binding.library import FOLDER
from fitserve.fit.sizes import MiB
from tests import rig
from tests.cli import test_commands, test_llama_args
from tests.cli.support import fitserve
from tests.cli.test_chat import chat
from tests.rig.server import serve, wait_until
from tests.rig.terminal import wait_for_prompt
from tests.serving.support import complete, hollow, kill_worker


def test_plan_shows_the_trade_between_ubatch_and_expert_cache():
    report = fitserve("plan", rig.model("qwen3-30b-a3b"), "--assume-gpu=12GiB").stdout
    caches = [
        int(line.split()[-2].replace(",", "")) for line in report.splitlines() if "leaves an expert cache" in line
    ]
    assert len(set(caches)) == 4 and caches == sorted(caches, reverse=True) and 4000 < caches[-1] < caches[0] < 10000


@pytest.fixture
def build(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "build" / "bin", ignore=shutil.ignore_patterns("*common*")).parent


def test_workers_run_on_another_build_and_the_ledger_keeps_it_apart(build, tmp_path):
    for flags in ([], [f"--engine={build}"]):
        with serve(rig.model("tiny-sliding"), *flags, folder=tmp_path) as server:
            assert complete(server, [1, 2, 3]).usage.completion_tokens == 4
            libraries = {Path(area.path) for area in server.workers()[0].memory_maps() if "libggml" in area.path}
    assert {path.parent for path in libraries} == {build / "bin"}
    history = json.loads(fitserve("history", "--json", f"--state-dir={tmp_path / 'state'}").stdout)
    compared = json.loads(fitserve("compare", rig.model("tiny-sliding"), "--engine", build, "--json").stdout)
    assert [entry["engine"] for entry in history] == [compared["engine_before"], compared["engine"]]
    assert compared["engine_before"] != compared["engine"] and compared["grew"] == []


def test_ctrl_c_stops_the_answer_and_a_fallback_is_one_dim_line(tmp_path):
    with (
        hollow(tmp_path, "llama3-8b", "--speculation=0", knobs={"gbps": 2000}) as server,
        chat(server, tmp_path, "--temperature=0") as child,
    ):
        wait_for_prompt(child)
        child.send("Go on for ever.\r")
        wait_until(lambda: server.metric("requests_running"))
        rig.set_tenant(tmp_path, 4000)
        kill_worker(server)
        wait_until(lambda: server.metric("fallbacks_total") and server.status()["models"][0]["state"] == "ready")
        child.expect_exact("\x1b[?2004l")
        child.sendintr()
        assert len(re.findall(r"\x1b\[2mfallback \(\w+\): context [\d,]+ -> [\d,]+\x1b", wait_for_prompt(child))) == 1
        wait_until(lambda: not server.status()["models"][0]["requests"])
        child.sendintr()
        wait_for_prompt(child)
        child.send("/exit\r")
        child.expect(pexpect.EOF)
        assert child.wait() == 0


def test_auto_is_chosen_once_until_its_file_is_removed(hub, env, quantized, tmp_path):
    env |= rig.gpu_environment("150", tmp_path / "gpu", hollow=True)
    with serve("org/m:auto", folder=tmp_path, env=env) as server:
        assert "org/m:auto is Q8_0" in server.log() and server.status()["models"][0]["id"] == "m"
        assert fitserve("pull", "org/m:auto", env=env).stdout.endswith("m-Q8_0.gguf\n"), "while the card is busy"
    assert sum(hub.sent) < (quantized / "m-Q8_0.gguf").stat().st_size + MiB
    fitserve("rm", "org/m:auto", "--yes", env=env)
    assert fitserve("pull", "org/m:auto", "--max-vram=75MiB", env=env).stdout.endswith("m-Q4_0.gguf\n")


def test_auto_is_not_chosen_from_some_of_the_files(hub, env, quantized, tmp_path):
    hub.refusals += ["m-F16.gguf"] * 6
    assert "429" in fitserve("pull", "org/m:auto", env=env, status=1).stderr
    assert not (tmp_path / "cache" / "fitserve" / "chosen").exists()
    hub.refusals += ["m-Q4_0.gguf"]
    assert fitserve("pull", "org/m:auto", env=env).stdout.strip().endswith("m-Q4_0.gguf")


@pytest.mark.parametrize(
    ("name", "mib", "flags"), [("qwen3-30b-a3b", "12288", ()), ("qwen35-9b-head", "8192", ("--no-mtp",))]
)
def test_llama_args_of_experts_and_heads_read_back_to_the_same_plan(tmp_path, name, mib, flags):
    test_llama_args.assert_they_read_back(tmp_path, name, mib, *flags)


def test_an_assumed_gpu_gives_a_hybrid_models_plan_too(tmp_path):
    test_commands.assert_an_assumed_gpu_plans_alike(tmp_path, "qwen35-9b-1m")
