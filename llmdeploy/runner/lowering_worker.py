"""The process that `lowering` starts: it reads one job, and saves that step as StableHLO."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from typing import Any
from unittest.mock import patch

import jax

from llmdeploy.ops.cpu import handler
from llmdeploy.plans.plan import Kernels
from llmdeploy.runner.lowering import Job, Pickler
from llmdeploy.runner.model_runner import trace_step
from llmdeploy.runner.sites import Devices, Sites
from llmdeploy.runner.stages import Stage
from llmdeploy.storage import replacing
from pallas_kernels.gpu_sizes import shared_memory


def save_step(job: Job) -> None:
    path, kernels = job.path(dict(os.environ)), job.network.kernels
    cpu, *gpus = jax.devices("cpu")
    devices = Devices(cpu, gpus)
    local = {cpu, *(gpus[n] for n in job.local_cards)}

    def exported(stage: Stage) -> jax.export.Exported | None:
        if not stage.place.device_set & local:
            return None
        on_gpu = kernels.on_gpu and cpu not in stage.place.device_set
        return exported_for(kernels.backend if on_gpu else "cpu", stage.function, stage.inputs)

    cpu_kernels: list[handler.Handler] = []  # the process that runs them links them
    with (
        patch.object(handler, "register", cpu_kernels.append),
        mosaic_targeting(kernels) if kernels.family == "pallas" else nullcontext(),
    ):
        schedule = trace_step(Sites(job.network, devices), job.shape)
        stages = [replace(stage, function=exported(stage)) for stage in schedule.stages]
    with replacing(path) as partial, partial.open("wb") as file:
        Pickler(file, devices).dump((replace(schedule, stages=stages), list(set(cpu_kernels))))


def exported_for(platform: str, function: Any, inputs: Sequence[Any]) -> jax.export.Exported:
    # Only the same JAX reads the result, so it may use whatever that version has.
    jax.config.update("jax_export_ignore_forward_compatibility", True)
    export = jax.export.export(
        jax.jit(function),
        platforms=[platform],
        disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("ALL")],
    )
    return replace(export(*inputs), _get_vjp=None)  # a closure cannot be pickled


@contextmanager
def mosaic_targeting(kernels: Kernels) -> Iterator[None]:
    """Mosaic asks the default device what to lower for, and takes a CPU for an H100."""
    from jax._src.lib import mosaic_gpu
    from jax.experimental.mosaic.gpu import core, utils

    capability = divmod(int(kernels.target.removeprefix("sm_")), 10)
    extension = mosaic_gpu._mosaic_gpu_ext
    # Every cast of a narrow type would otherwise run `ptxas --version`.
    ptx_version = cache(extension._get_ptxas_isa_version)
    with (
        patch.object(utils, "_infer_arch", lambda: capability),
        patch.object(extension, "_get_ptxas_isa_version", ptx_version),
        core.artificial_shared_memory_limit(shared_memory(kernels.target)),
    ):
        yield


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    job = Job.model_validate_json(sys.stdin.buffer.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    save_step(job)
    os._exit(0)  # freeing the traces one by one takes seconds
