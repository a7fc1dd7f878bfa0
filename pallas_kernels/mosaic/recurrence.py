"""What the recurrences share: they take a state through a sequence's tokens, one after another.

    grid    (sequences, strips of 32 columns of all the heads' states)
    quad    holds one column in its registers, through all the sequence's tokens in the step.
            Columns are independent, so only the dot products need shuffles.

States are stored in the order in which the threads load them, not row by row.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu_sizes import THREADS
from pallas_kernels.mosaic.launch import launch
from pallas_kernels.mosaic.threads import Ref, Threads, Word, as_float, as_floats, as_word, as_words
from pallas_kernels.operands import SequenceTable

STRIP_COLUMNS = THREADS // 4

Quarter = list[jax.Array]  # a lane's part of a column of the state: four of each 16 rows


def run_recurrence[Inputs](
    threads: Threads,
    name: str,
    operands: Any,
    states: jax.Array,
    sequences: SequenceTable,
    *,
    y_shape: tuple[int, ...],
    load_token: Callable[[Any, jax.Array, jax.Array, Word], Inputs],
    run_token: Callable[[Quarter, Inputs], tuple[Quarter, jax.Array]],
) -> tuple[jax.Array, jax.Array]:
    """Returns y and the updated states, which are [slots, heads, rows, columns of a head].

    load_token(operands' refs, token, the strip's first column, the quad's column) gives what
    run_token(state, inputs) needs to return the next state and the column's output. Columns are
    counted through all the heads.
    """
    num_columns = math.prod(y_shape[1:])
    num_strips = num_columns // STRIP_COLUMNS
    strip_words = states.shape[2] * STRIP_COLUMNS

    def body(refs: Any, y: Ref) -> None:
        operands, states, table, committed_tokens = refs
        sequence = lax.axis_index("sequence")
        first_token, num_tokens, position, slot = (table[sequence, i] for i in range(4))
        strip = lax.axis_index("strip")
        column = strip * STRIP_COLUMNS + (threads.index() >> 2)
        is_first_in_quad = threads.lane_in_quad() == 0
        state_indices = [
            (slot * num_strips + strip) * strip_words + 4 * threads.index() + offset
            for offset in range(0, strip_words, 4 * THREADS)
        ]

        def load(token: jax.Array) -> Inputs:
            token = jnp.minimum(token, first_token + num_tokens - 1)
            return load_token(operands, token, strip * STRIP_COLUMNS, column)

        def process_token(token: jax.Array, carry: tuple[Quarter, Inputs]) -> Any:
            """Each token waits for the one before, so its inputs are loaded one token ahead."""
            next_inputs = load(token + 1)
            state, output = run_token(*carry)
            threads.store(
                y, token * num_columns + column, [as_word(output)], where=is_first_in_quad
            )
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
            carry = (state, load(first_token))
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
        name,
        (operands, mutable_states, sequences.table, sequences.num_kept),
        out_type=jax.ShapeDtypeStruct(y_shape, jnp.float32),
        grid={"sequence": len(sequences.table), "strip": num_strips},
    )
    return y, jax.freeze(mutable_states)


def load_quarter(threads: Threads, ref: Ref, start: Any, size: int) -> Quarter:
    """This lane's part of a vector that has a value for each row of the state."""
    index = start + 4 * threads.lane_in_quad()
    offsets = range(0, size, 16)
    return [x for offset in offsets for x in as_floats(threads.load(ref, index, 4, offset=offset))]


def quad_dot(threads: Threads, a: Quarter, b: Quarter) -> jax.Array:
    products = [left * right for left, right in zip(a, b, strict=True)]
    # Four independent chains of additions hide each other's latency.
    sums = [sum(products[i + 4 :: 4], products[i]) for i in range(4)]
    return threads.reduce_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]), jnp.add, 4)
