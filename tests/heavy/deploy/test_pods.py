"""The chart's containers, run from their own arguments, environment and ConfigMap."""

import json
import socket

import httpx
import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.heavy.deploy.chart import ON, pod_of, render
from tests.heavy.deploy.daemons import get, prometheus
from tests.heavy.deploy.kubelet import LocalContainer
from tests.rig import gpu_environment, model, set_hidden
from tests.rig.certificates import AUTHORITY
from tests.rig.collector import attributes, collecting
from tests.rig.server import free_port, wait_until

KEY, ADMIN_KEY = "key-from-a-secret", "admin-from-a-secret"
ISSUED = AUTHORITY.issue_cert("fitserve.serving.svc")
SECRETS = {
    "keys": {"api-key": KEY, "admin-key": ADMIN_KEY},
    "teams": {"search": "key-of-search\n", "support": "key:of=support"},
    "hub": {"token": "token-from-a-secret"},
    "tls": {
        "tls.crt": ISSUED.cert_chain_pems[0].bytes().decode(),
        "tls.key": ISSUED.private_key_pem.bytes().decode(),
        "ca.crt": AUTHORITY.cert_pem.bytes().decode(),
    },
}


class Release:
    def __init__(self, folder, name, config=None, **values):
        self.port = free_port()
        self._folder, self._claims = folder, {"models": model(name).parent}
        self.objects = render(
            {
                "listen": {"host": "127.0.0.1", "port": self.port},
                "model": {"claim": "models", "path": f"{name}.gguf"},
                "config": {"threads": 1} | (config or {}),
                "apiKey": {"secret": "keys"},
                "adminKey": {"secret": "keys"},
                "hubToken": {"secret": "hub"},
            }
            | values
        )

    def container(self, owner="Deployment/fitserve", group="containers"):
        pod = (self.objects[owner] if owner.startswith("Pod/") else pod_of(self.objects[owner]))["spec"]
        (container,) = pod[group]
        return LocalContainer(container, pod, self.objects, self._folder, claims=self._claims, secrets=SECRETS)

    def helm_test(self):
        """Aimed at the server's port, since there is no Service."""
        test = self.container("Pod/fitserve-test")
        test.command[-1] = test.command[-1].replace("fitserve:8080", f"127.0.0.1:{self.port}")
        return test

    def status(self):
        return get(self.port, "/status", headers={"Authorization": f"Bearer {KEY}"}).json()["models"][0]

    def unload(self, key):
        url, headers = f"http://127.0.0.1:{self.port}/models/unload", {"Authorization": f"Bearer {key}"}
        return httpx.post(url, json={"model": self.status()["id"]}, headers=headers, trust_env=False, timeout=60)


@pytest.fixture
def on_a_gpu(tmp_path):
    def container(release):
        server = release.container()
        server.environment |= gpu_environment("16303", tmp_path / "gpu", hollow=True)
        return server

    return container


def test_the_server_passes_its_probes_and_the_helm_test(tmp_path):
    release = Release(tmp_path, "smollm2-135m", {"context": 2048})
    server, test = release.container(), release.helm_test()

    with server.started() as process:
        assert server.passes("livenessProbe")
        assert server.passes("readinessProbe")
        assert release.status()["effective"]["context"] == 2048
        assert "smollm2-135m answered" in test.run().stdout
        test.environment["FITSERVE_API_KEY"] = "another"
        assert (refused := test.run()).returncode == 1
        assert "401" in refused.stderr
        assert [release.unload(key).status_code for key in (KEY, ADMIN_KEY)] == [401, 200]
        assert release.status()["state"] == "unloaded"
        assert server.passes("readinessProbe")
        process.terminate()
        assert process.wait(30) == 0

    log = server.log.read_text()
    assert {"loaded", "ready", "request", "steering", "stopping"} <= {
        json.loads(line)["event"] for line in log.splitlines()
    }
    assert not any(private in log for private in (KEY, ADMIN_KEY, "Hello"))


def test_probes_hold_through_a_refit_and_a_restart_keeps_the_lesson(tmp_path, on_a_gpu):
    release = Release(tmp_path, "llama3-8b", gpu={"enabled": True})
    server = on_a_gpu(release)
    set_hidden(tmp_path / "gpu", 6000)
    states = set()

    def has_recovered():
        assert server.passes("livenessProbe")
        assert server.passes("readinessProbe")
        states.add(state := release.status()["state"])
        return "recovering" in states and state == "ready"

    with server.started() as process:
        assert release.status()["load_attempts"]["failed"] > 0
        for worker in psutil.Process(process.pid).children():
            worker.kill()
        wait_until(has_recovered, 60)
        process.kill()
    with server.started():
        assert release.status()["load_attempts"] == {"loaded": 1, "failed": 0}
        assert release.status()["degraded"]


def test_the_termination_log_says_why_nothing_fits(tmp_path, on_a_gpu):
    server = on_a_gpu(
        Release(tmp_path, "llama3-8b", {"context": "128k", "gpu_layers": "all", "strict": True, "max_vram": "2GiB"})
    )
    assert server.spec["terminationMessagePath"] == "/dev/termination-log"
    assert server.run().returncode == 1
    assert "MiB" in server.termination_log.read_text()


def test_the_server_waits_for_a_node_and_uses_it(tmp_path):
    port = free_port()
    nodes = {"count": 1, "port": port, "waitSeconds": 0, "args": ["--threads=1"]}
    endpoint = f"127.0.0.1:{port}"
    release = Release(tmp_path, "smollm2-135m", {"context": 2048, "devices": [f"{endpoint}/0"]}, nodes=nodes)
    # There is no cluster DNS here.
    release.objects = json.loads(json.dumps(release.objects).replace("fitserve-node-0.fitserve-node", "127.0.0.1"))
    node, waiter = release.container("StatefulSet/fitserve-node"), release.container(group="initContainers")

    def passes_its_probe():
        with socket.create_connection(("127.0.0.1", node.ports[node.spec["readinessProbe"]["tcpSocket"]["port"]])):
            return "offering" in node.log.read_text()

    assert waiter.run().stdout == f"going on without {endpoint}\n"
    with node.started(passes_its_probe):
        assert waiter.run().stdout == "every node listens\n"
        with release.container().started():
            assert release.status()["effective"]["devices"] == [f"{endpoint}/0"]


def test_a_new_pod_waits_for_every_model(tmp_path):
    models = [{"model": "/models/tiny-sliding.gguf"}, {"model": "org/absent", "load": "demand"}]
    strict, lenient = (
        Release(tmp_path, "tiny-sliding", {"models": models}, startupNeedsEveryModel=needs) for needs in (True, False)
    )
    server = strict.container()
    server.environment["HF_HUB_OFFLINE"] = "1"
    with server.started(lambda: server.passes("readinessProbe")):
        assert not server.passes("startupProbe")
    probes = lenient.container().spec
    assert probes["startupProbe"]["httpGet"] == probes["readinessProbe"]["httpGet"]


def test_a_trace_names_its_service_and_its_pod(tmp_path):
    with collecting() as collector:
        endpoint = collector.environment["OTEL_EXPORTER_OTLP_ENDPOINT"]
        release = Release(tmp_path, "tiny-sliding", tracing={"endpoint": endpoint})
        with release.container().started():
            url, headers = f"http://127.0.0.1:{release.port}/v1/completions", {"Authorization": f"Bearer {KEY}"}
            body = {"prompt": [1, 2, 3], "max_tokens": 1}
            httpx.post(url, json=body, headers=headers, trust_env=False, timeout=60).raise_for_status()
            (export, *_) = wait_until(lambda: collector.exports)
    expected = {"service.name": "fitserve", "k8s.namespace.name": "serving", "k8s.pod.name": "fitserve-0"}
    assert attributes(export.resource_spans[0].resource).items() >= expected.items()


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    """A running release with TLS and named keys."""
    release = Release(
        tmp_path_factory.mktemp("secure"),
        "smollm2-135m",
        {"context": 512},
        tls={"secret": "tls"},
        apiKey={"secret": "teams", "names": ["search", "support"]},
        serviceMonitor=ON,
        inferencePool=ON,
    )
    with release.container().started():
        yield release


def test_under_tls_the_probes_pass_and_the_helm_test_checks_the_certificate(secure):
    server, test = secure.container(), secure.helm_test()
    assert server.passes("livenessProbe") and server.passes("readinessProbe")
    assert "answered" in test.run().stdout
    test.environment |= {
        "TRUSTED_CERTIFICATES": SECRETS["tls"]["ca.crt"],
        "FITSERVE_API_KEY": "search: key-of-search,b",
    }
    assert "answered" in test.run().stdout
    test.environment["CERTIFIED_NAME"] = "llm.example"
    assert "not valid for 'llm.example'" in test.run().stderr


def test_under_tls_prometheus_scrapes_the_use_of_each_named_key(secure, tmp_path):
    (endpoint,) = secure.objects["ServiceMonitor/fitserve"]["spec"]["endpoints"]
    trusted = endpoint["tlsConfig"]["ca"]["secret"]
    (tmp_path / "trusted.crt").write_text(SECRETS[trusted["name"]][trusted["key"]])
    job = {
        "job_name": "fitserve",
        "scrape_interval": "250ms",
        "scheme": endpoint["scheme"],
        "tls_config": {"ca_file": "trusted.crt", "server_name": endpoint["tlsConfig"]["serverName"]},
        "static_configs": [{"targets": [f"127.0.0.1:{secure.port}"]}],
    }
    for key in SECRETS["teams"].values():
        test = secure.helm_test()
        test.environment["FITSERVE_API_KEY"] = key
        assert test.run().returncode == 0

    with prometheus(tmp_path, {"scrape_configs": [job]}) as query:
        assert {sample["metric"]["key_name"] for sample in query("fitserve_completion_tokens_total > 0")} == {
            "search",
            "support",
        }


def test_the_picker_finds_one_series_for_each_of_its_figures(secure):
    config = yaml.safe_load(secure.objects["ConfigMap/fitserve-picker"]["data"]["picker.yaml"])
    source, extractor = (plugin["parameters"] for plugin in config["plugins"][:2])
    (engine,) = extractor["engineConfigs"]
    wanted = [
        name for fields in (engine, *engine["customMetrics"]) for key, name in fields.items() if key.endswith("Spec")
    ]
    families = text_string_to_metric_families(get(secure.port, source["path"], source["scheme"]).text)
    assert sorted(sample.name for family in families for sample in family.samples) == sorted(wanted)
