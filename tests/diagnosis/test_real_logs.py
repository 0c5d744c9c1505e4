"""`explain` on what the real server wrote, with the real engine on the simulated GPU."""

import subprocess
import sys

import pytest

from fitserve.diagnosis.explanation import explain
from fitserve.fit.causes import Cause
from fitserve.fit.sizes import MiB
from tests import rig
from tests.diagnosis.wrappings import KEEPERS
from tests.rig.server import serve
from tests.serving.support import complete, kill_worker


def hollow(folder, *flags, **options):
    env = rig.gpu_environment("1024", folder, hollow=True)
    return serve(rig.model("tiny-sliding"), "--threads=1", *flags, folder=folder, env=env, **options)


def explained(log):
    """Its explanation, which no keeper of logs may change."""
    explanation = explain([log])
    for name, keep in KEEPERS.items():
        assert explain(map(keep, log.splitlines())) == explanation, name
    return explanation


def test_a_verbose_log_shows_no_failure_until_memory_is_taken(tmp_path):
    with hollow(tmp_path, "--verbose") as server:
        assert server.http.post("/v1/completions", json={"prompt": "a", "stop": {"CUDA error": 1}}).status_code == 400
        complete(server, [5] * 8)
        assert explained(server.log()).failure.cause is Cause.NONE
        rig.set_hidden(tmp_path, 1024)
        complete(server, [5] * 8)
        (model,) = server.status()["models"]
    told = [attempt["failure"] for attempt in model["attempts"] if attempt["failure"]][-1]
    failure, advice = explained(server.log())
    assert (failure.cause, failure.device) == (told["cause"], "SIM0")
    assert failure.out_of_memory
    assert "recovered by itself" in advice


@pytest.mark.slow
def test_a_json_log_tells_a_killed_worker_from_a_lack_of_memory(tmp_path):
    with hollow(tmp_path, "--verbose", "--log-format=json") as server:
        assert explained(server.log()).failure.cause is Cause.NONE
        kill_worker(server)
        complete(server, [5] * 8)
    failure, advice = explained(server.log())
    assert failure.cause is Cause.UNKNOWN
    assert "recovered by itself" in advice
    assert "SIGKILL" in advice


@pytest.mark.slow
def test_when_nothing_fits_it_names_what_is_missing_and_not_the_pinned_context(tmp_path):
    why = tmp_path / "why"
    with hollow(
        tmp_path, "--max-vram=1MiB", "-c=2048", "-ngl=-1", "--strict", f"--termination-log={why}", wait=False
    ) as server:
        assert server.process.wait(60) == 1
    failure, advice = explained(server.log())
    assert (failure.cause, failure.device) == (Cause.ESTIMATE, "SIM0")
    assert f"need {failure.bytes // MiB:,} MiB more on SIM0" in server.log()
    assert "unpin context" in advice
    assert "Lower --context" not in advice
    assert explain([why.read_text()]).failure.bytes == failure.bytes


def test_a_mistyped_flag_is_not_memory():
    command = [sys.executable, "-m", "fitserve"]
    refusal = subprocess.run([*command, "serve", "--contxt=3"], capture_output=True, text=True, timeout=60).stderr
    report = subprocess.run([*command, "explain"], input=refusal, capture_output=True, text=True, timeout=60).stdout
    assert report.startswith("cause   not_memory\n")
    assert explained(refusal).advice.endswith("did you mean --context?")
