"""What can be checked of configs/kuberay.yaml without Kubernetes."""

import os
import re
from importlib.metadata import version
from pathlib import Path, PurePosixPath

import jsonschema
import pytest
import yaml

from tests.support.settings import resolved_config

CHECKOUT = Path(__file__).parents[2]
TEXT = (CHECKOUT / "configs/kuberay.yaml").read_text()
OBJECTS = {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(TEXT)}
CLUSTER = OBJECTS["RayCluster", "llm"]
HEAD, [WORKERS] = CLUSTER["spec"]["headGroupSpec"], CLUSTER["spec"]["workerGroupSpecs"]
FRONTENDS = OBJECTS["Deployment", "llm-frontend"]["spec"]


def container_of(group):
    [container] = group["template"]["spec"]["containers"]
    return container


def volume_at(group, path):
    [mount] = [m for m in container_of(group)["volumeMounts"] if m["mountPath"] == str(path)]
    assert "subPath" not in mount
    [volume] = [v for v in group["template"]["spec"]["volumes"] if v["name"] == mount["name"]]
    return volume


def test_the_frontends_config_loads_and_leaves_a_worker_to_spare(tmp_path):
    path = PurePosixPath(re.search(r"--config (\S+)", container_of(FRONTENDS)["args"][0])[1])
    config_map = OBJECTS["ConfigMap", volume_at(FRONTENDS, path.parent)["configMap"]["name"]]
    (tmp_path / path.name).write_text(config_map["data"][path.name])
    resolved = resolved_config("--config", str(tmp_path / path.name))
    [model] = resolved.models.values()
    assert resolved.settings.ray_address == "auto"
    assert resolved.settings.port == container_of(FRONTENDS)["readinessProbe"]["httpGet"]["port"]
    assert model.threads == container_of(WORKERS)["resources"]["limits"]["cpu"]
    assert model.replica_range == (WORKERS["minReplicas"], WORKERS["maxReplicas"] - 1)
    assert model.spare_wait_seconds
    assert CLUSTER["spec"]["enableInTreeAutoscaling"]


def test_the_workers_keep_models_on_a_shared_volume_that_the_images_user_can_write():
    dockerfile = (CHECKOUT / "Dockerfile").read_text()
    [cache], [user] = (set(re.findall(x, dockerfile)) for x in (r"HF_HOME=(\S+)", r"USER (\d+)"))
    name = volume_at(WORKERS, cache)["persistentVolumeClaim"]["claimName"]
    assert OBJECTS["PersistentVolumeClaim", name]["spec"]["accessModes"] == ["ReadWriteMany"]
    assert WORKERS["template"]["spec"]["securityContext"]["fsGroup"] == int(user)


def test_every_secret_is_one_that_the_user_or_kuberay_makes():
    [command] = re.findall(r"kubectl create secret generic (\S+) (.*)", TEXT)
    made = {(command[0], key) for key in re.findall(r"--from-literal=([\w-]+)=", command[1])}
    made.add((CLUSTER["metadata"]["name"], "auth_token"))
    for group in (HEAD, WORKERS, FRONTENDS):
        variables = [each for each in container_of(group)["env"] if "valueFrom" in each]
        secrets = {each["name"]: each["valueFrom"]["secretKeyRef"] for each in variables}
        assert {(each["name"], each["key"]) for each in secrets.values()} <= made
        assert secrets["HF_TOKEN"]["optional"]


def test_ray_has_that_version_and_those_options():
    from ray.scripts.scripts import start

    assert CLUSTER["spec"]["rayVersion"].split(".")[:2] == version("ray").split(".")[:2]
    given = [f"--{name}" for group in (HEAD, WORKERS) for name in group["rayStartParams"]]
    given += re.findall(r"--[\w-]+", container_of(FRONTENDS)["args"][0].partition("&&")[0])
    assert set(given) <= {flag for option in start.params for flag in option.opts}
    assert HEAD["rayStartParams"]["include-dashboard"] == "false"


def without_unknown_fields(schema):
    """Kubernetes would refuse or drop a field that its schema lacks."""
    if not isinstance(schema, dict):
        return schema
    closed = {"additionalProperties": False} if isinstance(schema.get("properties"), dict) else {}
    return closed | {key: without_unknown_fields(value) for key, value in schema.items()}


@pytest.mark.skipif("KUBERAY_CRD_FILE" not in os.environ, reason="needs KubeRay's schema")
def test_the_cluster_fits_kuberays_schema():
    definition = yaml.load(Path(os.environ["KUBERAY_CRD_FILE"]).read_text(), yaml.CSafeLoader)
    [v1] = [each for each in definition["spec"]["versions"] if each["name"] == "v1"]
    jsonschema.validate(CLUSTER, without_unknown_fields(v1["schema"]["openAPIV3Schema"]))
