"""The chart in a real API server, in namespaces that enforce the restricted profile."""

import pytest

from tests.heavy.deploy.chart import CHART, WITH_EVERY_EXTRA, WITH_GPU_AND_NODES, helm, pod_of, render
from tests.heavy.deploy.cluster import cluster_in


def operator_kind(kind):
    """The Prometheus Operator's kind by name only: its fields go unchecked."""
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_in(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.create(
            operator_kind("ServiceMonitor"),
            operator_kind("PrometheusRule"),
            {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}, "handler": "gpu"},
        )
        assert cluster.kubectl("wait", "crd", "--all", "--for=condition=Established").returncode == 0
        yield cluster


def add_namespace(cluster, name):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.create(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}},
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default", "namespace": name}},
    )


def install(cluster, namespace, values):
    result = helm("upgrade", "--install", "fitserve", CHART, f"--namespace={namespace}", *cluster.flags, values=values)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr


def admit(cluster, namespace, template):
    metadata = {"generateName": "trial-", "namespace": namespace, "labels": template["metadata"]["labels"]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
    return cluster.kubectl("create", "-f-", given=pod)


@pytest.mark.parametrize(("name", "values"), [("cpu", {}), ("gpu", WITH_GPU_AND_NODES), ("extras", WITH_EVERY_EXTRA)])
def test_it_installs_and_its_pods_are_admitted(cluster, name, values):
    add_namespace(cluster, name)
    install(cluster, name, values)
    workloads = cluster.get(name, "deployments,statefulsets")["items"]
    assert len(workloads) == 1 + ("nodes" in values)
    for template in [*map(pod_of, workloads), render(values)["Pod/fitserve-test"]]:
        result = admit(cluster, name, template)
        assert result.returncode == 0, result.stderr
        assert template["spec"]["enableServiceLinks"] is False


def test_the_profile_is_really_enforced(cluster):
    add_namespace(cluster, "lax")
    template = pod_of(render({})["Deployment/fitserve"])
    del template["spec"]["securityContext"]
    assert "violates PodSecurity" in admit(cluster, "lax", template).stderr


def test_a_release_can_move_to_a_gpu(cluster):
    add_namespace(cluster, "upgraded")
    install(cluster, "upgraded", {})
    install(cluster, "upgraded", WITH_GPU_AND_NODES)
    assert cluster.get("upgraded", "deployment/fitserve")["spec"]["strategy"] == {"type": "Recreate"}
