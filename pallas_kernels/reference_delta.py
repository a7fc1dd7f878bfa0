"""The gated delta net in plain XLA: its convolution, and its recurrence a chunk at a time."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.heads import DeltaHeads
from pallas_kernels.operands import (
    SequenceTable,
    cut_into_tiles,
    last_rows,
    running_total,
    store_by_slot,
)
from pallas_kernels.reference_sizes import TILE_TOKENS

_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def advance_conv_states(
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


def convolve(
    x: jax.Array,
    weight: jax.Array,
    states: jax.Array,
    heads: DeltaHeads,
    sequences: SequenceTable,
    epsilon: float,
) -> tuple[jax.Array, jax.Array]:
    """SiLU of a causal convolution of x [tokens, conv_dim] with `weight` [conv_dim, kernel size].

    A sequence's first tokens reach back into its state. In the result [tokens, heads, head_dim],
    keys have length 1, and queries 1 / sqrt(head_dim). The new states are returned too.
    """
    num_tokens = len(x)
    max_lag = weight.shape[1] - 1
    history, states = advance_conv_states(x, states, sequences, max_lag)
    token = jnp.arange(num_tokens)
    first_token = sequences.table[sequences.token_sequences, 0]
    offset = token - first_token  # from its sequence's first token
    rows = jnp.concatenate([x, history.reshape(-1, x.shape[1])])
    convolved = x * weight[:, max_lag]
    for lag in range(1, max_lag + 1):
        # The input from `lag` tokens ago is that many rows before this one, in x or in `history`.
        row = jnp.where(
            offset >= lag, token, num_tokens + (sequences.token_sequences + 1) * max_lag + offset
        )
        convolved += rows.at[row - lag].get(mode="clip") * weight[:, max_lag - lag]
    qkv = jax.nn.silu(convolved).reshape(num_tokens, -1, heads.head_dim)
    head = jnp.arange(qkv.shape[1])[:, None]
    sum_of_squares = (qkv * qkv).sum(-1, keepdims=True)
    lengths = jnp.where(head < heads.num_k_heads, heads.head_dim**-0.5, 1)
    scales = lengths * lax.rsqrt(sum_of_squares + epsilon)
    return qkv * jnp.where(head < 2 * heads.num_k_heads, scales, 1), states


def delta_rule(
    qkv: jax.Array,
    log_decay: jax.Array,
    beta: jax.Array,
    states: jax.Array,
    heads: DeltaHeads,
    sequences: SequenceTable,
) -> tuple[jax.Array, jax.Array]:
    """For each token and value head: S *= decay; S += beta * k (v - S'k)'; the output is S'q.

    qkv is [tokens, heads, head_dim], and `log_decay` and `beta` are [tokens, num_v_heads]. Returns
    the output [tokens, num_v_heads, head_dim] and the new states. At position 0, S starts as zero.
    """
    if sequences.num_kept is not None:  # the output comes from all tokens, the states from the kept
        all_tokens = replace(sequences, num_kept=None)
        kept_tokens = replace(all_tokens, table=sequences.table.at[:, 1].set(sequences.num_kept))
        out, _ = delta_rule(qkv, log_decay, beta, states, heads, all_tokens)
        _, states = delta_rule(qkv, log_decay, beta, states, heads, kept_tokens)
        return out, states
    num_tokens = len(qkv)
    first_tokens, token_counts, positions, slots = sequences.table.T
    chunk_size = min(TILE_TOKENS, ceil_div(num_tokens, len(token_counts)))
    chunk_sequences, offsets, counts = cut_into_tiles(token_counts, chunk_size, num_tokens)

    def run_chunk(i: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        out, states = carry
        sequence = chunk_sequences[i]
        is_live = jnp.arange(chunk_size) < counts[i]
        first_token = first_tokens[sequence] + offsets[i]
        tokens = jnp.where(is_live, first_token + jnp.arange(chunk_size), num_tokens)
        state = jnp.where(positions[sequence] + offsets[i] > 0, states[slots[sequence]], 0)
        inputs = [x.at[tokens].get(mode="fill", fill_value=0) for x in (qkv, log_decay, beta)]
        result, state = _solve_chunk_causally(heads, state, *inputs)
        slot = jnp.where(counts[i] > 0, slots[sequence], len(states))
        return out.at[tokens].set(result, mode="drop"), states.at[slot].set(state, mode="drop")

    initial = (qkv[:, -heads.num_v_heads :], states)
    if len(counts) == 1:  # on ROCm, the host waits for the GPU at every turn of a loop
        return run_chunk(jnp.int32(0), initial)
    return lax.fori_loop(0, (counts > 0).sum(), run_chunk, initial)


def _solve_chunk_causally(
    heads: DeltaHeads, state: jax.Array, qkv: jax.Array, log_decay: jax.Array, beta: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Keeps a NaN from spoiling earlier tokens. `_solve_chunk` masks by multiplying with zero."""
    if len(qkv) == 1:
        return _solve_chunk(heads, state, qkv, log_decay, beta)
    is_nan = jnp.isnan(qkv).any((1, 2)) | jnp.isnan(log_decay + beta).any(1)
    is_spoiled = running_total(is_nan)[:, None] > 0
    log_decay = jnp.where(is_spoiled, 0, log_decay)
    beta = jnp.where(is_spoiled, 0, beta)
    qkv = jnp.where(is_spoiled[..., None], 0, qkv)
    out, state = _solve_chunk(heads, state, qkv, log_decay, beta)
    return jnp.where(is_spoiled[..., None], jnp.nan, out), jnp.where(is_spoiled[-1], jnp.nan, state)


def _solve_chunk(
    heads: DeltaHeads, state: jax.Array, qkv: jax.Array, log_decay: jax.Array, beta: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns a chunk's outputs and the state after it, without a loop over its tokens.

    A token's correction, beta * (v - S'k), depends linearly on the earlier tokens' corrections, so
    one triangular solve finds them all. In the einsums, h is a head, and t and s are tokens.
    """
    num_tokens = len(qkv)
    qkv, log_decay, beta = (x.swapaxes(0, 1) for x in (qkv, log_decay, beta))
    q, k, v = jnp.split(qkv, [heads.num_k_heads, 2 * heads.num_k_heads])
    q, k = (jnp.tile(x, (heads.num_v_heads // heads.num_k_heads, 1, 1)) for x in (q, k))
    total_log_decay = jnp.cumsum(log_decay, 1)[..., None]  # since the start of the chunk
    beta = beta[..., None]
    is_causal = jnp.tri(num_tokens, dtype=bool)
    log_decay_between = total_log_decay - total_log_decay.swapaxes(1, 2)
    decay_between = jnp.exp(jnp.where(is_causal, log_decay_between, -jnp.inf))
    corrections = beta * (v - jnp.exp(total_log_decay) * _einsum("htk,hkv->htv", k, state))
    if num_tokens > 1:
        overlaps = beta * decay_between * _einsum("htk,hsk->hts", k, k)
        corrections = lax.linalg.triangular_solve(
            overlaps, corrections, left_side=True, lower=True, unit_diagonal=True
        )
    out = jnp.exp(total_log_decay) * _einsum("htk,hkv->htv", q, state)
    out += _einsum("hts,hsv->htv", decay_between * _einsum("htk,hsk->hts", q, k), corrections)
    update = _einsum("htk,htv->hkv", decay_between[:, -1, :, None] * k, corrections)
    return out.swapaxes(0, 1), jnp.exp(total_log_decay[:, -1:]) * state + update
