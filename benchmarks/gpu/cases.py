"""Times whole models. Those that fit the card together start together, then take turns."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from benchmarks.gpu import loaded
from benchmarks.gpu.models import H200_BANDWIDTH, TARGETS
from benchmarks.gpu.report import CASES
from llmdeploy.runner.kernel_check.workers import Worker

_COMPARED_WITH = "gemm"
_LONGEST_START, _LONGEST_CASE = 180, 60  # seconds, so that one hang does not take the whole run


@dataclass
class Variant:
    model: object
    name: str
    plan: object
    cases: list
    is_loaded: bool = False
    worker: Worker = field(init=False)

    def __post_init__(self):
        kernels = self.plan.kernels
        self.worker = Worker({"JAX_PLATFORMS": f"{kernels.backend}," * kernels.on_gpu + "cpu"})

    def ask(self, function, *arguments, deadline):
        """After a failure the model is given up, since its process may be gone."""
        self.is_loaded = False
        deadline = min(deadline, time.monotonic() + _LONGEST_CASE)
        answer = self.worker.call(function, *arguments, deadline=deadline)
        self.is_loaded = True
        return answer

    def __str__(self):
        return f"{self.model.name}, {self.name}"


def row_name(model, case, variant):
    return f"{model.name}, {case.streams} x {case.prompt} at {case.depth}, {variant}"


def time_variants(variants, report, deadline):
    logits = {}
    for wave in _waves(variants):
        try:
            with ThreadPoolExecutor(len(wave)) as threads:
                list(threads.map(partial(_load, len(wave), report, deadline), wave))
            for number in range(max(len(variant.cases) for variant in wave)):
                for variant in wave:
                    if variant.is_loaded and number < len(variant.cases):
                        _time_case(variant, variant.cases[number], report, deadline)
            for variant in wave:  # last, since a profiler may slow its process for good
                if variant.is_loaded:
                    with report.stage(f"steps of {variant}"):
                        _compare_logits(variant, logits, report, deadline)
                        _trace_steps(variant, report, deadline)
        finally:
            for variant in wave:
                variant.worker.kill()


def _waves(variants):
    waves, room = [], 0
    for variant in variants:
        pool = variant.plan.memory["gpu:0"]
        if pool.total > room:
            waves.append([])
            room = pool.capacity
        waves[-1].append(variant)
        room -= pool.total
    return waves


def _load(together, report, deadline, variant):
    with report.stage(f"starting {variant}"):
        deadline = min(deadline, time.monotonic() + _LONGEST_START)
        cells = variant.worker.call(loaded.load, variant.plan, deadline=deadline)
        variant.is_loaded = True
        report.put("Models", {str(variant): cells | {"started together": together}})


def _time_case(variant, case, report, deadline):
    name = row_name(variant.model, case, variant.name)
    with report.stage(name):
        row = variant.ask(loaded.time_case, case, deadline=deadline)
        report.put(CASES, {name: _cells(variant, case, row)})


def _cells(variant, case, row):
    prefill, decode = TARGETS.get(variant.model.name, {}).get(case, (None, None))
    scale = min(1, variant.plan.profile.gpus[0].bandwidth.value / H200_BANDWIDTH)
    return {
        "prefill": row.prefill_tps,
        "decode": row.decode_tps,
        "GB/s": row.decode_gbps,
        "decode, % of limit": 100 * row.decode_roofline,
        "predicted prefill": row.predicted_prefill_tps,
        "predicted decode": row.predicted_decode_tps,
        "target prefill": prefill,
        "target decode": decode and round(decode * scale),
    }


def _compare_logits(variant, logits, report, deadline):
    """The kernels' own checks are small, so this is the one comparison at full size."""
    own = logits.setdefault(variant.model.name, {})
    own[variant.name] = variant.ask(loaded.last_logits, variant.cases[0].prompt, deadline=deadline)
    if (expected := own.get(_COMPARED_WITH)) is not None:
        for name in own.keys() - {_COMPARED_WITH}:
            error = np.linalg.norm(own[name] - expected, axis=1) / np.linalg.norm(expected, axis=1)
            cells = {f"logits, % from {_COMPARED_WITH}'s": 100 * float(error.max())}
            report.put("Models", {f"{variant.model.name}, {name}": cells})


def _trace_steps(variant, report, deadline):
    first = variant.cases[0]
    steps = {(case.streams, 1, case.prompt - 1) for case in variant.cases}
    steps.add((1, min(first.prompt, variant.plan.capacity.steps[-1].tokens), 0))
    for streams, count, depth in sorted(steps):
        table = variant.ask(loaded.step_kernels, streams, count, depth, deadline=deadline)
        report.put(f"A step of {variant}: {streams} x {count} at {depth}", table)
