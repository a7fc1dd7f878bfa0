"""Mamba-2's recurrence in plain XLA, in the chunked form that its paper calls SSD."""

from functools import partial

import jax
import jax.numpy as jnp

from pallas_kernels.heads import MambaHeads
from pallas_kernels.operands import SequenceTable
from pallas_kernels.reference_scan import chunk_decays, einsum, scan_in_chunks


def selective_scan(
    x: jax.Array,
    dt: jax.Array,
    states: jax.Array,
    heads: MambaHeads,
    sequences: SequenceTable,
    *,
    a: jax.Array,
    d: jax.Array,
    z: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """For each token and head: S = exp(dt * a) * S + dt * B x'; y = (S'C + d * x) * SiLU(z).

    x is [tokens, conv_dim], and `dt` is [tokens, num_heads]. Returns y [tokens, inner_size] and the
    new states.
    """
    values = x[:, : heads.inner_size]
    solve = partial(_solve_chunk, heads, a)
    y, states = scan_in_chunks(solve, (x, dt), states, sequences, out=values)
    y += values * d.repeat(heads.head_dim)
    if z is not None:
        y *= jax.nn.silu(z[:, : heads.inner_size])
    return y, states


def _solve_chunk(
    heads: MambaHeads, a: jax.Array, state: jax.Array, xbc: jax.Array, dt: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns a chunk's outputs and the state after it, without a loop over its tokens.

    In the einsums, g is a group, h one of its heads, n a row of the state and p a column, and t
    and s are tokens.
    """
    num_tokens = len(xbc)
    by_group = (heads.num_groups, heads.num_heads // heads.num_groups)
    x, b, c = jnp.split(xbc, [heads.b_column, heads.c_column], 1)
    b, c = (part.reshape(num_tokens, heads.num_groups, -1) for part in (b, c))
    updates = dt.T[..., None] * x.reshape(num_tokens, heads.num_heads, -1).swapaxes(0, 1)
    updates = updates.reshape(*by_group, num_tokens, -1)
    old = state.reshape(*by_group, *state.shape[1:])
    decay_of_state, decay_between = chunk_decays((dt * a).T.reshape(*by_group, num_tokens))

    scores = decay_between * einsum("tgn,sgn->gts", c, b)[:, None]
    out = decay_of_state * einsum("tgn,ghnp->ghtp", c, old)
    out += einsum("ghts,ghsp->ghtp", scores, updates)
    added = einsum("sgn,ghsp->ghnp", b, decay_between[..., -1, :, None] * updates)
    new = decay_of_state[..., -1:, :] * old + added
    return jnp.moveaxis(out, 2, 0).reshape(num_tokens, -1), new.reshape(state.shape)
