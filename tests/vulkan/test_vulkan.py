"""The engine's own Vulkan backend, really computing."""

import pytest

from tests import rig
from tests.heavy.support import MIB, plan
from tests.rig.server import serve
from tests.rig.vulkan import vulkan_environment
from tests.serving.support import ALPHABET, complete

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize("largest_buffer", [None, 64_000_000])
def test_the_real_model_answers_whether_or_not_a_buffer_is_over_the_limit(tmp_path, largest_buffer):
    env, flags = (
        vulkan_environment(largest_buffer=largest_buffer),
        ("--ubatch=32", "--speculation=4", "--cpu-ffn-layers=0"),
    )
    with serve(rig.model("smollm2-135m"), *flags, folder=tmp_path, env=env, wait=False) as server:
        server.wait_ready(800)
        assert complete(server, ALPHABET[:16], tokens=3).choices[0].text == " i j k"
        status = server.status()["models"][0]
        causes = {attempt["failure"]["cause"] for attempt in status["attempts"] if attempt["failure"]}
        assert causes == ({"buffer_limit"} if largest_buffer else set())
        assert status["effective"]["gpu_layers"] in (range(5, 20) if largest_buffer else [31])


def test_a_plan_allows_for_the_private_attention_buffer(tmp_path):
    flags = "--context=8192", "--kv-type=q8_0"
    card, _ = plan(rig.model("smollm2-135m"), *flags, folder=tmp_path, env=vulkan_environment())["memory"]
    assert card["scratch"] == pytest.approx(8192 * 3 * 64 * 2 * 2, abs=MIB // 100)
