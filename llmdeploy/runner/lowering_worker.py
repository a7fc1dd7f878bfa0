"""The job that `lowering` gives a worker process: to save one step as StableHLO."""

import os
from dataclasses import replace
from unittest.mock import patch

import jax

from llmdeploy.ops.cpu import handler
from llmdeploy.runner import pickling
from llmdeploy.runner.exporting import export_function, lowering_for
from llmdeploy.runner.lowering import LoweringJob
from llmdeploy.runner.model_runner import trace_step
from llmdeploy.runner.sites import Devices, Sites
from llmdeploy.runner.staged_function import Stage
from llmdeploy.storage import atomic_write


def save_step(job: LoweringJob) -> None:
    """Saves the step's schedule with its stages exported, and the CPU kernels that they call."""
    path = job.cache_path(os.environ)
    kernels = job.plan.kernels
    cpu, *gpus = jax.devices("cpu")
    local_devices = {cpu, *(gpus[index] for index in job.local_gpus)}

    def export_stage(stage: Stage) -> jax.export.Exported | None:
        devices = stage.sharding.device_set
        if not devices & local_devices:
            return None
        platform = kernels.backend if kernels.on_gpu and cpu not in devices else "cpu"
        return export_function(stage.function, stage.inputs, platform)

    # CPU kernels are only collected here. The process that runs the step links them.
    cpu_kernels: list[handler.Handler] = []
    with patch.object(handler, "register", cpu_kernels.append), lowering_for(kernels):
        schedule = trace_step(Sites(job.plan, Devices(cpu, gpus)), job.shape)
        stages = [replace(stage, function=export_stage(stage)) for stage in schedule.stages]
    saved = replace(schedule, stages=stages), list(set(cpu_kernels))
    with atomic_write(path) as temporary:
        temporary.write_bytes(pickling.dumps(saved, [cpu, *gpus]))
