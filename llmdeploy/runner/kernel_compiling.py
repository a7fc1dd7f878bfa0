"""Compiles a step's Mosaic kernels in parallel, where XLA would compile them one after another.

Mosaic caches each kernel that a process has compiled, by the hash of its code. A kernel that is
compiled here is therefore ready when XLA reaches it in the step.
"""

from collections.abc import Iterable
from concurrent.futures import Executor
from typing import Any

import jax

from llmdeploy.runner import jax_private


def precompile_kernels(
    stages: Iterable[jax.export.Exported], device: jax.Device, pool: Executor
) -> None:
    """Submits a job for each distinct kernel, the largest first.

    Nothing waits for these jobs, because a kernel that fails here fails again in its step.
    """
    kernels: dict[bytes, dict[str, Any]] = {}
    for stage in stages:
        kernels |= jax_private.mosaic_kernels_in(stage)
    for attributes in sorted(kernels.values(), key=jax_private.mosaic_code_bytes, reverse=True):
        pool.submit(jax_private.compile_mosaic_kernel, attributes, device)
