"""The causal depthwise convolution of recurrent layers, in plain XLA."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.conv_form import ConvForm
from pallas_kernels.heads import DeltaHeads
from pallas_kernels.operands import SequenceTable, last_rows, store_by_slot


def convolve(
    x: jax.Array,
    weight: jax.Array,
    states: jax.Array,
    form: ConvForm,
    sequences: SequenceTable,
    bias: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Convolves x [tokens, columns] over time with `weight` [channels, kernel size].

    A sequence's first tokens reach back into its state. Returns [tokens, channels], and the new
    states.
    """
    num_tokens = len(x)
    channels, kernel_size = weight.shape
    max_lag = kernel_size - 1

    def columns(first: int) -> jax.Array:
        return x[:, first : first + channels]

    first_factor, *other_factors = map(columns, form.input_columns(channels))
    inputs = math.prod(other_factors, start=first_factor)
    history, states = _advance_states(inputs, states, sequences, max_lag)
    token = jnp.arange(num_tokens)
    first_token = sequences.table[sequences.token_sequences, 0]
    offset = token - first_token  # from its sequence's first token
    rows = jnp.concatenate([inputs, history.reshape(-1, channels)])
    y = inputs * weight[:, max_lag]
    for lag in range(1, max_lag + 1):
        # The input from `lag` tokens ago is that many rows before this one, or in `history`.
        row = jnp.where(
            offset >= lag, token, num_tokens + (sequences.token_sequences + 1) * max_lag + offset
        )
        y += rows.at[row - lag].get(mode="clip") * weight[:, max_lag - lag]
    if bias is not None:
        y += bias
    y = y * columns(form.output_gate_column(channels)) if form.gated else jax.nn.silu(y)
    if form.normed_heads:
        y = _norm_queries_and_keys(y, form.normed_heads, form.epsilon)
    return y, states


def _norm_queries_and_keys(y: jax.Array, heads: DeltaHeads, epsilon: float) -> jax.Array:
    qkv = y.reshape(len(y), -1, heads.head_dim)
    head = jnp.arange(qkv.shape[1])[:, None]
    sum_of_squares = (qkv * qkv).sum(-1, keepdims=True)
    lengths = jnp.where(head < heads.num_k_heads, heads.head_dim**-0.5, 1)
    scales = lengths * lax.rsqrt(sum_of_squares + epsilon)
    return (qkv * jnp.where(head < 2 * heads.num_k_heads, scales, 1)).reshape(y.shape)


def _advance_states(
    x: jax.Array, states: jax.Array, sequences: SequenceTable, max_lag: int
) -> tuple[jax.Array, jax.Array]:
    """Returns the `max_lag` inputs before each sequence's first token, and the new states."""
    _, num_tokens, start_position, slot = sequences.table.T
    state_length = states.shape[1]

    # The inputs of rejected draft tokens are at the end of the state, and are passed over.
    assert sequences.num_rejected is not None
    first_earlier = state_length - max_lag - sequences.num_rejected
    earlier = states[slot[:, None], first_earlier[:, None] + jnp.arange(max_lag)]
    earlier = jnp.where((start_position > 0)[:, None, None], earlier, 0)

    # The new state ends with this step's inputs. If those are too few, earlier ones precede them.
    index_in_step = num_tokens[:, None] + jnp.arange(-state_length, 0)
    index_in_earlier = jnp.clip(index_in_step + max_lag, 0, max_lag - 1)
    from_earlier = jnp.take_along_axis(earlier, index_in_earlier[..., None], 1, mode="clip")
    from_step = last_rows(x, sequences, state_length)
    latest = jnp.where(index_in_step[..., None] >= 0, from_step, from_earlier)
    return earlier, store_by_slot(states, sequences, latest)
