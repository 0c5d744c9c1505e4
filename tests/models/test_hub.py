import hashlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from fitserve.fit.sizes import MiB
from fitserve.models.cache import IMPORT_FORMAT
from fitserve.models.errors import ModelError
from fitserve.models.resolve import resolve
from tests.models.files import write_checkpoint, write_gguf, write_projector, write_split
from tests.rig.server import wait_until


def test_only_the_chosen_files_are_downloaded_and_they_serve_offline(hub, monkeypatch):
    folder = hub.commit("org/m")
    write_gguf(folder / "m-Q4_K_M.gguf")
    shards = write_split(folder / "Q8_0" / "m-Q8_0.gguf")
    write_projector(folder / "mmproj-F16.gguf")
    write_projector(folder / "mmproj-F32.gguf", width=32)

    found = resolve("org/m:q8_0")
    assert (found.path.name, found.projector.name) == (shards[0].name, "mmproj-F16.gguf")
    assert found.fingerprint == resolve(str(shards[0])).fingerprint
    assert [name for name, _ in hub.downloads] == [*(f"Q8_0/{shard.name}" for shard in shards), "mmproj-F16.gguf"]
    assert resolve("org/m:Q8_0", projector="mmproj-F32.gguf").projector.name == "mmproj-F32.gguf"
    assert len(hub.downloads) == 5

    hub.close()
    assert resolve("org/m:Q8_0") == found
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for other in ("org/m", "org/m:Q4_K_M"):
        with pytest.raises(ModelError, match=r"HF_HUB_OFFLINE.*not in the cache"):
            resolve(other)


def test_a_head_comes_with_the_model_that_it_is_named_for_if_it_is_wanted(hub, fetch_in_process):
    folder = hub.commit("org/m")
    for name in ("big-Q4_K_M", "small-Q4_K_M", "mtp-big-F16", "mtp-big-Q8_0"):
        write_gguf(folder / f"{name}.gguf", keys={"general.name": name})
    assert resolve("org/m:big-Q4_K_M.gguf").head is resolve("org/m:small-Q4_K_M.gguf", with_head=True).head is None
    assert resolve("org/m:big-Q4_K_M.gguf", with_head=True).head.name == "mtp-big-Q8_0.gguf"
    assert len(hub.downloads) == 3


def test_a_revision_is_kept_to_online_and_offline(hub, fetch_in_process):
    old = write_gguf(hub.commit("org/m", "v1") / "m.gguf", "phi3").read_bytes()
    new = write_gguf(hub.commit("org/m") / "m.gguf").read_bytes()
    assert resolve("org/m").path.read_bytes() == new
    assert resolve("org/m", revision="v1").path.read_bytes() == old
    with pytest.raises(ModelError, match="has no revision v2"):
        resolve("org/m", revision="v2")

    hub.close()
    assert resolve("org/m").path.read_bytes() == new
    assert resolve("org/m", revision="v1").path.read_bytes() == old
    with pytest.raises(ModelError, match="check the network"):
        resolve("org/m", revision="v2")


def test_a_killed_download_ends_its_child_and_the_next_run_resumes(hub, tmp_path):
    source = write_gguf(hub.commit("org/m") / "m.gguf", keys={"filler": "0123456789" * 2 * MiB})
    hub.stop_at = 15 * MiB
    code = "from fitserve.models.resolve import resolve; resolve('org/m')"
    with subprocess.Popen([sys.executable, "-c", code]) as caller:
        try:
            wait_until(lambda: any(path.stat().st_size > MiB for path in tmp_path.rglob("*.incomplete")))
            (child,) = psutil.Process(caller.pid).children()
        finally:
            caller.kill()

    def ended() -> bool:
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(ended, 10)
    assert resolve("org/m").path.read_bytes() == source.read_bytes()
    assert [start > MiB for _, start in hub.downloads] == [False, True]


def test_a_damaged_download_is_not_kept_and_a_broken_one_goes_on(hub, fetch_in_process):
    source = write_gguf(hub.commit("org/m") / "m.gguf")
    hub.corrupt = True
    with pytest.raises(ModelError, match="wrong checksum"):
        resolve("org/m")
    hub.corrupt, hub.stop_at = False, 500
    hub.go_on.set()
    assert resolve("org/m").path.read_bytes() == source.read_bytes()


def test_refusals_name_the_fix(hub, fetch_in_process):
    with pytest.raises(ModelError, match="check the name"):
        resolve("org/absent")
    write_gguf(hub.commit("org/m") / "m.gguf")
    hub.gated = True
    with pytest.raises(ModelError, match=r"is gated.*HF_TOKEN"):
        resolve("org/m")


def test_another_architecture_is_refused_before_its_weights_are_downloaded(hub, fetch_in_process):
    write_checkpoint(hub.commit("org/m"), architectures=["Qwen3ForCausalLM"])
    with pytest.raises(ModelError, match=r"Qwen3ForCausalLM.*use a GGUF repository"):
        resolve("org/m")
    with pytest.raises(ModelError, match="only as Q8_0"):
        resolve("org/m:Q4_K_M")
    assert hub.downloads == [("config.json", 0)]


def test_racing_processes_import_once_and_the_import_outlives_its_sources(hub, tmp_path, capfd):
    write_checkpoint(hub.commit("org/m"), shards=2)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(resolve, ["org/m", "org/m:Q8_0"])
    assert first == second and IMPORT_FORMAT in first.path.parts
    assert capfd.readouterr().err.count("importing as") == 1

    hub.close()
    shutil.rmtree(tmp_path / "cache" / "hub")
    assert resolve("org/m") == first


def test_the_address_of_any_part_or_of_its_folder_names_a_split_model(hub, fetch_in_process):
    folder = hub.commit("org/m")
    write_gguf(folder / "m-Q4_K_M.gguf")
    first, second, _ = write_split(folder / "big" / "m-Q8_0.gguf")
    for page in (f"blob/main/big/{second.name}", "tree/main/big"):
        assert resolve(f"https://huggingface.co/org/m/{page}").path.name == first.name


def test_llama_cpps_copy_is_used_only_if_it_is_the_same(hub, fetch_in_process, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path))
    folder = hub.commit("org/m")
    same, other = (write_gguf(folder / f"m-{name}.gguf", keys={"k": name}).read_bytes() for name in ("Q4_0", "Q8_0"))
    blobs = tmp_path / "models--org--m" / "blobs"
    blobs.mkdir(parents=True)
    (blobs / hashlib.sha256(same).hexdigest()).write_bytes(same)
    (tmp_path / "m-Q8_0.gguf").write_bytes(same)
    assert [resolve(f"org/m:{name}").path.read_bytes() for name in ("Q4_0", "Q8_0")] == [same, other]
    assert hub.downloads == [("m-Q8_0.gguf", 0)]


def test_a_model_that_the_disk_cannot_hold_is_refused_before_its_first_part(hub, fetch_in_process, tmp_path):
    last = write_split(hub.commit("org/m") / "m.gguf")[-1]
    os.truncate(last, 2 * shutil.disk_usage(tmp_path).total)
    with pytest.raises(ModelError, match=r"needs .* MiB in .*set HF_HOME"):
        resolve("org/m")
    assert hub.downloads == []
