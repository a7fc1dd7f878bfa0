"""Traces and lowers each GPU step in a worker process, and caches the result on disk.

Lowering Pallas kernels to StableHLO is done in Python and takes seconds for each step shape, so
threads would only queue for the GIL. A worker uses no GPU: CPU devices stand in for the cards. The
process that has the cards then compiles what the worker saved, through XLA's own cache.
"""

import hashlib
import math
import re
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from llmdeploy.errors import LlmdeployError
from llmdeploy.ops.cpu import handler
from llmdeploy.planner.memory import LOWERING_WORKERS
from llmdeploy.plans.capacity import StepShape
from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.runner import pickling
from llmdeploy.runner.kernel_compiling import precompile_kernels
from llmdeploy.runner.plan_keys import model_plan_key
from llmdeploy.runner.sites import Sites
from llmdeploy.runner.staged_function import Schedule, Stage
from llmdeploy.runner.workers import JobFailed, Worker
from llmdeploy.storage import cache_dir, source_digest
lazy from llmdeploy.runner.lowering_worker import save_step  # it imports this module

# The packages and the environment variables that can change a lowered step.
_RELEVANT_PACKAGES = re.compile(r"jax|nvidia|numpy|ml.dtypes|gguf|llvmlite", re.IGNORECASE)
_RELEVANT_VARIABLES = re.compile(r"JAX_|MOSAIC_|XLA_FLAGS")

_worker_slots = threading.Semaphore(LOWERING_WORKERS)
_cpu_kernel_lock = threading.Lock()


@dataclass(frozen=True)
class LoweringJob:
    """All that a worker is told."""

    plan: ModelPlan
    shape: StepShape
    local_gpus: tuple[int, ...]  # indices; other hosts lower the stages of the other GPUs

    def cache_path(self, environment: Mapping[str, str]) -> Path:
        """Returns where a worker with that environment saves the step."""
        variables = sorted(
            (name, value) for name, value in environment.items() if _RELEVANT_VARIABLES.match(name)
        )
        job = f"{model_plan_key(self.plan)} {self.shape!r} {self.local_gpus}"
        key = f"{job} {variables} {package_versions()} {source_digest()}"
        return cache_dir("steps") / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.pickle"


@cache
def package_versions() -> list[str]:
    """Returns the name and version of each installed package that can change generated code."""
    packages = (distribution.metadata for distribution in metadata.distributions())
    relevant = (package for package in packages if _RELEVANT_PACKAGES.match(package["Name"]))
    return sorted({f"{package['Name']} {package['Version']}" for package in relevant})


def load_lowered_step(
    sites: Sites[ModelPlan], shape: StepShape, pool: Executor | None = None
) -> Schedule:
    """Returns the step from the cache on disk, after waiting for a worker if it is not there.

    XLA's cache lacks a new step too, so in that case `pool` starts compiling its kernels.
    """
    cpu = sites.all_devices.cpu
    gpus = sites.all_devices.gpus
    local_gpus = tuple(i for i, gpu in enumerate(gpus) if gpu.process_index == cpu.process_index)
    job = LoweringJob(sites.plan, shape, local_gpus)
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(1 + len(gpus))}
    worker = Worker(variables, timeout=math.inf)  # it starts no process until it is called
    path = job.cache_path(worker.environment)
    is_new = not path.exists()
    if is_new:
        _lower_in_worker(worker, job)
        if not path.exists():  # the worker has computed another key
            raise LlmdeployError(
                "llmdeploy or JAX has changed since this process began; restart it"
            )

    schedule, cpu_kernels = pickling.loads(path.read_bytes(), [cpu, *gpus])
    with _cpu_kernel_lock:
        for kernel in cpu_kernels:
            handler.register(kernel)
    if is_new and pool and sites.plan.kernels.family == "pallas":
        exported = [stage.function for stage in schedule.stages if stage.function]
        precompile_kernels(exported, gpus[local_gpus[0]], pool)
    return replace(schedule, stages=[_made_callable(stage) for stage in schedule.stages])


def _lower_in_worker(worker: Worker, job: LoweringJob) -> None:
    with _worker_slots, worker:
        try:
            worker.call(save_step, job)
        except JobFailed as error:
            raise LlmdeployError(
                f"lowering the step of {job.shape.tokens} tokens failed: {error}"
            ) from None


def _made_callable(stage: Stage) -> Stage:
    """A saved stage holds an `Exported` as its function, or None if another host runs it."""
    if stage.function is None:
        return stage
    return replace(stage, function=_caller_of(stage.function))


def _caller_of(exported: jax.export.Exported) -> Callable[..., Any]:
    def stage(*arrays: Any) -> Any:  # XLA names the program after this function
        return exported.call(*arrays)

    return stage
