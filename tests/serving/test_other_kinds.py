"""Adapters, reranking and filling in the middle, on tiny models that really compute."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import rig
from tests.cli.support import fitserve
from tests.rig.small_models import write_adapter, write_coder, write_reranker
from tests.rig.story import serve_truthfully
from tests.serving.support import kill_worker

pytestmark = pytest.mark.slow

PROMPT = list(range(20, 140))
EXACT = "-t=1", "-c=1024", "--kv-type=f32", "-fa=off"


def post(server, path, **body):
    return server.http.post(path, json=body).raise_for_status().json()


def logprobs(server, **fields):
    done = post(server, "/completion", prompt=PROMPT, n_predict=3, n_probs=3, temperature=0, **fields)
    found = [other["logprob"] for token in done["completion_probabilities"] for other in token["top_logprobs"]]
    return pytest.approx(found, abs=2e-3), done["timings"]["cache_n"]


def test_an_adapter_acts_at_each_requests_scale_and_shares_no_prefix_with_another(tmp_path):
    base = rig.model("tiny-sliding")
    merged = shutil.copy(base, tmp_path / "merged.gguf")
    adapter = write_adapter(tmp_path / "adapter.gguf", base, merged=merged, scale=0.5)
    entries = [f'model = "{base}"\nid = "base"', f'model = "{merged}"', f'model = "{base}"\nlora = "adapter.gguf:0.5"']
    (tmp_path / "c.toml").write_text("".join(f"[[models]]\n{entry}\n" for entry in entries))
    with serve_truthfully(f"--config={tmp_path / 'c.toml'}", "--disk-cache=64MiB", *EXACT, folder=tmp_path) as server:
        plain, half = (logprobs(server, model=name)[0].expected for name in ("base", "merged"))
        assert plain != pytest.approx(half, abs=0.02)

        def adapted(scale=None):
            return logprobs(
                server, model="tiny-sliding", **{} if scale is None else {"lora": [{"id": 0, "scale": scale}]}
            )

        assert [adapted(), adapted(0)] == [(half, 0), (plain, 0)]
        assert adapted(0)[1] > 0 and adapted(0.5)[0] == half
        with ThreadPoolExecutor(6) as pool:
            assert [found for found, _ in pool.map(adapted, [0, 0.5] * 3)] == [plain, half] * 3
        assert server.http.get("/lora-adapters?model=tiny-sliding").json() == [
            {"id": 0, "path": adapter.name, "scale": 0.5}
        ]
        refusal = server.http.post(
            "/completion", json={"model": "base", "prompt": [1], "lora": [{"id": 0, "scale": 1}]}
        )
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "lora")


def test_an_adapter_is_in_the_plan_and_outlives_its_worker(tmp_path):
    base, env = rig.model("tiny-sliding"), rig.gpu_environment("512", tmp_path, hollow=False)
    adapter = write_adapter(tmp_path / "adapter.gguf", base)
    without = json.loads(fitserve("plan", base, "--json", *EXACT, env=env).stdout)["memory"][0]
    with serve_truthfully(base, f"--lora={adapter}", *EXACT, folder=tmp_path, env=env) as server:
        predicted, actual = (server.status()["models"][0]["attempts"][0][name][0] for name in ("predicted", "actual"))
        assert predicted["weights"] - without["weights"] == pytest.approx(adapter.stat().st_size, rel=0.05)
        assert without["compute"] < predicted["compute"] >= actual["compute"]
        before = logprobs(server)[0].expected
        kill_worker(server)
        assert logprobs(server)[0] == before
    assert "adapts a gemma4 model" in fitserve("plan", rig.model("tiny-recurrent"), "--lora", adapter, status=1).stderr


def test_reranking_scores_each_pair_by_itself(tmp_path):
    documents = ["a small cat", "the weather in spring [SEP] is mild", "", "dogs"]
    with serve_truthfully(write_reranker(tmp_path / "r.gguf"), "-t=1", folder=tmp_path) as server:
        ranked = post(server, "/v1/rerank", query="pets", documents=documents, return_documents=True)["results"]
        scores = [result["relevance_score"] for result in ranked]
        assert scores == sorted(set(scores), reverse=True) and len(scores) == 4
        for result in ranked:
            alone = post(server, "/rerank", query="pets", texts=[result["document"]["text"]])
            assert alone == [{"index": 0, "score": pytest.approx(result["relevance_score"], abs=1e-3)}]
            assert documents[result["index"]] == result["document"]["text"]
        best = post(server, "/v1/rerank", query="pets", documents=["dogs", "cats"], top_n=1)
        assert (len(best["results"]), best["usage"]["prompt_tokens"]) == (
            1,
            2 * len(["[CLS]", "pets", "[SEP]", "dogs", "[SEP]"]),
        )
        cut = post(server, "/v2/rerank", query="pets", documents=["dogs " * 600, "dogs " * 508])
        first, second = (result["relevance_score"] for result in cut["results"])
        assert 0 < first == pytest.approx(second) and first < 1
        assert cut["meta"]["warnings"] == ["documents[0] was cut to 508 tokens"]
        assert "/v1/rerank" in server.http.post("/v1/embeddings", json={"input": "a"}).json()["error"]["message"]


def test_the_middle_is_asked_for_in_the_models_own_tokens(tmp_path):
    with serve_truthfully(write_coder(tmp_path / "c.gguf"), *EXACT, folder=tmp_path) as server:
        fields = {
            "input_prefix": "a =",
            "prompt": " f(",
            "input_suffix": ")<fim_middle>",
            "temperature": 0,
            "n_predict": 4,
        }
        done = post(server, "/infill", **fields)
        assert done["prompt"] == "<fim_prefix>a = f(<fim_suffix>)<fim_middle><fim_middle>"
        assert done["tokens_evaluated"] > len(post(server, "/tokenize", content=done["prompt"])["tokens"])
        same = post(
            server, "/v1/completions", prompt="a = f(", suffix=fields["input_suffix"], temperature=0, max_tokens=4
        )
        assert same["choices"][0]["text"] == done["content"]
        with_file = post(server, "/infill", **fields, input_extra=[{"filename": "f.py", "text": "def f(): ..."}])
        assert "def f(): ..." in with_file["prompt"]
