"""Steering a real server, which must tell one story after each action."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests import rig
from tests.rig.server import wait_until
from tests.rig.story import assert_one_story, serve_truthfully
from tests.serving.support import ALPHABET, complete, hollow, read, real, steer, stream

pytestmark = pytest.mark.slow


def listed(server):
    return [model.id for model in server.client.models.list()]


def test_an_answer_goes_on_through_a_limit_and_an_unload_waits_for_it(tmp_path):
    with real(tmp_path, "-c=2048", mib="600") as server, ThreadPoolExecutor(1) as pool:

        def limit_and_unload():
            steer(server, "/limits", max_vram="100MiB")
            assert 0 < rig.held_mib(tmp_path) <= 100
            unloads.append(pool.submit(steer, server, "/models/unload", model="smollm2-135m"))

        unloads = []
        assert read(stream(server, tokens=26 * 6), limit_and_unload) == ALPHABET * 6
        unloads[0].result()
        assert (rig.held_mib(tmp_path), server.ready()) == (0, True)
        assert_one_story(server)
        assert complete(server, tokens=3).choices[0].text == " a b c"
        assert (server.metric("replays_total"), server.metric("fallbacks_total")) == (1, 0)


def test_each_action_leaves_one_story_and_free_memory_is_fresh_without_nvml(tmp_path):
    rig.set_hidden(tmp_path, 3000)
    with hollow(tmp_path, "llama3-8b", "--no-comeback") as server:
        gpu = server.status()["models"][0]["devices"][0]
        assert gpu["unusable"] / 2**20 == pytest.approx(3000, abs=2) and gpu["free"] < 2**30
        rig.set_tenant(tmp_path, 200)
        wait_until(lambda: server.metric("device_other_programs_bytes", device="SIM0") >= 199 * 2**20)
        for path, body in [
            ("/limits", {"max_vram": "50%"}),
            ("/models/unload", {"model": "llama3-8b"}),
            ("/limits", {"max_vram": None, "margin": "1GiB"}),
            ("/models/load", {"model": "llama3-8b"}),
            ("/models/forget", {}),
        ]:
            steer(server, path, **body)
            assert_one_story(server)
        refused = server.http.post("/limits", json={"max_ram": "10MiB"})
        assert refused.status_code == 400 and "cannot be served with max_ram 10MiB: nothing fits" in refused.text
        assert server.http.get("/limits").json() == {"max_vram": None, "max_ram": None, "margin": "1GiB"}


def test_a_model_that_failed_for_unusable_memory_does_not_show_it_as_free(tmp_path):
    config = tmp_path / "config.toml"
    config.write_text(f'[[models]]\nmodel = "{rig.model("llama3-8b")}"\nload = "demand"\n')
    rig.set_hidden(tmp_path, 13000)
    environment = rig.gpu_environment("16303", tmp_path, hollow=True)
    with serve_truthfully(
        f"--config={config}", "--pin=gpu_layers", "-ngl=99", folder=tmp_path, env=environment
    ) as server:
        assert server.http.post("/models/load", json={"model": "llama3-8b"}).status_code == 503
        gpu = server.status()["models"][0]["devices"][0]
        assert (gpu["unusable"] / 2**20, gpu["free"] / 2**20) == pytest.approx((13000, 3303), abs=2)


def test_the_folder_of_models_is_read_again(tmp_path):
    (folder := tmp_path / "models").mkdir()
    for name in ("first", "second"):
        shutil.copy(rig.model("tiny-sliding"), folder / f"{name}.gguf")
    with serve_truthfully(f"--models-dir={folder}", "--threads=1", folder=tmp_path) as server:
        whole = rig.model("tiny-sliding").read_bytes()
        (folder / "third.gguf").write_bytes(whole[:-1000])
        assert listed(server) == ["first", "second"]
        with pytest.raises(openai.NotFoundError):
            complete(server, [1, 2], model="third")
        (folder / "third.gguf").write_bytes(whole)
        assert complete(server, [1, 2], model="third").model == "third"

        os.renames(folder / "third.gguf", tmp_path / "third.gguf")
        os.renames(folder / "second.gguf", folder / "moved" / "second.gguf")
        assert listed(server) == ["first", "second"]
        wait_until(lambda: not server.workers())
        assert complete(server, [1, 2], model="second").model == "second"

        (folder / "first.gguf").unlink()
        with pytest.raises(openai.NotFoundError):  # and not an answer from the only model that is left
            complete(server, [1, 2], model="first")
        assert [model["id"] for model in server.status()["models"]] == ["second"]
        (tmp_path / "third.gguf").rename(folder / "third.gguf")
        assert steer(server, "/models/load", model="third")["model"] == "third"
