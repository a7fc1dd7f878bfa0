"""The `delta_rule` kernel: the recurrence of a gated delta net, one token after another.

Each value head of each sequence has a state S, float32 [head_dim, head_dim]. For each token:

    S = exp(log_decay) * S
    S = S + outer(k, beta * (v - k @ S))
    y = q @ S

qkv is float32 [tokens, 2 * num_k_heads + num_v_heads, head_dim], `log_decay` and `beta` are
[tokens, num_v_heads], and y is [tokens, num_v_heads, head_dim].

    grid    (sequences, strips of 32 columns of all the heads' states)
    quad    holds one column in its registers, through all the sequence's tokens in the step.
            Columns are independent, so only the dot products need shuffles.

States are stored in the order in which the threads load them, not row by row.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu_sizes import HEAD_DIM_MULTIPLE, THREADS
from pallas_kernels.heads import DeltaHeads
from pallas_kernels.mosaic.launch import launch
from pallas_kernels.mosaic.threads import Ref, Threads, as_float, as_floats, as_word, as_words
from pallas_kernels.operands import SequenceTable

_STRIP_COLUMNS = THREADS // 4


class _TokenInputs(NamedTuple):
    q: list[jax.Array]
    k: list[jax.Array]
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
    assert head_dim % HEAD_DIM_MULTIPLE == 0  # a strip must lie within one head
    num_strips = heads.num_v_heads * head_dim // _STRIP_COLUMNS

    def body(refs: Any, y: Ref) -> None:
        qkv, log_decay, beta, states, table, committed_tokens = refs
        sequence = lax.axis_index("sequence")
        first_token, num_tokens, position, slot = (table[sequence, i] for i in range(4))
        strip = lax.axis_index("strip")
        lane_in_quad = threads.lane_in_quad()
        v_head = lax.div(strip * _STRIP_COLUMNS, head_dim)
        column = strip * _STRIP_COLUMNS + (threads.index() >> 2)  # counted through all heads
        state_indices = [
            (slot * num_strips + strip) * head_dim * _STRIP_COLUMNS + 4 * threads.index() + offset
            for offset in range(0, head_dim * _STRIP_COLUMNS, 4 * THREADS)
        ]

        def load_head(token: jax.Array, first_head: int) -> list[jax.Array]:
            """This lane's quarter of a query or a key: four of each 16 features."""
            head = lax.rem(v_head, heads.num_k_heads) + first_head
            index = token * heads.conv_dim + head * head_dim + 4 * lane_in_quad
            values = []
            for offset in range(0, head_dim, 16):
                values += as_floats(threads.load(qkv, index, 4, offset=offset))
            return values

        def dot(a: list[jax.Array], b: list[jax.Array]) -> jax.Array:
            products = [left * right for left, right in zip(a, b, strict=True)]
            # Four independent chains of additions hide each other's latency.
            sums = [sum(products[i + 4 :: 4], products[i]) for i in range(4)]
            return threads.reduce_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]), jnp.add, 4)

        def load_token(token: jax.Array) -> _TokenInputs:
            token = jnp.minimum(token, first_token + num_tokens - 1)
            values_start = token * heads.conv_dim + 2 * heads.num_k_heads * head_dim
            return _TokenInputs(
                q=load_head(token, first_head=0),
                k=load_head(token, first_head=heads.num_k_heads),
                v=threads.load_float(qkv, values_start + column),
                log_decay=threads.load_float(log_decay, token * heads.num_v_heads + v_head),
                beta=threads.load_float(beta, token * heads.num_v_heads + v_head),
            )

        def process_token(token: jax.Array, carry: tuple[list[jax.Array], _TokenInputs]) -> Any:
            """Each token waits for the one before, so its inputs are loaded one token ahead."""
            state, inputs = carry
            next_inputs = load_token(token + 1)
            decay = jnp.exp(inputs.log_decay)
            delta = inputs.beta * (inputs.v - decay * dot(inputs.k, state))
            state = [old * decay + key * delta for old, key in zip(state, inputs.k, strict=True)]
            y_index = token * num_strips * _STRIP_COLUMNS + column
            threads.store(y, y_index, [as_word(dot(inputs.q, state))], where=lane_in_quad == 0)
            return state, next_inputs

        @pl.when(num_tokens > 0)
        def _() -> None:
            words = [word for index in state_indices for word in threads.load(states, index, 4)]
            # A new sequence starts from zeros, whatever its slot holds.
            state = [
                as_float(jnp.where(threads.per_thread(position) > 0, word, 0)) for word in words
            ]
            num_committed = num_tokens if committed_tokens is None else committed_tokens[sequence]
            commit_end = first_token + num_committed
            carry = (state, load_token(first_token))
            carry = lax.fori_loop(first_token, commit_end, process_token, carry)
            state, _ = carry
            for i, index in enumerate(state_indices):
                threads.store(states, index, as_words(state[4 * i : 4 * i + 4]))
            if committed_tokens is not None:
                # Draft tokens get their outputs, but leave the stored state as it is.
                lax.fori_loop(commit_end, first_token + num_tokens, process_token, carry)

    mutable_states = jax.new_ref(states)
    y = launch(
        threads,
        body,
        "delta_rule",
        (qkv, log_decay, beta, mutable_states, sequences.table, sequences.num_kept),
        out_type=jax.ShapeDtypeStruct((len(qkv), heads.num_v_heads, head_dim), jnp.float32),
        grid={"sequence": len(sequences.table), "strip": num_strips},
    )
    return y, jax.freeze(mutable_states)
