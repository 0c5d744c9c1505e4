"""The ledger, coming back, and engine regressions."""

import json
import os
import shutil
import signal
from pathlib import Path

import openai
import pytest

from tests import rig
from tests.cli.support import fitserve
from tests.rig.server import wait_until
from tests.rig.story import serve_truthfully
from tests.serving.support import complete, effective, hollow, in_workers, kill_worker, read, real, slow, stream

RECORD_TRIALS = """
import contextlib, ctypes, os
from fitserve.engine.binding import library, probes
size_of = library.declare(library.native, "ggml_backend_buffer_get_size", ctypes.c_size_t, ctypes.c_void_p)
trial_buffers = probes._for_a_moment
@contextlib.contextmanager
def recorded():
    with trial_buffers() as buffers, open(os.environ["FITSERVE_STATE_DIR"] + "/trials", "a") as file:
        yield buffers
        print(sum(map(size_of, buffers._buffers)), file=file)
probes._for_a_moment = recorded
"""


def history(folder, *flags):
    return fitserve("history", f"--state-dir={folder / 'state'}", *flags)


@pytest.mark.slow
def test_a_second_start_is_ready_in_one_attempt_until_the_settings_change_or_it_is_forgotten(tmp_path):
    def start(*flags):
        with hollow(tmp_path, "llama3-8b", *flags) as server:
            assert server.metric("fallbacks_total", cause="kv_cache") == server.metric("degraded") == 1
            return server.metric("load_attempts_total"), effective(server, "context_tokens")

    rig.set_hidden(tmp_path, 4096)
    attempts, context = start()
    assert (attempts, start()) == (2, (1, context))
    assert start("-np=2")[0] == 2
    assert "kv_cache: could not allocate" in history(tmp_path).stdout
    assert "Forgot 5 attempts" in history(tmp_path, "--forget=llama3-8b").stdout
    assert start()[0] == 2


def test_an_inherited_fallback_is_told_in_todays_figures(tmp_path):
    rig.set_hidden(tmp_path, 4096)
    for tenant in (0, 1000):
        rig.set_tenant(tmp_path, tenant)
        with hollow(tmp_path, "llama3-8b") as server:
            wanted, got = (int(server.metric("context_tokens", stage=stage)) for stage in ("requested", "effective"))
    assert f"earlier failures taught: context {wanted:,} -> {got:,} (kv_cache)" in server.log()


def test_a_container_killed_while_loading_steps_down_on_its_next_start(tmp_path):
    container = rig.Container(tmp_path / "cgroup", 900, limit_known=False)
    flags = "-c=49152", "--rope-scaling=linear", "--rope-scale=6"
    with real(tmp_path, *flags, container=container, wait=False) as server:
        assert server.process.wait(60) == -signal.SIGKILL
    with real(tmp_path, *flags, container=container) as server:
        assert complete(server).usage.completion_tokens == 4
        assert server.metric("fallbacks_total", cause="oom_killed", setting="kv_type") == 1


@pytest.mark.slow
def test_a_kill_while_serving_is_not_taken_for_memory(tmp_path):
    with hollow(tmp_path, "llama3-8b") as server:
        os.killpg(server.process.pid, signal.SIGKILL)
    with hollow(tmp_path, "llama3-8b") as server:
        assert server.metric("fallbacks_total") == 0
    assert [row["attempt"]["outcome"] for row in json.loads(history(tmp_path, "--json").stdout)] == ["loaded"] * 2


@pytest.mark.slow
def test_a_worker_killed_in_a_full_container_steps_down(tmp_path):
    cgroup = tmp_path / "cgroup"
    cgroup.mkdir()
    for name, text in {"memory.max": 2**31, "memory.current": 0, "memory.events": "oom_kill 0"}.items():
        (cgroup / name).write_text(f"{text}\n")
    with serve_truthfully(
        rig.model("smollm2-135m"), "--threads=1", folder=tmp_path, env={"FITSERVE_CGROUP_DIR": str(cgroup)}
    ) as server:
        (cgroup / "memory.events").write_text("oom_kill 1\n")
        kill_worker(server)
        assert complete(server).usage.completion_tokens == 4
        assert server.metric("fallbacks_total", cause="oom_killed") >= 1


@pytest.mark.slow
def test_an_unusable_state_directory_is_a_warning(tmp_path):
    (tmp_path / "state").write_text("a file where the folder should be")
    with hollow(tmp_path, "llama3-8b") as server:
        assert complete(server).usage.completion_tokens == 4
    assert server.log().count("cannot use the ledger") == 1


@pytest.mark.parametrize("squeeze", [rig.set_hidden, slow(rig.set_tenant)])
def test_a_degraded_model_returns_to_its_requested_settings(tmp_path, squeeze):
    squeeze(tmp_path, 8000)
    with hollow(tmp_path, "llama3-8b", "-c=81920", "--comeback-seconds=0.2") as server:
        assert server.metric("degraded") == 1
        squeeze(tmp_path, 0)
        wait_until(lambda: server.metric("degraded") == 0)
        assert (effective(server, "context_tokens"), server.metric("refits_total", reason="comeback")) == (81920, 1)
        assert complete(server).usage.completion_tokens == 4


@pytest.mark.slow
def test_a_comeback_that_fails_goes_back_to_what_worked(tmp_path):
    rig.set_tenant(tmp_path, 8000)
    with hollow(tmp_path, "llama3-8b", "-c=81920", "--comeback-seconds=0.5") as server:
        worked = server.status()["models"][0]["effective"]
        rig.set_hidden(tmp_path, 8000)  # the tenant seems to leave, but its memory never comes back
        rig.set_tenant(tmp_path, 0)
        wait_until(lambda: server.metric("load_attempts_total", outcome="loaded") >= 2)
        assert complete(server).usage.completion_tokens == 4
        assert server.status()["models"][0]["effective"] == worked
        assert "going back to what worked" in server.log()


def test_a_prompt_longer_than_an_automatic_context_is_refitted_for(tmp_path):
    with hollow(tmp_path, "llama3-8b", mib="9000") as server:
        length = int(effective(server, "context_tokens")) + 100
        assert complete(server, [5] * length, 1).usage.prompt_tokens == length
        assert server.metric("refits_total", reason="longer_prompt") == 1
        assert effective(server, "gpu_layers") == 33
        assert "growing the context" in server.log()


@pytest.mark.slow
def test_an_engine_that_needs_more_workspace_is_reported_as_that(tmp_path):
    with hollow(tmp_path, "llama3-8b") as server:
        assert server.metric("engine_regression_bytes") == 0
    for _ in range(2):  # a restart does not make it go away
        with hollow(tmp_path, "llama3-8b", knobs={"expand_kib": 2048}) as server:
            assert server.metric("engine_regression_bytes", buffer="compute", device="SIM0") > 900 * 2**20
            assert server.metric("engine_regression_bytes", buffer="cache") == 0
            assert "workspace on SIM0" in server.log()


@pytest.mark.slow
def test_trial_allocations_take_no_more_than_a_plan_would_and_nothing_while_idle(tmp_path):
    env = rig.gpu_environment("16303", tmp_path, hollow=True) | in_workers(tmp_path, RECORD_TRIALS)
    rig.set_hidden(tmp_path, 9000)
    with serve_truthfully(
        rig.model("llama3-8b"), "-c=32768", "--comeback-seconds=0.05", folder=tmp_path, env=env
    ) as server:
        failed, _ = server.status()["models"][0]["attempts"]
        wait_until(lambda: len(trials(tmp_path)) > 4)
        measured, *idle = trials(tmp_path)
        assert 0 < measured <= failed["predicted"][0]["cache"] + failed["predicted"][0]["compute"]
        assert (set(idle), server.metric("refits_total")) == ({0}, 0)


def trials(folder):
    return list(map(int, (folder / "state/trials").read_text().split()))


@pytest.mark.slow
def test_a_file_that_is_overwritten_in_mid_answer_ends_it_with_an_error(tmp_path):
    path = Path(shutil.copy(rig.model("tiny-sliding"), tmp_path))
    with serve_truthfully(path, "--threads=1", "-c=32768", folder=tmp_path) as server, path.open("r+b") as file:

        def overwrite():
            file.seek(-4096, os.SEEK_END)
            file.write(bytes(4096))
            file.flush()

        with pytest.raises(openai.APIError, match="file was changed"):
            read(stream(server, [5], tokens=30000, extra_body={"ignore_eos": True}), overwrite)
        assert complete(server, [5]).usage.completion_tokens == 4
        assert server.metric("fallbacks_total") == 0
