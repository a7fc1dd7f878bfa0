"""The `convolve` kernel: a delta net's causal convolution, with its SiLU, L2 norms and state.

    grid    (tokens, groups of four heads)
    warp    takes one head of one token. A lane holds every 32nd channel.

A sequence's first few tokens read its state, which the step also overwrites. So the first token's
block computes all of those, and then writes the new state.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.gpu_sizes import WARP_SIZE, WARPS
from pallas_kernels.heads import DeltaHeads
from pallas_kernels.mosaic.launch import launch
from pallas_kernels.mosaic.threads import Ref, Threads, as_word
from pallas_kernels.operands import SequenceTable

_Row = list[jax.Array]  # a thread's channels of one token


def convolve(
    threads: Threads,
    x: jax.Array,
    states: jax.Array,
    *,
    weight: jax.Array,
    heads: DeltaHeads,
    sequences: SequenceTable,
    epsilon: float,
) -> tuple[jax.Array, jax.Array]:
    """Returns what `Ops.convolve` does."""
    kernel_size, state_length = weight.shape[1], states.shape[1]
    max_lag = kernel_size - 1
    num_heads = heads.conv_dim // heads.head_dim

    def body(refs: Any, y: Ref) -> None:
        x, weight, states, sequences = refs
        token = lax.axis_index("token")
        unclamped_head = lax.axis_index("heads") * WARPS + threads.warp()
        head = jnp.minimum(unclamped_head, num_heads - 1)
        first_channel = head * heads.head_dim + threads.lane()
        channels = [first_channel + i for i in range(0, heads.head_dim, WARP_SIZE)]
        taps = [
            [threads.load_float(weight, channel * kernel_size + i) for channel in channels]
            for i in range(kernel_size)
        ]
        sequence = sequences.token_sequences[token]
        first_token, num_tokens, position, slot = (sequences.table[sequence, i] for i in range(4))
        offset = token - first_token
        is_live = token < sequences.live[0]

        def load_row(ref: Ref, row: Any) -> _Row:
            return [threads.load_float(ref, row * heads.conv_dim + channel) for channel in channels]

        def store_row(ref: Ref, row: Any, values: _Row) -> None:
            for channel, value in zip(channels, values, strict=True):
                index = row * heads.conv_dim + channel
                threads.store(ref, index, [as_word(value)], where=unclamped_head < num_heads)

        def compute_token(offset: Any, load_input: Callable[[Any], _Row]) -> None:
            inputs = [load_input(offset - max_lag + i) for i in range(kernel_size)]
            values = []
            for i in range(len(channels)):
                total: Any = sum(row[i] * tap[i] for row, tap in zip(inputs, taps, strict=True))
                values.append(total / (1 + jnp.exp(-total)))
            squares = threads.reduce_lanes(sum(x * x for x in values), jnp.add, WARP_SIZE)
            length = jnp.where(head < heads.num_k_heads, heads.head_dim**-0.5, 1)
            scale = jnp.where(
                head < 2 * heads.num_k_heads, length * lax.rsqrt(squares + epsilon), 1
            )
            store_row(y, first_token + offset, [value * scale for value in values])

        @pl.when(is_live & (offset >= max_lag))
        def _() -> None:
            compute_token(offset, lambda offset: load_row(x, first_token + offset))

        @pl.when(is_live & (offset == 0))
        def _() -> None:
            # The inputs of rejected draft tokens are at the end of the state, and are passed over.
            state_end = (slot + 1) * state_length - sequences.num_rejected[sequence]

            def load_input(offset: Any) -> _Row:
                """A negative offset reaches into the state, which a new sequence reads as zeros."""
                from_step = load_row(x, first_token + jnp.maximum(offset, 0))
                from_state = load_row(states, state_end + jnp.clip(offset, -max_lag, -1))
                is_in_step = threads.per_thread(offset) >= 0
                has_state = threads.per_thread(position) > 0
                return [
                    jnp.where(is_in_step, new, jnp.where(has_state, old, 0))
                    for new, old in zip(from_step, from_state, strict=True)
                ]

            latest = [load_input(num_tokens + i) for i in range(-state_length, 0)]
            pl.loop(0, jnp.minimum(num_tokens, max_lag))(lambda i: compute_token(i, load_input))
            threads.syncthreads()  # a warp without a head of its own reads its neighbour's state
            for i, row in enumerate(latest):
                store_row(states, slot * state_length + i, row)

    mutable_states = jax.new_ref(states)
    y = launch(
        threads,
        body,
        "convolve",
        (x, weight, mutable_states, sequences),
        out_type=jax.ShapeDtypeStruct((len(x), num_heads, heads.head_dim), jnp.float32),
        grid={"token": len(x), "heads": ceil_div(num_heads, WARPS)},
    )
    return y, jax.freeze(mutable_states)
