"""A start uses the cached copy of exactly what was named. Only `pull` changes that, and only if it succeeds."""

import shutil

import pytest
from huggingface_hub import hf_hub_download

from fitserve.models.errors import ModelError
from fitserve.models.gguf import read_header
from fitserve.models.resolve import resolve
from tests.models.files import write_checkpoint, write_gguf, write_projector

pytestmark = pytest.mark.usefixtures("fetch_in_process")


def publish(hub, version, *quants, revisions=()):
    folder = hub.commit("org/m", *revisions)
    for quant in quants:
        write_gguf(folder / f"m-{quant}.gguf", keys={"version": f"{quant} {version}"})
    return folder


def served(name="org/m:Q4_K_M", **options):
    return read_header(resolve(name, **options).path).metadata["version"]


def pull(name="org/m:Q4_K_M"):
    return served(name, hub_use="update")


def download_elsewhere(file, revision="main"):
    hf_hub_download("org/m", file, revision=revision)


def test_a_start_asks_nothing_of_the_hub_and_a_pull_updates_every_name_of_the_file(hub):
    publish(hub, 1, "Q4_K_M", "Q8_0")
    assert served() == "Q4_K_M 1"
    publish(hub, 2, "Q4_K_M", "Q8_0")
    assert pull("org/m:Q8_0") == "Q8_0 2"
    download_elsewhere("m-Q4_K_M.gguf")

    hub.paths.clear()
    assert (served(), served("org/m"), hub.paths) == ("Q4_K_M 1", "Q4_K_M 1", [])
    assert (pull(), served("org/m")) == ("Q4_K_M 2", "Q4_K_M 2")


@pytest.mark.parametrize("fault", ["damaged on the way", "removed", "no model", "its projector"])
def test_a_failed_update_leaves_the_old_copy_in_use(hub, fault):
    publish(hub, 1, "Q4_K_M")
    assert pull() == "Q4_K_M 1"
    folder = publish(hub, 2, "Q8_0" if fault == "removed" else "Q4_K_M")
    hub.corrupt = fault == "damaged on the way"
    if fault in ("no model", "its projector"):
        (folder / ("m-Q4_K_M.gguf" if fault == "no model" else "mmproj-F16.gguf")).write_bytes(b"<html>")
    with pytest.raises(ModelError, match="the copy in the cache stays in use"):
        pull()
    assert served() == "Q4_K_M 1"


def test_an_import_stays_until_a_pull(hub):
    write_checkpoint(hub.commit("org/m"))
    imported = resolve("org/m")
    publish(hub, 2, "Q4_K_M")
    assert (resolve("org/m"), pull("org/m"), served("org/m")) == (imported, "Q4_K_M 2", "Q4_K_M 2")


def test_a_cache_without_a_record_is_used_and_its_projector_is_added(hub, tmp_path):
    write_projector(publish(hub, 1, "Q4_K_M") / "mmproj-F16.gguf")
    download_elsewhere("m-Q4_K_M.gguf")
    publish(hub, 2, "Q4_K_M")
    assert (served("org/m"), resolve("org/m").projector.name) == ("Q4_K_M 1", "mmproj-F16.gguf")

    shutil.rmtree(tmp_path / "cache" / "fitserve")
    hub.close()
    assert served() == "Q4_K_M 1"


def test_without_the_hub_another_revision_does_not_stand_in(hub):
    publish(hub, "trial", "Q4_K_M", revisions=["trial"])
    publish(hub, 1, "Q4_K_M")
    download_elsewhere("m-Q4_K_M.gguf", "trial")
    hub.close()
    assert served(revision="trial") == "Q4_K_M trial"
    with pytest.raises(ModelError, match="check the network"):
        served()


def test_a_busy_hub_is_asked_again(hub):
    publish(hub, 1, "Q4_K_M")
    hub.refusals += ["/api/models", "m-Q4_K_M.gguf"]
    assert (served(), hub.refusals) == ("Q4_K_M 1", [])
