"""Run a rendered container as a local process: its volumes become folders, and all else stays as rendered."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.heavy.deploy.daemons import get, running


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
            self._paths[mount["mountPath"]] = place
        for path, text in files.items():
            path.write_text(self.local(text))

        self.environment = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
        for variable in container.get("env", ()):
            if secret := variable.get("valueFrom", {}).get("secretKeyRef"):
                self.environment[variable["name"]] = secrets[secret["name"]][secret["key"]]
            else:
                self.environment[variable["name"]] = self.local(variable["value"])
        self.command = [*container.get("command", ["fitserve"]), *map(self.local, container["args"])]

    def local(self, text: str) -> str:
        mounts = "|".join(map(re.escape, self._paths))
        return re.sub(rf"(?<![\w/])({mounts})\b", lambda match: str(self._paths[match[0]]), text)

    def passes(self, probe: str) -> bool:
        request = self.spec[probe]["httpGet"]
        return get(self.ports[request["port"]], request["path"]).is_success

    def started(self, ready=None):
        ready = ready or (lambda: self.passes("startupProbe"))
        return running(*self.command, log=self.log, ready=ready, env=self.environment)

    def run(self) -> subprocess.CompletedProcess:
        return subprocess.run(self.command, env=self.environment, capture_output=True, text=True, timeout=90)
