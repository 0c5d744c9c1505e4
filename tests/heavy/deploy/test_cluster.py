"""The chart in a real API server, in namespaces that enforce the restricted profile."""

import os
import re
import subprocess

import pytest

from fitserve.config.load import load_config
from tests.heavy.deploy.chart import (
    BEHIND_A_GATEWAY,
    ON,
    ROOT,
    WITH_EVERY_EXTRA,
    WITH_GPU_AND_NODES,
    WITH_THE_USUAL_VALUES,
    pod_of,
    render,
)
from tests.heavy.deploy.cluster import cluster_in


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_in(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_other_projects_kinds()
        cluster.create(
            {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}, "handler": "gpu"},
            {
                "apiVersion": "scheduling.k8s.io/v1",
                "kind": "PriorityClass",
                "metadata": {"name": "serving"},
                "value": 1,
            },
        )
        yield cluster


def admit(cluster, namespace, template):
    metadata = {"generateName": "trial-", "namespace": namespace, "labels": template["metadata"]["labels"]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
    return cluster.kubectl("create", "-f-", given=pod)


def pods_of(workloads):
    """As their controllers would make them."""
    for workload in workloads:
        template = pod_of(workload)
        for claim in workload["spec"].get("volumeClaimTemplates", ()):
            name = claim["metadata"]["name"]
            template["spec"]["volumes"].append({"name": name, "persistentVolumeClaim": {"claimName": name}})
        yield template


@pytest.mark.parametrize(
    ("name", "values", "count"),
    [
        ("cpu", {}, 1),
        ("gpu", WITH_GPU_AND_NODES, 2),
        ("extras", WITH_EVERY_EXTRA, 1),
        ("usual", WITH_THE_USUAL_VALUES | {"nodes": {"count": 1}}, 2),
        ("gateway", BEHIND_A_GATEWAY, 2),
    ],
)
def test_it_installs_and_its_pods_are_admitted(cluster, name, values, count):
    cluster.add_namespace(name)
    cluster.install(name, values)
    workloads = cluster.get(name, "deployments,statefulsets")["items"]
    assert len(workloads) == count
    for template in [*pods_of(workloads), render(values)["Pod/fitserve-test"]]:
        result = admit(cluster, name, template)
        assert result.returncode == 0, result.stderr
        assert template["spec"]["enableServiceLinks"] is False


def test_the_profile_is_really_enforced(cluster):
    cluster.add_namespace("lax")
    template = pod_of(render({})["Deployment/fitserve"])
    del template["spec"]["securityContext"]
    assert "violates PodSecurity" in admit(cluster, "lax", template).stderr


def test_the_definitions_are_really_enforced(cluster):
    cluster.add_namespace("mistyped")
    values = BEHIND_A_GATEWAY | {"httpRoute": ON | {"parentRefs": [{"name": "public", "sectionNmae": "https"}]}}
    with pytest.raises(AssertionError, match="sectionNmae"):
        cluster.install("mistyped", values)


def test_the_picker_may_watch_its_pool_and_read_no_secret(cluster):
    cluster.add_namespace("picked")
    cluster.install("picked", BEHIND_A_GATEWAY)
    account = pod_of(cluster.get("picked", "deployment/fitserve-picker"))["spec"]["serviceAccountName"]
    asking = "auth", "can-i", "--namespace=picked", f"--as=system:serviceaccount:picked:{account}", "watch"
    answers = [cluster.kubectl(*asking, kind).stdout.strip() for kind in ("pods", "inferencepools", "secrets")]
    assert answers == ["yes", "yes", "no"]


def test_a_release_can_move_to_a_gpu_and_to_replicas_and_loses_no_claim(cluster):
    cluster.add_namespace("upgraded")
    cluster.install("upgraded", {})
    cluster.install("upgraded", WITH_GPU_AND_NODES)
    assert cluster.get("upgraded", "deployment/fitserve")["spec"]["strategy"] == {"type": "Recreate"}
    several = {"persistence": ON, "replicas": 2}
    cluster.install("upgraded", several)
    cluster.install("upgraded", several | {"commonLabels": {"team": "search"}})  # a claim's template cannot change
    assert "deletionTimestamp" not in cluster.get("upgraded", "persistentvolumeclaim/fitserve")["metadata"]
    assert [item["kind"] for item in cluster.get("upgraded", "deployments,statefulsets")["items"]] == ["StatefulSet"]


def test_the_manuals_example_installs_as_written(cluster, tmp_path):
    section = (ROOT / "docs/deploying.md").read_text().partition("## The chart\n")[2]
    (tmp_path / "my-values.yaml").write_text(re.search(r"```yaml\n(.*?)```", section, re.DOTALL)[1])
    (tmp_path / "charts").symlink_to(ROOT / "charts")
    commands = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]
    cluster.add_namespace("example")
    assert cluster.kubectl("config", "set-context", "--current", "--namespace=example").returncode == 0
    environment = os.environ | {"KUBECONFIG": cluster.flags[0].partition("=")[2], "HOME": str(tmp_path)}

    result = subprocess.run(["sh", "-ec", commands], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (result.returncode, "Warning" in result.stderr) == (0, False), result.stderr
    (template,) = pods_of([cluster.get("example", "statefulset/fitserve")])
    assert admit(cluster, "example", template).returncode == 0
    (container,) = template["spec"]["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "1"
    (key,) = (variable["valueFrom"]["secretKeyRef"] for variable in container["env"] if "API_KEY" in variable["name"])
    assert cluster.get("example", f"secret/{key['name']}")["data"][key["key"]]
    assert len(cluster.get("example", "scaledobjects,prometheusrules,servicemonitors")["items"]) == 3
    (tmp_path / "fitserve.toml").write_text(cluster.get("example", "configmap/fitserve")["data"]["fitserve.toml"])
    assert len(load_config({"config": str(tmp_path / "fitserve.toml")}, {}).models) == 2
