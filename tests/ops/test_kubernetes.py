"""The manifests on a real API server and Job controller. The tests play the kubelet, by writing pods' status."""

import dataclasses
import json
import os
import re
import shutil
import uuid

import pytest
import yaml

from ddp_sentinel.config import ENV_PREFIX, FIELDS, resolve
from ddp_sentinel.incident import EXIT_HALTED, EXIT_RETRY_ELSEWHERE
from ddp_sentinel.node.snapshot import EXIT_UNPROTECTED
from tests.support.ops.cluster import control_plane
from tests.support.ops.files import K8S, ROOT, RULES, literal_env, only, render, trainer
from tests.support.ops.processes import wait_for

pytestmark = pytest.mark.servers

INDEX = "batch.kubernetes.io/job-completion-index"
# In the past, so the controller's back-off before a retry has already run out.
LONG_AGO = "2020-01-01T00:00:00Z"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as kubectl:
        yield kubectl


@pytest.fixture
def kubectl(cluster):
    """In a new namespace, which admits only pods that meet the `restricted` security standard."""
    name = f"test-{uuid.uuid4().hex[:8]}"
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
    cluster("create", "--filename=-", stdin=json.dumps(namespace))
    return dataclasses.replace(cluster, namespace=name)


def two_waiting_pods(kubectl):
    def probe():
        pods = [pod for pod in kubectl.get("pods")["items"] if pod["status"]["phase"] == "Pending"]
        return len(pods) == 2 and sorted(pods, key=lambda pod: pod["metadata"]["annotations"][INDEX])

    return wait_for("the Job's two pods", probe)


def start(kubectl):
    kubectl("apply", "--validate=strict", "--kustomize", K8S / "base")
    return two_waiting_pods(kubectl)


def end(kubectl, pod, code, conditions=()):
    state = {"terminated": {"exitCode": code, "startedAt": LONG_AGO, "finishedAt": LONG_AGO}}
    container = {"name": "trainer", "image": "x", "imageID": "x", "ready": False, "restartCount": 0, "state": state}
    status = {"phase": "Failed" if code else "Succeeded", "containerStatuses": [container], "conditions": conditions}
    patch = json.dumps({"status": status})
    kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "--type=merge", "--patch", patch)


def job_status(kubectl):
    return kubectl.get("job", "train")["status"]


def outcome(kubectl):
    def probe():
        return [c for c in job_status(kubectl).get("conditions", []) if c["type"] in ("Failed", "Complete")]

    (condition,) = wait_for("the Job to end", probe)
    return condition


@pytest.mark.parametrize("code", [EXIT_HALTED, EXIT_UNPROTECTED])
def test_a_halt_that_would_repeat_fails_the_job_at_once(kubectl, code):
    _, second = start(kubectl)
    end(kubectl, second, code)
    condition = outcome(kubectl)
    assert (condition["type"], condition["reason"]) == ("Failed", "PodFailurePolicy")
    assert f"exit code {code}" in condition["message"]
    # The other pod is taken down and nothing replaces either; the halted one stays, with its termination message.
    assert [pod["metadata"]["name"] for pod in kubectl.get("pods")["items"]] == [second["metadata"]["name"]]


def test_exit_75_gets_new_pods_which_can_finish_the_job(kubectl):
    for pod in start(kubectl):
        end(kubectl, pod, EXIT_RETRY_ELSEWHERE)
    retries = two_waiting_pods(kubectl)
    assert [pod["spec"]["hostname"] for pod in retries] == ["train-0", "train-1"]
    for pod in retries:
        end(kubectl, pod, 0)
    assert outcome(kubectl)["type"] == "Complete"
    assert job_status(kubectl)["failed"] == 2


def test_exit_75_is_retried_three_times_and_a_preemption_does_not_count(kubectl):
    for pod in start(kubectl):
        end(kubectl, pod, 143, [{"type": "DisruptionTarget", "status": "True"}])
    for _attempt in range(3):
        for pod in two_waiting_pods(kubectl):
            end(kubectl, pod, EXIT_RETRY_ELSEWHERE)
    end(kubectl, two_waiting_pods(kubectl)[0], EXIT_RETRY_ELSEWHERE)
    assert outcome(kubectl)["reason"] == "BackoffLimitExceeded"


def test_only_the_failed_pod_is_replaced_and_never_while_it_still_runs(kubectl):
    first, second = start(kubectl)
    end(kubectl, second, 1)
    kept, new = (pod["metadata"]["name"] for pod in two_waiting_pods(kubectl))
    assert kept == first["metadata"]["name"] and new != second["metadata"]["name"]
    assert kubectl.get("job", "train")["spec"]["podReplacementPolicy"] == "Failed"


def test_a_renamed_job_still_finds_its_first_pod(kubectl, tmp_path):
    overlay = {"resources": [os.path.relpath(K8S / "base", tmp_path)], "namePrefix": "llama-"}
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(overlay))
    kubectl("apply", "--validate=strict", "--kustomize", tmp_path)
    pod = two_waiting_pods(kubectl)[0]
    spec, labels = pod["spec"], pod["metadata"]["labels"]
    service = kubectl.get("service", spec["subdomain"])["spec"]
    assert service["clusterIP"] == "None"
    assert service["selector"].items() <= labels.items()
    address = literal_env(spec["containers"][0])["PET_MASTER_ADDR"]
    address = address.replace("$(JOB_NAME)", labels["batch.kubernetes.io/job-name"])
    assert address == f"{spec['hostname']}.{spec['subdomain']}" == "llama-train-0.llama-train"
    kubectl.get("persistentvolumeclaim", spec["volumes"][0]["persistentVolumeClaim"]["claimName"])


def test_the_gpu_overlay_gives_pods_with_gpus(kubectl):
    kubectl("apply", "--validate=strict", "--kustomize", K8S / "overlays/gpu")
    (container,) = two_waiting_pods(kubectl)[0]["spec"]["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "2"
    assert literal_env(container)["PET_NPROC_PER_NODE"] == "gpu"


def test_the_grafana_components_give_config_maps_that_its_sidecar_selects(kubectl, tmp_path):
    components = [os.path.relpath(path, tmp_path) for path in K8S.glob("components/grafana-*")]
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump({"components": components}))
    kubectl("apply", "--validate=strict", "--kustomize", tmp_path)
    for label, file in {"grafana_dashboard": "dashboard.json", "grafana_alert": "alerts.yaml"}.items():
        (config_map,) = kubectl.get("configmaps", f"--selector={label}=1")["items"]
        assert list(config_map["data"]) == [f"ddp-sentinel-{file}"]


def test_the_pod_monitor_and_the_job_agree():
    resources = render(K8S / "overlays/monitored")
    job, monitor = only("Job", resources), only("PodMonitor", resources)["spec"]
    pod, container = job["spec"]["template"], trainer(job)
    env = literal_env(container)
    options = resolve({}, env)
    (endpoint,) = monitor["podMetricsEndpoints"]
    interval = int(endpoint["interval"].removesuffix("s"))

    assert {name.removeprefix(ENV_PREFIX).lower() for name in env if name.startswith(ENV_PREFIX)} <= FIELDS.keys()
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert {port["name"]: port["containerPort"] for port in container["ports"]}[endpoint["port"]] == 29600
    assert options.metrics_host == "0.0.0.0"
    assert options.metrics_linger == 2 * interval
    delay = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert interval < delay < pod["spec"]["terminationGracePeriodSeconds"]
    assert options.out_dir in {mount["mountPath"] for mount in container["volumeMounts"]}
    assert int(env["PET_NNODES"]) == job["spec"]["completions"] == job["spec"]["parallelism"]
    assert only("PrometheusRule", resources)["spec"]["groups"][0]["rules"] == list(RULES.values())


def test_the_overlay_in_the_docs_gives_eight_pods(kubectl, tmp_path):
    overlay = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)[0]
    folder = shutil.copytree(K8S, tmp_path / "k8s") / "overlays/llama"
    folder.mkdir()
    (folder / "kustomization.yaml").write_text(overlay)
    kubectl("apply", "--validate=strict", "--kustomize", folder)
    wait_for("eight pods", lambda: len(kubectl.get("pods")["items"]) == 8)
    container = trainer(kubectl.get("job", "llama-train"))
    assert (container["image"], literal_env(container)["PET_NNODES"]) == ("my-trainer:v7", "8")
