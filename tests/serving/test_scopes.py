"""Whose cached prefixes a request may use."""

import pytest

from tests import rig
from tests.rig.server import serve
from tests.rig.small_models import write_adapter

pytestmark = pytest.mark.slow

PROMPT = [token % 251 for token in range(600)]
EXACT = "-t=1", "-c=2048", "--kv-type=f32", "-fa=off"


def ask(server, key="", **fields):
    """How much of the prompt was cached, and the first token's logprob."""
    body = {"prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 1, **fields}
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    answer = server.http.post("/v1/completions", json=body, headers=headers).raise_for_status().json()
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"], answer["choices"][0]["logprobs"]["token_logprobs"]


def test_a_prefix_belongs_to_one_key_and_one_salt_also_after_a_restart(tmp_path):
    flags = rig.model("tiny-dense"), *EXACT, "--api-key=ann,bob,eve", "--disk-cache=64MiB"
    with serve(*flags, folder=tmp_path) as server:
        assert [ask(server, key)[0] for key in ("ann", "bob", "ann", "bob")] == [0, 0, 599, 599]
        assert [ask(server, "ann", cache_salt=salt)[0] for salt in "xyx"] == [0, 0, 599]
        assert ask(server, "eve", cache_prompt=False)[0] == 0
    with serve(*flags, folder=tmp_path) as server:
        assert [ask(server, "eve")[0], ask(server, "bob", cache_salt="x")[0]] == [0, 0]
        assert ask(server, "ann")[0] > 500


def test_what_one_adapter_left_on_disk_does_not_serve_another_in_its_place(tmp_path):
    base, adapter = rig.model("tiny-dense"), tmp_path / "adapter.gguf"
    found = []
    for seed in (0, 1, 0):
        write_adapter(adapter, base, seed)
        with serve(base, f"--lora={adapter}", *EXACT, "--disk-cache=64MiB", folder=tmp_path) as server:
            found.append(ask(server))
    assert [cached > 0 for cached, _ in found[:2]] == [False, False]
    assert found[0][1] != found[1][1] and abs(found[0][1][0] - found[2][1][0]) < 1e-3
