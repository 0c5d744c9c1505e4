"""On the real engine, a context grows on demand, and conversations outlive whatever reloads the model."""

import random

import pytest

from tests import rig
from tests.rig.server import wait_until
from tests.rig.story import serve_truthfully
from tests.serving.support import NO_END, complete, effective, hollow, kill_worker, steer

HISTORY = random.Random(0).choices(range(20, 256), k=1500)


def cached(answer):
    return answer.usage.prompt_tokens_details.cached_tokens


def test_an_answer_goes_on_past_the_card_and_reads_nothing_again(tmp_path):
    with hollow(tmp_path, "llama3-8b", "-c=32768", "--no-repack", mib="5632") as server:
        allocated = int(effective(server, "context_tokens"))
        assert allocated < 16384 and not effective(server, "cpu_ffn_layers")
        assert server.client.models.list().data[0].max_model_len == server.metric("context_reachable_tokens") == 32768
        answer = complete(server, [100] * (allocated - 2), 5, logit_bias=NO_END)
        assert (answer.usage.completion_tokens, server.metric("recomputed_tokens_total")) == (5, 0)
        assert effective(server, "context_tokens") > allocated and effective(server, "cpu_ffn_layers") <= 3
        assert server.metric("refit_pause_seconds_count") == 1 and "answers pause for about" in server.log()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tiny-dense", "tiny-sliding", "tiny-recurrent"])
def test_a_conversation_outlives_a_limit_an_unload_and_a_crash_and_reaches_no_disk(tmp_path, model):
    env = rig.gpu_environment("400", tmp_path, hollow=False)
    flags = "--threads=1", "--kv-type=f32", "--flash-attn=off", "-c=4096"

    def turn(length, **fields):
        answer = complete(server, HISTORY[:length], 1, logprobs=0, **fields)
        return cached(answer), answer.choices[0].logprobs.token_logprobs[0]

    def crash():
        complete(server, HISTORY[500:700], 1)  # which sends the conversation to the host
        kill_worker(server)
        wait_until(lambda: server.metric("worker_restarts_total"))

    with serve_truthfully(rig.model(model), *flags, folder=tmp_path, env=env) as server:
        turn(1000)
        reloads = [
            lambda: steer(server, "/limits", max_vram="1MiB"),
            lambda: steer(server, "/limits", max_vram=None),
            lambda: steer(server, "/models/unload", model=model),
            crash,
        ]
        for index, reload in enumerate(reloads):
            length = 1100 + 100 * index
            loads = server.metric("load_attempts_total", outcome="loaded")
            reload()
            reused, logprob = turn(length)
            assert (reused, server.metric("load_attempts_total", outcome="loaded")) == (length - 100, loads + 1)
            assert logprob == pytest.approx(turn(length, extra_body={"cache_prompt": False})[1], abs=0.01)
    assert not list(tmp_path.rglob("*.conversation"))


@pytest.mark.slow
def test_a_replaced_file_gets_none_of_the_old_ones_conversations(tmp_path):
    path = tmp_path / "model.gguf"
    path.write_bytes(rig.model("tiny-dense").read_bytes())
    with serve_truthfully(path, "--threads=1", "-c=4096", folder=tmp_path) as server:
        complete(server, HISTORY[:1000], 1)
        steer(server, "/models/unload", model="model")
        path.touch()
        assert cached(complete(server, HISTORY[:1100], 1)) == 0
