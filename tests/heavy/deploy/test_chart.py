"""What the chart renders, and what it refuses."""

import json
import shutil
import tomllib

import pytest

from tests.api.test_ingress_paths import STEERING_PATHS, routes_not_reached_by
from tests.heavy.deploy.chart import (
    BEHIND_A_GATEWAY,
    CHART,
    KEDA,
    ON,
    ROUTE,
    WITH_EVERY_EXTRA,
    WITH_GPU_AND_NODES,
    WITH_THE_USUAL_VALUES,
    helm,
    pod_of,
    render,
)

METRICS_PATHS = {"/metrics", "/metrics/picker"}
INGRESS = {"ingress": ON | {"host": "llm.example"}}
KEY, ON_PURPOSE = {"apiKey": {"secret": "keys"}}, {"exposeWithoutKey": True}


def config_of(values):
    return tomllib.loads(render(values)["ConfigMap/fitserve"]["data"]["fitserve.toml"])


@pytest.mark.parametrize("limit", ["CUDA0=0,CUDA1=8GiB", ["CUDA0=0", "CUDA1=8GiB"], {"CUDA0": 0, "CUDA1": "8GiB"}])
def test_limits_for_each_card_reach_the_file(limit):
    assert config_of({"config": {"max_vram": limit, "parallel": 2}})["max_vram"] == limit


@pytest.mark.parametrize("values", [{}, WITH_GPU_AND_NODES, WITH_EVERY_EXTRA, WITH_THE_USUAL_VALUES, BEHIND_A_GATEWAY])
def test_lint_passes(values):
    result = helm("lint", "--strict", CHART, values=values)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"replica": 2}, "replica"),
        ({"gpu": {"enabled": "yes"}}, "enabled"),
        ({"gpu": {"count": 0}}, "count"),
        ({"drainSeconds": "30s"}, "drainSeconds"),
        ({"listen": {"port": 80}}, "port"),
        ({"model": {"hub": "model.gguf"}}, "hub"),
        ({"config": {"contxt": 4096}}, "contxt"),
        ({"config": {"api_key": "would-be-in-a-ConfigMap"}}, "api_key"),
        ({"config": {"admin_key": "would-be-in-a-ConfigMap"}}, "admin_key"),
        ({"ingress": {"metrics": "no"}}, "metrics"),
        ({"exposeWithoutKey": "false"}, "exposeWithoutKey"),
        ({"config": {"models": [{"id": "chat"}]}}, "model"),
        ({"ingress": ON}, "host"),
        ({"httpRoute": ON}, "parentRefs"),
        ({"config": {"ssl_cert_file": "/the-probes-would-not-know"}}, "ssl_cert_file"),
        ({"apiKey": {"secret": "keys", "names": ["a,b"]}}, "names"),
        ({"tracing": {"endpoint": "collector:4318"}}, "endpoint"),
        ({"image": {"digest": "latest"}}, "digest"),
        ({"autoscaling": ON | {"keda": ON}}, "prometheusUrl"),
    ],
)
def test_the_schema_refuses_bad_values(values, words):
    result = helm("template", CHART, values=values)
    assert result.returncode != 0
    assert "schema" in result.stderr
    assert words in result.stderr


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"nodes": {"count": 1}, "replicas": 2}, "one client at a time"),
        ({"nodes": {"count": 1}, "autoscaling": ON}, "one client at a time"),
        ({"nodes": {"count": 1}, "strategy": {"type": "RollingUpdate"}}, "must be Recreate"),
        ({"nodes": {"count": 1}, "config": {"rpc": ["other:50052"]}}, "not both"),
        ({"persistence": ON | {"existingClaim": "mine"}, "replicas": 2}, "one pod's"),
        ({"persistence": ON, "replicas": 2, "strategy": {"type": "Recreate"}}, "leave strategy out"),
        ({"autoscaling": {"keda": KEDA}}, "autoscaling.enabled"),
        ({"image": WITH_THE_USUAL_VALUES["image"], "gpu": ON, "nodes": {"count": 1}}, "different variants"),
        ({"persistence": {"existingClaim": "mine"}}, "persistence.enabled"),
        ({"model": {"path": "chat.gguf"}}, "model.claim"),
        ({"apiKey": {"names": ["search"]}}, "apiKey.secret"),
        ({"autoscaling": {"minReplicas": 9}}, "maxReplicas"),
    ],
)
def test_contradictions_are_refused(values, words):
    result = helm("template", CHART, values=values)
    assert result.returncode != 0
    assert words in result.stderr


def test_config_reaches_the_file_unchanged():
    config = {
        "context": 1048576,
        "temperature": 0.7,
        "strict": True,
        "chat_template": '{{ "<|a|>\\n" }}\n  é',
        "models": [{"model": "/models/a.gguf", "aliases": ["x", "y"]}, {"model": "org/repo", "ubatch": 256}],
    }
    assert json.dumps(config_of({"config": config}), sort_keys=True) == json.dumps(
        config | {"log_format": "json"}, sort_keys=True
    )


def test_a_change_of_config_rolls_the_pods():
    def pod(values):
        return pod_of(render(values)["Deployment/fitserve"])

    assert pod({}) == pod({"replicas": 2})
    assert pod({}) != pod({"config": {"context": "8k"}})
    assert pod({}) != pod({"model": {"hub": "org/other"}})


def test_one_switch_gives_a_gpu():
    deployment = render({"gpu": ON})["Deployment/fitserve"]
    pod = pod_of(deployment)["spec"]
    assert pod["containers"][0]["resources"]["limits"] == {"memory": "4Gi", "nvidia.com/gpu": 1}
    assert pod["containers"][0]["image"].endswith("-cuda")
    assert [toleration["key"] for toleration in pod["tolerations"]] == ["nvidia.com/gpu"]


def test_a_vulkan_pod_is_told_of_its_group_until_it_has_one():
    vulkan = {"gpu": ON | {"variant": "vulkan", "resource": "amd.com/gpu"}}
    assert "supplementalGroups" in notes_of(vulkan)
    assert "supplementalGroups" not in notes_of(vulkan | {"podSecurityContext": {"supplementalGroups": [109]}})


def test_the_usual_values_reach_the_objects():
    usual = WITH_THE_USUAL_VALUES
    objects = render(WITH_EVERY_EXTRA | usual | {"inferencePool": ON, "httpRoute": ROUTE})
    assert {item["metadata"]["labels"]["team"] for item in objects.values()} == {"search"}
    assert objects["ServiceMonitor/fitserve"]["metadata"]["labels"]["release"] == "monitoring"
    assert objects["ServiceAccount/fitserve"]["metadata"]["annotations"] == usual["serviceAccount"]["annotations"]

    deployment = objects["Deployment/fitserve"]
    pod = pod_of(deployment)["spec"]
    (container,) = pod["containers"]
    assert pod_of(deployment)["metadata"]["labels"].items() >= (usual["commonLabels"] | usual["podLabels"]).items()
    assert (pod["priorityClassName"], pod["serviceAccountName"]) == ("serving", "fitserve")
    assert pod["automountServiceAccountToken"] is False
    assert [pod["securityContext"].get(key) for key in ("supplementalGroups", "runAsUser", "fsGroup")] == [
        [109],
        10001,
        None,
    ]
    assert pod["topologySpreadConstraints"][0]["labelSelector"] == deployment["spec"]["selector"]
    assert pod["initContainers"] == [usual["initContainers"][0] | {"securityContext": container["securityContext"]}]
    assert pod["volumes"][-1:] == usual["extraVolumes"]
    assert container["volumeMounts"][-1:] == usual["extraVolumeMounts"]
    assert container["envFrom"] == usual["envFrom"]
    assert container["image"] == f"fitserve@{usual['image']['digest']}"


def test_env_replaces_one_of_opentelemetrys_variables():
    own = {"name": "OTEL_SERVICE_NAME", "value": "chat"}
    (container,) = pod_of(render(WITH_EVERY_EXTRA | {"env": [own]})["Deployment/fitserve"])["spec"]["containers"]
    assert [variable for variable in container["env"] if variable["name"] == own["name"]] == [own]


def test_proxies_are_told_that_the_server_speaks_tls():
    objects = render(WITH_EVERY_EXTRA)
    assert objects["Service/fitserve"]["spec"]["ports"][0]["appProtocol"] == "https"
    assert list(objects["Ingress/fitserve"]["metadata"]["annotations"].values()) == ["HTTPS"]


def test_no_label_takes_a_pod_from_its_selector():
    labels = {"app.kubernetes.io/name": "other"}
    assert render({"commonLabels": labels, "podLabels": labels}) == render({})


def test_a_parent_chart_can_hold_two_and_turn_one_off(tmp_path):
    shutil.copytree(CHART, tmp_path / "charts/fitserve")
    both = [
        {"name": "fitserve", "version": "*", "alias": alias, "condition": f"{alias}.enabled"}
        for alias in ("chat", "myEmbedder")
    ]
    (tmp_path / "Chart.yaml").write_text(
        json.dumps({"apiVersion": "v2", "name": "app", "version": "1.0.0", "dependencies": both})
    )
    values = {"global": {"domain": "example"}, "chat": ON | BEHIND_A_GATEWAY, "myEmbedder": ON}

    objects = render(values, tmp_path)
    chat, embedder = (objects[f"Service/fitserve-{name}"]["spec"]["selector"] for name in ("chat", "myembedder"))
    assert chat != embedder
    assert objects["InferencePool/fitserve-chat"]["spec"]["selector"]["matchLabels"] == chat
    assert "Service/fitserve-chat" not in render(values | {"chat": {"enabled": False}}, tmp_path)


STARTS_FIRST = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}
STOPS_FIRST = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
RECREATE = {"type": "Recreate"}


@pytest.mark.parametrize(
    ("values", "strategy", "note"),
    [
        ({}, STARTS_FIRST, "before it stops the old one"),
        ({"gpu": ON}, STARTS_FIRST, "needs a spare GPU"),
        ({"gpu": ON, "autoscaling": ON}, STARTS_FIRST, "needs a spare GPU"),
        ({"gpu": ON, "model": {"claim": "models", "shared": True}}, STARTS_FIRST, "needs a spare GPU"),
        ({"gpu": ON, "replicas": 3}, STOPS_FIRST, "while the others serve"),
        ({"gpu": ON | {"spare": False}}, RECREATE, "has a gap"),
        ({"gpu": ON | {"spare": False}, "autoscaling": ON}, STOPS_FIRST, "has a gap"),
        ({"model": {"claim": "models"}}, RECREATE, "model.shared"),
        ({"persistence": ON}, RECREATE, "has a gap"),
        ({"persistence": ON | {"perReplica": True}}, None, "has a gap"),
        ({"persistence": ON, "autoscaling": ON}, None, "has a gap"),
        ({"persistence": ON, "autoscaling": ON | {"minReplicas": 2}}, None, "while the others serve"),
    ],
)
def test_the_notes_say_what_an_upgrade_does(values, strategy, note):
    workload = render(values)["Deployment/fitserve" if strategy else "StatefulSet/fitserve"]
    assert workload["spec"].get("strategy") == strategy
    assert note in notes_of(values)


@pytest.mark.parametrize(("keda", "scaler"), [({}, "HorizontalPodAutoscaler"), (KEDA, "ScaledObject")])
def test_one_autoscaler_owns_the_replicas_that_have_claims(keda, scaler):
    objects = render({"persistence": ON, "autoscaling": ON | {"keda": keda}})
    targets = {
        item["kind"]: item["spec"]["scaleTargetRef"]["kind"]
        for item in objects.values()
        if "scaleTargetRef" in item.get("spec", ())
    }
    assert targets == {scaler: "StatefulSet"}
    assert "replicas" not in objects["StatefulSet/fitserve"]["spec"]


def test_the_grace_period_outlasts_the_drain():
    pod = pod_of(render({"drainSeconds": 120})["Deployment/fitserve"])["spec"]
    (container,) = pod["containers"]
    assert "--drain-seconds=120" in container["args"]
    assert pod["terminationGracePeriodSeconds"] > 120 + int(container["lifecycle"]["preStop"]["exec"]["command"][1])


@pytest.mark.parametrize(("values", "left_out"), [({}, METRICS_PATHS), ({"metrics": True}, set())])
def test_the_ingress_and_the_route_reach_every_path_but_metrics_and_those_that_steer(values, left_out):
    objects = render(BEHIND_A_GATEWAY | {"ingress": INGRESS["ingress"] | values, "httpRoute": ROUTE | values})
    (rule,) = objects["Ingress/fitserve"]["spec"]["rules"]
    paths = [(entry["pathType"], entry["path"]) for entry in rule["http"]["paths"]]
    assert routes_not_reached_by(paths) == STEERING_PATHS | left_out
    for rule in objects["HTTPRoute/fitserve"]["spec"]["rules"]:
        paths = [(match["path"]["type"], match["path"]["value"]) for match in rule["matches"]]
        assert routes_not_reached_by(paths) == STEERING_PATHS | left_out


def test_posts_go_to_the_pool_whose_picker_may_reach_the_servers():
    objects = render(BEHIND_A_GATEWAY)
    to_pool, to_service = objects["HTTPRoute/fitserve"]["spec"]["rules"]
    assert (to_pool["backendRefs"][0]["kind"], {match["method"] for match in to_pool["matches"]}) == (
        "InferencePool",
        {"POST"},
    )
    assert to_service["backendRefs"] == [{"name": "fitserve", "port": 8080}]
    reference = objects["InferencePool/fitserve"]["spec"]["endpointPickerRef"]
    service = objects[f"Service/{reference['name']}"]["spec"]
    assert service["ports"][0]["port"] == reference["port"]["number"]
    assert {"podSelector": {"matchLabels": service["selector"]}} in objects["NetworkPolicy/fitserve"]["spec"][
        "ingress"
    ][0]["from"]


def notes_of(values):
    result = helm("install", "fitserve", CHART, "--dry-run=client", values=values)
    assert result.returncode == 0, result.stderr
    return result.stdout.partition("NOTES:")[2]


@pytest.mark.parametrize(
    ("exposed", "words"),
    [
        (INGRESS, "an Ingress"),
        ({"httpRoute": ROUTE}, "an HTTPRoute"),
        ({"inferencePool": ON}, "an InferencePool"),
        ({"service": {"type": "LoadBalancer"}}, "a LoadBalancer Service"),
        ({"service": {"type": "NodePort"}}, "a NodePort Service"),
    ],
)
def test_it_is_exposed_only_with_a_key_or_on_purpose(exposed, words):
    refused = helm("template", CHART, values=exposed)
    assert refused.returncode != 0
    assert f"{words} without an API key" in refused.stderr
    assert "apiKey.secret" in refused.stderr and "exposeWithoutKey" in refused.stderr
    assert "anyone" not in notes_of(exposed | KEY)
    assert f"It has {words} and no key" in notes_of(exposed | ON_PURPOSE)


def key_variable(**fields):
    return {"env": [{"name": "FITSERVE_API_KEY"} | fields]}


@pytest.mark.parametrize(
    ("values", "is_key"),
    [
        (key_variable(valueFrom={"secretKeyRef": {"name": "keys", "key": "a"}}), True),
        (key_variable(value="vault:keys#a"), True),
        ({"config": {"api_key_file": "/models/keys"}}, True),
        (key_variable(valueFrom={"secretKeyRef": {"name": "keys", "key": "a", "optional": True}}), False),
        (key_variable(value=""), False),
        ({"env": [{"name": "OTHER", "value": "1"}]}, False),
        ({"adminKey": {"secret": "keys"}}, False),
        ({"networkPolicy": ON}, False),
    ],
)
def test_only_an_api_key_that_is_sure_to_be_there_counts(values, is_key):
    result = helm("template", CHART, values=INGRESS | values)
    assert (result.returncode == 0, "without an API key" in result.stderr) == (is_key, not is_key)


@pytest.mark.parametrize(
    ("values", "hosts"),
    [
        (INGRESS | ON_PURPOSE, ["llm.example"]),
        (INGRESS | ON_PURPOSE | {"config": {"allowed_hosts": ["a", "llm.example"]}}, ["a", "llm.example"]),
        (INGRESS | ON_PURPOSE | {"config": {"allowed_hosts": "a,b"}}, ["a,b", "llm.example"]),
        ({"httpRoute": ROUTE} | ON_PURPOSE, ["llm.example"]),
        (INGRESS | KEY, None),
        (ON_PURPOSE, None),
    ],
)
def test_without_a_key_the_server_knows_the_ingress_host_as_its_own(values, hosts):
    assert config_of(values).get("allowed_hosts") == hosts


def test_only_the_server_may_reach_the_nodes():
    objects = render(WITH_GPU_AND_NODES)
    pods = {
        "server": pod_of(objects["Deployment/fitserve"]),
        "node": pod_of(objects["StatefulSet/fitserve-node"]),
        "test": objects["Pod/fitserve-test"],
    }

    def selected(labels):
        return [name for name, pod in pods.items() if labels.items() <= pod["metadata"]["labels"].items()]

    policy = objects["NetworkPolicy/fitserve-node"]["spec"]
    ((peer,),) = (rule["from"] for rule in policy["ingress"])
    assert selected(policy["podSelector"]["matchLabels"]) == ["node"]
    assert list(peer) == ["podSelector"]
    assert selected(peer["podSelector"]["matchLabels"]) == ["server"]
    assert selected(objects["Service/fitserve"]["spec"]["selector"]) == ["server"]
    assert config_of(WITH_GPU_AND_NODES)["rpc"] == [f"fitserve-node-{index}.fitserve-node:50052" for index in (0, 1)]


def test_rules_watch_their_own_release_and_link_to_its_runbook():
    objects = render({"prometheusRule": ON | {"runbookUrl": "https://example.com/operating"}, "dashboard": ON})
    (group,) = objects["PrometheusRule/fitserve"]["spec"]["groups"]
    for rule in group["rules"]:
        assert rule["expr"].count('job="fitserve", namespace="serving"') == rule["expr"].count("{") > 0
        assert rule["annotations"]["runbook_url"] == f"https://example.com/operating#{rule['alert'].lower()}"
    assert json.loads(objects["ConfigMap/fitserve-dashboard"]["data"]["fitserve.json"])["panels"]
