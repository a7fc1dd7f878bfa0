"""Writes the Kubernetes manifests that run a recipe. This is `export kubernetes`.

One host becomes a Deployment, and several become a StatefulSet with a pod for each rank. The recipe
travels in a ConfigMap, and `kubernetes_pod.py` describes the pods that read it.
"""

import hashlib
from pathlib import Path
from typing import Any

import yaml

from llmdeploy.checkpoint.source import Source
from llmdeploy.deploy.kubernetes_pod import MTLS_FOLDER, RECIPE_FILE, Json, pod_spec
from llmdeploy.deploy.labels import dns_label
from llmdeploy.plans.plan import Plan
from llmdeploy.spec.loading import DETECTED_PROFILES, LoadedRecipe
from llmdeploy.spec.recipe import DEFAULT_API_KEY_VARIABLE, DEFAULT_PORT

_COORDINATOR_PORT = 8476
# These are the entries of a TLS Secret as cert-manager writes one, by their keys in a profile.
_MTLS_ENTRIES = {"mtls_cert_file": "tls.crt", "mtls_key_file": "tls.key", "mtls_ca_file": "ca.crt"}
# Every other kind here belongs to the core API, "v1".
_API_VERSIONS = {
    "Deployment": "apps/v1",
    "StatefulSet": "apps/v1",
    "NetworkPolicy": "networking.k8s.io/v1",
}
# The cache volume leaves this much room beyond the models' files, for compiled code.
_STORAGE_FACTOR = 1.1
_STORAGE_EXTRA_GIB = 4


def render_manifests(loaded: LoadedRecipe, plan: Plan, image: str) -> str:
    """Returns all resources as one YAML stream."""
    name = dns_label(plan.name)
    recipe = _recipe_for_pods(loaded, plan, name)
    recipe_yaml = yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True)
    http_port = recipe["serving"]["port"]
    # With this in their template, the pods restart whenever the recipe changes.
    annotations = {"llmdeploy/recipe": hashlib.sha256(recipe_yaml.encode()).hexdigest()[:16]}
    workload = {
        "replicas": plan.profile.num_hosts,
        "selector": {"matchLabels": _labels(name)},
        "template": {
            "metadata": {"labels": _labels(name), "annotations": annotations},
            "spec": pod_spec(plan, recipe, name=name, image=image),
        },
    }
    cache_claim = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": f"{_cache_volume_gib(plan)}Gi"}},
    }
    http_selector = _labels(name)
    if plan.profile.cluster:
        http_selector["statefulset.kubernetes.io/pod-name"] = f"{name}-0"  # Only rank 0 serves.
        workload_resources = _stateful_set(name, workload, cache_claim, http_port=http_port)
    else:
        workload_resources = _deployment(name, workload, cache_claim)
    http_ports = [{"name": "http", "port": http_port, "targetPort": "http"}]
    resources = [
        _resource("ConfigMap", name, data={RECIPE_FILE: recipe_yaml}),
        _resource("Service", name, spec={"selector": http_selector, "ports": http_ports}),
        *workload_resources,
    ]
    return yaml.dump_all(resources, Dumper=_ReadableDumper, sort_keys=False, allow_unicode=True)


def _deployment(name: str, workload: Json, cache_claim: Json) -> list[Json]:
    # A rolling update would need room for two copies of the model on one GPU.
    spec = workload | {"strategy": {"type": "Recreate"}}
    return [
        _resource("PersistentVolumeClaim", name, suffix="-cache", spec=cache_claim),
        _resource("Deployment", name, spec=spec),
    ]


def _stateful_set(name: str, workload: Json, cache_claim: Json, *, http_port: int) -> list[Json]:
    same_deployment = {"matchLabels": _labels(name)}
    # mTLS does not cover the collectives, so other pods may reach only the HTTP port.
    network_policy = {
        "podSelector": same_deployment,
        "ingress": [{"from": [{"podSelector": same_deployment}]}, {"ports": [{"port": http_port}]}],
    }
    # This headless Service gives each pod a DNS name, before any of them is ready.
    peer_service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": _labels(name),
        "ports": [{"name": "coordinator", "port": _COORDINATOR_PORT}],
    }
    spec = workload | {
        "serviceName": f"{name}-peers",
        "podManagementPolicy": "Parallel",
        "volumeClaimTemplates": [{"metadata": {"name": "cache"}, "spec": cache_claim}],
    }
    return [
        _resource("NetworkPolicy", name, spec=network_policy),
        _resource("Service", name, suffix="-peers", spec=peer_service),
        _resource("StatefulSet", name, spec=spec),
    ]


def _resource(kind: str, name: str, suffix: str = "", **body: Any) -> Json:
    return {
        "apiVersion": _API_VERSIONS.get(kind, "v1"),
        "kind": kind,
        "metadata": {"name": name + suffix, "labels": _labels(name)},
        **body,
    }


def _labels(name: str) -> dict[str, str]:
    return {"app.kubernetes.io/name": "llmdeploy", "app.kubernetes.io/instance": name}


class _ReadableDumper(yaml.SafeDumper):
    """Writes no anchors or aliases, and writes text of several lines as a block."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> Any:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def _recipe_for_pods(loaded: LoadedRecipe, plan: Plan, name: str) -> Json:
    """Returns a recipe that extends no file, pins the plan's choices, and suits the Service."""
    data = loaded.document.data
    serving = loaded.recipe.serving
    service_host_names = [name, f"{name}.*.svc", f"{name}.*.svc.cluster.local"]
    overrides: Json = {
        "context": plan.capacity.context,
        "host": "0.0.0.0",
        "port": serving.port or DEFAULT_PORT,
        "allowed_hosts": [*serving.allowed_hosts, *service_host_names],
    }
    if not serving.allow_unauthenticated:
        overrides["api_key_env"] = serving.api_key_env or DEFAULT_API_KEY_VARIABLE
    if plan.draft:
        overrides["speculative"] = data["serving"]["speculative"] | _pin(plan.draft.source)
    model = data["model"] | _pin(plan.source)
    if plan.adapters:
        pairs = zip(model["adapters"], plan.adapters, strict=True)
        model["adapters"] = [stated | _pin(planned.source) for stated, planned in pairs]
    return data | {
        "model": model,
        "profile": _profile_for_pods(loaded, name),
        "serving": data.get("serving", {}) | overrides,
    }


def _pin(source: Source) -> Json:
    """Returns the keys that make a pod use the same files as this plan."""
    if source.commit:
        return {"revision": source.commit}
    return {"source": str(Path(source.location, source.file or ""))}


def _profile_for_pods(loaded: LoadedRecipe, name: str) -> Json | str:
    """Returns the profile written out, or `auto` or `cpu` if a pod is to detect its own machine."""
    stated = loaded.document.data.get("profile", {})
    parent = stated.get("extends", "auto").strip().lower()
    if parent in DETECTED_PROFILES and stated.keys() <= {"extends"}:
        return parent
    # Without `extends` it would extend `auto`, and so gain any further GPUs that the pod sees.
    profile: Json = loaded.profile.as_data() | {"extends": "cpu"}
    if cluster := loaded.profile.cluster:
        profile["cluster"]["coordinator"] = f"{name}-0.{name}-peers:{_COORDINATOR_PORT}"
        if cluster.mtls or not loaded.recipe.serving.allow_unauthenticated:
            for key, entry in _MTLS_ENTRIES.items():
                profile["cluster"][key] = f"{MTLS_FOLDER}/{entry}"
    return profile


def _cache_volume_gib(plan: Plan) -> int:
    """Returns the size that downloads, quantized copies and compiled code need together."""
    total_bytes = 0
    for source in plan.sources:
        stored_bytes = sum(info.nbytes for info in source.header().tensors.values())
        if source.commit:  # It is downloaded.
            total_bytes += stored_bytes
        if source.convert:  # The quantized copy is taken to be as large as the original.
            total_bytes += stored_bytes
    return round(_STORAGE_FACTOR * total_bytes / 2**30) + _STORAGE_EXTRA_GIB
