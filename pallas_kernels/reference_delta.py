"""The delta net in plain XLA: its convolution, and its rule a chunk of tokens at a time."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.heads import DeltaHeads
from pallas_kernels.operands import SequenceTable, cut_into_tiles, running_total
from pallas_kernels.reference_sizes import TILE_TOKENS

_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def convolve(
    x: jax.Array,
    taps: jax.Array,
    recent: jax.Array,
    heads: DeltaHeads,
    runs: SequenceTable,
    epsilon: float,
) -> jax.Array:
    """SiLU of a causal convolution of x [tokens, channels] with taps [channels, lags + 1].

    A sequence's first tokens reach back into `recent` [sequences, lags, channels]. In the result
    [tokens, heads, size], keys have unit length, and queries that over the root of their size.
    """
    lags, token = taps.shape[1] - 1, jnp.arange(len(x))
    offset = token - runs.table[runs.owner, 0]
    rows, mixed = jnp.concatenate([x, recent.reshape(-1, x.shape[1])]), x * taps[:, lags]
    for lag in range(1, lags + 1):
        own = jnp.where(offset >= lag, token, len(x) + (runs.owner + 1) * lags + offset)
        mixed += rows.at[own - lag].get(mode="clip") * taps[:, lags - lag]
    qkv = jax.nn.silu(mixed).reshape(len(x), -1, heads.head_dim)
    head, squares = jnp.arange(qkv.shape[1])[:, None], (qkv * qkv).sum(-1, keepdims=True)
    scales = jnp.where(head < heads.num_k_heads, heads.head_dim**-0.5, 1) * lax.rsqrt(
        squares + epsilon
    )
    return qkv * jnp.where(head < 2 * heads.num_k_heads, scales, 1)


def delta_rule(
    qkv: jax.Array,
    log_decay: jax.Array,
    beta: jax.Array,
    states: jax.Array,
    heads: DeltaHeads,
    runs: SequenceTable,
) -> tuple[jax.Array, jax.Array]:
    """For each token and value head: S *= decay; S += beta * k (v - S'k)'; the output is S'q.

    qkv is [tokens, heads, size], and the output [tokens, value heads, size]. A sequence's state
    starts as zero at position 0.
    """
    if runs.kept is not None:
        whole, kept = (
            replace(runs, table=t, kept=None)
            for t in (runs.table, runs.table.at[:, 1].set(runs.kept))
        )
        given = qkv, log_decay, beta, states, heads
        return delta_rule(*given, whole)[0], delta_rule(*given, kept)[1]
    first, counts, position, slot = runs.table.T
    size = min(TILE_TOKENS, -(-len(qkv) // len(counts)))
    sequence, offset, count = cut_into_tiles(counts, size, len(qkv))

    def advance(i: jax.Array, carried: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (out, states), own = carried, sequence[i]
        tokens = jnp.where(
            jnp.arange(size) < count[i], first[own] + offset[i] + jnp.arange(size), len(qkv)
        )
        chunk = (x.at[tokens].get(mode="fill", fill_value=0) for x in (qkv, log_decay, beta))
        state = jnp.where(position[own] + offset[i] > 0, states[slot[own]], 0)
        result, state = _causal_chunk(heads, state, *chunk)
        target = jnp.where(count[i] > 0, slot[own], len(states))
        return out.at[tokens].set(result, mode="drop"), states.at[target].set(state, mode="drop")

    start = qkv[:, -heads.num_v_heads :], states
    if len(count) == 1:  # on ROCm, the host waits for the GPU at every turn of a loop
        return advance(jnp.int32(0), start)
    return lax.fori_loop(0, (count > 0).sum(), advance, start)


def _causal_chunk(
    heads: DeltaHeads, state: jax.Array, qkv: jax.Array, log_decay: jax.Array, beta: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Keeps a NaN from the tokens before it, which `_chunk` would multiply it into by zero."""
    if len(qkv) == 1:
        return _chunk(heads, state, qkv, log_decay, beta)
    is_nan = jnp.isnan(qkv).any((1, 2)) | jnp.isnan(log_decay + beta).any(1)
    spoiled = running_total(is_nan)[:, None] > 0
    log_decay, beta = (jnp.where(spoiled, 0, x) for x in (log_decay, beta))
    out, state = _chunk(heads, state, jnp.where(spoiled[..., None], 0, qkv), log_decay, beta)
    return jnp.where(spoiled[..., None], jnp.nan, out), jnp.where(spoiled[-1], jnp.nan, state)


def _chunk(heads: DeltaHeads, state: jax.Array, *inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each token's correction depends on the earlier ones linearly, so one solve finds them all."""
    qkv, log_decay, beta = (x.swapaxes(0, 1) for x in inputs)
    q, k, v = jnp.split(qkv, [heads.num_k_heads, 2 * heads.num_k_heads])
    q, k = (jnp.tile(x, (heads.num_v_heads // heads.num_k_heads, 1, 1)) for x in (q, k))
    total, beta = jnp.cumsum(log_decay, 1)[..., None], beta[..., None]
    between = jnp.exp(
        jnp.where(jnp.tri(q.shape[1], dtype=bool), total - total.swapaxes(1, 2), -jnp.inf)
    )
    corrections = beta * (v - jnp.exp(total) * _einsum("htk,hkv->htv", k, state))
    if q.shape[1] > 1:
        overlaps = beta * between * _einsum("htk,hsk->hts", k, k)
        corrections = lax.linalg.triangular_solve(
            overlaps, corrections, left_side=True, lower=True, unit_diagonal=True
        )
    out = jnp.exp(total) * _einsum("htk,hkv->htv", q, state)
    out += _einsum("hts,hsv->htv", between * _einsum("htk,hsk->hts", q, k), corrections)
    added = _einsum("htk,htv->hkv", between[:, -1, :, None] * k, corrections)
    return out.swapaxes(0, 1), jnp.exp(total[:, -1:]) * state + added
