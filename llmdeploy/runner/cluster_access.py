"""Whether hosts may join their coordinator as a Plan describes. Imports no JAX."""

from __future__ import annotations

import re
import ssl
from importlib import metadata

from llmdeploy.errors import InputError, MachineError
from llmdeploy.plans.plan import Plan
from llmdeploy.spec.recipe import is_loopback

_OLDEST_JAX_WITH_MTLS = (0, 11, 2)


def check_cluster_access(plan: Plan) -> None:
    """Beyond loopback, it takes usable mTLS files or the recipe's word that none are needed."""
    if not (cluster := plan.profile.cluster):
        return
    if not (cluster.mtls_cert_file and cluster.mtls_key_file and cluster.mtls_ca_file):
        host = cluster.coordinator.rpartition(":")[0].strip("[]")
        if is_loopback(host) or plan.serving.allow_unauthenticated:
            return
        raise InputError(
            f"anyone who can reach the coordinator at {cluster.coordinator} could join as a host, "
            "so set mtls_cert_file, mtls_key_file and mtls_ca_file in the profile's cluster, "
            "or else serving.allow_unauthenticated: true"
        )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(cluster.mtls_ca_file)
    except OSError as error:
        raise InputError(
            f"mtls_ca_file {cluster.mtls_ca_file} is not a readable PEM certificate: "
            f"{error.strerror}"
        ) from None
    try:  # the empty password keeps OpenSSL from asking for one, which JAX could not use
        context.load_cert_chain(cluster.mtls_cert_file, cluster.mtls_key_file, password="")
    except OSError as error:
        raise InputError(
            f"mtls_cert_file {cluster.mtls_cert_file} and mtls_key_file {cluster.mtls_key_file} "
            f"are not a readable PEM certificate and its unencrypted key: {error.strerror}"
        ) from None
    version = metadata.version("jaxlib")
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < _OLDEST_JAX_WITH_MTLS:
        raise MachineError(
            f"mTLS between hosts needs JAX 0.11.2 or later, on Python 3.12; this is {version}"
        )
