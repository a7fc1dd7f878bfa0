"""Kubernetes manifests for a recipe: a Deployment, or a StatefulSet for several hosts."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

import yaml

from llmdeploy.checkpoint.source import Source
from llmdeploy.deploy.processes import DRAIN_SECONDS
from llmdeploy.deploy.records import label_of
from llmdeploy.deploy.systemd import memory_limit
from llmdeploy.plans.plan import Plan
from llmdeploy.plans.saved import local_files
from llmdeploy.runner.machine_check import local_pools
from llmdeploy.serve.listening import DRAIN, READY_FILE
from llmdeploy.spec.loading import Loaded

Json = dict[str, Any]
_KEY_VARIABLE, _READY, _COORDINATOR_PORT = "LLMDEPLOY_API_KEY", "/tmp/ready", 8476
_GPU_RESOURCES = {"cuda": "nvidia.com/gpu", "rocm": "amd.com/gpu"}
_MTLS_FOLDER = "/etc/llmdeploy-mtls"
# The entries of a TLS Secret, as cert-manager writes one.
_MTLS_ENTRIES = {"mtls_cert_file": "tls.crt", "mtls_key_file": "tls.key", "mtls_ca_file": "ca.crt"}
_API_VERSIONS = {
    "Deployment": "apps/v1",
    "StatefulSet": "apps/v1",
    "NetworkPolicy": "networking.k8s.io/v1",
}


def manifests(loaded: Loaded, plan: Plan, image: str) -> str:
    name, cluster = label_of(plan.name), plan.profile.cluster
    recipe, labels = (
        _recipe(loaded, plan, name),
        {"app.kubernetes.io/name": "llmdeploy", "app.kubernetes.io/instance": name},
    )
    text = yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True)

    def resource(kind: str, suffix: str = "", **body: Any) -> Json:
        return {
            "apiVersion": _API_VERSIONS.get(kind, "v1"),
            "kind": kind,
            "metadata": {"name": name + suffix, "labels": labels},
            **body,
        }

    notes = {
        "llmdeploy/recipe": hashlib.sha256(text.encode()).hexdigest()[:16]
    }  # restarts on a change
    pods = {
        "replicas": plan.profile.hosts,
        "selector": {"matchLabels": labels},
        "template": {
            "metadata": {"labels": labels, "annotations": notes},
            "spec": _pod(plan, recipe, name, image),
        },
    }
    first = {"statefulset.kubernetes.io/pod-name": f"{name}-0"} if cluster else {}
    ports = [{"name": "http", "port": recipe["serving"]["port"], "targetPort": "http"}]
    items = [
        resource("ConfigMap", data={"recipe.yaml": text}),
        resource("Service", spec={"selector": labels | first, "ports": ports}),
    ]
    claim = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": f"{_storage(plan)}Gi"}},
    }
    if cluster:
        peers = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": labels}
        peers["ports"] = [{"name": "coordinator", "port": _COORDINATOR_PORT}]
        pods |= {"serviceName": f"{name}-peers", "podManagementPolicy": "Parallel"}
        pods["volumeClaimTemplates"] = [{"metadata": {"name": "cache"}, "spec": claim}]
        # mTLS does not cover the collectives, so others may reach only the HTTP port.
        ingress = [
            {"from": [{"podSelector": {"matchLabels": labels}}]},
            {"ports": [{"port": recipe["serving"]["port"]}]},
        ]
        policy = {"podSelector": {"matchLabels": labels}, "ingress": ingress}
        items += [
            resource("NetworkPolicy", spec=policy),
            resource("Service", "-peers", spec=peers),
            resource("StatefulSet", spec=pods),
        ]
    else:  # two copies would not fit one GPU
        pods["strategy"] = {"type": "Recreate"}
        items += [
            resource("PersistentVolumeClaim", "-cache", spec=claim),
            resource("Deployment", spec=pods),
        ]
    return yaml.dump_all(items, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> Any:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def _recipe(loaded: Loaded, plan: Plan, name: str) -> Json:
    """Whole, with the model's commit and the plan's sizes, and reachable through the Service."""
    data, serving = loaded.document.data, loaded.recipe.serving
    own: Json = {"context": plan.capacity.context, "host": "0.0.0.0", "port": serving.port or 8080}
    own["allowed_hosts"] = [
        *serving.allowed_hosts,
        name,
        f"{name}.*.svc",
        f"{name}.*.svc.cluster.local",
    ]
    if not serving.allow_unauthenticated:
        own["api_key_env"] = serving.api_key_env or _KEY_VARIABLE
    if plan.draft:
        own["speculative"] = data["serving"]["speculative"] | _pinned(plan.draft.source)
    return data | {
        "model": data["model"] | _pinned(plan.source),
        "profile": _profile(loaded, name),
        "serving": data.get("serving", {}) | own,
    }


def _pinned(source: Source) -> Json:
    """The keys that make a pod take the files that this plan took."""
    if source.commit:
        return {"revision": source.commit}
    return {"source": str(Path(source.location, source.file or ""))}


def _profile(loaded: Loaded, name: str) -> Json | str:
    """Written out, unless each pod is to probe its own machine."""
    stated = loaded.document.data.get("profile", {})
    parent = stated.get("extends", "auto").strip().lower()
    if parent in ("auto", "cpu") and stated.keys() <= {"extends"}:
        return parent
    profile: Json = loaded.profile.as_data() | {"extends": "cpu"}
    if cluster := loaded.profile.cluster:
        profile["cluster"]["coordinator"] = f"{name}-0.{name}-peers:{_COORDINATOR_PORT}"
        if cluster.mtls or not loaded.recipe.serving.allow_unauthenticated:
            for key, entry in _MTLS_ENTRIES.items():
                profile["cluster"][key] = f"{_MTLS_FOLDER}/{entry}"
    return profile


def _pod(plan: Plan, recipe: Json, name: str, image: str) -> Json:
    serving, several = recipe["serving"], bool(plan.profile.cluster)
    values = {"LLMDEPLOY_CACHE": "/cache/llmdeploy", "HF_HOME": "/cache/hub", READY_FILE: _READY}
    env: list[Json] = [{"name": key, "value": value} for key, value in values.items()]
    variables = serving.get("api_key_env") or ()
    # The Secret holds a single key as `api-key`, and each of a list under its variable's name.
    entries = {variables: "api-key"} if isinstance(variables, str) else {v: v for v in variables}
    for variable, entry in entries.items():
        env.append({"name": variable, "valueFrom": {"secretKeyRef": {"name": name, "key": entry}}})
    if several:
        index = {"fieldPath": "metadata.labels['apps.kubernetes.io/pod-index']"}
        env.append({"name": "LLMDEPLOY_RANK", "valueFrom": {"fieldRef": index}})
    # Only rank 0 speaks HTTP. Every rank exits when it loses another.
    check = (
        {"exec": {"command": ["test", "-e", _READY]}}
        if several
        else {"httpGet": {"path": "/health", "port": "http"}}
    )
    needs: Json = {
        "cpu": plan.kernels.threads,
        "memory": f"{max(memory_limit(plan, r) for r in range(plan.profile.hosts))}Mi",
    }
    if plan.kernels.on_gpu:
        needs[_GPU_RESOURCES[plan.kernels.backend]] = len(local_pools(plan, 0))
    if any(source.commit for source in plan.sources):
        token = {"name": name, "key": "hf-token", "optional": True}  # for a gated repository
        env.append({"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": token}})
    mounts, volumes = _volumes(plan, recipe, name)
    container: Json = {
        "name": "llmdeploy",
        "image": image,
        "command": ["llmdeploy", "apply", "/etc/llmdeploy/recipe.yaml"],
        "env": env,
        "ports": [{"name": "http", "containerPort": serving["port"]}],
        "resources": {"requests": needs, "limits": needs},
        "startupProbe": check | {"periodSeconds": 10, "failureThreshold": 2160},  # it may download
        "readinessProbe": check | {"periodSeconds": 10, "timeoutSeconds": 5},
        "livenessProbe": check | {"periodSeconds": 30, "timeoutSeconds": 10},
        "volumeMounts": mounts,
        "securityContext": {"allowPrivilegeEscalation": False},
    }
    # SIGTERM would fail the requests in flight. The ready file holds a URL only in a pod that
    # serves, and the hook ends with the container.
    drain = f"kill -s {DRAIN.name.removeprefix('SIG')} 1 && sleep {DRAIN_SECONDS}"
    script = f"if test -s {_READY}; then {drain}; fi"
    container["lifecycle"] = {"preStop": {"exec": {"command": ["sh", "-c", script]}}}
    return {
        "terminationGracePeriodSeconds": DRAIN_SECONDS,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "containers": [container],
        "volumes": volumes,
    }


def _volumes(plan: Plan, recipe: Json, name: str) -> tuple[list[Json], list[Json]]:
    """The container's mounts, and the pod's volumes."""
    mounts: list[Json] = [
        {"name": "recipe", "mountPath": "/etc/llmdeploy"},
        {"name": "cache", "mountPath": "/cache"},
    ]
    volumes: list[Json] = [{"name": "recipe", "configMap": {"name": name}}]
    if not plan.profile.cluster:  # a StatefulSet has a claim for each pod instead
        volumes.append({"name": "cache", "persistentVolumeClaim": {"claimName": f"{name}-cache"}})
    elif "mtls_key_file" in recipe["profile"]["cluster"]:
        mounts.append({"name": "mtls", "mountPath": _MTLS_FOLDER, "readOnly": True})
        volumes.append({"name": "mtls", "secret": {"secretName": f"{name}-mtls"}})
    # File by file, since the folder may be a home. A link, as in the Hugging Face cache, gives its
    # name to its target.
    for i, path in enumerate(local_files(plan)):
        on_node = {"path": str(path.resolve()), "type": "File"}
        mounts.append({"name": f"model-{i}", "mountPath": str(path), "readOnly": True})
        volumes.append({"name": f"model-{i}", "hostPath": on_node})
    return mounts, volumes


def _storage(plan: Plan) -> int:
    """GiB for downloads, quantized copies and compiled code."""
    total = 0
    for source in plan.sources:
        stored = sum(info.nbytes for info in source.header().tensors.values())
        total += stored * (bool(source.commit) + source.convert)
    return round(1.1 * total / 2**30) + 4
