"""The manifests in kubeflow/, against the models that Kubeflow generates from its API."""

import os
import re
import signal

import pytest
import test_pods
import yaml
from kubeflow.training import models as operator
from kubeflow_trainer_api import models as trainer

pods = test_pods.pods

KINDS = {
    ("kubeflow.org/v1", "PyTorchJob"): "KubeflowOrgV1PyTorchJob",
    ("trainer.kubeflow.org/v1alpha1", "TrainingRuntime"): "TrainerV1alpha1TrainingRuntime",
    ("trainer.kubeflow.org/v1alpha1", "TrainJob"): "TrainerV1alpha1TrainJob",
}
# Trainer's models of Kubernetes's types are stricter than the operator's: they list a field's values.
STRICTER = {
    "V1ObjectMeta": "IoK8sApimachineryPkgApisMetaV1ObjectMeta",
    "V1PodTemplateSpec": "IoK8sApiCoreV1PodTemplateSpec",
}


def read(name):
    return (test_pods.ROOT / "kubeflow" / name).read_text()


def check_kept(given, kept):
    """Trainer's models drop a field that they do not know, and leave a missing string empty."""
    if isinstance(given, dict):
        for key, value in given.items():
            if key not in kept:
                raise ValueError(f"unknown field {key}")
            check_kept(value, kept[key])
        for key in kept.keys() - given.keys():
            if kept[key] == "":
                raise ValueError(f"missing field {key}")
    elif isinstance(given, list):
        for pair in zip(given, kept, strict=True):
            check_kept(*pair)


def check(value, kind):
    """The operator's models check next to nothing, so this walks their tables of fields."""
    if model := getattr(trainer, STRICTER.get(kind, kind), None):
        check_kept(value, model.from_dict(value).to_dict())
    elif mapping := re.fullmatch(r"dict\(str, (\w+)\)", kind):
        for item in value.values():
            check(item, mapping[1])
    elif model := getattr(operator, kind, None):
        names = {key: name for name, key in model.attribute_map.items()}
        check_kept(dict.fromkeys(value), names)
        for key, item in value.items():
            check(item, model.openapi_types[names[key]])
        # This refuses a missing field.
        model(**{names[key]: item for key, item in value.items()})
    elif type(value).__name__ != kind:
        raise ValueError(f"{value!r} is no {kind}")


def validate(text):
    for document in yaml.safe_load_all(text):
        check(document, KINDS[document["apiVersion"], document["kind"]])


@pytest.mark.parametrize("name", ["pytorchjob.yaml", "trainjob.yaml"])
def test_a_manifest_fits_its_schema(name):
    validate(read(name))


@pytest.mark.parametrize("name", ["pytorchjob.yaml", "trainjob.yaml"])
@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("backoffLimit:", "backofLimit:", "unknown field backofLimit"),
        ("backoffLimit:", "backoff_limit:", "unknown field backoff_limit"),
        ("secretKeyRef:", "secretRef:", "unknown field secretRef"),
        ("backoffLimit:", "terminationGracePeriodSeconds:", "unknown field terminationGracePeriodSeconds"),
        ("terminationGracePeriodSeconds:", "backoffLimit:", "unknown field backoffLimit"),
        ("backoffLimit: 100", "backoffLimit: many", "many"),
        ('inject: "false"', "inject: false", "valid string"),
        (", mountPath: /runs", "", "missing field mountPath"),
    ],
)
def test_a_spoiled_manifest_does_not(name, right, wrong, complaint):
    with pytest.raises(ValueError, match=complaint):
        validate(read(name).replace(right, wrong))


def test_the_trainjob_stops_and_starts_again_in_pods_that_share_its_volume(pods):
    runtime, job = yaml.safe_load_all(read("trainjob.yaml"))
    assert job["spec"]["runtimeRef"] == {"kind": runtime["kind"], "name": runtime["metadata"]["name"]}
    assert "torch" in runtime["spec"]["mlPolicy"]
    [nodes] = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    spec = nodes["template"]["spec"]["template"]["spec"]
    [container] = spec["containers"]
    # No schema says so, but Trainer finds the container by these.
    labels = nodes["template"]["metadata"]["labels"]
    assert (labels["trainer.kubeflow.org/trainjob-ancestor-step"], container["name"]) == ("trainer", "node")
    assert spec["restartPolicy"] == "OnFailure"

    name, settings = job["metadata"]["name"], job["spec"]["trainer"]
    with (pods.home / "hosts").open("a") as hosts:
        hosts.write(f"10.78.0.1 {name}-{nodes['name']}-0-0.{name}\n")
    env = {variable["name"]: "secret" for variable in container["env"]} | {
        "PET_NNODES": str(settings["numNodes"]),
        "PET_NPROC_PER_NODE": "auto",
        "PET_MASTER_ADDR": f"{name}-node-0-0.{name}",
        "PET_MASTER_PORT": "29500",
        "CUDA_VISIBLE_DEVICES": "0,1,2,3",
    }
    words = [re.sub("^/", "../", word) for word in settings["command"][1:]]

    def start(ending):
        for pod in [0, 1]:
            script = f"import os, time; print('of', os.environ['WORLD_SIZE'], flush=True); {ending}"
            (pods.home / f"pod{pod}/train.py").write_text(script)
        return [pods.start(pod, words, env | {"PET_NODE_RANK": str(pod)}) for pod in [1, 0]]

    started = start("time.sleep(100)")
    pods.wait_for(lambda: all(pods.output(pod).count("] of 8") == 4 for pod in [0, 1]))
    os.kill(test_pods.children(started[0].pid)[0], signal.SIGTERM)
    pods.finish(started, 143)
    pods.finish(start("pass"))
    assert "starting 8 worker(s) on 2 node(s)" in pods.output(0)
    assert "(run 2)" in pods.output(0)
    assert "[7] of 8" in pods.output(1)
    assert "DDPL_TOKEN" not in pods.output(0)
