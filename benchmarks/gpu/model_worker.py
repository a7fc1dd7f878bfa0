"""The jobs of a worker process that holds one model. `load` comes first."""

import time
from itertools import pairwise

import numpy as np

import llmdeploy
from benchmarks.gpu.timeline import kernel_table, profile_kernels
from llmdeploy.bench.measure import measure_case
from llmdeploy.runner.batch import SequenceChunk
from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.heads import PAGE_SIZE

_REPEATS = 3
_LONG_CASE_TOKENS = 20_000  # a case of this many tokens runs only once
_llm = None


def load(plan):
    global _llm
    start = time.monotonic()
    _llm = llmdeploy.load(plan)
    planned = plan.memory["gpu:0"]
    return {
        "start s": time.monotonic() - start,
        "planned MiB": (planned.total - planned.reserve) / 2**20,
        "held MiB": _llm.memory()["gpu:0"].total() / 2**20,
    }


def time_case(case):
    is_quick = case.streams * case.context < _LONG_CASE_TOKENS and _llm.plan.kernels.on_gpu
    return measure_case(_llm, case, _REPEATS if is_quick else 1)


def last_logits(prompt_len):
    """Returns the logits after a seeded prompt, and after one more token.

    They should be the same with any kernels.
    """
    runner = _llm.engine.runner
    tokens = np.random.default_rng(0).integers(0, _llm.plan.model.vocab_size, prompt_len + 1)
    pages = range(prompt_len // PAGE_SIZE + 1)
    chunk_size = _llm.plan.capacity.steps[-1].tokens
    boundaries = [*range(0, prompt_len, chunk_size), prompt_len, prompt_len + 1]
    logits = []
    for start, end in pairwise(boundaries):
        chunks = [
            SequenceChunk(tokens=tokens[start:end], start_position=start, slot=0, pages=pages)
        ]
        logits.append(np.asarray(runner.forward(runner.shape_for(chunks), chunks))[0])
    return np.array(logits[-2:])


def profile_step(streams, query_len, depth):
    """Returns the kernel table of a step where each stream has `query_len` tokens after `depth`."""
    runner = _llm.engine.runner
    rng = np.random.default_rng(0)
    pages_per_stream = ceil_div(depth + query_len, PAGE_SIZE)
    chunks = [
        SequenceChunk(
            tokens=rng.integers(0, _llm.plan.model.vocab_size, query_len),
            start_position=depth,
            slot=stream,
            pages=range(stream * pages_per_stream, (stream + 1) * pages_per_stream),
        )
        for stream in range(streams)
    ]
    shape = runner.shape_for(chunks)
    return kernel_table(_llm.plan, shape, profile_kernels(lambda: runner.forward(shape, chunks)))
