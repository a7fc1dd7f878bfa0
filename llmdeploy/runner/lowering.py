"""Traces and lowers each GPU step in a process of its own, and keeps the result on disk.

Turning Pallas kernels into StableHLO is Python's work, seconds for each step size, and threads
would share one GIL. A worker uses no GPU: CPU devices stand in for the cards. What it saves is
compiled by the process that has them, through XLA's own cache.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import re
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import IO, Any

import jax

from llmdeploy.errors import LlmdeployError
from llmdeploy.ops.cpu import handler
from llmdeploy.ops.cpu.isa import INSTRUCTION_SETS
from llmdeploy.planner.memory import LOWERING_WORKERS
from llmdeploy.plans.plan import ModelPlan, StepShape
from llmdeploy.runner.kernel_compiling import compile_kernels
from llmdeploy.runner.sites import Devices, Sites
from llmdeploy.runner.stages import Schedule
from llmdeploy.spec.values import Strict
from llmdeploy.storage import cache_dir, source_digest
from pallas_kernels.formats import FORMATS

# What can change a lowered step, beside the job and our own source.
_PACKAGES = re.compile(r"jax|nvidia|numpy|ml.dtypes|gguf|llvmlite", re.IGNORECASE)
_VARIABLES = re.compile(r"JAX_|MOSAIC_|XLA_FLAGS")
_workers = threading.Semaphore(LOWERING_WORKERS)
_registering = threading.Lock()


class Job(Strict):
    """All that a worker is told."""

    network: ModelPlan
    shape: StepShape
    local_cards: tuple[int, ...]  # other hosts lower the stages of the rest

    def path(self, environment: dict[str, str]) -> Path:
        """Where a worker with that environment saves the step."""
        variables = sorted(item for item in environment.items() if _VARIABLES.match(item[0]))
        key = f"{self.model_dump_json()} {variables} {package_versions()} {source_digest()}"
        return cache_dir("steps") / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.pickle"


@cache
def package_versions() -> list[str]:
    installed = (each.metadata for each in metadata.distributions())
    return sorted({f"{m['Name']} {m['Version']}" for m in installed if _PACKAGES.match(m["Name"])})


def lowered_step(sites: Sites, shape: StepShape, pool: Executor | None = None) -> Schedule:
    """Waits for a worker, unless an earlier start has left the result.

    If the step is new, XLA's cache lacks it too, and `pool` starts compiling its kernels.
    """
    devices = sites.all_devices
    job = Job(
        network=ModelPlan(**{name: getattr(sites.plan, name) for name in ModelPlan.model_fields}),
        shape=shape,
        local_cards=tuple(
            n
            for n, gpu in enumerate(devices.gpus)
            if gpu.process_index == devices.cpu.process_index
        ),
    )
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(1 + len(devices.gpus)),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    path = job.path(environment)
    is_new = not path.exists()
    if is_new:
        with _workers:
            _run_worker(job, environment)
        if not path.exists():  # the worker's key is not ours
            raise LlmdeployError(
                "llmdeploy or JAX has changed since this process began; restart it"
            )
    with path.open("rb") as file:
        schedule, cpu_kernels = _Unpickler(file, devices).load()
    with _registering:
        for kernel in cpu_kernels:
            handler.register(kernel)
    if is_new and pool and job.network.kernels.family == "pallas":
        exported = [stage.function for stage in schedule.stages if stage.function]
        compile_kernels(exported, devices.gpus[job.local_cards[0]], pool)
    stages = [replace(s, function=s.function and _calling(s.function)) for s in schedule.stages]
    return replace(schedule, stages=stages)


def _calling(exported: jax.export.Exported) -> Callable[..., Any]:
    def stage(*arrays: Any) -> Any:
        return exported.call(*arrays)

    return stage


def _run_worker(job: Job, environment: dict[str, str]) -> None:
    """Its standard input stays open, so that it can tell when this process is gone."""
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "llmdeploy.runner.lowering_worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        encoding="utf-8",
        errors="replace",
    ) as worker:
        assert worker.stdin and worker.stdout
        print(job.model_dump_json(), file=worker.stdin, flush=True)
        said = worker.stdout.read()
        if status := worker.wait():
            raise LlmdeployError(
                f"lowering the step of {job.shape.tokens} tokens failed with status {status}:\n"
                f"{said[-4000:].strip()}"
            )


def _by_name(devices: Devices) -> dict[str, Any]:
    """Objects that equal only themselves. A reader puts its own in the place of the writer's."""
    numbered = {f"device {n}": device for n, device in enumerate([devices.cpu, *devices.gpus])}
    return numbered | FORMATS | INSTRUCTION_SETS


class Pickler(pickle.Pickler):
    def __init__(self, file: IO[bytes], devices: Devices) -> None:
        super().__init__(file)
        self._names = {id(value): name for name, value in _by_name(devices).items()}

    def persistent_id(self, value: Any) -> str | None:
        return self._names.get(id(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], devices: Devices) -> None:
        super().__init__(file)
        self._objects = _by_name(devices)

    def persistent_load(self, name: str) -> Any:
        return self._objects[name]
