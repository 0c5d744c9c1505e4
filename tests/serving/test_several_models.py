import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import openai
import pytest

from tests import rig
from tests.cli.support import fitserve
from tests.rig.server import wait_until
from tests.rig.story import serve_truthfully
from tests.serving.support import complete


def several(folder, *arguments, mib="16303"):
    return serve_truthfully(*arguments, "--threads=1", folder=folder, env=rig.gpu_environment(mib, folder, hollow=True))


def states(server):
    return {model["id"]: model["state"] for model in server.status()["models"]}


def configured(folder, *entries):
    lines = (f'[[models]]\nmodel = "{rig.model(model)}"\n{keys}\n' for model, keys in entries)
    (folder / "config.toml").write_text("".join(lines))
    return several(folder, f"--config={folder / 'config.toml'}")


@pytest.mark.slow
def test_three_models_take_turns_on_one_card_and_none_is_degraded(tmp_path):
    names = ["llama3-8b", "gemma4-12b", "qwen35-9b-1m"]
    with several(tmp_path, *map(rig.model, names), "-c=65536") as server, ThreadPoolExecutor(5) as pool:
        answers = pool.map(
            lambda name: complete(server, model=name, tokens=30, extra_body={"ignore_eos": True}), names * 2
        )
        assert [(answer.model, answer.usage.completion_tokens) for answer in answers] == [
            (name, 30) for name in names * 2
        ]
        assert server.metric("evictions_total") >= 1
        assert (server.metric("fallbacks_total"), server.metric("replays_total")) == (0, 0)


@pytest.mark.slow
def test_models_that_stay_together_share_the_card(tmp_path):
    with several(tmp_path, rig.model("llama3-8b"), rig.model("qwen35-9b-1m")) as server:
        assert set(states(server).values()) == {"ready"}
        assert all(model["effective"]["context"] > 32768 for model in server.status()["models"])
        assert all(model["effective"]["gpu_layers"] == 33 for model in server.status()["models"])


@pytest.mark.slow
def test_aliases_unknown_names_loading_on_demand_and_unloading(tmp_path):
    entries = (
        ("llama3-8b", 'aliases = ["gpt-4"]\nload = "demand"\nidle_unload = 0.5'),
        ("tiny-sliding", 'load = "demand"'),
    )
    with configured(tmp_path, *entries) as server:
        assert not server.workers()
        with pytest.raises(openai.NotFoundError, match="llama3-8b, tiny-sliding"):
            complete(server, model="nobody")
        assert complete(server, model="gpt-4").model == "llama3-8b"
        wait_until(lambda: not server.workers())
        gpu = server.status()["models"][0]["devices"][0]
        assert (gpu["free"], gpu["other_programs"]) == (gpu["total"], 0)
        assert complete(server, model="llama3-8b").usage.completion_tokens == 4


def test_a_wrong_estimate_evicts_an_idle_model_before_it_degrades_the_newcomer(tmp_path):
    rig.set_hidden(tmp_path, 5000)
    entries = [("llama3-8b", f'id = "{name}"\ncontext = 16384\nload = "demand"') for name in "ab"]
    with configured(tmp_path, *entries) as server:
        for name in "abab":  # the last two start from the ledger
            complete(server, model=name)
            assert [model for model, state in states(server).items() if state == "ready"] == [name], server.log()
            assert server.metric("degraded", model=name) == 0
        assert server.metric("load_attempts_total", outcome="failed") <= 2


@pytest.mark.slow
def test_a_longer_prompt_evicts_an_idle_model_before_it_moves_layers(tmp_path):
    with configured(
        tmp_path, ("llama3-8b", 'id = "a"'), ("llama3-8b", 'id = "b"\ncontext = 32768\nkv_type = "q8_0"')
    ) as server:
        assert states(server) == {"a": "ready", "b": "ready"}
        assert complete(server, [5] * 80000, 1, model="a").usage.prompt_tokens == 80000
        assert states(server) == {"a": "ready", "b": "unloaded"}
        assert server.metric("gpu_layers", model="a", stage="effective") == 33


@pytest.mark.slow
def test_one_models_failure_leaves_the_others_serving(tmp_path):
    (tmp_path / "broken.gguf").write_bytes(b"GGUF")
    with several(tmp_path, tmp_path / "broken.gguf", rig.model("llama3-8b")) as server:
        assert complete(server, model="llama3-8b").usage.completion_tokens == 4
        with pytest.raises(openai.InternalServerError, match=r"broken\.gguf"):
            complete(server, model="broken")


@pytest.mark.slow
def test_a_folders_models_are_served_by_name(tmp_path):
    (tmp_path / "models").mkdir()
    for name in ("tiny-sliding", "tiny-recurrent"):
        (tmp_path / "models" / f"{name}.gguf").symlink_to(rig.model(name))
    (tmp_path / "models" / "latin-\udce9.gguf").symlink_to(rig.model(name))
    with serve_truthfully(f"--models-dir={tmp_path / 'models'}", "-c=512", folder=tmp_path) as server:
        assert sorted(model.id for model in server.client.models.list()) == ["tiny-recurrent", "tiny-sliding"]
        assert complete(server, [1, 2, 3], model="tiny-recurrent").usage.completion_tokens == 4
    assert "its path is not valid UTF-8" in server.log()


@pytest.mark.slow
def test_a_request_never_starts_a_download(tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    asked = []
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "hf")}
        with serve_truthfully(
            "org/absent", rig.model("tiny-sliding"), "--load=demand", folder=tmp_path, env=env
        ) as server:
            at_start = len(asked)
            with pytest.raises(openai.InternalServerError, match="could not be downloaded"):
                complete(server, model="absent")
            assert len(asked) == at_start > 0
        hub.shutdown()


@pytest.mark.slow
def test_ollamas_models_are_listed_and_served_by_name(tmp_path):
    digest, manifest = "0" * 64, tmp_path / "ollama/manifests/registry.ollama.ai/library/tiny/latest"
    blob = tmp_path / f"ollama/blobs/sha256-{digest}"
    for path in (manifest, blob):
        path.parent.mkdir(parents=True)
    blob.symlink_to(rig.model("tiny-sliding"))
    manifest.write_text(
        json.dumps({"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}]})
    )
    env = {"OLLAMA_MODELS": str(tmp_path / "ollama"), "HOME": str(tmp_path)}
    assert "tiny:latest" in fitserve("list", env=env).stdout
    with serve_truthfully("--installed-models", "-c=512", folder=tmp_path, env=env) as server:
        assert complete(server, [1, 2, 3], model="tiny:latest").usage.completion_tokens == 4
