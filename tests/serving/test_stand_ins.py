"""Where a file leaves something out, fitserve finds it in the file or refuses. It does not guess."""

import shutil

import gguf
import pytest

from tests import rig
from tests.cli.support import fitserve
from tests.rig import shapes
from tests.rig.server import serve
from tests.rig.small_models import write_bert, write_projector, write_reranker
from tests.rig.writer import write_hollow
from tests.serving.support import complete, effective

pytestmark = pytest.mark.slow

HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
SMALL = "-c=512", "-t=1"


def without(path, vocabulary, *keys):
    """A thin model whose file lacks these keys: they get other names of the same length."""
    architecture, _, shape, layer = shapes.llama(1, 64, 64, 8, dim=8)
    write_hollow(path, rig.engine_source(), architecture, vocabulary, shape, layer)
    data = path.read_bytes()
    for key in keys:
        assert key.encode() in data
        data = data.replace(key.encode(), key.upper().encode(), 1)
    path.write_bytes(data)
    return path


def test_an_early_llama_3_file_gets_its_own_template_and_its_own_splitting(tmp_path):
    path = without(tmp_path / "m.gguf", "llama-bpe", "tokenizer.chat_template", "tokenizer.ggml.pre")
    with serve(path, *SMALL, folder=tmp_path) as server:
        prompt = server.http.post("/apply-template", json=HELLO).json()["prompt"]
        assert prompt.endswith("user<|end_header_id|>\n\nHi<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n")
        pieces = server.http.post("/tokenize", json={"content": "1234567 a.b", "with_pieces": True}).json()["tokens"]
        assert [token["piece"] for token in pieces] == ["123", "456", "7", " a", ".b"]

        properties = server.http.get("/props").json()
        assert properties["chat_template_caps"]["supports_tools"]
        assert properties["tool_format"] == server.status()["models"][0]["tool_format"] == "generic"
        assert "using llama3, which its vocabulary shows" in server.log() and "the generic one" in server.log()


def test_a_file_that_shows_no_format_only_completes_text(tmp_path):
    with serve(without(tmp_path / "m.gguf", "llama-spm", "tokenizer.chat_template"), *SMALL, folder=tmp_path) as server:
        refusal = server.http.post("/v1/chat/completions", json=HELLO)
        assert refusal.status_code == 400 and "--chat-template" in refusal.json()["error"]["message"]
        assert not server.http.get("/props").json()["chat_template_caps"]["supports_tools"]
        assert complete(server, "Hi", 1).usage.completion_tokens == 1


def test_a_bert_cross_encoder_is_refused_with_a_kind_that_works(tmp_path):
    said = fitserve("plan", write_reranker(tmp_path / "r.gguf", segments=2), status=1).stderr
    assert "BERT cross-encoder" in said and "bge-reranker-v2-m3" in said


def test_an_encoder_needs_its_pooling_and_takes_only_ids_that_are_its_own(tmp_path):
    path = write_bert(tmp_path / "e.gguf")
    assert "--pooling" in fitserve("plan", path, status=1).stderr
    with serve(path, "--pooling=mean", "-t=1", folder=tmp_path) as server:

        def embedded(given, **fields):
            answer = server.http.post("/v1/embeddings", json={"input": given, **fields}).json()
            return answer["error"]["code"] if "error" in answer else pytest.approx(answer["data"][0]["embedding"])

        assert embedded([101, 7592, 102]) == embedded("Hello").expected
        assert embedded([7592]) == embedded([101, 7592]) == embedded([[101, 1, 102], [1]]) == "foreign_token_ids"
        assert len(embedded([7592], own_token_ids=True).expected) == 32


@pytest.mark.parametrize("named", [False, True])
def test_a_projector_that_does_not_load_stops_its_model_only_if_it_was_named(tmp_path, named):
    path = without(tmp_path / "m.gguf", "llama-spm")
    projector = write_projector(tmp_path / "mmproj-m.gguf")
    gguf.GGUFReader(projector, "r+").fields["clip.vision.block_count"].parts[-1][0] = 2
    if named:
        assert projector.name in fitserve("serve", path, f"--projector={projector}", "--port=0", status=1).stderr
        return
    with serve(path, *SMALL, folder=tmp_path) as server:
        assert complete(server, "Hi", 1).usage.completion_tokens == 1
        assert any("cannot see images" in warning for warning in server.status()["models"][0]["warnings"])


def test_a_head_that_is_named_as_the_draft_is_used_wherever_it_lies(tmp_path):
    head = shutil.copy(rig.model("mtp-tiny-headless"), tmp_path / "something.gguf")
    with serve(rig.model("tiny-headless"), f"-md={head}", *SMALL, folder=tmp_path) as server:
        assert complete(server, [5, 6, 7]).usage.completion_tokens == 4
        assert (effective(server, "mtp_enabled"), server.metric("fallbacks_total")) == (1, 0)
