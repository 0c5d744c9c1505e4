"""Limits and unloads, against what the driver has handed out."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Event

import pytest

from tests import rig
from tests.heavy.cuda.support import on_cuda, status_of
from tests.rig.story import assert_one_story
from tests.serving.support import steer, stream

TOKENS = 6000


@pytest.mark.parametrize("nvml", [True, False])
def test_two_streams_outlive_a_limit_and_its_lifting_and_an_unload_leaves_nothing(tmp_path, nvml):
    begun, steered = Barrier(3, timeout=60), Event()

    def tokens_of_a_stream(server):
        """Alternatives make each token large, so that the answer waits for its reader."""
        extra = {"ignore_eos": True, "stream_options": {"include_usage": True}}
        chunks = stream(server, tokens=TOKENS, logprobs=5, extra_body=extra)
        next(chunks)
        begun.wait()
        steered.wait(120)
        return list(chunks)[-1].usage.completion_tokens

    with on_cuda(tmp_path, "llama3-8b", "16303", "--speculation=0", context_mib=400, nvml=nvml) as server:
        first, held = status_of(server)["effective"], rig.held_mib(tmp_path)
        with ThreadPoolExecutor(2) as pool:
            streams = [pool.submit(tokens_of_a_stream, server) for _ in range(2)]
            begun.wait()
            try:
                steer(server, "/limits", max_vram="8GiB")
                assert 7800 < rig.held_mib(tmp_path) <= 8192
                steer(server, "/limits", max_vram=None)
                assert status_of(server)["effective"] == first and rig.held_mib(tmp_path) == pytest.approx(held, abs=64)
            finally:
                steered.set()
            assert [future.result() for future in streams] == [TOKENS, TOKENS]
        assert server.metric("replays_total") >= 2 and not server.metric("fallbacks_total")
        assert_one_story(server)
        steer(server, "/models/unload", model="llama3-8b")
        assert (rig.held_mib(tmp_path), server.ready()) == (0, True)
