import json
import shlex
import socket

import pytest

from fitserve.fit.sizes import GiB, MiB
from tests import rig
from tests.cli.support import fitserve


def plan(name, *flags, env=None):
    return json.loads(fitserve("plan", rig.model(name), "--json", *flags, env=env).stdout)


def test_plan_has_the_documented_json_and_allocates_nothing(tmp_path):
    document = plan("qwen3-30b-a3b", "-c=65536", env=rig.gpu_environment("12288", tmp_path, hollow=True))
    assert document["settings"].keys() >= {"context", "ubatch", "gpu_layers", "cpu_moe_layers", "kv_type"}
    gpu, host = document["memory"]
    assert (gpu["device"], gpu["budget"], host["device"]) == ("SIM0", (12288 - 512) * MiB, "CPU")
    assert gpu["weights"] + gpu["cache"] + gpu["compute"] <= gpu["budget"]
    assert document["changes"][0] | {"reason": "", "effective": 0} == {
        "setting": "context",
        "requested": 65536,
        "effective": 0,
        "reason": "",
    }
    assert all(path.read_text() == "0" for path in tmp_path.glob("SIM0.pid.*"))


def assert_an_assumed_gpu_plans_alike(tmp_path, name):
    """The simulated GPU has no pipeline, where an assumed one has CUDA's."""
    present = plan(name, env=rig.gpu_environment("8192,6144", tmp_path, hollow=True))
    assumed = plan(name, "--assume-gpu=8704MiB,6656MiB", "--no-pipeline")
    assert assumed["approximate"] and not present["approximate"]
    assert assumed["settings"]["context"] == pytest.approx(present["settings"]["context"], rel=0.01)
    assert assumed["settings"]["layer_split"] == present["settings"]["layer_split"]


def test_an_assumed_gpu_gives_the_plan_of_a_present_one_less_a_context(tmp_path):
    assert_an_assumed_gpu_plans_alike(tmp_path, "gemma4-12b")


def test_every_layer_of_a_looped_model_goes_to_the_gpu():
    document = plan("looped", "--assume-gpu=8GiB", "-c=8192")
    assert (document["settings"]["gpu_layers"], document["memory"][-1]["cache"]) == (2 * 4 + 1, 0)


@pytest.mark.parametrize("mode", ["mmap", "none"])
def test_a_table_that_is_read_on_demand_needs_no_ram(mode):
    document = plan("large-table", "--max-ram=2GiB", "-c=2048", f"--load-mode={mode}")
    assert (document["pages_from_disk"], document["settings"]["load_mode"]) == (False, mode)


def test_an_integrated_gpu_is_not_given_mapped_weights(tmp_path):
    env = rig.gpu_environment("8192", tmp_path, hollow=True, integrated=1)
    assert plan("tiny-sliding", env=env)["settings"]["load_mode"] == "none"


def test_plan_explains_itself_and_what_is_nearby():
    report = fitserve("plan", rig.model("llama3-8b"), "--assume-gpu=8GiB", "-c=131072", "--no-repack").stdout
    assert ["repack", "off"] in map(str.split, report.splitlines())
    for expected in (
        "GPU0",
        "[###",
        "context 131,072 ->",
        "largest context",
        "q4_0",
        "costs: ",
        "gpu_layers 33 ->",
        "approximation",
    ):
        assert expected in report


def test_limits_devices_and_cache_types_reach_the_plan(tmp_path):
    flags = (
        "--devices=SIM1",
        "--max-vram=50%",
        "--kv-type=q8_0/q5_1",
        "--flash-attn=on",
        "--load-mode=mlock",
        "--llama-args",
    )
    words = shlex.split(
        fitserve(
            "plan", rig.model("llama3-8b"), *flags, env=rig.gpu_environment("24000,12000", tmp_path, hollow=True)
        ).stdout
    )
    values = {flag: words[words.index(flag) + 1] for flag in ("--device", "-ctk", "-ctv", "-fa", "-ngl", "--load-mode")}
    assert list(values.values()) == ["SIM1", "q8_0", "q5_1", "on", "33", "mmap+mlock"]
    assert 25000 < int(words[words.index("-c") + 1]) < 35000


def test_llama_args_say_what_was_given_up_without_spoiling_the_flags():
    result = fitserve("plan", rig.model("smollm2-135m"), "-c=32768", "--llama-args")
    assert (result.stdout.count("\n"), " -c 8192 " in result.stdout) == (1, True)
    assert "context 32,768 -> 8,192" in result.stderr


def test_names_that_are_not_utf8_are_refused_in_one_line(tmp_path, monkeypatch):
    folder = tmp_path / "caf\udce9"
    folder.mkdir()
    (folder / "model.gguf").symlink_to(rig.model("tiny-sliding"))
    monkeypatch.chdir(folder)
    for words in (["plan", folder / "model.gguf"], ["plan", "model.gguf"], ["serve", "model.gguf", "--id=\udce9"]):
        (line,) = fitserve(*words, status=1).stderr.splitlines()
        assert "not valid UTF-8" in line


def test_weights_larger_than_ram_are_served_from_disk():
    document = plan("qwen3-30b-a3b", "--max-ram=6GiB")
    assert (document["pages_from_disk"], document["settings"]["context"], document["settings"]["repack"]) == (
        True,
        8192,
        False,
    )


def test_compare_gates_an_engine_that_needs_more_workspace(tmp_path):
    def compare(*flags, status, **knobs):
        env = rig.gpu_environment("16303", tmp_path, hollow=True, **knobs)
        return fitserve("compare", rig.model("llama3-8b"), f"--against={saved}", *flags, env=env, status=status).stdout

    saved = tmp_path / "plan.json"
    saved.write_text(
        json.dumps(plan("llama3-8b", "-c=65536", "-ub=4096", env=rig.gpu_environment("16303", tmp_path, hollow=True)))
    )
    assert "Within the threshold" in compare(status=0)
    result = json.loads(compare("--json", status=3, expand_kib=1024))
    grown = {(row["device"], row["buffer"]) for row in result["memory"] if row["after"] != row["before"]}
    assert (grown, result["grew"]) == ({("SIM0", "compute")}, ["SIM0"])
    assert 30000 < result["largest_context"] < 65536
    assert "not the engine's" in compare("--threshold=8GiB", status=0, expand_kib=1024)
    env = rig.gpu_environment("16303", tmp_path, hollow=True)
    other = fitserve("compare", rig.model("qwen3-30b-a3b"), f"--against={saved}", env=env, status=1)
    assert "that plan is for llama3-8b" in other.stderr


@pytest.mark.parametrize("settings", [{"context": 0}, {"kv_type": "q9"}, {"gpu_layers": 3}, {"devices": ["SIM0"]}])
def test_compare_refuses_settings_that_no_plan_has(tmp_path, settings):
    saved = tmp_path / "plan.json"
    saved.write_text(json.dumps({"settings": {"context": 512} | settings, "memory": []}), encoding="utf-16")
    assert "no plan could have" in fitserve("compare", "x.gguf", f"--against={saved}", status=1).stderr


def test_devices_lists_gpus_and_the_containers_limit(tmp_path):
    env = rig.gpu_environment("8192", tmp_path, hollow=True) | rig.Container(tmp_path / "cgroup", 2048).environment
    seen = json.loads(fitserve("devices", "--json", env=env).stdout)
    assert (seen["devices"][0]["total"], seen["host"]["total"]) == (8 * GiB, 2 * GiB)
    assert "limited by its container" in fitserve("devices", env=env).stdout


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["serve", "missing.gguf"], "missing.gguf"),
        (["check", "missing.gguf"], "missing.gguf"),
        (["serve", "--kv-type=q8"], "q8_0"),
        (["plan", "x.gguf", "--assume-gpu=big"], "--assume-gpu"),
        (["compare", "x.gguf", "--against=pyproject.toml"], "is not a plan"),
        (["history", "--forget=nobody", "--state-dir=/nonexistent"], "nothing on 'nobody'"),
        (["node", "--devices=CUDA9", "--port=0"], "no device 'CUDA9'"),
    ],
)
def test_a_mistake_is_one_line(words, says):
    (line,) = fitserve(*words, status=1).stderr.splitlines()
    assert says in line


def test_a_port_in_use_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        (line,) = fitserve(
            "serve", rig.model("tiny-sliding"), f"--port={taken.getsockname()[1]}", status=1
        ).stderr.splitlines()
    assert "is in use" in line
