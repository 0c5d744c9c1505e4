"""One model across several `fitserve node`s on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading

import pytest

from tests import rig
from tests.cli.support import fitserve
from tests.rig.server import free_port, wait_until
from tests.rig.story import serve_truthfully
from tests.serving.support import ALPHABET, complete, read, real, stream

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def node(folder, mib, *, hollow=False):
    port = free_port()
    log = folder / f"node-{port}.log"
    env = os.environ | rig.gpu_environment(mib, folder / str(port), hollow=hollow)
    with log.open("w") as output:
        command = sys.executable, "-m", "fitserve", "node", f"--port={port}", "--threads=1"
        process = subprocess.Popen(command, env=env, stdout=output, stderr=output)
    try:
        wait_until(lambda: "offering SIM0" in log.read_text())
        process.endpoint = f"127.0.0.1:{port}"
        yield process
    finally:
        process.kill()
        process.wait()


def devices(server):
    return server.status()["models"][0]["effective"]["devices"]


def test_a_model_too_big_for_either_node_serves_across_both_and_survives_the_death_of_one(tmp_path):
    with node(tmp_path, "150") as first, node(tmp_path, "150") as second:
        flags = f"--rpc={first.endpoint},{second.endpoint}", "-c=2048", "-ub=64"
        with real(tmp_path, *flags, mib="16") as server:
            assert {f"{first.endpoint}/0", f"{second.endpoint}/0"} <= set(devices(server))
            assert server.metric("gpu_layers", stage="effective") == 31
            busy = fitserve("plan", rig.model("smollm2-135m"), f"--rpc={first.endpoint}", "--json")
            assert "serving another model" in busy.stderr

            assert read(stream(server, tokens=78), first.kill) == ALPHABET * 3
            assert f"{first.endpoint}/0" not in devices(server)
            assert server.metric("fallbacks_total", cause="rpc") >= 1
            assert "fallback (rpc): ggml-rpc.cpp:" in server.log()


def test_a_node_is_left_free_while_the_model_fits_here(tmp_path):
    with node(tmp_path, "4096") as spare, real(tmp_path, f"--rpc={spare.endpoint}", "-c=2048") as server:
        assert complete(server).choices[0].text == ALPHABET[:8]
        assert devices(server) == []
        seen = json.loads(fitserve("devices", f"--rpc={spare.endpoint}", "--json").stdout)["devices"]
        assert [device["name"] for device in seen] == [f"{spare.endpoint}/0"]


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (b'{"engine_source": "0.1-old", "busy": false, "devices": []}\n', "its engine is 0.1-old"),
        (b"", "not a `fitserve node`"),
    ],
)
def test_a_node_of_another_or_an_unknown_build_is_refused(tmp_path, answer, reason):
    def greet():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as client:
                    greetings.append(client.recv(100))
                    client.sendall(answer)

    greetings = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=greet, daemon=True).start()
        with serve_truthfully(
            rig.model("tiny-sliding"), "-c=512", f"--rpc=127.0.0.1:{listener.getsockname()[1]}", folder=tmp_path
        ) as server:
            assert server.log().count(reason) == 1
    assert set(greetings) == {b"fitserve?\n"}, "the engine never spoke to it"
