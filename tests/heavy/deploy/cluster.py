"""A real Kubernetes API on loopback. It validates and admits objects, but has no kubelet to run them."""

import contextlib
import json
import secrets
import subprocess
from collections.abc import Iterator
from pathlib import Path

import httpx
import yaml

from tests.heavy.deploy.chart import CHART, helm
from tests.heavy.deploy.daemons import running
from tests.rig.files import run
from tests.rig.server import free_port


class Cluster:
    def __init__(self, folder: Path, http: httpx.Client) -> None:
        self.flags = [f"--kubeconfig={folder / 'kubeconfig'}"]
        self.http = http  # takes the API's paths
        self._folder = folder
        self._cache = folder / "kubectl"

    def kubectl(self, *arguments: str, given: dict | None = None) -> subprocess.CompletedProcess:
        command = ["kubectl", *self.flags, f"--cache-dir={self._cache}", *arguments]
        return subprocess.run(command, input=json.dumps(given), capture_output=True, text=True)

    def create(self, *objects: dict) -> None:
        result = self.kubectl("create", "-f-", given={"apiVersion": "v1", "kind": "List", "items": objects})
        assert result.returncode == 0, result.stderr

    def get(self, namespace: str, name: str) -> dict:
        result = self.kubectl("get", name, f"--namespace={namespace}", "--output=json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def add_namespace(self, name: str) -> None:
        """One that enforces the restricted profile."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.create(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}},
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default", "namespace": name}},
        )

    def add_other_projects_kinds(self) -> None:
        specs = yaml.safe_load(Path(__file__).with_name("definitions.yaml").read_text())
        self.create(*(_definition(*name.split("/"), spec) for name, spec in specs.items()))
        assert self.kubectl("wait", "crd", "--all", "--for=condition=Established").returncode == 0

    def install(self, namespace: str, values: dict) -> None:
        result = helm("upgrade", "--install", "fitserve", CHART, f"--namespace={namespace}", *self.flags, values=values)
        assert result.returncode == 0, result.stderr
        assert "Warning" not in result.stderr

    def controllers(self) -> contextlib.AbstractContextManager:
        """Run those that make a workload's pods, and replace them in an upgrade."""
        return running(
            "kube-controller-manager",
            *self.flags,
            "--controllers=deployment,replicaset,statefulset",
            "--leader-elect=false",
            "--secure-port=0",
            log=self._folder / "kube-controller-manager.log",
            ready=lambda: True,
        )


def _definition(group: str, version: str, kind: str, spec: dict) -> dict:
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": {"type": "object"} | spec}}}
    approval = {"api-approved.kubernetes.io": "unapproved, for tests"}  # which a group under k8s.io needs
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}", "annotations": approval},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


@contextlib.contextmanager
def cluster_in(folder: Path) -> Iterator[Cluster]:
    etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, token = free_port(), secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "accounts.key", 2048)
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
    kubeconfig = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
    }
    (folder / "kubeconfig").touch(0o600)
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    headers = {"Authorization": f"Bearer {token}"}

    with (
        httpx.Client(base_url=server["server"], trust_env=False, verify=False, headers=headers, timeout=30) as http,
        running(
            "etcd",
            f"--data-dir={folder / 'etcd'}",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            log=folder / "etcd.log",
            ready=lambda: http.get(f"{etcd}/health").is_success,
        ),
        running(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={port}",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--service-account-issuer=test",
            f"--service-account-key-file={folder / 'accounts.key'}",
            f"--service-account-signing-key-file={folder / 'accounts.key'}",
            log=folder / "kube-apiserver.log",
            ready=lambda: http.get("/readyz").is_success,
        ),
    ):
        yield Cluster(folder, http)
