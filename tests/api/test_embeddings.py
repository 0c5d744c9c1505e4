"""The forms of /v1/embeddings. The scripted vector is (the input's length, 0.5)."""

import math
import struct

import pytest
from msgspec.structs import replace

from fitserve.protocol.errors import ContextExceededError
from tests.api.scripted import CONTEXT, ScriptedModel, model_info

SHORT_CONTEXT = 16


@pytest.mark.parametrize("encoding", [{"encoding_format": "float"}, {}], ids=["float", "base64"])
@pytest.mark.parametrize(
    ("given", "lengths"), [("abc", [3]), (["a", "bc"], [1, 2]), ([7, 8], [2]), ([[7], [8, 9, 10]], [1, 3])]
)
def test_inputs_and_encodings(stage, given, lengths, encoding):
    # Strict validation would see the base64 before the client has decoded it.
    client = stage.client.copy(_extra_kwargs={"_strict_response_validation": bool(encoding)})
    answer = client.embeddings.create(model="sizer", input=given, dimensions=2, **encoding)
    assert [(one.index, one.embedding) for one in answer.data] == [(i, [n, 0.5]) for i, n in enumerate(lengths)]
    assert answer.usage.prompt_tokens == sum(lengths)


@pytest.mark.parametrize("encoding", [{"encoding_format": "float"}, {}], ids=["float", "base64"])
def test_fewer_dimensions_have_unit_length(stage, encoding):
    client = stage.client.copy(_extra_kwargs={"_strict_response_validation": bool(encoding)})
    assert client.embeddings.create(model="sizer", input="abc", dimensions=1, **encoding).data[0].embedding == [1]


@pytest.mark.parametrize("field", ["content", "input"])
def test_llama_servers_route(stage, field):
    answer = stage.http.post("/embedding", json={"model": "sizer", field: ["a", "bc"]}).json()
    assert answer == [{"index": 0, "embedding": [[1, 0.5]]}, {"index": 1, "embedding": [[2, 0.5]]}]


@pytest.fixture
def seen(stage, monkeypatch):
    """What "sizer" is given to compute, with a context that cannot grow. Its score is the input's length."""
    texts = []

    async def embed(self, inputs):
        longest = max(len(prompt.ids) for prompt in inputs)
        if longest > SHORT_CONTEXT:
            raise ContextExceededError(SHORT_CONTEXT, longest)
        texts.extend(bytes(prompt.ids.tolist()).decode() for prompt in inputs)
        return [struct.pack("<f", len(prompt.ids) / 10) for prompt in inputs]

    monkeypatch.setattr(ScriptedModel, "embed", embed)
    return texts


@pytest.fixture
def become(stage, monkeypatch):
    def change(**fields):
        monkeypatch.setattr(stage.models._models["sizer"], "info", replace(model_info(embedding=True), **fields))

    return change


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (["a", "b" * 17, "c", "d" * 99], "16 tokens, but `input[1]` has 17 tokens. Later inputs that are too long: 1."),
        ("b" * 17, "but `input` has 17 tokens. Shorten"),
        (["a", "b", ""], "`input[2]` is empty"),
        ([[1], [256]], "`input[1]` has token id 256"),
    ],
)
def test_a_refusal_names_the_input(stage, seen, given, words):
    answer = stage.http.post("/v1/embeddings", json={"model": "sizer", "input": given})
    assert answer.status_code == 400 and words in answer.json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate": True}, "<" + "x" * 15),
        ({"truncate_prompt_tokens": -1}, "<" + "x" * 15),
        ({"truncate_prompt_tokens": 99}, "<" + "x" * 15),
        ({"truncate_prompt_tokens": 3}, "<xx"),
        ({"truncate_prompt_tokens": 3, "truncation_side": "left"}, "xx>"),
        ({"truncate": True, "truncation_direction": "Left"}, "x" * 15 + ">"),
    ],
)
def test_long_inputs_are_cut_on_request(stage, seen, fields, kept):
    body = {"model": "sizer", "input": ["ab", "<" + "x" * 20 * CONTEXT + ">"], **fields}
    assert stage.http.post("/v1/embeddings", json=body).json()["usage"]["prompt_tokens"] == 2 + len(kept)
    assert seen == ["ab", kept]


def test_a_cut_keeps_the_special_tokens(stage, seen, become):
    become(special_ids=(list(b"["), list(b"]")))
    body = {"model": "sizer", "input": list(b"[abcdef]")}
    stage.http.post("/v1/embeddings", json=body | {"truncate_prompt_tokens": 4})
    stage.http.post("/v1/embeddings", json=body | {"truncate_prompt_tokens": 4, "truncation_side": "left"})
    assert seen == ["[ab]", "[ef]"]
    refusal = stage.http.post("/v1/embeddings", json=body | {"truncate_prompt_tokens": 2})
    assert "Nothing of `input` would be left" in refusal.json()["error"]["message"]


@pytest.mark.parametrize(
    "layout", [{"rerank_template": "[{query}|{document}]"}, {"pair_tokens": (list(b"["), list(b"|"), list(b"]"))}]
)
def test_reranking_cuts_only_the_document(stage, seen, become, layout):
    become(reranks=True, **layout)
    body = {"model": "sizer", "query": "why", "documents": ["so", "abcdefghijklmnop"]}
    assert "`documents[1]` has 22 tokens" in stage.http.post("/v1/rerank", json=body).json()["error"]["message"]
    for route, fields, kept in [
        ("/v1/rerank", {"truncate": True}, "abcdefghij"),
        ("/v1/rerank", {"max_tokens_per_doc": 3}, "abc"),
        ("/v2/rerank", {}, "abcdefghij"),
        ("/v2/rerank", {"max_tokens_per_doc": 3}, "abc"),
    ]:
        stage.http.post(route, json=body | fields).raise_for_status()
        assert seen[-2:] == ["[why|so]", f"[why|{kept}]"]
    refusal = stage.http.post("/v2/rerank", json=body | {"query": "why" * 9})
    assert refusal.status_code == 400 and "shorten the query" in refusal.json()["message"]


@pytest.mark.parametrize(("architecture", "best"), [("bert", 1 / (1 + math.exp(-0.4))), ("qwen3", 0.4)])
def test_coheres_scores_lie_between_0_and_1(stage, seen, become, architecture, best):
    become(reranks=True, architecture=architecture)
    body = {"model": "sizer", "query": "q", "documents": ["a", "bcde", "fg"], "top_n": 2, "max_tokens_per_doc": 3}
    answer = stage.http.post("/v2/rerank", json=body).json()
    assert [result["index"] for result in answer["results"]] == [1, 2]
    assert answer["results"][0]["relevance_score"] == pytest.approx(best)
    assert answer["meta"]["warnings"] == ["documents[1] was cut to 3 tokens"]
