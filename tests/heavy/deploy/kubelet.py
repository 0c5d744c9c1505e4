"""Stand in for the kubelet: a container is a local process whose volumes are folders, and all else is as rendered."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import httpx

from tests.heavy.deploy.daemons import get, running
from tests.rig.server import free_port


class LocalContainer:
    def __init__(self, container: dict, pod: dict, objects: dict, folder: Path, *, claims: dict, secrets: dict) -> None:
        self.spec = container
        self.log = folder / f"{container['name']}.log"
        self.termination_log = folder / "termination-log"
        self.ports = {port["name"]: port["containerPort"] for port in container.get("ports", ())}
        self._paths = {"/dev/termination-log": self.termination_log}
        volumes = {volume["name"]: volume for volume in pod.get("volumes", ())}
        files = {}
        for mount in container.get("volumeMounts", ()):
            volume, place = volumes[mount["name"]], folder / mount["name"]
            place.mkdir(exist_ok=True)
            if "persistentVolumeClaim" in volume:
                place = claims[volume["persistentVolumeClaim"]["claimName"]]
            if "configMap" in volume:
                data = objects[f"ConfigMap/{volume['configMap']['name']}"]["data"]
                files |= {place / name: text for name, text in data.items()}
            if "secret" in volume:
                files |= {place / name: text for name, text in secrets[volume["secret"]["secretName"]].items()}
            self._paths[mount["mountPath"]] = place
        for path, text in files.items():
            path.write_text(self.local(text))

        self.environment = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
        for variable in container.get("env", ()):
            if secret := variable.get("valueFrom", {}).get("secretKeyRef"):
                self.environment[variable["name"]] = secrets[secret["name"]][secret["key"]]
            elif variable.get("valueFrom") == {"fieldRef": {"fieldPath": "metadata.name"}}:
                self.environment[variable["name"]] = "fitserve-0"
            else:
                value = re.sub(r"\$\((\w+)\)", lambda name: self.environment[name[1]], variable["value"])
                self.environment[variable["name"]] = self.local(value)
        self.command = [*container.get("command", ["fitserve"]), *map(self.local, container["args"])]

    def local(self, text: str) -> str:
        mounts = "|".join(map(re.escape, self._paths))
        return re.sub(rf"(?<![\w/])({mounts})\b", lambda match: str(self._paths[match[0]]), text)

    def passes(self, probe: str) -> bool:
        request = self.spec[probe]["httpGet"]
        return get(self.ports[request["port"]], request["path"], request["scheme"].lower()).is_success

    def started(self, ready=None):
        ready = ready or (lambda: self.passes("startupProbe"))
        return running(*self.command, log=self.log, ready=ready, env=self.environment)

    def run(self) -> subprocess.CompletedProcess:
        return subprocess.run(self.command, env=self.environment, capture_output=True, text=True, timeout=90)


class LocalNode:
    """Runs a namespace's server pods, each on a port of its own, with their probes' periods, hook and grace period."""

    def __init__(self, cluster, namespace: str, folder: Path, claims: dict, route) -> None:
        """`route(port, is_ready)` is called when a pod would join or leave its Service."""
        self.exits: list[int] = []
        self._http, self._api = cluster.http, f"/api/v1/namespaces/{namespace}"
        self._folder, self._claims, self._route = folder, claims, route
        self._pods: dict[str, dict] = {}
        self._stopped = threading.Event()

    @contextlib.contextmanager
    def started(self):
        with ThreadPoolExecutor(8) as threads:
            watching = threads.submit(self._watch, threads)
            try:
                yield
            finally:
                self._stopped.set()
                for life in watching.result():
                    life.result()

    def _watch(self, threads: ThreadPoolExecutor) -> list:
        lives = []
        while not self._stopped.wait(0.2):
            for pod in self._http.get(f"{self._api}/pods").json()["items"]:
                if pod["metadata"]["uid"] not in self._pods:
                    lives.append(threads.submit(self._run, pod))
                self._pods[pod["metadata"]["uid"]] = pod
        return lives

    def _run(self, pod: dict) -> None:
        path, port = f"{self._api}/pods/{pod['metadata']['name']}", free_port()
        binding = {"metadata": {"name": pod["metadata"]["name"]}, "target": {"name": "local"}}
        self._http.post(f"{path}/binding", json=binding).raise_for_status()
        container = self._container(pod, port)
        with container.started(ready=lambda: True) as process:
            if not self._await_probe(container, "startupProbe") or not self._await_probe(container, "readinessProbe"):
                return
            self._set_ready(path)
            self._route(port, True)
            while "deletionTimestamp" not in self._pods[pod["metadata"]["uid"]]["metadata"]:
                if self._stopped.wait(0.05):
                    return

            self._route(port, False)
            deadline = time.monotonic() + pod["spec"]["terminationGracePeriodSeconds"]
            subprocess.run(container.spec["lifecycle"]["preStop"]["exec"]["command"], check=True)
            process.terminate()
            self.exits.append(process.wait(deadline - time.monotonic()))
        self._http.delete(path, params={"gracePeriodSeconds": 0}).raise_for_status()

    def _container(self, pod: dict, port: int) -> LocalContainer:
        spec = json.loads(re.sub(r"(--port=|\"containerPort\": )\d+", rf"\g<1>{port}", json.dumps(pod["spec"])))
        folder = self._folder / pod["metadata"]["uid"]
        folder.mkdir()
        for volume in spec["volumes"]:
            if name := volume.get("persistentVolumeClaim", {}).get("claimName"):
                self._claims.setdefault(name, self._folder / "claims" / name).mkdir(parents=True, exist_ok=True)
        maps = self._http.get(f"{self._api}/configmaps").json()["items"]
        objects = {f"ConfigMap/{item['metadata']['name']}": item for item in maps}
        return LocalContainer(spec["containers"][0], spec, objects, folder, claims=self._claims, secrets={})

    def _await_probe(self, container: LocalContainer, probe: str) -> bool:
        while True:
            with contextlib.suppress(httpx.TransportError):
                if container.passes(probe):
                    return True
            if self._stopped.wait(container.spec[probe]["periodSeconds"]):
                return False

    def _set_ready(self, path: str) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": now}]}
        headers = {"Content-Type": "application/merge-patch+json"}
        self._http.patch(f"{path}/status", json={"status": status}, headers=headers).raise_for_status()
