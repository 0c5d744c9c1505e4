"""EAGLE3 and block drafts in a running server, and who is blamed when a drafter crashes."""

import json
import shutil

import pytest

from tests import rig
from tests.cli.support import fitserve
from tests.rig.server import serve, wait_until
from tests.serving.support import effective, in_workers

pytestmark = pytest.mark.slow

PROMPT, ANSWER = list(range(20, 30)), list(range(30, 70))
FAULTS = {"abort": "os.abort()", "exception": "1 / 0", "spin": "any(iter(int, 1))"}
# Only in a step of the scheduler, so that the proof passes.
CRASH_IN_SERVICE = """
import os
from fitserve.engine.speculative import {module}
def crash(self, first, *rest, real={module}.{method}, **more):
    if 'step' in [frame.name for frame in __import__('traceback').extract_stack()]:
        {fault}
    return real(self, first, *rest, **more)
{module}.{method} = crash
"""


def served(tmp_path, *flags, env=None, path=None):
    gpu = rig.gpu_environment("4096", tmp_path, hollow=False, gbps=1) | (env or {})
    return serve(path or rig.model("counting"), "-c=1024", "-ub=32", "--threads=1", *flags, folder=tmp_path, env=gpu)


def crashing(tmp_path, module, method, fault="abort"):
    code = CRASH_IN_SERVICE.format(module=module, method=method, fault=FAULTS[fault])
    return in_workers(tmp_path, code)


def counted(server):
    body = {"prompt": PROMPT, "n_predict": len(ANSWER), "temperature": 0, "return_tokens": True}
    response = server.http.post("/completion", json=body)
    assert response.status_code == 200, response.text
    return response.json()["tokens"]


@pytest.mark.parametrize(("kind", "name"), [("dflash2", "counting-DFlash2-Q8_0"), ("eagle3", "eagle3-counting")])
def test_a_draft_beside_the_model_is_planned_used_and_counted(tmp_path, kind, name):
    path = tmp_path / "counting.gguf"
    path.symlink_to(rig.model("counting"))
    shutil.copy(rig.model(f"{kind}-counting"), tmp_path / f"{name}.gguf")
    with served(tmp_path, path=path) as server:
        assert counted(server) == ANSWER
        wait_until(lambda: server.metric("accepted_tokens_total", source=kind))
        assert (effective(server, "mtp_enabled"), server.metric("fallbacks_total")) == (1, 0)


def test_a_plan_names_the_kind_counts_its_memory_and_gives_it_up_for_the_model(tmp_path):
    def plan(card, *flags):
        draft, env = f"--draft={rig.model('dspark-llama3-8b')}", {"FITSERVE_STATE_DIR": str(tmp_path)}
        return fitserve(
            "plan", rig.model("llama3-8b"), draft, f"--assume-gpu={card}", "-c=8192", *flags, env=env
        ).stdout

    assert "dspark" in plan("16GiB") and "--spec-type draft-dspark" in plan("16GiB", "--llama-args")
    roomy, tight = (json.loads(plan(card, "--json")) for card in ("16GiB@500GB/s", "5700MiB"))
    assert roomy["settings"]["mtp"] and roomy["speed"]["generation"] > 2 * roomy["speed"]["without_guesses"]
    assert (tight["settings"]["mtp"], tight["settings"]["gpu_layers"]) == (False, 33)


@pytest.mark.parametrize("harm", ["cut short", "another model's"])
def test_a_draft_that_cannot_load_is_a_fallback(tmp_path, harm):
    path = shutil.copy(rig.model("tiny-counting"), tmp_path)
    draft = rig.model("dflash-tiny-counting" if harm == "cut short" else "dflash-counting").read_bytes()
    (tmp_path / "dflash-tiny-counting.gguf").write_bytes(draft[:5000] if harm == "cut short" else draft)
    with served(tmp_path, path=path) as server:
        assert counted(server) == ANSWER
        assert server.metric("fallbacks_total", cause="head") == server.metric("fallbacks_total") == 1


@pytest.mark.parametrize(
    ("draft", "module", "method", "fault", "cause"),
    [
        ("dflash-counting", "head", "Head.follow", "abort", "head"),
        ("eagle3-counting", "head", "Head.draft", "exception", "head"),
        ("dspark-counting", "head", "Head.draft", "spin", "head"),
        ("counting", "draft_model", "ModelDrafter.draft", "abort", "draft"),
    ],
)
def test_a_drafter_that_crashes_is_given_up_and_the_answer_goes_on(tmp_path, draft, module, method, fault, cause):
    flags = [f"--draft={rig.model(draft)}", *(["--hang-seconds=0.25"] if fault == "spin" else [])]
    with served(tmp_path, *flags, env=crashing(tmp_path, module, method, fault)) as server:
        assert counted(server) == ANSWER
        assert server.metric("fallbacks_total", cause=cause) == server.metric("fallbacks_total") == 1
        assert (server.metric("worker_restarts_total"), effective(server, "context_tokens")) == (1, 1024)


def test_a_pinned_head_that_keeps_crashing_is_not_held_against_the_request(tmp_path):
    """Each worker gets no further than the prompt, until the third has died."""
    code = CRASH_IN_SERVICE.format(module="head", method="Head.follow", fault="die_three_times()")
    code += f"def die_three_times():\n    with open({str(tmp_path / 'deaths')!r}, 'ab', 0) as file:\n"
    code += "        if file.tell() < 3 and file.write(b'.'): os.abort()\n"
    flags = f"--draft={rig.model('dflash-tiny-counting')}", "--mtp", "--pin=mtp"
    with served(tmp_path, *flags, env=in_workers(tmp_path, code), path=rig.model("tiny-counting")) as server:
        assert counted(server) == ANSWER
        assert (server.metric("worker_restarts_total"), effective(server, "mtp_enabled")) == (3, 1)


def test_a_crash_of_the_model_is_not_laid_on_its_head(tmp_path):
    code = "import os; from fitserve.engine.decode import sequence; sequence.Sequence.extend = lambda *_: os.abort()"
    flags = [f"--draft={rig.model('dflash-tiny-counting')}"]
    with served(tmp_path, *flags, env=in_workers(tmp_path, code), path=rig.model("tiny-counting")) as server:
        assert "crashed twice on this request" in server.http.post("/completion", json={"prompt": PROMPT}).text
        assert (effective(server, "mtp_enabled"), server.metric("fallbacks_total")) == (1, 0)
