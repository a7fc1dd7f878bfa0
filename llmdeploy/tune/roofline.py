"""The least that a timed call must read and compute, and the time that a card needs for that."""

import math
from dataclasses import dataclass

import numpy as np

from llmdeploy.planner.rates import link_rate
from llmdeploy.runner.kernel_check.op_call import OpCall, total_bytes
from llmdeploy.runner.kernel_check.synthetic_batch import SyntheticBatch
from llmdeploy.spec.profile import Profile
from pallas_kernels.heads import PAGE_SIZE

# For each token and each element of the state.
_STATE_FLOPS = {"delta_rule": 8, "selective_scan": 5, "convolve": 2}


@dataclass(frozen=True)
class CallWork:
    bytes: float
    flops: float
    over_link: bool = False  # the bytes are read from pinned host memory

    def roofline_seconds(self, profile: Profile) -> float:
        gpu = profile.gpus[0]
        bandwidth = link_rate(profile, ideal=True) if self.over_link else gpu.bandwidth.value
        return max(self.bytes / bandwidth, self.flops / gpu.matrix_16bit.value)


def minimum_work(call: OpCall) -> CallWork:
    """Counts weights, the KV cache and states. Activations count only if there is nothing else."""
    arguments = call.arguments
    if "cache" in arguments:
        return _attention_work(call)
    if "states" in arguments:
        return _recurrence_work(call)
    if not call.matrices:  # the input is read, and a result of its size is written
        return CallWork(bytes=2 * total_bytes(arguments[call.input_name]), flops=0)
    if "rows" in arguments:  # an embedding lookup
        table_bytes = total_bytes(call.matrices)
        return CallWork(bytes=table_bytes * call.num_tokens / call.matrices[0].rows, flops=0)
    return _matmul_work(call)


def _matmul_work(call: OpCall) -> CallWork:
    arguments = call.arguments
    active_fraction = 1.0  # of the experts, for one token
    if routing := arguments.get("routing"):
        active_fraction = routing.router.top_k / routing.scores.shape[1]
    elif arguments.get("routes") is not None:
        active_fraction = arguments["routes"].shape[1] / call.matrices[0].shape[0]
    # An expert is read unless no token chooses it.
    fraction_read = 1 - (1 - active_fraction) ** call.num_tokens
    num_weights = sum(math.prod(matrix.shape) for matrix in call.matrices)
    return CallWork(
        bytes=total_bytes(call.matrices) * fraction_read,
        flops=2 * call.num_tokens * active_fraction * num_weights,
        over_link=any(matrix.pinned for matrix in call.matrices),
    )


def _recurrence_work(call: OpCall) -> CallWork:
    batch = SyntheticBatch.for_timing(call)
    states = call.arguments["states"]
    state_size = math.prod(states.shape[1:])
    return CallWork(
        bytes=2 * states.dtype.itemsize * state_size * batch.num_sequences,  # read, then written
        flops=_STATE_FLOPS[call.operation] * state_size * batch.num_tokens,
    )


def _attention_work(call: OpCall) -> CallWork:
    heads = call.arguments["heads"]
    batch = SyntheticBatch.for_timing(call)
    keys_read = 0
    query_key_pairs = 0
    for context_len, query_len in zip(batch.context_lens, batch.query_lens, strict=True):
        window = heads.sliding_window or context_len + query_len
        keys_per_query = np.minimum(context_len + 1 + np.arange(query_len), window)
        keys_read += int(keys_per_query[0]) + query_len - 1
        query_key_pairs += int(keys_per_query.sum())
    return CallWork(
        bytes=keys_read * heads.page_bytes(call.arguments["cache"].cache_type) / PAGE_SIZE,
        flops=2 * query_key_pairs * heads.num_heads * (heads.head_dim + heads.v_head_dim),
    )
