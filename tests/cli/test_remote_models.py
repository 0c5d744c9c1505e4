"""`plan`, `pull`, `list` and `rm` against a hub on loopback."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from gguf import GGMLQuantizationType as Type

from fitserve.fit.sizes import MiB
from tests import rig
from tests.cli.support import fitserve
from tests.models.files import write_checkpoint, write_gguf, write_projector, write_split
from tests.rig.server import serve
from tests.rig.shapes import llama
from tests.rig.writer import write_hollow

_, _, KEYS, LAYER = llama(4, 1024, 4096, 8, dim=32)
SMALL = "llama", None, KEYS | {"context_length": 8192}, LAYER


@pytest.fixture
def env(tmp_path, fetch_in_process):
    return {"FITSERVE_STATE_DIR": str(tmp_path / "state"), "FITSERVE_THREADS": "1", "TMPDIR": str(tmp_path)}


@pytest.fixture
def quantized(hub):
    """Of 32, 60 and 113 MiB."""
    folder = hub.commit("org/m")
    for quant in ("Q4_0", "Q8_0", "F16"):
        write_hollow(folder / f"m-{quant}.gguf", rig.engine_source(), *SMALL, quant=Type[quant])
    return folder


def as_json(*words, env):
    return json.loads(fitserve(*words, "--json", env=env).stdout)


def test_a_remote_plan_moves_the_header_and_equals_the_local_one(hub, env, tmp_path):
    local = rig.model("qwen35-9b-head")
    (hub.commit("org/m") / "m-Q4_0.gguf").symlink_to(local)
    flags = "--assume-gpu=8GiB", "--max-ram=8GiB"
    remote, wanted = (as_json("plan", *name, *flags, env=env) for name in (["-hf", "org/m:q4_0"], [local]))
    assert (remote["settings"], remote["memory"][0]) == (wanted["settings"], wanted["memory"][0])
    assert remote["settings"]["mtp"] and remote.keys() == wanted.keys()
    assert sum(hub.sent) < local.stat().st_blocks * 512 + 3 * MiB
    assert not list(tmp_path.glob("fitserve-headers-*"))


def test_the_table_marks_what_auto_takes_and_each_row_is_that_files_plan(hub, env, quantized, tmp_path):
    env |= rig.gpu_environment("150", tmp_path / "gpu", hollow=True) | {"FITSERVE_MAX_RAM": "2GiB"}
    bare, auto = (as_json("plan", name, env=env) for name in ("org/m", "org/m:AUTO"))
    rows = {row["name"]: row for row in bare["quantizations"]}
    assert [(name, row["take"]) for name, row in rows.items()] == [("Q4_0", False), ("Q8_0", True), ("F16", False)]
    assert (bare["settings"], auto["settings"]) == (rows["Q4_0"]["settings"], rows["Q8_0"]["settings"])
    assert rows["F16"]["size"] == (quantized / "m-F16.gguf").stat().st_size and rows["F16"]["speed"]["generation"]
    assert "* Take org/m:F16." in fitserve("plan", "org/m", "--assume-gpu=8GiB", env=env).stdout
    words = shlex.split(fitserve("plan", "org/m:Q8_0", "--llama-args", env=env).stdout)
    assert words[:4] == ["-hf", "org/m", "-hff", "m-Q8_0.gguf"] and sum(hub.sent) < MiB


@pytest.mark.parametrize(("gpu_mib", "warns"), [("8", True), ("64", False)])
def test_a_bare_name_warns_before_fetching_what_no_memory_holds(env, quantized, tmp_path, gpu_mib, warns):
    env |= rig.gpu_environment(gpu_mib, tmp_path / "gpu", hollow=True)
    before, _, after = fitserve("pull", "org/m", "--max-ram=16MiB", env=env).stderr.partition("downloading")
    assert ("more than the 24 MiB of memory" in before, "m-Q4_0.gguf" in after) == (warns, True)


def test_rm_asks_and_removes_only_the_named_model(hub, env, tmp_path):
    folder = hub.commit("org/m")
    kept = write_gguf(folder / "m-Q4_0.gguf")
    parts = write_split(folder / "m-Q8_0.gguf")
    write_projector(folder / "mmproj-F16.gguf")
    write_checkpoint(hub.commit("org/plain"))
    paths = [fitserve("pull", name, env=env).stdout.strip() for name in ("org/m:Q4_0", "org/m:Q8_0", "org/plain")]

    def listed():
        return {model["name"]: model["size"] for model in as_json("list", env=env)}

    sizes = kept.stat().st_size, sum(part.stat().st_size for part in parts), Path(paths[2]).stat().st_size
    assert listed() == dict(zip(("org/m:Q4_0", "org/m:Q8_0", "org/plain"), sizes, strict=True))
    assert "org/m:Q4_0, org/m:Q8_0" in fitserve("rm", "org/m", "-y", env=env, status=1).stderr
    assert "fitserve list" in fitserve("rm", kept, "-y", env=env, status=1).stderr
    assert "--yes" in fitserve("rm", "org/m:Q8_0", env=env, status=1).stderr
    fitserve("rm", "org/m:Q8_0", env=env, typed="\n", status=1)
    fitserve("rm", "hf.co/org/m:q8_0", env=env, typed="y\n")
    assert "safetensors" in fitserve("rm", "org/plain", "-y", env=env).stdout
    assert list(listed()) == ["org/m:Q4_0"] and len(list(tmp_path.glob("cache/hub/*--m/blobs/*"))) == 2
    fitserve("rm", "org/m", "-y", env=env)
    assert not list(tmp_path.glob("cache/hub/*--m/blobs/*"))


def test_rm_leaves_lm_studios_files_alone(env, home, tmp_path):
    theirs = write_gguf(home / ".lmstudio" / "models" / "org" / "m" / "m-Q4_0.gguf")
    assert "belongs to LM Studio" in fitserve("rm", "m-Q4_0", "--yes", env=env, status=1).stderr
    link = tmp_path / "cache" / "hub" / "models--org--m" / "snapshots" / ("0" * 40) / theirs.name
    link.parent.mkdir(parents=True)
    link.symlink_to(theirs)
    fitserve("rm", "org/m", "--yes", env=env)
    assert theirs.exists() and not link.exists()


def test_rm_spares_what_a_server_uses_and_says_what_it_did_not_download(hub, env, quantized, tmp_path):
    with serve("org/m:Q4_0", "--context=512", folder=tmp_path, env=env) as server:
        assert (
            f"the server at {server.url} serves org/m:Q4_0" in fitserve("rm", "org/m", "-y", env=env, status=1).stderr
        )
    assert fitserve("rm", "org/m", "-y", env=env).stderr == ""

    download = "import huggingface_hub as hub; hub.hf_hub_download('org/m', 'm-Q4_0.gguf')"
    subprocess.run([sys.executable, "-c", download], check=True)
    fitserve("pull", "org/m:Q4_0", env=env)
    assert "Another program may have downloaded" in fitserve("rm", "org/m", env=env, typed="n\n", status=1).stderr
