"""Checks that a cluster's coordinator would not be open to strangers. Imports no JAX."""

import ssl

from llmdeploy.errors import InputError
from llmdeploy.plans.plan import Plan
from llmdeploy.spec.recipe import is_loopback


def check_cluster_access(plan: Plan) -> None:
    """A coordinator beyond loopback needs usable mTLS files, unless the recipe waives them."""
    cluster = plan.profile.cluster
    if not cluster:
        return
    if cluster.mtls_cert_file and cluster.mtls_key_file and cluster.mtls_ca_file:
        _check_mtls_files(
            ca_file=cluster.mtls_ca_file,
            cert_file=cluster.mtls_cert_file,
            key_file=cluster.mtls_key_file,
        )
        return
    host = cluster.coordinator.rpartition(":")[0].strip("[]")
    if not is_loopback(host) and not plan.serving.allow_unauthenticated:
        raise InputError(
            f"anyone who can reach the coordinator at {cluster.coordinator} could join as a host, "
            "so set mtls_cert_file, mtls_key_file and mtls_ca_file in the profile's cluster, "
            "or else serving.allow_unauthenticated: true"
        )


def _check_mtls_files(*, ca_file: str, cert_file: str, key_file: str) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(ca_file)
    except OSError as error:
        raise InputError(
            f"mtls_ca_file {ca_file} is not a readable PEM certificate: {error.strerror}"
        ) from None
    try:
        # The empty password keeps OpenSSL from asking for one, which JAX could not use.
        context.load_cert_chain(cert_file, key_file, password="")
    except OSError as error:
        raise InputError(
            f"mtls_cert_file {cert_file} and mtls_key_file {key_file} "
            f"are not a readable PEM certificate and its unencrypted key: {error.strerror}"
        ) from None
