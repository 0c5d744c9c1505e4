import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tests.cli.support import fitserve
from tests.heavy.converted import embedding_model, reference_embeddings, reranking_model
from tests.heavy.support import MAY_BUILD_MODELS, ONE_THREAD
from tests.rig import gpu_environment, model, shapes
from tests.rig.server import serve, wait_until
from tests.rig.writer import write_tiny

pytestmark = MAY_BUILD_MODELS

TEXTS = [
    "The cat sat on the mat.",
    "A kitten rests on a rug.",
    "Interest rates rose by 0.25% in March, the central bank said.",
    "x",
    "Crème brûlée à Zürich, naïve café",
    "東京は日本の首都です。",
    "사과",
    "서울은 한국의 수도입니다",
    "किताब पढ़ो, कुत्ता",
    "def add(a, b):\n\treturn a + b  # sums",
    "  SHOUTING, with   odd spacing!?  ",
    "Memory runs out in the middle of an answer, and the server steps down. " * 12,
]
CONTEXT = 512
LAST_TOKEN = 3  # a kind of pooling
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def reference():
    return np.array(reference_embeddings(TEXTS))


@pytest.fixture(scope="module", params=["cpu", "gpu"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("embeddings")
    env = gpu_environment("4096", folder / "gpu", hollow=False) if request.param == "gpu" else {}
    with serve(embedding_model(), ONE_THREAD, folder=folder, env=env) as server:
        yield server


def embed(server, inputs):
    answer = server.client.embeddings.create(model="minilm", input=inputs, encoding_format="float")
    assert [item.index for item in answer.data] == list(range(len(answer.data)))
    return np.array([item.embedding for item in answer.data])


def assert_match(vectors, reference):
    assert vectors.shape == reference.shape
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-4)
    assert (vectors * reference).sum(axis=1).min() >= 0.999


def test_each_text_matches_the_reference(server, reference):
    assert_match(np.vstack([embed(server, text) for text in TEXTS]), reference)


def test_a_batch_larger_than_the_context_and_the_slots_keeps_its_order(server, reference):
    order = [*range(len(TEXTS)), *[0, 3, 1] * 15, *reversed(range(len(TEXTS)))]
    assert_match(embed(server, [TEXTS[index] for index in order]), reference[order])


def test_base64_holds_the_same_vectors(server, reference):
    # The client asks for base64 by default, but its strict mode would reject that before decoding it.
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    by_default = client.embeddings.create(model="minilm", input=TEXTS)
    assert_match(np.array([item.embedding for item in by_default.data]), reference)
    raw = server.http.post("/v1/embeddings", json={"model": "minilm", "input": TEXTS[0], "encoding_format": "base64"})
    vector = np.frombuffer(base64.b64decode(raw.json()["data"][0]["embedding"]), "<f4")
    assert_match(vector[None], reference[:1])


def test_token_ids_stand_for_their_text(server, reference):
    bodies = [{"model": "minilm", "content": text, "add_special": True} for text in TEXTS[:3]]
    ids = [server.http.post("/tokenize", json=body).raise_for_status().json()["tokens"] for body in bodies]
    assert_match(embed(server, ids), reference[:3])
    assert_match(embed(server, ids[0]), reference[:1])
    usage = server.client.embeddings.create(model="minilm", input=TEXTS[:3], encoding_format="float").usage
    assert usage.prompt_tokens == sum(map(len, ids))


def test_an_input_may_fill_the_context_but_not_exceed_it(server):
    fills = "word " * (CONTEXT - 2)  # two more tokens mark its start and end
    assert embed(server, fills).shape == (1, 384)
    with pytest.raises(openai.BadRequestError, match=f"{CONTEXT} tokens.* {CONTEXT + 1} tokens") as refusal:
        embed(server, ["short", fills + "word"])
    assert refusal.value.code == "context_length_exceeded"


def test_a_text_of_any_length_is_cut_to_the_context_on_request(server):
    fills = "word " * (CONTEXT - 2)
    texts = [fills, fills + "and more " * 400_000, "word" + " " * 50_000 + fills]
    answer = server.http.post("/v1/embeddings", json={"input": texts, "truncate": True}).json()
    assert answer["usage"]["prompt_tokens"] == len(texts) * CONTEXT
    assert_match(np.array([item["embedding"] for item in answer["data"]]), embed(server, [fills] * len(texts)))
    assert "`input[1]`" in server.http.post("/v1/embeddings", json={"input": texts}).json()["error"]["message"]


def test_an_embedding_model_refuses_to_write(server):
    with pytest.raises(openai.BadRequestError, match="embedding"):
        server.client.chat.completions.create(model="minilm", messages=HELLO)


def test_a_batch_outlives_its_worker(server, reference):
    (worker,) = server.workers()
    worker.suspend()  # so that the request is certain to be unfinished
    with ThreadPoolExecutor(1) as pool:
        vectors = pool.submit(embed, server, [[101, 1060, 102], [101, 1060, 102]])  # "x", which needs no tokenizing
        wait_until(lambda: server.metric("requests_running"))
        worker.kill()
        assert_match(vectors.result(), reference[[3, 3]])
    assert server.status()["models"][0]["worker_restarts"] == 1


def test_a_chat_model_and_an_embedding_model_stay_on_one_card(tmp_path):
    env = gpu_environment("16303", tmp_path / "gpu", hollow=True)
    with serve(model("llama3-8b"), embedding_model(), ONE_THREAD, folder=tmp_path, env=env) as server:
        for _ in range(3):
            answer = server.client.chat.completions.create(model="llama3-8b", messages=HELLO, max_tokens=4)
            assert answer.usage.completion_tokens == 4
            assert embed(server, TEXTS).shape == (len(TEXTS), 384)
        statuses = server.status()["models"]
    for status, layers in zip(statuses, (33, 7), strict=True):
        assert (status["state"], status["evictions"], status["degraded"]) == ("ready", 0, False)
        assert status["load_attempts"].get("loaded") == 1
        assert not status["load_attempts"].get("failed")
        assert status["effective"]["gpu_layers"] == layers
    assert statuses[0]["effective"]["context"] < 131072  # so the card was worth competing for


def test_inputs_packed_into_a_decoder_do_not_see_each_other(tmp_path):
    """Unlike an encoder, such a model (Qwen3-Embedding is one) has a cache."""
    architecture, vocabulary, keys, layer = shapes.llama(layers=2, embd=64, width=128, heads=8)
    write_tiny(tmp_path / "decoder.gguf", architecture, vocabulary, keys | {"pooling_type": LAST_TOKEN}, layer)
    inputs = [[*np.random.default_rng(length).integers(256, size=length).tolist(), 1] for length in (4, 40, 500, 7)]
    with serve(tmp_path / "decoder.gguf", "--context=512", ONE_THREAD, folder=tmp_path) as server:
        alone = np.vstack([embed(server, ids) for ids in inputs])
        assert_match(embed(server, inputs), alone)
    assert np.triu(alone @ alone.T, 1).max() < 0.99  # so what comes before the last token counts


def test_a_real_bert_cross_encoder_is_refused():
    assert "is a BERT cross-encoder" in fitserve("plan", reranking_model(), status=1).stderr
