"""The `convolve` kernel: a causal convolution, with its bias, SiLU or gates, norms and state.

    grid    (tokens, groups of four heads)
    warp    takes one head of one token. A lane holds every 32nd channel. Where no heads are normed,
            any run of channels serves as one.

A sequence's first few tokens read its state, which the step also overwrites. So the first token's
block computes all of those, and then writes the new state.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.conv_form import ConvForm
from pallas_kernels.gpu_sizes import WARP_SIZE, WARPS
from pallas_kernels.mosaic.launch import launch
from pallas_kernels.mosaic.threads import Ref, Threads, as_word
from pallas_kernels.operands import SequenceTable

_Row = list[jax.Array]  # a thread's channels of one token
_MAX_WARP_CHANNELS = 64  # with more, a state that has room for drafts takes all the registers


def convolve(
    threads: Threads,
    x: jax.Array,
    states: jax.Array,
    *,
    weight: jax.Array,
    bias: jax.Array | None,
    form: ConvForm,
    sequences: SequenceTable,
) -> tuple[jax.Array, jax.Array]:
    """Returns what `Ops.convolve` does."""
    num_channels, kernel_size = weight.shape
    x_columns, state_length = x.shape[1], states.shape[1]
    max_lag = kernel_size - 1
    head_dim = math.gcd(num_channels, _MAX_WARP_CHANNELS)
    if form.normed_heads:
        head_dim = form.normed_heads.head_dim
    assert head_dim % WARP_SIZE == 0
    num_heads = num_channels // head_dim

    def body(refs: Any, y: Ref) -> None:
        x, weight, bias, states, sequences = refs
        token = lax.axis_index("token")
        unclamped_head = lax.axis_index("heads") * WARPS + threads.warp()
        head = jnp.minimum(unclamped_head, num_heads - 1)
        first_channel = head * head_dim + threads.lane()
        channels = [first_channel + i for i in range(0, head_dim, WARP_SIZE)]
        taps = [
            [threads.load_float(weight, channel * kernel_size + i) for channel in channels]
            for i in range(kernel_size)
        ]
        sequence = sequences.token_sequences[token]
        first_token, num_tokens, position, slot = (sequences.table[sequence, i] for i in range(4))
        offset = token - first_token
        is_live = token < sequences.live[0]

        def load_row(ref: Ref, start: Any) -> _Row:
            return [threads.load_float(ref, start + channel) for channel in channels]

        def load_from_step(offset: Any) -> _Row:
            start = (first_token + offset) * x_columns
            factors = [load_row(x, start + column) for column in form.input_columns(num_channels)]
            return [reduce(jnp.multiply, values) for values in zip(*factors, strict=True)]

        def store_row(ref: Ref, row: Any, values: _Row) -> None:
            for channel, value in zip(channels, values, strict=True):
                index = row * num_channels + channel
                threads.store(ref, index, [as_word(value)], where=unclamped_head < num_heads)

        def compute_token(offset: Any, load_input: Callable[[Any], _Row]) -> None:
            inputs = [load_input(offset - max_lag + i) for i in range(kernel_size)]
            sums: list[Any] = [
                sum(row[i] * tap[i] for row, tap in zip(inputs, taps, strict=True))
                for i in range(len(channels))
            ]
            if bias is not None:
                sums = list(map(jnp.add, sums, load_row(bias, 0), strict=True))
            if form.gated:
                start = (first_token + offset) * x_columns + form.output_gate_column(num_channels)
                values = list(map(jnp.multiply, sums, load_row(x, start), strict=True))
            else:
                values = [total / (1 + jnp.exp(-total)) for total in sums]
            if heads := form.normed_heads:
                squares = threads.reduce_lanes(sum(x * x for x in values), jnp.add, WARP_SIZE)
                length = jnp.where(head < heads.num_k_heads, head_dim**-0.5, 1)
                scale = jnp.where(
                    head < 2 * heads.num_k_heads, length * lax.rsqrt(squares + form.epsilon), 1
                )
                values = [value * scale for value in values]
            store_row(y, first_token + offset, values)

        @pl.when(is_live & (offset >= max_lag))
        def _() -> None:
            compute_token(offset, load_from_step)

        @pl.when(is_live & (offset == 0))
        def _() -> None:
            # The inputs of rejected draft tokens are at the end of the state, and are passed over.
            state_end = (slot + 1) * state_length - sequences.num_rejected[sequence]

            def load_input(offset: Any) -> _Row:
                """A negative offset reaches into the state, which a new sequence reads as zeros."""
                from_step = load_from_step(jnp.maximum(offset, 0))
                state_row = state_end + jnp.clip(offset, -max_lag, -1)
                from_state = load_row(states, state_row * num_channels)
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
        (x, weight, bias, mutable_states, sequences),
        out_type=jax.ShapeDtypeStruct((len(x), num_channels), jnp.float32),
        grid={"token": len(x), "heads": ceil_div(num_heads, WARPS)},
    )
    return y, jax.freeze(mutable_states)
