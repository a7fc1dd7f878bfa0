"""What a process with a loaded model is asked to do."""

import time
from itertools import pairwise

import numpy as np

import llmdeploy
from benchmarks.gpu.timeline import kernel_table, traced_kernels
from llmdeploy.bench.measure import measure
from llmdeploy.runner.batch import Run
from pallas_kernels.heads import PAGE_SIZE

_LONG_CASE = 20_000  # tokens; such a case is run once
_llm = None


def load(plan):
    global _llm
    start = time.monotonic()
    _llm = llmdeploy.load(plan)
    pool = plan.memory["gpu:0"]
    return {
        "start s": time.monotonic() - start,
        "planned MiB": (pool.total - pool.reserve) / 2**20,
        "held MiB": _llm.memory()["gpu:0"].total() / 2**20,
    }


def time_case(case):
    is_short = case.streams * case.context < _LONG_CASE
    return measure(_llm, case, 3 if is_short and _llm.plan.kernels.on_gpu else 1)


def last_logits(length):
    """After a seeded prompt, and after one more token. Any kernels should give the same."""
    runner = _llm.engine.runners[0]
    tokens = np.random.default_rng(0).integers(0, _llm.plan.model.vocab_size, length + 1)
    pages = range(length // PAGE_SIZE + 1)
    size = _llm.plan.capacity.steps[-1].tokens
    starts = [*range(0, length, size), length, length + 1]
    runs = [Run(tokens[start:end], start, 0, pages) for start, end in pairwise(starts)]
    logits = [np.asarray(runner.forward(runner.shape_for([run]), [run]))[0] for run in runs]
    return np.array(logits[-2:])


def step_kernels(streams, count, depth):
    """The table of a step in which each stream has `count` new tokens after `depth`."""
    runner, rng = _llm.engine.runners[0], np.random.default_rng(0)
    pages = -(-(depth + count) // PAGE_SIZE)
    runs = [
        Run(
            tokens=rng.integers(0, _llm.plan.model.vocab_size, count),
            position=depth,
            slot=stream,
            pages=range(stream * pages, (stream + 1) * pages),
        )
        for stream in range(streams)
    ]
    shape = runner.shape_for(runs)
    return kernel_table(_llm.plan, shape, traced_kernels(lambda: runner.forward(shape, runs)))
