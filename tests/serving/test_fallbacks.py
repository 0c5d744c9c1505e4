"""The real engine fails on the simulated GPU, and the server steps down."""

import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests import rig
from tests.rig.story import serve_truthfully
from tests.serving.support import ALPHABET, complete, effective, hollow, in_workers, read, real, slow, stream


def test_eight_clients_at_once_get_paris(tmp_path):
    def ask(streamed):
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.client.chat.completions.create(
            model="any", messages=messages, temperature=0, max_tokens=12, stream=streamed
        )
        return (
            "".join(c.choices[0].delta.content or "" for c in reply) if streamed else reply.choices[0].message.content
        )

    with real(tmp_path) as server, ThreadPoolExecutor(8) as pool:
        assert all("Paris" in answer for answer in pool.map(ask, [True, False] * 4))
        assert server.metric("degraded") == 0
        assert "llama_model_loader" not in server.log()


def test_a_cache_that_fails_is_one_log_line_one_retry_and_a_metric(tmp_path):
    rig.set_hidden(tmp_path, 4096)
    with hollow(tmp_path, "llama3-8b", "--no-grow-context") as server:
        context = int(effective(server, "context_tokens"))
        assert 55000 < context < server.metric("context_tokens", stage="requested")
        assert (
            server.metric("fallbacks_total", cause="kv_cache", setting="context")
            == server.metric("fallbacks_total")
            == 1
        )
        assert [server.metric("load_attempts_total", outcome=outcome) for outcome in ("failed", "loaded")] == [1, 1]
        assert server.metric("degraded") == 1
        (line,) = (line for line in server.log().splitlines() if "fallback" in line)
        assert re.search(
            rf"could not allocate [\d,]+ MiB for the cache on SIM0; context [\d,]+ -> {context:,} \[", line
        )
        with pytest.raises(
            openai.BadRequestError, match=rf"{context} tokens.*70000 tokens.*fallback.*kv_cache"
        ) as refusal:
            complete(server, [5] * 70000)
        assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("cause", "setting", "model", "flags", "hidden", "knobs"),
    [
        ("compute", "ubatch", "llama3-8b", ["-c=65536", "-ub=4096"], 3072, {}),
        slow("recurrent_state", "context", "qwen35-9b-1m", ["-c=131072", "-np=64", "--kv-type=f16"], 6000, {}),
        slow("weights", "cpu_ffn_layers", "llama3-8b", ["-c=2048", "-ub=32"], 12300, {}),
        ("runtime_oom", "ubatch", "llama3-8b", [], 0, {"pool_kib": 4096}),
    ],
)
def test_a_wrong_estimate_costs_one_retry(tmp_path, cause, setting, model, flags, hidden, knobs):
    rig.set_hidden(tmp_path, hidden)
    with hollow(tmp_path, model, *flags, knobs=knobs) as server:
        assert complete(server).usage.completion_tokens == 4
        assert server.metric("fallbacks_total", cause=cause, setting=setting) == 1, server.log()
        assert server.metric("load_attempts_total") == 2


@pytest.mark.slow
def test_a_pool_many_times_too_large_is_escaped_in_few_attempts(tmp_path):
    with hollow(tmp_path, "llama3-8b", "-ub=4096", mib="12288,8192", knobs={"pool_kib": 6144}) as server:
        assert complete(server).usage.completion_tokens == 4
        assert server.metric("load_attempts_total") <= 4, server.log()
        assert effective(server, "gpu_layers") == 33


@pytest.mark.slow
@pytest.mark.parametrize(("most_seconds", "replays"), [(1000, 0), (0, 1)])
def test_a_proof_too_slow_for_a_full_ubatch_leaves_that_to_replay(tmp_path, most_seconds, replays):
    env = rig.gpu_environment("4096", tmp_path, hollow=False, pool_kib=6144)
    env |= in_workers(tmp_path, f"from fitserve.engine.measure import proof; proof.MOST_SECONDS = {most_seconds}")
    flags = "--threads=1", "-c=2048", "-ub=1024", "-ngl=2"
    with serve_truthfully(rig.model("tiny-sliding"), *flags, folder=tmp_path, env=env) as server:
        assert complete(server, [5] * 1500).usage.completion_tokens == 4
        assert (effective(server, "ubatch_tokens"), server.metric("replays_total")) == (512, replays)


@pytest.mark.slow
@pytest.mark.parametrize(("cause", "mib", "fault"), [("graph_split", "128", "split"), ("bad_output", "4096", "nan")])
def test_a_device_that_misbehaves_is_left_out(tmp_path, cause, mib, fault):
    with real(tmp_path, "-ub=64", mib=mib, knobs={"fault": fault}) as server:
        assert read(stream(server, tokens=5)) == ALPHABET[:10]
        assert server.metric("fallbacks_total", cause=cause, setting="gpu_layers") == 1


def test_a_containers_limit_is_kept_at_the_first_try(tmp_path):
    container = rig.Container(tmp_path / "cgroup", 560)
    with real(tmp_path, "-c=8192", container=container) as server:
        assert complete(server).choices[0].text == ALPHABET[:8]
        assert (container.kills, server.metric("load_attempts_total"), server.metric("degraded")) == (0, 1, 0)
        assert server.status()["models"][0]["changes"]


def test_when_nothing_fits_it_exits_with_what_is_missing(tmp_path):
    flags = "-c=131072", "-ngl=-1", "--strict", f"--termination-log={tmp_path / 'why'}"
    with hollow(tmp_path, "llama3-8b", *flags, mib="8192", wait=False) as server:
        assert server.process.wait(60) == 1
    (line,) = server.log().splitlines()
    assert re.search(r"[\d,]+ MiB more on SIM0.*What would help: unpin", line)
    assert "MiB more on SIM0" in (tmp_path / "why").read_text()


@pytest.mark.slow
def test_a_file_that_the_engine_cannot_read_is_one_line_and_no_retry(tmp_path):
    model = tmp_path / "odd.gguf"
    model.write_bytes(rig.model("tiny-sliding").read_bytes().replace(b"gemma4", b"newest"))
    with serve_truthfully(model, folder=tmp_path, wait=False) as server:
        assert server.process.wait(60) == 1
    (line,) = server.log().splitlines()
    assert "unknown model architecture" in line


@pytest.mark.slow
def test_a_schema_that_cannot_be_enforced_says_why_in_plain_words(tmp_path):
    with hollow(tmp_path, "llama3-8b") as server:
        for pattern in ("(a", "(?=a)b"):
            schema = {"name": "s", "strict": True, "schema": {"type": "string", "pattern": pattern}}
            with pytest.raises(openai.BadRequestError, match="cannot be enforced, because of `pattern`"):
                server.client.chat.completions.create(
                    model="any",
                    messages=[{"role": "user", "content": "Hi"}],
                    response_format={"type": "json_schema", "json_schema": schema},
                )
