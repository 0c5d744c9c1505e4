"""`serve --library`, with a hub on loopback and a store of Ollama's."""

import shutil

import openai
import pytest

from tests import rig
from tests.cli.support import fitserve, fitserve_process
from tests.models.conftest import home, hub  # noqa: F401
from tests.models.files import put_in_ollama
from tests.rig.server import serve, wait_until
from tests.serving.support import complete

pytestmark = pytest.mark.slow

IDS, SMALL = [1, 2, 3], ("-c=512", "-t=1")
HELLO = [{"role": "user", "content": "Hello"}]


def publish(hub, **files):  # noqa: F811
    commit = hub.commit("org/Tiny-GGUF")
    for quant, model in files.items():
        shutil.copy(rig.model(model), commit / f"Tiny-{quant}.gguf")


def listed(server):
    return [model.id for model in server.client.models.list()]


def logprobs(server, name):
    return complete(server, IDS, 1, name, logprobs=0, temperature=0).choices[0].logprobs.token_logprobs


def test_it_starts_empty_and_follows_pull_an_update_and_rm(tmp_path, hub):  # noqa: F811
    (tmp_path / "empty").mkdir()
    state = {"FITSERVE_STATE_DIR": str(tmp_path / "state")}
    with serve("--library", f"--models-dir={tmp_path / 'empty'}", *SMALL, folder=tmp_path) as server:
        assert listed(server) == []
        publish(hub, Q4_K_M="tiny-sliding")
        with pytest.raises(openai.NotFoundError, match="fitserve pull"):
            complete(server, IDS, model="org/Tiny-GGUF")
        assert hub.paths == []

        fitserve_process("pull", "org/Tiny-GGUF", env=state)
        first = pytest.approx(logprobs(server, "org/Tiny-GGUF"), abs=0.01)
        assert complete(server, IDS, model="TINY:latest").model == "org/Tiny-GGUF:Q4_K_M"

        publish(hub, Q4_K_M="tiny-dense")
        fitserve_process("pull", "org/Tiny-GGUF", env=state)
        assert logprobs(server, "tiny") != first

        fitserve("rm", "org/Tiny-GGUF", "--yes", env=state)
        wait_until(lambda: not server.workers())
        assert listed(server) == []


def test_a_hundred_models_are_listed_without_a_worker(tmp_path, home):  # noqa: F811
    for number in range(100):
        put_in_ollama(tmp_path / "ollama", f"m{number}:1b", rig.model("tiny-sliding"), blob=f"{number:064}")
    with serve("--library", folder=tmp_path, env={"HF_HOME": str(tmp_path / "cache")}) as server:
        assert len(listed(server)) == len(server.http.get("/api/tags").json()["models"]) == 100
        assert {model["engine"] or None for model in server.status()["models"]} == {None}
        assert not server.workers()


def test_modelfiles_on_one_blob_share_a_worker(tmp_path, home):  # noqa: F811
    store, weights = tmp_path / "ollama", rig.model("smollm2-135m")
    put_in_ollama(store, "smol:latest", weights, params={"temperature": 0, "num_predict": 2})
    put_in_ollama(store, "pirate:latest", weights, system="Talk like a pirate.", params={"num_predict": 3})
    with serve("--installed-models", *SMALL, folder=tmp_path) as server:
        answers = [server.client.chat.completions.create(model=name, messages=HELLO) for name in ("smol", "pirate")]
        assert [(answer.model, answer.usage.completion_tokens) for answer in answers] == [
            ("smol:latest", 2),
            ("pirate:latest", 3),
        ]
        assert len(server.workers()) == 1

        def prompt(name):
            return server.http.post("/apply-template", json={"model": name, "messages": HELLO}).json()["prompt"]

        assert "pirate" in prompt("pirate") and "pirate" not in prompt("smol")
        shown = server.http.post("/api/show", json={"model": "pirate"}).json()
        assert shown["system"] == "Talk like a pirate." and shown["parameters"].split()[-2:] == ["num_predict", "3"]
