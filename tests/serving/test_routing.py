"""Which model answers to which name."""

import shutil

import openai
import pytest

from tests import rig
from tests.cli.support import fitserve
from tests.rig import shapes
from tests.rig.server import serve
from tests.rig.writer import write_tiny
from tests.serving.support import complete

pytestmark = pytest.mark.slow

IDS, SMALL = [1, 2, 3], ("-c=512", "-t=1")
LAST_TOKEN = 3  # a kind of pooling


def put(folder, **models):
    folder.mkdir(parents=True, exist_ok=True)
    for name, model in models.items():
        (folder / f"{name}.gguf").symlink_to(rig.model(model))
    return folder


def write_embedder(path):
    architecture, vocabulary, keys, layer = shapes.TINY["tiny-dense"]
    write_tiny(path, architecture, vocabulary, keys | {"pooling_type": LAST_TOKEN}, layer)


def answer_of(server, id):
    return complete(server, IDS, 1, id, logprobs=0).choices[0].logprobs.token_logprobs


def test_a_folder_with_one_file_answers_only_to_its_name_and_an_id_keeps_its_weights(tmp_path):
    folder = put(tmp_path / "models" / "z", m="tiny-sliding").parent
    with serve(f"--models-dir={folder}", *SMALL, folder=tmp_path) as server:
        with pytest.raises(openai.NotFoundError, match="'other'"):
            complete(server, IDS, model="other")
        assert complete(server, IDS, model="any").model == "m"
        before = pytest.approx(answer_of(server, "m"), abs=0.01)

        put(folder / "a", m="tiny-dense")
        assert answer_of(server, "a/m") != before and answer_of(server, "m") == before
    with serve(f"--models-dir={folder}", *SMALL, folder=tmp_path) as server:
        assert sorted(model.id for model in server.client.models.list()) == ["a/m", "z/m"]


@pytest.mark.parametrize(("flags", "writer"), [((), "b"), (("--default-model=c",), "c")])
def test_no_name_goes_to_the_default_or_the_first_that_can_do_the_task(tmp_path, flags, writer):
    folder = put(tmp_path / "models", b="tiny-sliding", c="tiny-dense")
    write_embedder(folder / "a.gguf")
    with serve(f"--models-dir={folder}", *SMALL, *flags, folder=tmp_path) as server:
        assert complete(server, IDS, model="any").model == writer
        assert server.http.post("/v1/completions", json={"prompt": IDS, "max_tokens": 1}).json()["model"] == writer
        assert server.http.post("/v1/embeddings", json={"input": IDS}).json()["model"] == "a"
        if flags:
            (folder / "c.gguf").unlink()
            with pytest.raises(openai.NotFoundError, match="--default-model 'c'"):
                complete(server, IDS, model="any")


def test_chat_takes_a_running_server_only_if_it_has_the_same_files(tmp_path):
    real, namesake = rig.model("smollm2-135m"), tmp_path / "other" / "smollm2-135m.gguf"
    namesake.parent.mkdir()
    shutil.copy(rig.model("tiny-dense"), namesake)
    (tmp_path / "link.gguf").symlink_to(real)
    with serve(real, *SMALL, folder=tmp_path) as server:
        assert complete(server, model="whatever").model == "smollm2-135m"
        flags = f"--port={server.port}", f"--state-dir={tmp_path}", "--temperature=0", "--max-tokens=2", *SMALL

        said = fitserve("chat", tmp_path / "link.gguf", *flags, typed="Tell me a story.").stderr
        assert "--max-tokens" in said and "context" not in said
        assert server.metric("requests_total", route="/v1/chat/completions") == 1

        assert "no chat template" in fitserve("chat", namesake, *flags, typed="Hi", status=1).stderr
        assert server.metric("requests_total", route="/v1/chat/completions") == 1


def test_a_default_that_names_no_model_is_an_error(tmp_path):
    models = rig.model("tiny-sliding"), rig.model("tiny-dense")
    said = fitserve("serve", *models, "--default-model=tiny", f"--state-dir={tmp_path}", status=1).stderr
    assert "tiny-dense" in said
