"""Hands checks and timings to the workers, and runs each distinct one only once."""

import threading
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import replace

import psutil

from llmdeploy.plans.model_plan import Kernels
from llmdeploy.plans.plan import Plan
from llmdeploy.runner.kernel_check.call_summary import summarize, with_tiles
from llmdeploy.runner.kernel_check.op_call import OpCall, total_bytes
from llmdeploy.runner.kernel_check.pass_cache import PassCache, call_key
from llmdeploy.runner.workers import JobFailed, WorkerPool
from llmdeploy.spec.machine import usable_threads
from llmdeploy.tune.on_card import Timing, check_call, time_call
from pallas_kernels.tiles import look_up

# A worker needs this much of both the host's and the GPU's memory, plus copies of its matrices.
_WORKER_BASE_BYTES = 2 << 30
_MATRIX_COPIES = 3


def jax_platforms(kernels: Kernels) -> str:
    """Returns the JAX_PLATFORMS of a worker that runs these kernels."""
    return f"{kernels.backend},cpu" if kernels.on_gpu else "cpu"


def gpu_worker_pool(plan: Plan, calls: Iterable[OpCall]) -> WorkerPool:
    """Returns as many workers as the cores, the host's memory and the GPU's memory allow."""
    largest_matrices = max((total_bytes(call.matrices) for call in calls), default=0)
    worker_bytes = _WORKER_BASE_BYTES + _MATRIX_COPIES * largest_matrices
    available_bytes = min(psutil.virtual_memory().available, plan.memory["gpu:0"].capacity)
    num_workers = max(1, min(usable_threads(), available_bytes // worker_bytes))
    variables = {
        "JAX_PLATFORMS": jax_platforms(plan.kernels),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    return WorkerPool(num_workers, variables)


class Measurements:
    """Any thread may use it. Waiting for a job that missed the deadline raises `OutOfTime`."""

    def __init__(self, kernels: Kernels, workers: WorkerPool) -> None:
        self._workers = workers
        self._passed = PassCache(kernels)
        self._lock = threading.Lock()
        # Both are indexed by `call_key`.
        self._checks: dict[str, Future[str | None]] = {}
        self._timings: dict[str, Future[Timing]] = {}
        self._seconds_by_program: dict[OpCall, dict[str, float]] = defaultdict(dict)

    def start_check(self, kernels: Kernels, call: OpCall, priority: float) -> None:
        key = call_key(kernels, call)
        with self._lock:
            if key not in self._passed and _needs_submitting(self._checks.get(key)):
                self._checks[key] = self._workers.submit(
                    check_call, kernels, call, priority=priority
                )

    def wait_for_problem(self, kernels: Kernels, call: OpCall) -> str | None:
        """Returns what `start_check` finds wrong. A model's start skips what has passed here."""
        key = call_key(kernels, call)
        if key in self._passed:
            return None
        try:
            problem = self._checks[key].result()
        except JobFailed as error:
            return f"fails: {error}"
        if not problem:
            self._passed.add(key)
        return problem

    def start_timing(self, kernels: Kernels, call: OpCall, priority: float) -> None:
        kernels = _without_ignored_settings(kernels, call)
        key = call_key(kernels, call)
        with self._lock:
            if _needs_submitting(self._timings.get(key)):
                timed_programs = set(self._seconds_by_program[call])
                self._timings[key] = self._workers.submit(
                    time_call, kernels, call, timed_programs, priority=priority
                )

    def wait_for_seconds(self, kernels: Kernels, call: OpCall) -> float:
        """Returns the time that `start_timing` measures.

        Settings that give the same program get the same time, so that noise cannot favour one.
        """
        key = call_key(_without_ignored_settings(kernels, call), call)
        timing = self._timings[key].result()
        with self._lock:
            seconds = self._seconds_by_program[call]
            if timing.seconds is not None:
                seconds.setdefault(timing.program_digest, timing.seconds)
            return seconds[timing.program_digest]


def _needs_submitting(job: Future | None) -> bool:
    """A job does if it has never been submitted, or if an earlier deadline dropped it."""
    if job is None:
        return True
    if not job.done():
        return False
    error = job.exception()
    return error is not None and not isinstance(error, JobFailed)


def _without_ignored_settings(kernels: Kernels, call: OpCall) -> Kernels:
    """Resets the settings that the call ignores, which saves tracing one program many times.

    Experts ignore `gemm`, and XLA's GEMM ignores every other setting.
    """
    summary = summarize(kernels, call)
    for key, tile in summary.tiles:
        if not tile.gemm:
            continue
        without_gemm = with_tiles(kernels, {key: replace(tile, gemm=False)})
        only_gemm = with_tiles(kernels, {key: replace(look_up(key, {}), gemm=True)})
        if summarize(without_gemm, call).launches == summary.launches:
            kernels = without_gemm
        elif summarize(only_gemm, call).launches == summary.launches:
            kernels = only_gemm
    return kernels
