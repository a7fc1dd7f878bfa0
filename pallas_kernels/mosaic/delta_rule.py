"""The `delta_rule` kernel: the recurrence of a gated delta net, one token after another.

Each value head of each sequence has a state S, float32 [head_dim, head_dim]. For each token:

    S = exp(log_decay) * S
    S = S + outer(k, beta * (v - k @ S))
    y = q @ S

qkv is float32 [tokens, 2 * num_k_heads + num_v_heads, head_dim], `log_decay` and `beta` are
[tokens, num_v_heads], and y is [tokens, num_v_heads, head_dim].
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.heads import DeltaHeads
from pallas_kernels.mosaic.recurrence import (
    STRIP_COLUMNS,
    Quarter,
    load_quarter,
    quad_dot,
    run_recurrence,
)
from pallas_kernels.mosaic.threads import Threads, Word
from pallas_kernels.operands import SequenceTable


class _TokenInputs(NamedTuple):
    q: Quarter
    k: Quarter
    v: jax.Array
    log_decay: jax.Array
    beta: jax.Array


def delta_rule(
    threads: Threads,
    qkv: jax.Array,
    states: jax.Array,
    *,
    log_decay: jax.Array,
    beta: jax.Array,
    heads: DeltaHeads,
    sequences: SequenceTable,
) -> tuple[jax.Array, jax.Array]:
    """Returns y and the updated states."""
    head_dim = heads.head_dim
    assert head_dim % STRIP_COLUMNS == 0  # a strip must lie within one head
    keys_size = heads.num_k_heads * head_dim

    def load_token(refs: Any, token: jax.Array, strip_start: jax.Array, column: Word) -> Any:
        qkv, log_decay, beta = refs
        v_head = lax.div(strip_start, head_dim)
        row = token * heads.conv_dim
        query_start = row + heads.key_head(v_head, _truncating_divmod) * head_dim
        return _TokenInputs(
            q=load_quarter(threads, qkv, query_start, head_dim),
            k=load_quarter(threads, qkv, query_start + keys_size, head_dim),
            v=threads.load_float(qkv, row + 2 * keys_size + column),
            log_decay=threads.load_float(log_decay, token * heads.num_v_heads + v_head),
            beta=threads.load_float(beta, token * heads.num_v_heads + v_head),
        )

    def run_token(state: Quarter, inputs: _TokenInputs) -> tuple[Quarter, jax.Array]:
        decay = jnp.exp(inputs.log_decay)
        delta = inputs.beta * (inputs.v - decay * quad_dot(threads, inputs.k, state))
        state = [old * decay + key * delta for old, key in zip(state, inputs.k, strict=True)]
        return state, quad_dot(threads, inputs.q, state)

    return run_recurrence(
        threads,
        "delta_rule",
        (qkv, log_decay, beta),
        states,
        sequences,
        y_shape=(len(qkv), heads.num_v_heads, head_dim),
        load_token=load_token,
        run_token=run_token,
    )


def _truncating_divmod(a: jax.Array, b: int) -> tuple[jax.Array, jax.Array]:
    """Python's rounding would cost instructions, for a sign that an index never has."""
    return lax.div(a, b), lax.rem(a, b)
