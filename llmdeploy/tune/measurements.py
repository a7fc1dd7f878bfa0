"""Hands checks and timings to the workers, each distinct one once."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import replace

import psutil

from llmdeploy.plans.plan import Kernels, Plan
from llmdeploy.runner.kernel_check.calls import Call, size_of
from llmdeploy.runner.kernel_check.outline import outline, with_tiles
from llmdeploy.runner.kernel_check.passed import Passed, subject_of
from llmdeploy.runner.kernel_check.workers import JobFailed, Workers
from llmdeploy.spec.machine import usable_threads
from llmdeploy.tune.on_card import Timing, check_call, time_call
from pallas_kernels.tiles import look_up

_WORKER_BYTES = 2 << 30  # of the host and of the card, beside three times a call's matrices


def card_workers(plan: Plan, calls: Iterable[Call]) -> Workers:
    """As many as the cores, the host's memory and the card's memory allow."""
    each = _WORKER_BYTES + 3 * max((size_of(call.matrices) for call in calls), default=0)
    room = min(psutil.virtual_memory().available, plan.memory["gpu:0"].capacity)
    platforms = f"{plan.kernels.backend},cpu" if plan.kernels.on_gpu else "cpu"
    variables = {"JAX_PLATFORMS": platforms, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return Workers(max(1, min(usable_threads(), room // each)), variables)


class Measurements:
    """Any thread may ask. A result that was not reached in time raises `OutOfTime`."""

    def __init__(self, kernels: Kernels, workers: Workers) -> None:
        self.workers, self._passed, self._lock = workers, Passed(kernels), threading.Lock()
        self._checks: dict[str, Future[str | None]] = {}
        self._timings: dict[str, Future[Timing]] = {}
        self._seconds: dict[Call, dict[str, float]] = defaultdict(dict)  # by program

    def start_check(self, kernels: Kernels, call: Call, rank: float) -> None:
        subject = subject_of(kernels, call)
        with self._lock:
            if subject not in self._passed and _is_due(self._checks.get(subject)):
                self._checks[subject] = self.workers.submit(check_call, kernels, call, rank=rank)

    def problem(self, kernels: Kernels, call: Call) -> str | None:
        """Waits for `start_check`. What passes need not be checked again when a model starts."""
        if (subject := subject_of(kernels, call)) in self._passed:
            return None
        try:
            problem = self._checks[subject].result()
        except JobFailed as error:
            return f"fails: {error}"
        if not problem:
            self._passed.add(subject)
        return problem

    def start_timing(self, kernels: Kernels, call: Call, rank: float) -> None:
        kernels = _plainest(kernels, call)
        subject = subject_of(kernels, call)
        with self._lock:
            if _is_due(self._timings.get(subject)):
                known = set(self._seconds[call])
                self._timings[subject] = self.workers.submit(
                    time_call, kernels, call, known, rank=rank
                )

    def seconds(self, kernels: Kernels, call: Call) -> float:
        """Waits for `start_timing`. Equal programs get one time, so noise cannot part them."""
        timing = self._timings[subject_of(_plainest(kernels, call), call)].result()
        with self._lock:
            if timing.seconds is not None:
                self._seconds[call].setdefault(timing.program, timing.seconds)
            return self._seconds[call][timing.program]


def _is_due(job: Future | None) -> bool:
    """If it has never been asked for, or was dropped at an earlier deadline."""
    return job is None or job.done() and not isinstance(job.exception(), JobFailed | None)


def _plainest(kernels: Kernels, call: Call) -> Kernels:
    """Experts ignore `gemm`, and XLA's GEMM ignores all else. Knowing that saves a trace."""
    own = outline(kernels, call)
    for key, tile in own.tiles:
        if tile.gemm:
            without = with_tiles(kernels, {key: replace(tile, gemm=False)})
            alone = with_tiles(kernels, {key: replace(look_up(key, {}), gemm=True)})
            same = (x for x in (without, alone) if outline(x, call).launches == own.launches)
            kernels = next(same, kernels)
    return kernels
