"""What the recurrences in plain XLA share: they solve a chunk of a sequence's tokens at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.operands import SequenceTable, cut_into_tiles, running_total
from pallas_kernels.reference_sizes import TILE_TOKENS

# From a sequence's state and a chunk's rows of each input, to the chunk's outputs and the next
# state. A token whose inputs are all zeros must leave the state as it is.
SolveChunk = Callable[..., tuple[jax.Array, jax.Array]]

einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def scan_in_chunks(
    solve: SolveChunk,
    inputs: Sequence[jax.Array],
    states: jax.Array,
    sequences: SequenceTable,
    out: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Returns `out` with each live token's row replaced, and the new states.

    Each input has a row for each token. At position 0, a state starts as zeros.
    """
    if sequences.num_kept is not None:  # the output comes from all tokens, the states from the kept
        all_tokens = replace(sequences, num_kept=None)
        kept_tokens = replace(all_tokens, table=sequences.table.at[:, 1].set(sequences.num_kept))
        result, _ = scan_in_chunks(solve, inputs, states, all_tokens, out)
        _, states = scan_in_chunks(solve, inputs, states, kept_tokens, out)
        return result, states
    num_tokens = len(out)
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
        rows = [x.at[tokens].get(mode="fill", fill_value=0) for x in inputs]
        result, state = _solve_causally(solve, state, rows)
        slot = jnp.where(counts[i] > 0, slots[sequence], len(states))
        return out.at[tokens].set(result, mode="drop"), states.at[slot].set(state, mode="drop")

    if len(counts) == 1:  # on ROCm, the host waits for the GPU at every turn of a loop
        return run_chunk(jnp.int32(0), (out, states))
    return lax.fori_loop(0, (counts > 0).sum(), run_chunk, (out, states))


def chunk_decays(log_decay: jax.Array) -> tuple[jax.Array, jax.Array]:
    """From [..., tokens], how much is left at each token of what came before it.

    Returns that of the chunk's first state, [..., tokens, 1], and that of each token's update,
    [..., tokens, earlier tokens]. The update of a later token gets 0.
    """
    total = jnp.cumsum(log_decay, -1)[..., None]
    is_causal = jnp.tri(log_decay.shape[-1], dtype=bool)
    between = jnp.where(is_causal, total - total.swapaxes(-1, -2), -jnp.inf)
    return jnp.exp(total), jnp.exp(between)


def _solve_causally(
    solve: SolveChunk, state: jax.Array, rows: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Keeps a NaN from spoiling earlier tokens. `solve` masks by multiplying with zero."""
    num_tokens = len(rows[0])
    if num_tokens == 1:
        return solve(state, *rows)
    is_nan = reduce(jnp.logical_or, (jnp.isnan(x).reshape(num_tokens, -1).any(1) for x in rows))
    is_spoiled = running_total(is_nan) > 0

    def where_spoiled(value: float, x: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(is_spoiled, range(1, x.ndim)), value, x)

    out, state = solve(state, *(where_spoiled(0, x) for x in rows))
    return where_spoiled(jnp.nan, out), jnp.where(is_spoiled[-1], jnp.nan, state)
