"""The pod of `export kubernetes`: its container, variables, probes, resources and volumes.

`name` is the deployment's DNS label. The ConfigMap and the Secret have that name too.
"""

from typing import Any

from llmdeploy.deploy.processes import DRAIN_SECONDS
from llmdeploy.deploy.systemd import memory_limit_mib
from llmdeploy.plans.plan import Plan
from llmdeploy.plans.saved import local_files
from llmdeploy.runner.machine_check import local_gpu_memory
from llmdeploy.serve.startup import DRAIN_SIGNAL, READY_FILE_VARIABLE

Json = dict[str, Any]
RECIPE_FILE = "recipe.yaml"
MTLS_FOLDER = "/etc/llmdeploy-mtls"
_RECIPE_FOLDER = "/etc/llmdeploy"
_READY_PATH = "/tmp/ready"
_GPU_RESOURCES = {"cuda": "nvidia.com/gpu", "rocm": "amd.com/gpu"}
_STARTUP_SECONDS = 6 * 3600  # The first start may download the model.
_PROBE_SECONDS = 10


def pod_spec(plan: Plan, recipe: Json, *, name: str, image: str) -> Json:
    """`recipe` is the data of the recipe that the pod finds in the ConfigMap."""
    mounts, volumes = _mounts_and_volumes(plan, recipe, name)
    resources = _resources(plan)
    container = {
        "name": "llmdeploy",
        "image": image,
        "command": ["llmdeploy", "apply", f"{_RECIPE_FOLDER}/{RECIPE_FILE}"],
        "env": _environment(plan, recipe, name),
        "ports": [{"name": "http", "containerPort": recipe["serving"]["port"]}],
        "resources": {"requests": resources, "limits": resources},
        **_probes(plan),
        "volumeMounts": mounts,
        "securityContext": {"allowPrivilegeEscalation": False},
        "lifecycle": {"preStop": _drain_hook()},
    }
    return {
        "terminationGracePeriodSeconds": DRAIN_SECONDS,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "containers": [container],
        "volumes": volumes,
    }


def _environment(plan: Plan, recipe: Json, name: str) -> list[Json]:
    def from_secret(variable: str, entry: str, **options: bool) -> Json:
        reference = {"name": name, "key": entry, **options}
        return {"name": variable, "valueFrom": {"secretKeyRef": reference}}

    variables: list[Json] = [
        {"name": "LLMDEPLOY_CACHE", "value": "/cache/llmdeploy"},
        {"name": "HF_HOME", "value": "/cache/hub"},
        {"name": READY_FILE_VARIABLE, "value": _READY_PATH},
    ]
    # The Secret holds a single API key as `api-key`, and each of a list under its variable's name.
    api_key_env = recipe["serving"].get("api_key_env") or ()
    if isinstance(api_key_env, str):
        variables.append(from_secret(api_key_env, "api-key"))
    else:
        variables += [from_secret(variable, variable) for variable in dict.fromkeys(api_key_env)]
    if plan.profile.cluster:
        pod_index = {"fieldPath": "metadata.labels['apps.kubernetes.io/pod-index']"}
        variables.append({"name": "LLMDEPLOY_RANK", "valueFrom": {"fieldRef": pod_index}})
    if any(source.commit for source in plan.sources):
        # Only a gated repository needs this token.
        variables.append(from_secret("HF_TOKEN", "hf-token", optional=True))
    return variables


def _resources(plan: Plan) -> Json:
    memory_mib = max(memory_limit_mib(plan, rank) for rank in range(plan.profile.num_hosts))
    resources: Json = {"cpu": plan.kernels.threads, "memory": f"{memory_mib}Mi"}
    if plan.kernels.on_gpu:
        resources[_GPU_RESOURCES[plan.kernels.backend]] = len(local_gpu_memory(plan, 0))
    return resources


def _probes(plan: Plan) -> Json:
    check: Json
    if plan.profile.cluster:
        # Only rank 0 serves HTTP. The ready file is enough, since a rank exits if it loses another.
        check = {"exec": {"command": ["test", "-e", _READY_PATH]}}
    else:
        check = {"httpGet": {"path": "/health", "port": "http"}}
    startup_tries = _STARTUP_SECONDS // _PROBE_SECONDS
    return {
        "startupProbe": {
            **check,
            "periodSeconds": _PROBE_SECONDS,
            "failureThreshold": startup_tries,
        },
        "readinessProbe": {**check, "periodSeconds": _PROBE_SECONDS, "timeoutSeconds": 5},
        "livenessProbe": {**check, "periodSeconds": 30, "timeoutSeconds": 10},
    }


def _drain_hook() -> Json:
    """Returns a hook that lets the requests in flight finish, which SIGTERM alone would fail.

    The ready file holds a URL only in a pod that serves HTTP. The sleep ends with the container.
    """
    drain = f"kill -s {DRAIN_SIGNAL.name.removeprefix('SIG')} 1 && sleep {DRAIN_SECONDS}"
    return {"exec": {"command": ["sh", "-c", f"if test -s {_READY_PATH}; then {drain}; fi"]}}


def _mounts_and_volumes(plan: Plan, recipe: Json, name: str) -> tuple[list[Json], list[Json]]:
    """Returns the container's mounts, and the pod's volumes."""
    mounts: list[Json] = [
        {"name": "recipe", "mountPath": _RECIPE_FOLDER},
        {"name": "cache", "mountPath": "/cache"},
    ]
    volumes: list[Json] = [{"name": "recipe", "configMap": {"name": name}}]
    if not plan.profile.cluster:  # A StatefulSet makes a claim for each pod instead.
        volumes.append({"name": "cache", "persistentVolumeClaim": {"claimName": f"{name}-cache"}})
    elif "mtls_key_file" in recipe["profile"]["cluster"]:
        mounts.append({"name": "mtls", "mountPath": MTLS_FOLDER, "readOnly": True})
        volumes.append({"name": "mtls", "secret": {"secretName": f"{name}-mtls"}})
    # A local model is mounted file by file, since its folder may be somebody's home. For a link, as
    # in the Hugging Face cache, the target is mounted under the link's name.
    for index, path in enumerate(local_files(plan)):
        host_path = {"path": str(path.resolve()), "type": "File"}
        mounts.append({"name": f"model-{index}", "mountPath": str(path), "readOnly": True})
        volumes.append({"name": f"model-{index}", "hostPath": host_path})
    return mounts, volumes
