"""Workers that go wrong from the inside."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests import rig
from tests.rig.server import serve
from tests.serving.support import ALPHABET, complete, in_workers, read, stream

pytestmark = pytest.mark.slow

NAN_ON_A_QUANTIZED_CACHE = """
from fitserve.engine.binding.context import Context
rows, logits = [], Context.logits
def faulty(self, index):
    rows.append(logits(self, index))
    if len(rows) > 20 and self.settings.kv_type != "f16":
        rows[-1][:] = float("nan")
    return rows[-1]
Context.logits = faulty
"""
ABORT_ON_TOKEN_13 = """
import os
from fitserve.engine.binding.context import Context
decode = Context.decode
def faulty(self, pieces):
    return os.abort() if any(list(piece.tokens[:2]) == [13, 13] for piece in pieces) else decode(self, pieces)
Context.decode = faulty
"""


def test_nan_in_mid_answer_is_a_fallback_and_never_text(tmp_path):
    env = in_workers(tmp_path, NAN_ON_A_QUANTIZED_CACHE)
    with serve(rig.model("smollm2-135m"), "--kv-type=q8_0", "--threads=1", folder=tmp_path, env=env) as server:
        assert read(stream(server, tokens=52)) == ALPHABET * 2
        assert server.metric("fallbacks_total", cause="bad_output", setting="kv_type") == 1
        assert server.metric("replays_total") == 1


def test_a_request_that_crashes_the_engine_cannot_take_the_others_down(tmp_path):
    env = in_workers(tmp_path, ABORT_ON_TOKEN_13)
    with (
        serve(rig.model("smollm2-135m"), "--threads=1", folder=tmp_path, env=env) as server,
        ThreadPoolExecutor() as pool,
    ):
        others = [pool.submit(read, stream(server, tokens=104)) for _ in range(2)]
        with pytest.raises(openai.BadRequestError, match="crashed twice"):
            complete(server, [13] * 8)
        assert [other.result(120) for other in others] == [ALPHABET * 4] * 2
        assert (server.metric("fallbacks_total"), server.metric("degraded")) == (0, 0)
