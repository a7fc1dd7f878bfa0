"""The gated delta net's recurrence in plain XLA."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.heads import DeltaHeads
from pallas_kernels.operands import SequenceTable
from pallas_kernels.reference_scan import chunk_decays, einsum, scan_in_chunks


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
    solve = partial(_solve_chunk, heads)
    values = qkv[:, -heads.num_v_heads :]
    return scan_in_chunks(solve, (qkv, log_decay, beta), states, sequences, out=values)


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
    q, k = (x[heads.key_head(jnp.arange(heads.num_v_heads))] for x in (q, k))
    decay_of_state, decay_between = chunk_decays(log_decay)
    beta = beta[..., None]
    corrections = beta * (v - decay_of_state * einsum("htk,hkv->htv", k, state))
    if num_tokens > 1:
        overlaps = beta * decay_between * einsum("htk,hsk->hts", k, k)
        corrections = lax.linalg.triangular_solve(
            overlaps, corrections, left_side=True, lower=True, unit_diagonal=True
        )
    out = decay_of_state * einsum("htk,hkv->htv", q, state)
    out += einsum("hts,hsv->htv", decay_between * einsum("htk,hsk->hts", q, k), corrections)
    update = einsum("htk,htv->hkv", decay_between[:, -1, :, None] * k, corrections)
    return out.swapaxes(0, 1), decay_of_state[:, -1:] * state + update
