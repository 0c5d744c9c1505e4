"""Render the chart."""

import json
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[3]
CHART = ROOT / "charts/fitserve"

ON = {"enabled": True}
WITH_GPU_AND_NODES = {
    "gpu": ON | {"runtimeClassName": "nvidia"},
    "nodes": {"count": 2, "gpus": 1},
    "model": {"claim": "models", "path": "chat.gguf"},
    "persistence": ON,
}
WITH_EVERY_EXTRA = {
    "apiKey": {"secret": "keys", "names": ["search", "support"]},
    "tls": {"secret": "tls"},
    "tracing": {"endpoint": "http://collector.monitoring:4318"},
    "adminKey": {"secret": "keys"},
    "hubToken": {"secret": "hub"},
    "image": {"pullSecrets": ["registry"]},
    "ingress": ON | {"host": "fitserve.example.com", "className": "nginx", "tlsSecret": "tls"},
    "networkPolicy": ON,
    "podDisruptionBudget": ON,
    "autoscaling": ON,
    "serviceMonitor": ON | {"labels": {"release": "monitoring"}},
    "prometheusRule": ON,
    "dashboard": ON,
}
WITH_THE_USUAL_VALUES = {
    "image": {"digest": f"sha256:{'a' * 64}"},
    "commonLabels": {"team": "search", "release": "common"},
    "podLabels": {"tier": "gold"},
    "priorityClassName": "serving",
    "serviceAccount": {"create": True, "annotations": {"iam.example/role": "models"}},
    "podSecurityContext": {"supplementalGroups": [109], "fsGroup": None},
    "envFrom": [{"secretRef": {"name": "more"}}],
    "extraVolumes": [{"name": "templates", "configMap": {"name": "templates"}}],
    "extraVolumeMounts": [{"name": "templates", "mountPath": "/templates"}],
    "initContainers": [{"name": "fetch", "image": "fetcher", "volumeMounts": [{"name": "data", "mountPath": "/to"}]}],
    "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}],
}
KEDA = ON | {"prometheusUrl": "http://prometheus.monitoring:9090"}
ROUTE = ON | {"parentRefs": [{"name": "public", "namespace": "gateways"}], "hostnames": ["llm.example"]}
BEHIND_A_GATEWAY = {
    "apiKey": {"secret": "keys"},
    "persistence": ON,
    "autoscaling": ON | {"keda": KEDA | {"authenticationRef": {"name": "reader"}}},
    "httpRoute": ROUTE,
    "inferencePool": ON,
    "networkPolicy": ON,
}


def helm(*arguments: object, values: dict) -> subprocess.CompletedProcess:
    command = ["helm", *map(str, arguments), "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(values: dict, chart: Path = CHART) -> dict[str, dict]:
    """A release named fitserve, by "Kind/name"."""
    result = helm("template", "fitserve", chart, "--namespace=serving", values=values)
    assert result.returncode == 0, result.stderr
    return {f"{item['kind']}/{item['metadata']['name']}": item for item in yaml.safe_load_all(result.stdout) if item}


def pod_of(workload: dict) -> dict:
    return workload["spec"]["template"]
