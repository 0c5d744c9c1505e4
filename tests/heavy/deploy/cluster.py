"""A real Kubernetes API on loopback. It validates and admits objects, but has no kubelet to run them."""

import contextlib
import json
import secrets
import subprocess
from collections.abc import Iterator
from pathlib import Path

import httpx

from tests.heavy.deploy.daemons import running
from tests.rig.files import run
from tests.rig.server import free_port


class Cluster:
    def __init__(self, folder: Path) -> None:
        self.flags = [f"--kubeconfig={folder / 'kubeconfig'}"]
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

    with (
        httpx.Client(trust_env=False, verify=False, headers={"Authorization": f"Bearer {token}"}) as http,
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
            ready=lambda: http.get(f"{server['server']}/readyz").is_success,
        ),
    ):
        yield Cluster(folder)
