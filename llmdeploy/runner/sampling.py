"""Draws the next token inside the step, without sorting the vocabulary.

The filters act on the model's own distribution, in the order top-k, top-p, min-p. Temperature
then reshapes what is left.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.operands import running_total

NOT_A_NUMBER = -1  # drawn when the logits are NaN or infinite
_CHUNK = 256
Goal = tuple[jax.Array, jax.Array, jax.Array]  # odds, their weights, and the weight to keep


def sample(
    logits: jax.Array,
    top_k: jax.Array,
    temperature: jax.Array,
    top_p: jax.Array,
    min_p: jax.Array,
    uniform: jax.Array,
) -> jax.Array:
    """logits [rows, vocabulary]; the others [rows]."""
    top = jnp.where(jnp.isnan(logits), jnp.inf, logits).max(1, keepdims=True)
    warm = temperature > 0

    def greedy() -> jax.Array:
        return jnp.where(logits == top, jnp.arange(logits.shape[1]), logits.shape[1]).min(1)

    def random() -> jax.Array:
        gaps = logits - top  # floors apply to their exponentials: odds against the likeliest
        floor = _floor(warm & (top_k > 0), lambda: (jnp.exp(gaps), jnp.ones_like(gaps), top_k))

        def nucleus(floor: jax.Array = floor) -> Goal:
            left = jnp.where(jnp.exp(gaps) >= floor, jnp.exp(gaps), 0)
            return left, left, top_p * left.sum(1)

        # A floor is one token's own odds, which must not be lost to the logarithm's rounding.
        floor = jnp.maximum(jnp.maximum(floor, _floor(warm & (top_p < 1), nucleus)), min_p[:, None])
        kept = gaps >= jnp.log(jnp.maximum(floor, 1e-30)) * (1 + 1e-6) - 1e-6
        weights = jnp.where(kept, jnp.exp(gaps / jnp.maximum(temperature, 1e-6)[:, None]), 0)
        drawn = _draw(weights, uniform)
        return lax.cond(warm.all(), lambda: drawn, lambda: jnp.where(warm, drawn, greedy()))

    return jnp.where(jnp.isfinite(top[:, 0]), lax.cond(warm.any(), random, greedy), NOT_A_NUMBER)


def _floor(wanted: jax.Array, goal: Callable[[], Goal]) -> jax.Array:
    """The largest floor, at most 1, that keeps so much of some weight; 0 for rows not `wanted`."""

    def search(bits: int) -> jax.Array:
        odds, weights, needed = goal()

        def refine(i: jax.Array, found: jax.Array) -> jax.Array:
            # Non-negative floats are ordered as their bits are, and 1.0 needs 30 of them.
            tries = found + (jnp.arange(1, 1 << bits) << 30 - bits * (i + 1))
            floors = lax.bitcast_convert_type(tries, jnp.float32)[..., None]
            enough = (
                jnp.where(odds[:, None] >= floors, weights[:, None], 0).sum(2) >= needed[:, None]
            )
            return jnp.where(enough, tries, found).max(1, keepdims=True)

        found = lax.fori_loop(0, 30 // bits, refine, nothing.astype(jnp.int32), unroll=bits > 1)
        return jnp.minimum(lax.bitcast_convert_type(found, jnp.float32), 1) * wanted[:, None]

    nothing = jnp.zeros((len(wanted), 1))
    # A GPU would rather try many floors in each of a few launches.
    best = partial(lax.platform_dependent, cpu=partial(search, 1), default=partial(search, 5))
    return lax.cond(wanted.any(), best, lambda: nothing)


def _draw(weights: jax.Array, uniform: jax.Array) -> jax.Array:
    """Inverts the cumulative weights: first among chunks, then within one."""
    padded = jnp.pad(weights, ((0, 0), (0, -weights.shape[1] % _CHUNK)))
    chunks = padded.reshape(len(weights), -1, _CHUNK)
    sums = chunks.sum(2)
    chunk, rest = _pick(sums, uniform * sums.sum(1))
    within, _ = _pick(chunks[jnp.arange(len(chunks)), chunk], rest)
    return chunk * _CHUNK + within


def _pick(weights: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The last weighted entry that starts at or before `target`; rounding cannot pick a zero."""
    before = jnp.pad(weights, ((0, 0), (1, 0)))[:, :-1]
    starts = lax.platform_dependent(before, cpu=partial(jnp.cumsum, axis=1), default=running_total)
    reached = (weights > 0) & (starts <= target[:, None])
    index = jnp.where(reached, jnp.arange(weights.shape[1]), 0).max(1)
    return index, target - starts[jnp.arange(len(index)), index]
