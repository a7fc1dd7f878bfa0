"""The least that a timed call must read and compute, and the time that a card needs for that."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from llmdeploy.planner.rates import link_rate
from llmdeploy.runner.kernel_check.calls import Call, size_of
from llmdeploy.runner.kernel_check.sequences import Sequences
from llmdeploy.spec.profile import Profile
from pallas_kernels.heads import PAGE_SIZE


@dataclass(frozen=True)
class CallWork:
    bytes: float
    operations: float
    over_link: bool = False

    def least_seconds(self, profile: Profile) -> float:
        gpu = profile.gpus[0]
        bandwidth = link_rate(profile, ideal=True) if self.over_link else gpu.bandwidth.value
        return max(self.bytes / bandwidth, self.operations / gpu.matrix_16bit.value)


def work_of(call: Call) -> CallWork:
    """Weights, cached keys and states count, and activations only where there are none of those."""
    arguments = call.arguments
    if "cache" in arguments:
        return _attention(call)
    if "states" in arguments:
        states, sequences = arguments["states"], Sequences.timed(call)
        each = math.prod(states.shape[1:])
        return CallWork(2 * 4 * each * len(sequences.counts), 8 * each * sum(sequences.counts))
    if not call.matrices:
        return CallWork(2 * size_of(arguments[call.input_name]), 0)
    if "rows" in arguments:
        return CallWork(size_of(call.matrices) * call.tokens / call.matrices[0].rows, 0)
    share = 1.0  # of a stack, that one token uses
    if routing := arguments.get("routing"):
        share = routing.router.top_k / routing.scores.shape[1]
    elif (routes := arguments.get("routes")) is not None:
        share = routes.shape[1] / call.matrices[0].shape[0]
    weights = sum(math.prod(matrix.shape) for matrix in call.matrices)
    return CallWork(
        bytes=size_of(call.matrices) * (1 - (1 - share) ** call.tokens),
        operations=2 * call.tokens * share * weights,
        over_link=any(matrix.pinned for matrix in call.matrices),
    )


def _attention(call: Call) -> CallWork:
    heads, kind = call.arguments["heads"], call.arguments["cache"].kind
    sequences = Sequences.timed(call)
    keys_read = keys_seen = 0
    for depth, count in zip(sequences.depths, sequences.counts, strict=True):
        seen = np.minimum(depth + 1 + np.arange(count), heads.sliding_window or depth + count)
        keys_read += int(seen[0]) + count - 1
        keys_seen += int(seen.sum())
    return CallWork(
        bytes=keys_read * heads.page_bytes(kind) / PAGE_SIZE,
        operations=2 * keys_seen * heads.num_heads * (heads.head_dim + heads.v_head_dim),
    )
