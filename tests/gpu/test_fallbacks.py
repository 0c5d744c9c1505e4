"""The driver really refuses memory."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

from tests import rig
from tests.gpu.support import answer, on_card
from tests.heavy.cuda.support import status_of
from tests.heavy.support import fitserve
from tests.rig.server import free_port, wait_until
from tests.serving.support import ALPHABET, complete, kill_worker, read, stream


def test_an_answer_survives_a_kill_and_a_neighbour_and_the_settings_come_back(tmp_path, card):
    def kill_and_squeeze():
        card.leave(0)
        kill_worker(server)
        wait_until(lambda: card.free_mib() > 500)
        card.leave(0)

    with on_card(tmp_path, "smollm2-135m", "--speculation=0", "--comeback-seconds=1") as server:
        first = status_of(server)["effective"]
        assert read(stream(server, tokens=26 * 12), kill_and_squeeze) == ALPHABET * 12
        assert status_of(server)["replays"] == 1 and status_of(server)["effective"]["gpu_layers"] == 0
        card.release()
        wait_until(lambda: status_of(server)["effective"] == first, 60)
        assert complete(server, tokens=3).choices[0].text == " a b c"


def test_requests_finish_when_a_neighbour_takes_the_margin(tmp_path, card):
    card.leave(8192)
    with on_card(tmp_path, "noisy-llama3-8b") as server:
        card.leave(0)
        answer(server, 16000, 64)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda seed: answer(server, 70 * seed, 50 * seed, seed), range(1, 5)))
        assert {fallback["cause"] for fallback in status_of(server)["fallbacks"]} <= {"runtime_oom", "guesses"}


def test_a_plan_with_no_margin_falls_back_and_serves(tmp_path, card):
    card.leave(8192)
    with on_card(tmp_path, "noisy-llama3-8b", "--margin=0") as server:
        answer(server, 8000, 64)
        status = status_of(server)
        assert status["fallbacks"] and status["effective"]["gpu_layers"] == 33


def test_explain_reads_the_peers_failure(tmp_path, card):
    card.leave(8192)
    flags = "-m", rig.model("noisy-llama3-8b"), "-c", "131072", "-ngl", "99", "--port", str(free_port())
    log = subprocess.run([rig.llama_server(), *flags], capture_output=True, timeout=60).stderr
    (tmp_path / "log").write_bytes(log)
    found = json.loads(fitserve("explain", "--json", tmp_path / "log", folder=tmp_path).stdout)
    assert (found["cause"], found["device"], found["bytes"]) == ("kv_cache", "CUDA0", 16 * 2**30)
