"""Prepares the command's own process to run a plan."""

import os
import sys

from llmdeploy.plans.plan import Plan
from llmdeploy.runner.cluster_access import check_cluster_access

_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2


def prepare_process(plan: Plan) -> None:
    """Keeps JAX from starting any backend but the plan's. Call it before JAX is imported."""
    check_cluster_access(plan)
    os.environ["JAX_PLATFORMS"] = f"{plan.kernels.backend},cpu" if plan.kernels.on_gpu else "cpu"
    if plan.profile.cluster:
        _send_native_stdout_to_stderr()


def _send_native_stdout_to_stderr() -> None:
    """Leaves the real standard output to Python's `sys.stdout` alone.

    Gloo announces its connections on file descriptor 1, which would corrupt JSON output there.
    """
    sys.stdout.flush()
    sys.stdout = os.fdopen(
        os.dup(_STDOUT_DESCRIPTOR), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors
    )
    os.dup2(_STDERR_DESCRIPTOR, _STDOUT_DESCRIPTOR)
