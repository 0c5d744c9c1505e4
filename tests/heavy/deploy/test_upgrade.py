"""A `helm upgrade` under load: the real controllers replace real servers behind HAProxy, which retries nothing."""

import contextlib
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.heavy.deploy.chart import ON
from tests.heavy.deploy.cluster import cluster_in
from tests.heavy.deploy.daemons import running
from tests.heavy.deploy.kubelet import LocalNode
from tests.rig import model
from tests.rig.server import free_port, wait_until

PROXY_LAG = 2  # seconds until it learns that a pod has come or gone
HAPROXY = """
global
    stats socket {folder}/proxy.sock level admin
defaults
    mode http
    retries 0
    timeout connect 5s
    timeout client 60s
    timeout server 60s
listen pods
    bind 127.0.0.1:{port}
    http-response set-header X-Slot %s
    server-template slot 4 127.0.0.1:1 disabled
"""


class Proxy:
    def __init__(self, folder):
        self.port = free_port()
        self._folder = folder
        self.routed = set()
        self._slots = {}
        (folder / "haproxy.cfg").write_text(HAPROXY.format(folder=folder, port=self.port))

    def started(self):
        is_up = (self._folder / "proxy.sock").exists
        return running(
            "haproxy", "-db", "-f", self._folder / "haproxy.cfg", log=self._folder / "proxy.log", ready=is_up
        )

    def route(self, port, is_ready):
        threading.Timer(PROXY_LAG, self._route_now, [port, is_ready]).start()

    def _route_now(self, port, is_ready):
        slot = self._slots.setdefault(port, f"pods/slot{len(self._slots) + 1}")
        state = "ready" if is_ready else "drain"
        with socket.socket(socket.AF_UNIX) as link, contextlib.suppress(OSError):  # the test may be over
            link.connect(str(self._folder / "proxy.sock"))
            link.sendall(f"set server {slot} addr 127.0.0.1 port {port}; set server {slot} state {state}\n".encode())
            link.makefile().read()
        self.routed.add(port)


class Load:
    """Clients that ask for one streamed answer after another."""

    TOKENS = 200

    def __init__(self, port):
        self.answered_by, self.failures = [], []
        self.stopped = threading.Event()
        self._url = f"http://127.0.0.1:{port}/v1/completions"

    def run_client(self):
        body = {"prompt": [1, 2, 3], "max_tokens": self.TOKENS, "ignore_eos": True, "stream": True}
        body["stream_options"] = {"include_usage": True}
        with httpx.Client(trust_env=False, timeout=60) as http:
            while not self.stopped.is_set():
                try:
                    response = http.post(self._url, json=body).raise_for_status()
                    *_, last, done = response.text.strip().split("\n\n")
                    assert done == "data: [DONE]"
                    assert json.loads(last.removeprefix("data: "))["usage"]["completion_tokens"] == self.TOKENS
                    self.answered_by.append(response.headers["X-Slot"])
                except Exception as error:
                    self.failures.append(error)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_in(tmp_path_factory.mktemp("cluster")) as cluster, cluster.controllers():
        yield cluster


@pytest.mark.parametrize(
    ("namespace", "values"),
    [("claims", {"replicas": 2, "persistence": ON}), ("spare-gpu", {"replicas": 1, "gpu": ON})],
)
def test_no_request_fails(cluster, tmp_path_factory, namespace, values):
    folder, replicas = tmp_path_factory.mktemp("pods"), values["replicas"]
    values = values | {
        "listen": {"host": "127.0.0.1"},
        "model": {"claim": "models", "path": "tiny-sliding.gguf", "shared": True},
    }
    proxy = Proxy(folder)
    node = LocalNode(cluster, namespace, folder, {"models": model("tiny-sliding").parent}, proxy.route)
    load = Load(proxy.port)
    cluster.add_namespace(namespace)
    cluster.install(namespace, values | {"config": {"threads": 1, "context": 1024}})

    with proxy.started(), node.started(), ThreadPoolExecutor() as clients:
        wait_until(lambda: len(proxy.routed) == replicas, 60)
        for _ in range(3):
            clients.submit(load.run_client)
        try:
            cluster.install(namespace, values | {"config": {"threads": 1, "context": 2048}})
            wait_until(
                lambda: load.failures or (len(node.exits) == replicas and len(set(load.answered_by)) == 2 * replicas),
                120,
            )
        finally:
            load.stopped.set()
        clients.shutdown()
        print(f"{len(load.answered_by)} answers")
        assert load.failures == []
        assert node.exits == [0] * replicas

    ledgers = [path.parents[1].name for path in sorted(folder.glob("claims/*/state/ledger.sqlite3"))]
    assert ledgers == (["data-fitserve-0", "data-fitserve-1"] if "persistence" in values else [])
