"""Times whole models. Those that fit on the card together load together, then take turns."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from benchmarks.gpu import model_worker
from benchmarks.gpu.models import H200_BANDWIDTH, TARGETS, Model
from benchmarks.gpu.report import CASES, MODELS
from llmdeploy.plans.plan import Plan
from llmdeploy.runner.workers import Worker
from llmdeploy.tune.measurements import jax_platforms

_BASELINE = "gemm"  # the variant whose logits the others are compared with
# These keep one hang from using up the whole run.
_LOAD_TIMEOUT_SECONDS = 180
_CASE_TIMEOUT_SECONDS = 60


@dataclass
class Variant:
    """A model with one choice of kernels or placement, in a worker process of its own."""

    model: Model
    name: str
    plan: Plan
    cases: list
    is_loaded: bool = False
    worker: Worker = field(init=False)

    def __post_init__(self):
        self.worker = Worker({"JAX_PLATFORMS": jax_platforms(self.plan.kernels)})

    def call(self, function, *arguments, deadline, timeout=_CASE_TIMEOUT_SECONDS):
        """After a failure the model counts as not loaded, because its process may be gone."""
        self.is_loaded = False
        deadline = min(deadline, time.monotonic() + timeout)
        result = self.worker.call(function, *arguments, deadline=deadline)
        self.is_loaded = True
        return result

    def __str__(self):
        return f"{self.model.name}, {self.name}"


def row_name(model, case, variant_name):
    return f"{model.name}, {case.streams} x {case.prompt} at {case.depth}, {variant_name}"


def time_variants(variants, report, deadline):
    logits = {}  # by the model's name, and then by the variant's
    for group in _groups_that_fit(variants):
        try:
            load = partial(_load, report=report, deadline=deadline, group_size=len(group))
            with ThreadPoolExecutor(len(group)) as threads:
                list(threads.map(load, group))
            for index in range(max(len(variant.cases) for variant in group)):
                for variant in group:
                    if variant.is_loaded and index < len(variant.cases):
                        _time_case(variant, variant.cases[index], report, deadline)
            for variant in group:  # this comes last, as a profiler may slow its process for good
                if variant.is_loaded:
                    with report.stage(f"steps of {variant}"):
                        _compare_logits(variant, logits, report, deadline)
                        _profile_steps(variant, report, deadline)
        finally:
            for variant in group:
                variant.worker.kill()


def _groups_that_fit(variants):
    """Splits the variants, in order, into groups that fit in the GPU's memory together."""
    groups = []
    free_bytes = 0
    for variant in variants:
        memory = variant.plan.memory["gpu:0"]
        if memory.total > free_bytes:
            groups.append([])
            free_bytes = memory.capacity
        groups[-1].append(variant)
        free_bytes -= memory.total
    return groups


def _load(variant, report, deadline, group_size):
    with report.stage(f"starting {variant}"):
        cells = variant.call(
            model_worker.load, variant.plan, deadline=deadline, timeout=_LOAD_TIMEOUT_SECONDS
        )
        report.add_rows(MODELS, {str(variant): cells | {"started together": group_size}})


def _time_case(variant, case, report, deadline):
    name = row_name(variant.model, case, variant.name)
    with report.stage(name):
        measured = variant.call(model_worker.time_case, case, deadline=deadline)
        report.add_rows(CASES, {name: _case_cells(variant, case, measured)})


def _case_cells(variant, case, measured):
    targets = TARGETS.get(variant.model.name, {})
    target_prefill, target_decode = targets.get(case, (None, None))
    if target_decode:  # decoding is bound by memory, so a slower card gets a lower target
        bandwidth = variant.plan.profile.gpus[0].bandwidth.value
        target_decode = round(target_decode * min(1, bandwidth / H200_BANDWIDTH))
    return {
        "prefill": measured.prefill_tps,
        "decode": measured.decode_tps,
        "GB/s": measured.decode_gbps,
        "decode, % of limit": 100 * measured.decode_roofline,
        "predicted prefill": measured.predicted_prefill_tps,
        "predicted decode": measured.predicted_decode_tps,
        "target prefill": target_prefill,
        "target decode": target_decode,
    }


def _compare_logits(variant, logits, report, deadline):
    """The kernels' own checks are small, so this is the one comparison at full size."""
    by_variant = logits.setdefault(variant.model.name, {})
    prompt_len = variant.cases[0].prompt
    by_variant[variant.name] = variant.call(model_worker.last_logits, prompt_len, deadline=deadline)
    if _BASELINE not in by_variant:
        return
    expected = by_variant[_BASELINE]
    for name in by_variant.keys() - {_BASELINE}:
        errors = np.linalg.norm(by_variant[name] - expected, axis=1)
        relative_errors = errors / np.linalg.norm(expected, axis=1)
        cells = {f"logits, % from {_BASELINE}'s": 100 * float(relative_errors.max())}
        report.add_rows(MODELS, {f"{variant.model.name}, {name}": cells})


def _profile_steps(variant, report, deadline):
    """Adds a table of kernels for a decode step of each case, and for one prefill step."""
    # A step is its streams, the new tokens of each, and the tokens that each already holds.
    steps = {(case.streams, 1, case.prompt - 1) for case in variant.cases}
    prefill_tokens = min(variant.cases[0].prompt, variant.plan.capacity.steps[-1].tokens)
    steps.add((1, prefill_tokens, 0))
    for streams, query_len, depth in sorted(steps):
        table = variant.call(
            model_worker.profile_step, streams, query_len, depth, deadline=deadline
        )
        report.add_rows(f"A step of {variant}: {streams} x {query_len} at {depth}", table)
