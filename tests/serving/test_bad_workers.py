"""Workers that go wrong from the inside."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests import rig
from tests.rig.server import serve, wait_until
from tests.serving.support import ALPHABET, complete, in_workers, read, stream

NAN_ON_A_QUANTIZED_CACHE = """
from fitserve.engine.context import Context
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
from fitserve.engine.context import Context
decode = Context.decode
def faulty(self, pieces):
    return os.abort() if any(list(piece.tokens[:2]) == [13, 13] for piece in pieces) else decode(self, pieces)
Context.decode = faulty
"""
DIE_ONCE_WHILE_PLANNING = """
import os
from fitserve.fit import planner
make_plan = planner.make_plan
def faulty(*arguments):
    if os.path.exists(os.environ["DIE"]):
        os.remove(os.environ["DIE"])
        os.kill(os.getpid(), 9)
    return make_plan(*arguments)
planner.make_plan = faulty
"""
DIE_ONCE_LOADED = """
import os
from fitserve.engine.channel import Channel
from fitserve.engine.model import Model
load, send = Model.load, Channel.send
def faulty(self, settings):
    Channel.send = lambda *arguments: (send(*arguments), os.kill(os.getpid(), 9))
    return load(self, settings)
Model.load = faulty
"""
DIE_WHILE_THE_FRONT_WAITS_FOR_THE_LEDGER = """
import os, pathlib, sqlite3, threading
from fitserve.engine.model import Model
load, state = Model.load, pathlib.Path(os.environ["FITSERVE_STATE_DIR"])
def faulty(self, settings):
    memory = load(self, settings)
    if not (state / "died").exists():
        (state / "died").touch()
        self.lock = sqlite3.connect(state / "ledger.sqlite3")
        self.lock.execute("BEGIN IMMEDIATE")
        threading.Timer(0.4, os.kill, (os.getpid(), 9)).start()
    return memory
Model.load = faulty
"""


def test_a_worker_that_keeps_dying_is_given_up_on(tmp_path):
    env = in_workers(tmp_path, DIE_ONCE_LOADED)
    with serve(rig.model("tiny-sliding"), "--threads=1", folder=tmp_path, env=env, wait=False) as server:
        assert server.process.wait(120) == 1
    assert "the worker keeps failing" in server.log()
    assert server.log().count("loaded in") == 9


def test_a_death_between_the_load_and_readiness_is_followed_by_another_load(tmp_path):
    env = in_workers(tmp_path, DIE_WHILE_THE_FRONT_WAITS_FOR_THE_LEDGER)
    with serve(rig.model("tiny-sliding"), "--threads=1", folder=tmp_path, env=env) as server:
        wait_until(lambda: server.metric("load_attempts_total", outcome="loaded") == 2)
        assert complete(server, [5] * 8).usage.completion_tokens == 4
        assert (server.metric("worker_restarts_total"), server.metric("fallbacks_total")) == (1, 0)


def test_a_death_while_planning_for_a_longer_prompt_does_not_refuse_it(tmp_path):
    env = in_workers(tmp_path, DIE_ONCE_WHILE_PLANNING) | rig.gpu_environment("9000", tmp_path, hollow=True)
    with serve(
        rig.model("llama3-8b"), "--threads=1", folder=tmp_path, env=env | {"DIE": str(tmp_path / "die")}
    ) as server:
        (tmp_path / "die").touch()
        assert complete(server, [5] * 40000, 1).usage.prompt_tokens == 40000
        assert (server.metric("worker_restarts_total"), server.metric("refits_total")) == (1, 1)


def test_nan_in_mid_answer_is_a_fallback_and_never_text(tmp_path):
    env = in_workers(tmp_path, NAN_ON_A_QUANTIZED_CACHE)
    with serve(rig.model("smollm2-135m"), "--kv-type=q8_0", "--threads=1", folder=tmp_path, env=env) as server:
        assert read(stream(server, tokens=52)) == ALPHABET * 2
        assert server.metric("fallbacks_total", cause="bad_output", setting="kv_type") == 1
        assert server.metric("replays_total") == 1


def test_a_request_that_crashes_the_engine_cannot_take_the_others_down(tmp_path):
    env = in_workers(tmp_path, ABORT_ON_TOKEN_13)
    with (
        serve(rig.model("smollm2-135m"), "--threads=1", "--comeback-seconds=0.2", folder=tmp_path, env=env) as server,
        ThreadPoolExecutor() as pool,
    ):
        others = [pool.submit(read, stream(server, tokens=104)) for _ in range(2)]
        with pytest.raises(openai.BadRequestError, match="crashed twice"):
            complete(server, [13] * 8)
        assert [each.result(120) for each in others] == [ALPHABET * 4] * 2
        assert server.metric("fallbacks_total", cause="unknown") >= 1
        wait_until(lambda: server.metric("degraded") == 0)
